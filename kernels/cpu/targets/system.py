"""What the runtime needs of each architecture: waiting, and the floating-point mode."""

from __future__ import annotations

from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.values import I32, I64, VOID, Value, literal

# Round to nearest, which exact requantisation relies on; trap nothing; and treat denormals as zero.
_KERNEL_MODES = {"x86_64": literal(I32, 0x9FC0), "aarch64": literal(I64, 1 << 24)}  # MXCSR and FPCR


def futex_call_number(architecture: str) -> int:
    return 202 if architecture == "x86_64" else 98  # AArch64's is also that of newer architectures


def relax(code: Function, architecture: str) -> None:
    """Tell the processor that this is a waiting loop."""
    if architecture == "x86_64":
        code.call("llvm.x86.sse2.pause", VOID)
    elif architecture == "aarch64":
        code.call("llvm.aarch64.hint", VOID, literal(I32, 1))  # yield


def enter_kernel_mode(code: Function, architecture: str) -> Value | None:
    """Put this thread in the floating-point mode that kernels run in, and return the one that it had."""
    if architecture == "x86_64":
        saved = code.stack(4)
        code.call("llvm.x86.sse.stmxcsr", VOID, saved)
        previous = code.load(I32, saved)
    elif architecture == "aarch64":
        previous = code.call("llvm.aarch64.get.fpcr", I64)
    else:
        return None
    set_float_mode(code, architecture, _KERNEL_MODES[architecture])
    return previous


def set_float_mode(code: Function, architecture: str, mode: Value | None) -> None:
    if mode is None:
        return
    if architecture == "x86_64":
        wanted = code.stack(4)
        code.store(mode, wanted)
        code.call("llvm.x86.sse.ldmxcsr", VOID, wanted)
    else:
        code.call("llvm.aarch64.set.fpcr", VOID, mode)
