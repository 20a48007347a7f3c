"""Each arithmetic operation of the expression IR, as LLVM instructions on scalars or vectors."""

from __future__ import annotations

import math

from litekiln.graph.extents import is_fixed
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.kernel import Kernel
from litekiln.kernels.cpu.targets.element_types import register_type
from litekiln.kernels.cpu.targets.instructions import (
    clamp_by_number,
    float_to_integer,
    multiply_add,
    multiply_high,
)
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.llvm.values import F64, I1, I32, Value, literal

_INTEGER = {Op.ADD: "add", Op.SUBTRACT: "sub", Op.MULTIPLY: "mul", Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}
_FLOAT = {Op.ADD: "fadd", Op.SUBTRACT: "fsub", Op.MULTIPLY: "fmul", Op.DIVIDE: "fdiv", Op.REMAINDER: "frem"}
_FLOAT_INTRINSICS = {
    Op.ABSOLUTE: "fabs",
    Op.SQUARE_ROOT: "sqrt",
    Op.FLOOR: "floor",
    Op.CEILING: "ceil",
    Op.TRUNCATE: "trunc",
    Op.ROUND_EVEN: "rint",
}
_PREDICATES = {  # for floats, integers and bools
    Op.LESS: ("olt", "slt", "ult"),
    Op.LESS_EQUAL: ("ole", "sle", "ule"),
    Op.EQUAL: ("oeq", "eq", "eq"),
    Op.NOT_EQUAL: ("une", "ne", "ne"),
}


def emit_operation(kernel: Kernel, part: Expr, args: list[Value]) -> Value:
    code, op, source = kernel.code, part.op, part.args[0].dtype
    if op is Op.SELECT:
        return code.select(*args)
    if op in _PREDICATES:
        return code.compare(
            _PREDICATES[op][0 if source.is_float else 2 if source is DType.BOOL else 1], *args
        )
    if op is Op.BITCAST:
        return code.reinterpret(args[0], register_type(part.dtype))
    if op is Op.CAST:
        return _cast(kernel, args[0], source, part.dtype)
    return _float_operation(kernel, part, args) if source.is_float else _integer_operation(kernel, part, args)


def _cast(kernel: Kernel, value: Value, source: DType, dtype: DType) -> Value:
    code, scalar = kernel.code, register_type(dtype)
    if source.is_float and dtype.is_float:
        return code.convert("fpext" if dtype.size > source.size else "fptrunc", value, scalar)
    if source.is_float:
        return float_to_integer(code, kernel.target, value, scalar)
    if dtype.is_float:
        return code.convert("uitofp" if source is DType.BOOL else "sitofp", value, scalar)
    return code.resize(value, scalar, is_signed=source is not DType.BOOL)


def _float_operation(kernel: Kernel, part: Expr, args: list[Value]) -> Value:
    code, op = kernel.code, part.op
    if op in _FLOAT:
        return code.binary(_FLOAT[op], *args)
    if op in _FLOAT_INTRINSICS:
        return code.generic(_FLOAT_INTRINSICS[op], *args)
    if op is Op.NEGATE:
        return code.negate(args[0])
    if op is Op.MULTIPLY_ADD:
        return multiply_add(code, kernel.target, *args)
    assert op in (Op.MAXIMUM, Op.MINIMUM), op
    limit = part.args[0]
    if limit.is_constant and not math.isnan(limit.detail):
        return clamp_by_number(code, kernel.target, op is Op.MAXIMUM, *args)
    return code.select(code.compare("ogt" if op is Op.MAXIMUM else "olt", *args), *args)


def _integer_operation(kernel: Kernel, part: Expr, args: list[Value]) -> Value:
    code, op, kind = kernel.code, part.op, args[0].type
    if op in _INTEGER:
        return code.binary(_INTEGER[op], *args)
    if op in (Op.MAXIMUM, Op.MINIMUM):
        return code.generic(("u" if part.dtype is DType.BOOL else "s") + op.value[:3], *args)
    if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT):
        shifted = code.binary("shl" if op is Op.SHIFT_LEFT else "ashr", *args)
        return (
            shifted
            if part.args[1].bounds[0] >= 0 and part.args[1].bounds[1] < kind.bits
            else code.freeze(shifted)
        )
    if op is Op.NEGATE:
        return code.binary("sub", literal(kind, 0), args[0])
    if op in (Op.ABSOLUTE, Op.LEADING_ZEROS):
        return code.generic("abs" if op is Op.ABSOLUTE else "ctlz", args[0], literal(I1, False))
    if op is Op.MULTIPLY_HIGH:
        may_saturate = all(arg.bounds[0] == -(2**31) for arg in part.args)
        return multiply_high(code, kernel.target, args[0], args[1], may_saturate)
    return _divide(kernel, part, *args) if op is Op.DIVIDE else _divide_down(kernel, part, *args)


def _divide(kernel: Kernel, part: Expr, left: Value, right: Value) -> Value:
    code, divisor = kernel.code, part.args[1]
    if divisor.is_constant and divisor.detail not in (0, -1):
        return code.binary("sdiv", left, right)
    if left.type.scalar is I32:  # exact, never traps, and unlike integer division it has vector instructions
        quotient = code.binary("fdiv", *(code.convert("sitofp", side, F64) for side in (left, right)))
        return float_to_integer(code, kernel.target, quotient, I32)
    would_trap = code.compare("ult", code.binary("add", right, 1), 2)
    quotient = code.binary("sdiv", left, code.select(would_trap, literal(right.type, 1), right))
    return code.select(would_trap, code.binary("mul", left, right), quotient)


def _divide_down(kernel: Kernel, part: Expr, value: Value, divisor: Value) -> Value:
    code, number = kernel.code, part.args[1].detail
    assert part.op in (Op.FLOOR_DIVIDE, Op.MODULO), part.op
    if is_fixed(number) and number & (number - 1) == 0:
        is_quotient = part.op is Op.FLOOR_DIVIDE
        return (
            code.binary("ashr", value, number.bit_length() - 1)
            if is_quotient
            else code.binary("and", value, number - 1)
        )
    if part.args[0].bounds[0] >= 0:
        quotient = code.binary("udiv", value, divisor)
    else:  # for negative x, x // d == ~(~x // d)
        sign = code.binary("ashr", value, value.type.bits - 1)
        quotient = code.binary("xor", code.binary("udiv", code.binary("xor", value, sign), divisor), sign)
    return (
        quotient
        if part.op is Op.FLOOR_DIVIDE
        else code.binary("sub", value, code.binary("mul", quotient, divisor))
    )
