"""Interval arithmetic: the range of an integer operation, given the ranges of its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.operations import Op

Bounds = tuple[int, int]  # both ends are included
_UNKNOWN = (-(2**64), 2**64)
_EITHER = (0, 1)


def _hull(values: Iterable[int]) -> Bounds:
    ordered = sorted(values)
    return ordered[0], ordered[-1]


def _corners(function: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda left, right: _hull(function(a, b) for a in left for b in right)


def _shift(function: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds]:
    corners = _corners(function)
    return lambda value, count: corners(value, count) if count[0] >= 0 and count[1] < 64 else _UNKNOWN


def _divide(left: Bounds, right: Bounds) -> Bounds:
    if right[0] <= 0:
        return _UNKNOWN
    return _hull(a // b if a >= 0 else ceil_divide(a, b) for a in left for b in right)


def _and(left: Bounds, right: Bounds) -> Bounds:
    ceilings = [high for low, high in (left, right) if low >= 0]
    return (0, min(ceilings)) if ceilings else _UNKNOWN


def _any_bits(left: Bounds, right: Bounds) -> Bounds:
    if min(left[0], right[0]) < 0:
        return _UNKNOWN
    return 0, (1 << max(left[1], right[1]).bit_length()) - 1


def _verdict(always: bool, never: bool) -> Bounds:
    return (1, 1) if always else (0, 0) if never else _EITHER


def _disjoint(left: Bounds, right: Bounds) -> bool:
    return left[1] < right[0] or right[1] < left[0]


_RULES: dict[Op, Callable[..., Bounds]] = {
    Op.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    Op.SUBTRACT: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    Op.MULTIPLY: _corners(lambda a, b: a * b),
    Op.MULTIPLY_HIGH: _corners(lambda a, b: min((a * b + 2**30) >> 31, 2**31 - 1)),
    Op.DIVIDE: _divide,
    Op.FLOOR_DIVIDE: _corners(lambda a, b: a // max(b, 1)),
    Op.MODULO: lambda a, b: (0, b[1] - 1),
    Op.MAXIMUM: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    Op.MINIMUM: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    Op.NEGATE: lambda a: (-a[1], -a[0]),
    Op.ABSOLUTE: lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    Op.AND: _and,
    Op.OR: _any_bits,
    Op.XOR: _any_bits,
    Op.SHIFT_LEFT: _shift(lambda a, b: a << b),
    Op.SHIFT_RIGHT: _shift(lambda a, b: a >> b),
    Op.LEADING_ZEROS: lambda a: (0, 32),
    Op.LESS: lambda a, b: _verdict(a[1] < b[0], a[0] >= b[1]),
    Op.LESS_EQUAL: lambda a, b: _verdict(a[1] <= b[0], a[0] > b[1]),
    Op.EQUAL: lambda a, b: _verdict(False, _disjoint(a, b)),
    Op.NOT_EQUAL: lambda a, b: _verdict(_disjoint(a, b), False),
    Op.SELECT: lambda _, a, b: _hull(a + b),
    Op.CAST: lambda a: a,
}


def operation_bounds(op: Op, dtype: DType, operands: list[Bounds]) -> Bounds:
    rule = _RULES.get(op)
    return within_type(rule(*operands) if rule else _UNKNOWN, dtype)


def within_type(bounds: Bounds, dtype: DType) -> Bounds:
    """`bounds`, or the whole type if a value may wrap around."""
    least, greatest = dtype.limits
    return bounds if least <= bounds[0] and bounds[1] <= greatest else (least, greatest)
