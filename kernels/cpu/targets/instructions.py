"""The few operations that differ by instruction set. All else is plain LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.cpu.targets.target import Dot, Target
from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.values import F16, F32, I8, I16, I32, I64, Type, Value, integer, literal, zero


def unit_type(dot: Dot) -> Type:
    """The `depth` inputs or weights that meet in one lane, as a single scalar."""
    return F32 if dot.inputs.is_float else integer(8 * dot.inputs.size * dot.depth)


def multiply_add(code: Function, target: Target, left: Value, right: Value, addend: Value) -> Value:
    return code.generic("fma" if target.has_fused_multiply_add else "fmuladd", left, right, addend)


def dot_product(
    code: Function, target: Target, dot: Dot, sums: Value, inputs: Value, weights: Value
) -> Value:
    """`inputs` and `weights` are vectors of `unit_type(dot)`."""
    if dot.inputs.is_float:
        return multiply_add(code, target, weights, inputs, sums)
    operands = [code.reinterpret(part, stored_type(dot.weights)) for part in (inputs, weights)]
    if target.is_neon:  # only the last operand can be one lane of a register
        operands.reverse()
    if dot.intrinsic is None:
        return code.binary("add", sums, code.binary("mul", *(code.resize(part, I32) for part in operands)))
    if dot.accumulates:
        return code.intrinsic(dot.intrinsic, sums.type, sums, *operands)
    total = code.binary("add", sums, code.intrinsic(dot.intrinsic, sums.type, *operands))
    # LLVM would turn a chain of these into a tree, for which it lacks the registers.
    return code.opaque(total, "v") if target.x86_prefix else total


def multiply_high(code: Function, target: Target, left: Value, right: Value, may_saturate: bool) -> Value:
    if target.is_neon and left.type.lanes == 4:
        return code.intrinsic("aarch64.neon.sqrdmulh.v4i32", left.type, left, right)
    product = code.binary("mul", code.resize(left, I64), code.resize(right, I64))
    result = code.resize(code.binary("lshr", code.binary("add", product, 2**30), 31), I32)
    if not may_saturate:
        return result
    return code.select(code.compare("eq", result, -(2**31)), literal(result.type, 2**31 - 1), result)


def float_to_integer(code: Function, target: Target, value: Value, scalar: Type) -> Value:
    """x86's conversion on every target: the least integer for NaN and for what is out of range."""
    kind = scalar.vector(value.type.lanes)
    if target.x86_prefix and value.type is F32.vector(target.lanes) and scalar is I32:
        if target.lanes == 8:
            return code.intrinsic("x86.avx.cvtt.ps2dq.256", kind, value)
        return code.intrinsic(
            "x86.avx512.mask.cvttps2dq.512", kind, value, zero(kind), literal(I16, -1), literal(I32, 4)
        )
    limit = 2.0 ** (scalar.bits - 1)
    is_in_range = code.compare("olt", code.generic("fabs", value), limit)
    return code.select(is_in_range, code.convert("fptosi", value, scalar), literal(kind, -limit))


def half_to_float(code: Function, target: Target, value: Value) -> Value:
    if target.converts_halves:
        return code.convert("fpext", value, F32)
    bits = code.resize(code.reinterpret(value, I16), I32)
    magnitude = code.binary("shl", code.binary("and", bits, 0x7FFF), 13)
    normal = code.binary("add", magnitude, (127 - 15) << 23)
    # A subnormal half is a whole number of 2**-24. It must not pass through a denormal, which counts as zero.
    subnormal = code.binary("fmul", code.convert("sitofp", magnitude, F32), 2.0 ** (-24 - 13))
    finite = code.select(code.compare("ult", magnitude, 1 << 23), code.reinterpret(subnormal, I32), normal)
    unsigned = code.select(
        code.compare("uge", magnitude, 0x7C00 << 13), code.binary("or", magnitude, 0x7F800000), finite
    )
    return code.reinterpret(code.binary("or", unsigned, code.binary("and", bits, -(2**31))), F32)


def float_to_half(code: Function, target: Target, value: Value) -> Value:
    if target.converts_halves:
        return code.convert("fptrunc", value, F16)
    bits, magnitude = code.reinterpret(value, I32), code.generic("fabs", value)
    # Adding a float with the half's spacing as its own last place does the rounding, to even.
    bounded = code.select(code.compare("olt", magnitude, 2.0**16), magnitude, literal(value.type, 2.0**16))
    exponent = code.binary("and", code.reinterpret(bounded, I32), 0x7F800000)
    exponent = code.generic("smax", exponent, literal(bits.type, 113 << 23))
    rounder = code.binary("add", exponent, 13 << 23)
    rounded = code.reinterpret(code.binary("fadd", bounded, code.reinterpret(rounder, F32)), I32)
    base = code.binary("lshr", code.binary("sub", exponent, 113 << 23), 13)
    unsigned = code.binary("add", code.binary("sub", rounded, rounder), base)
    unsigned = code.select(code.compare("uno", value, value), literal(bits.type, 0x7E00), unsigned)
    signed = code.binary("or", unsigned, code.binary("and", code.binary("lshr", bits, 16), 0x8000))
    return code.reinterpret(code.resize(signed, I16), F16)


def _x86_pack(code: Function, target: Target, instruction: str, first: Value, second: Value) -> Value:
    assert target.x86_prefix is not None
    narrower = integer(first.type.bits // 2).vector(2 * first.type.lanes)
    return code.intrinsic(target.x86_prefix.format(instruction), narrower, first, second)


def _in_order(code: Function, packed: Value, sources: int) -> Value:
    """x86 packs each 128 bits apart, which interleaves the sources."""
    pieces = code.reinterpret(packed, integer(128 // sources))
    order = [piece for source in range(sources) for piece in range(source, pieces.type.lanes, sources)]
    return code.reinterpret(code.shuffle(pieces, order), packed.type.scalar)


def _saturate(code: Function, value: Value, dtype: DType) -> Value:
    low, high = (literal(value.type, end) for end in dtype.limits)
    return code.resize(code.generic("smin", code.generic("smax", value, low), high), stored_type(dtype))


def pack_saturating(code: Function, target: Target, values: Sequence[Value], dtype: DType) -> Value:
    """Four vectors of int32 as one of bytes, or two as one of int16."""
    if not target.x86_prefix:
        pairs = [code.concatenate(values[first : first + 2]) for first in range(0, len(values), 2)]
        shorts = code.concatenate([_saturate(code, pair, DType.INT16) for pair in pairs])
        return shorts if dtype.size == 2 else _saturate(code, shorts, dtype)
    pairs = [
        _x86_pack(code, target, "packssdw", *values[first : first + 2]) for first in range(0, len(values), 2)
    ]
    if dtype.size == 2:
        return _in_order(code, pairs[0], 2)
    return _in_order(
        code, _x86_pack(code, target, "packuswb" if dtype is DType.UINT8 else "packsswb", *pairs), 4
    )


def can_pack_low_halves(target: Target, dtype: DType, low: int, high: int) -> bool:
    return not target.x86_prefix or (dtype is not DType.INT8 and low >= 0 and high <= 255)


def pack_low_halves(code: Function, target: Target, values: Sequence[Value], dtype: DType) -> Value:
    """Like `pack_saturating`, for int16 values that lie in the low halves of negative lanes.

    On x86 they saturate to 0..255, whatever `dtype` is.
    """
    shorts = [code.reinterpret(value, I16) for value in values]
    if not target.x86_prefix:
        joined = code.shuffle(code.concatenate(shorts), range(0, 2 * target.lanes * len(shorts), 2))
        return joined if dtype.size == 2 else _saturate(code, joined, dtype)
    pairs = [
        _x86_pack(code, target, "packuswb", *shorts[first : first + 2]) for first in range(0, len(shorts), 2)
    ]
    if dtype.size == 2:
        return _in_order(code, code.reinterpret(pairs[0], I16), 2)
    if target.permutes_bytes:
        sources = [(source, lane) for source in range(4) for lane in range(target.lanes)]
        order = [
            source // 2 * 64 + source % 2 * 8 + lane // 4 * 16 + lane % 4 * 2 for source, lane in sources
        ]
        return code.shuffle(pairs[0], order, pairs[1])
    return _in_order(
        code, _x86_pack(code, target, "packuswb", *(code.reinterpret(pair, I16) for pair in pairs)), 4
    )


def low_halves_limits(target: Target, dtype: DType) -> tuple[int, int]:
    """What `pack_low_halves` saturates to."""
    return DType.UINT8.limits if target.x86_prefix else dtype.limits


def clamp_by_number(code: Function, target: Target, is_maximum: bool, limit: Value, value: Value) -> Value:
    """The greater or the lesser of a float and a limit that is not NaN. NaN passes through."""
    if target.is_neon:  # one instruction, and the same as the select unless a zero's sign counts
        return code.generic("maximum" if is_maximum else "minimum", limit, value)
    return code.select(code.compare("ogt" if is_maximum else "olt", limit, value), limit, value)


def row_pointer(code: Function, target: Target, pointer: Value) -> Value:
    """`pointer`, for many unaligned loads near it. NEON's reach only 255 bytes, so it needs a register."""
    return code.opaque(pointer, "r") if target.is_neon else pointer


def narrowest_gather(target: Target) -> int:
    """The fewest bits that a gather instruction fetches for each lane."""
    return 32 if target.x86_prefix else 8


def can_look_up_bytes(target: Target) -> bool:
    return target.permutes_bytes or target.is_neon


def look_up_bytes(code: Function, target: Target, table: Value, indices: Value) -> Value:
    """table[indices], for a vector of bytes and a table of 256."""
    kind = I8.vector(target.vector_bytes)
    parts = [code.load_fixed(kind, table, start) for start in range(0, 256, target.vector_bytes)]
    if target.permutes_bytes:
        low, high = (
            code.intrinsic("x86.avx512.vpermi2var.qi.512", kind, parts[half], indices, parts[half + 1])
            for half in (0, 2)
        )
        return code.select(code.compare("slt", indices, 0), high, low)
    result = code.intrinsic("aarch64.neon.tbl4.v16i8", kind, *parts[:4], indices)
    for quarter in range(1, 4):
        rest = code.binary("sub", indices, 64 * quarter)
        result = code.intrinsic(
            "aarch64.neon.tbx4.v16i8", kind, result, *parts[4 * quarter : 4 * quarter + 4], rest
        )
    return result
