"""What the runtime's functions share."""

from __future__ import annotations

from litekiln.kernels.cpu.runtime.abi_h import ffi
from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I32, I64, POINTER, Value, literal, zero

CONSTANTS = ffi.dlopen(None)  # the header's enumerations
_CLOCK_MONOTONIC, _CLOCK_THREAD_CPUTIME = 1, 3


def record(code: Function, struct: str, pointer: Value) -> Record:
    return Record(code, ffi.typeof(struct), pointer)


def new_record(code: Function, struct: str, source: Record | None = None) -> Record:
    """On the stack: zeros, or a copy of `source`."""
    result = record(code, struct, code.stack(ffi.sizeof(struct)))
    whole = I64.vector(ffi.sizeof(struct) // 8)
    code.store(zero(whole) if source is None else code.load(whole, source.pointer), result.pointer)
    return result


def is_set(code: Function, value: Value) -> Value:
    return code.compare("ne", value, zero(POINTER) if value.type is POINTER else 0)


def write_nanoseconds() -> Function:
    """(clock) -> its time"""
    code = Function(I64, [I32])
    time = code.stack(16)
    code.store(zero(I64.vector(2)), time)
    code.call("clock_gettime", I32, code.parameters[0], time)
    seconds, fraction = code.load(I64, time), code.load(I64, time, 8)
    code.ret(code.binary("add", code.binary("mul", seconds, 10**9), fraction))
    return code


def read_clock(code: Function, clock: Value) -> Value:
    return code.call("litekiln_nanoseconds", I64, clock)


def wall_time(code: Function) -> Value:
    return read_clock(code, literal(I32, _CLOCK_MONOTONIC))


def own_processor_time(code: Function) -> Value:
    return read_clock(code, literal(I32, _CLOCK_THREAD_CPUTIME))
