"""How OpenCL C spells types, constants and operations, with the meaning that `ir/operations.py` gives."""

from __future__ import annotations

import math

import numpy as np

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.expression import BOOL, FLOAT32, INT32, INT64, Expr
from litekiln.kernels.ir.operations import Op
from litekiln.opencl.device import Device

FLOAT64 = DType.FLOAT64

_TYPE_NAMES = {
    BOOL: "uchar",
    DType.INT4: "char",
    DType.INT8: "char",
    DType.UINT8: "uchar",
    DType.INT16: "short",
    DType.UINT16: "ushort",
    INT32: "int",
    DType.UINT32: "uint",
    INT64: "long",
    DType.FLOAT16: "half",
    FLOAT32: "float",
    FLOAT64: "double",
}

_SIGNS = {Op.ADD: "+", Op.SUBTRACT: "-", Op.MULTIPLY: "*"}
_ANY_TYPE = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()},
    Op.DIVIDE: "{0} / {1}",
    Op.NEGATE: "-{0}",
    Op.MAXIMUM: "{0} > {1} ? {0} : {1}",
    Op.MINIMUM: "{0} < {1} ? {0} : {1}",
    Op.LESS: "{0} < {1}",
    Op.LESS_EQUAL: "{0} <= {1}",
    Op.EQUAL: "{0} == {1}",
    Op.NOT_EQUAL: "{0} != {1}",
    Op.SELECT: "{0} ? {1} : {2}",
    Op.CAST: "({type}){0}",
    Op.BITCAST: "as_{type}({0})",
}
_FLOATS = {
    **_ANY_TYPE,
    Op.MULTIPLY_ADD: "{0} * {1} + {2}",
    Op.REMAINDER: "fmod({0}, {1})",
    Op.ABSOLUTE: "fabs({0})",
    Op.SQUARE_ROOT: "sqrt({0})",
    Op.FLOOR: "floor({0})",
    Op.CEILING: "ceil({0})",
    Op.TRUNCATE: "trunc({0})",
    Op.ROUND_EVEN: "rint({0})",
}
# C leaves signed overflow undefined, so whatever may wrap goes through the unsigned type.
_WRAPPED_NEGATION = "({type})(0 - (u{type}){0})"
_WRAPPING = {op: f"({{type}})((u{{type}}){{0}} {sign} (u{{type}}){{1}})" for op, sign in _SIGNS.items()}
_INTEGERS = {
    **_ANY_TYPE,
    Op.MULTIPLY_HIGH: "(int)(((long){0} * {1} + 0x40000000L) >> 31)",
    Op.FLOOR_DIVIDE: "{0} < 0 ? ~(~{0} / {1}) : {0} / {1}",
    Op.MODULO: "{0} < 0 ? {1} - 1 - ~{0} % {1} : {0} % {1}",
    Op.NEGATE: _WRAPPED_NEGATION,
    Op.ABSOLUTE: f"{{0}} < 0 ? {_WRAPPED_NEGATION} : {{0}}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.SHIFT_LEFT: "({type})((u{type}){0} << {1})",
    Op.SHIFT_RIGHT: "{0} >> {1}",
    Op.LEADING_ZEROS: "clz({0})",
}
_NEVER_NEGATIVE = {
    Op.FLOOR_DIVIDE: "({type})((u{type}){0} / (u{type}){1})",
    Op.MODULO: "({type})((u{type}){0} % (u{type}){1})",
}
_GUARDED_DIVISION = f"{{1}} == -1 ? {_WRAPPED_NEGATION} : {{0}} / ({{1}} == 0 || {{1}} == -1 ? 1 : {{1}})"
_SATURATION = "({0} == INT_MIN && {1} == INT_MIN) ? INT_MAX : "


def stored_type(dtype: DType, device: Device) -> str:
    """The type of an element in memory. A device without float64 holds its bits in a long."""
    return "long" if dtype is FLOAT64 and not device.has_float64 else _TYPE_NAMES[dtype]


def value_type(dtype: DType, device: Device) -> str:
    return "int" if dtype is BOOL else stored_type(dtype, device)


def literal(number: float, dtype: DType, device: Device) -> str:
    if not dtype.is_float:
        suffix = "L" if dtype is INT64 else ""
        if dtype is not BOOL and number == dtype.limits[0]:
            return f"({int(number) + 1}{suffix} - 1)"
        return f"({int(number)}{suffix})" if number < 0 else f"{int(number)}{suffix}"
    name = stored_type(dtype, device)
    if math.isfinite(number) and name != "long":
        suffix = "f" if dtype is FLOAT32 else ""
        return f"({float(number).hex()}{suffix})"
    integer = INT32 if dtype is FLOAT32 else INT64
    bits = np.array(number, dtype.numpy).view(integer.numpy).item()
    return f"as_{name}({literal(bits, integer, device)})"


def operation_text(part: Expr, operands: list[str], device: Device) -> str:
    """The text of an arithmetic node, given the names of its operands."""
    return _template(part, device).format(*operands, type=value_type(part.dtype, device))


def _template(part: Expr, device: Device) -> str:
    first = part.args[0]
    if part.op is Op.CAST and first.dtype.is_float and not part.dtype.is_float:
        least = part.dtype.limits[0]
        low, high = (literal(float(end), first.dtype, device) for end in (least, -least))
        return f"{{0}} >= {low} && {{0}} < {high} ? ({{type}}){{0}} : {literal(least, part.dtype, device)}"
    if part.op is Op.MULTIPLY_ADD and device.has_fused_multiply_add:
        return "fma({0}, {1}, {2})"
    return _FLOATS[part.op] if part.dtype.is_float else _integer_template(part)


def _integer_template(part: Expr) -> str:
    """The plainest form of an integer operation that the operands' ranges allow."""
    op = part.op
    lows = [arg.bounds[0] for arg in part.args]
    if op in _WRAPPING and part.bounds == part.dtype.limits:
        return _WRAPPING[op]
    if op in _NEVER_NEGATIVE and lows[0] >= 0:
        return _NEVER_NEGATIVE[op]
    if op is Op.DIVIDE and lows[1] <= 0:
        return _GUARDED_DIVISION
    if op is Op.MULTIPLY_HIGH and max(lows) == INT32.limits[0]:
        return _SATURATION + _INTEGERS[op]
    return _INTEGERS[op]
