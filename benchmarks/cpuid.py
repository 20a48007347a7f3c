"""Hides AVX-512, AVX-VNNI and AMX from the libraries of this process, by Linux's CPUID faulting."""

from __future__ import annotations

import ctypes
import os
import platform
import signal
import struct
from enum import IntEnum

import llvmlite.binding as llvm

from litekiln.graph.errors import BackendUnavailableError
from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.jit import Library, Processor, compile_object
from litekiln.kernels.llvm.values import I16, I32, I64, POINTER, VOID, Value, literal, zero

_ARCH_PRCTL, _ARCH_SET_CPUID = 158, 0x1012
_SA_SIGINFO = 4
_SIGACTION = struct.Struct("P128xi4xP")  # the handler, an empty mask, the flags, the restorer
_CPUID_OPCODE = 0xA20F
_FEATURE_LEAF = 7


class Saved(IntEnum):
    """Where a signal's context keeps each register."""

    RBX = 128
    RDX = 136
    RAX = 144
    RCX = 152
    RIP = 168


_HIDDEN_BITS = {  # by the subleaf and the register
    (0, Saved.RBX): (16, 17, 21, 26, 27, 28, 30, 31),
    (0, Saved.RCX): (1, 6, 8, 11, 12, 14),
    (0, Saved.RDX): (2, 3, 8, 22, 23, 24, 25),
    (1, Saved.RAX): (4, 5, 21, 23),
    (1, Saved.RDX): (4, 5, 8, 10, 19),
}


def hold_to_avx2() -> None:
    """Call it before a library asks what the processor has. It holds for later threads too."""
    if platform.machine() != "x86_64":
        raise BackendUnavailableError("only an x86-64 processor can be held to AVX2")
    module, libc = Module(), ctypes.CDLL(None, use_errno=True)
    module.define("answer_cpuid", _handler())
    llvm.initialize_native_asmparser()
    handler = Library(compile_object(module, Processor())).keep_forever().address("answer_cpuid")
    libc.sigaction(signal.SIGSEGV, _SIGACTION.pack(handler, _SA_SIGINFO, 0), None)
    if libc.syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_SET_CPUID, 0))):
        reason = os.strerror(ctypes.get_errno())
        raise BackendUnavailableError(
            f"the kernel refuses CPUID faulting ({reason}), so XNNPACK cannot be held to AVX2 here"
        )


def _handler() -> Function:
    code = Function(VOID, [I32, POINTER, POINTER])
    number, _, context = code.parameters
    address = code.load(POINTER, context, Saved.RIP)
    with code.when(code.compare("ne", code.load(I16, address), _CPUID_OPCODE)):
        code.call("signal", POINTER, number, zero(POINTER))  # a real fault, which will now end the process
        code.ret()
    leaf, subleaf = (code.load(I32, context, register) for register in (Saved.RAX, Saved.RCX))
    _ask_processor(code, context)
    for (wanted, register), bits in _HIDDEN_BITS.items():
        with (
            code.when(code.compare("eq", leaf, _FEATURE_LEAF)),
            code.when(code.compare("eq", subleaf, wanted)),
        ):
            kept = code.binary("and", code.load(I64, context, register), ~sum(1 << bit for bit in bits))
            code.store(kept, context, register)
    code.store(code.offset(address, 2), context, Saved.RIP)
    return code


def _ask_processor(code: Function, context: Value) -> None:
    """Run the real CPUID on the saved registers."""

    def allow(is_allowed: bool) -> None:
        code.call(
            "syscall", I64, *(literal(I64, item) for item in (_ARCH_PRCTL, _ARCH_SET_CPUID, is_allowed))
        )

    asked, answered = (Saved.RAX, Saved.RCX), (Saved.RAX, Saved.RBX, Saved.RCX, Saved.RDX)
    lines = [
        *(f"mov {register.value}(%rdi), %{register.name.lower()}" for register in asked),
        "cpuid",
        *(f"mov %{register.name.lower()}, {register.value}(%rdi)" for register in answered),
    ]
    constraints = "{rdi},~{rax},~{rbx},~{rcx},~{rdx},~{memory}"
    allow(True)
    code.call(Value(POINTER, f'asm sideeffect "{";".join(lines)}", "{constraints}"'), VOID, context)
    allow(False)
