"""The operations of element expressions, each defined by its NumPy function.

Every back end gives these results to the bit, MULTIPLY_ADD aside. Integers wrap on overflow, and no
operation traps.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from litekiln.graph.tensor import Array, DType


class Op(str, Enum):
    CONSTANT = "constant"
    SIZE = "size"  # an Extent, which is known only at run time
    AXIS = "axis"  # a loop index of the primitive
    TOTAL = "total"  # the folded value, in an epilogue
    LOAD = "load"
    REQUANTIZE = "requantize"
    CHECK = "check"

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    MULTIPLY_ADD = "multiply_add"  # floats: a * b + c, rounded once or twice as the device prefers
    MULTIPLY_HIGH = "multiply_high"  # int32: (a * b + 2**30) >> 31, saturating
    DIVIDE = "divide"  # integers round toward zero; a zero divisor gives an arbitrary value
    FLOOR_DIVIDE = "floor_divide"  # integers, by a positive constant or size
    MODULO = "modulo"  # integers, by a positive constant or size; never negative
    REMAINDER = "remainder"  # floats: C's fmod
    MAXIMUM = "maximum"  # a > b ? a : b, so b wins if either is NaN
    MINIMUM = "minimum"  # a < b ? a : b
    NEGATE = "negate"
    ABSOLUTE = "absolute"
    SQUARE_ROOT = "square_root"
    FLOOR = "floor"
    CEILING = "ceiling"
    TRUNCATE = "truncate"
    ROUND_EVEN = "round_even"

    AND = "and"
    OR = "or"
    XOR = "xor"
    SHIFT_LEFT = "shift_left"  # by 0 to the width less one; any other count gives an arbitrary value
    SHIFT_RIGHT = "shift_right"  # arithmetic
    LEADING_ZEROS = "leading_zeros"  # int32; 32 for zero

    LESS = "less"
    LESS_EQUAL = "less_equal"
    EQUAL = "equal"
    NOT_EQUAL = "not_equal"
    SELECT = "select"

    CAST = "cast"  # a float truncates; NaN or out of range gives the least integer, as on x86
    BITCAST = "bitcast"


COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL})
COMMUTATIVE = frozenset({Op.ADD, Op.MULTIPLY, Op.AND, Op.OR, Op.XOR, Op.EQUAL, Op.NOT_EQUAL})

_WIDENED = {
    DType.INT4: DType.INT32,
    DType.INT8: DType.INT32,
    DType.UINT8: DType.INT32,
    DType.INT16: DType.INT32,
    DType.UINT16: DType.INT32,
    DType.UINT32: DType.INT64,
    DType.FLOAT16: DType.FLOAT32,
}


def arithmetic_type(stored: DType) -> DType:
    """The type in which an expression sees elements stored as `stored`."""
    return _WIDENED.get(stored, stored)


def _divide(left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    right = np.where(right == 0, np.ones_like(right), right)
    return (left - np.fmod(left, right)) // right


def _multiply_high(left: Array, right: Array) -> Any:
    return np.minimum((left.astype(np.int64) * right.astype(np.int64) + 2**30) >> 31, 2**31 - 1)


def _leading_zeros(value: Array) -> Any:
    return np.where(value < 0, 0, 32 - np.frexp(value.astype(np.float64))[1])


def _cast(value: Array, dtype: DType) -> Any:
    if value.dtype.kind != "f" or not dtype.is_integer:
        return value
    least = float(dtype.limits[0])
    return np.where((value >= least) & (value < -least), value, least)


_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.MULTIPLY_ADD: lambda a, b, c: a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64),
    Op.MULTIPLY_HIGH: _multiply_high,
    Op.DIVIDE: _divide,
    Op.FLOOR_DIVIDE: np.floor_divide,
    Op.MODULO: np.mod,
    Op.REMAINDER: np.fmod,
    Op.MAXIMUM: lambda a, b: np.where(a > b, a, b),
    Op.MINIMUM: lambda a, b: np.where(a < b, a, b),
    Op.NEGATE: np.negative,
    Op.ABSOLUTE: np.abs,
    Op.SQUARE_ROOT: np.sqrt,
    Op.FLOOR: np.floor,
    Op.CEILING: np.ceil,
    Op.TRUNCATE: np.trunc,
    Op.ROUND_EVEN: np.rint,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHIFT_LEFT: np.left_shift,
    Op.SHIFT_RIGHT: np.right_shift,
    Op.LEADING_ZEROS: _leading_zeros,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.NOT_EQUAL: np.not_equal,
    Op.SELECT: np.where,
}


def compute(op: Op, dtype: DType, *operands: Array) -> Array:
    """Apply an arithmetic operation whose result has type `dtype`."""
    with np.errstate(all="ignore"):
        if op is Op.BITCAST:
            return np.array(operands[0]).view(dtype.numpy)
        result = _cast(operands[0], dtype) if op is Op.CAST else _FUNCTIONS[op](*operands)
        return np.asarray(result).astype(dtype.numpy, copy=False)
