"""Turning an expression of sizes back into an Extent, where one has exactly its value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from litekiln.graph.extents import at_most, maximum, minimum
from litekiln.kernels.ir.expression import BOOL, Expr, is_number
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import walk

_LARGEST_NUMERATOR = 2**23  # up to this, float32 holds a binary fraction, and rounds no other to a whole
_LARGEST_DENOMINATOR = 2**10  # with more, the guard on the numerator would leave few sizes


class _Ratio(NamedTuple):
    """A value. Only a float has a denominator other than 1, and that is a plain, positive int."""

    numerator: int
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it without rounding."""
        return self.denominator.bit_count() == 1


def _is_positive(value: int) -> int:
    """1 or 0, with no guard."""
    return minimum(maximum(value, 0), 1)


_COMPARISONS: dict[Op, Callable[[int, int], int]] = {
    Op.LESS: lambda left, right: _is_positive(right - left),
    Op.LESS_EQUAL: lambda left, right: 1 - _is_positive(left - right),
    Op.EQUAL: lambda left, right: 1 - _is_positive(abs(left - right)),
    Op.NOT_EQUAL: lambda left, right: _is_positive(abs(left - right)),
}
_LOGIC: dict[Op, Callable[[int, int], int]] = {
    Op.AND: minimum,
    Op.OR: maximum,
    Op.XOR: _COMPARISONS[Op.NOT_EQUAL],
}
# These give the same whether their operands or their result is divided by a denominator.
_SCALABLE: dict[Op, Callable[..., int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.NEGATE: operator.neg,
    Op.ABSOLUTE: abs,
    Op.MINIMUM: minimum,
    Op.MAXIMUM: maximum,
}


def extent_of(root: Expr) -> int | None:
    """None if it is not a whole number, or takes arithmetic that Extents lack."""
    values: dict[Expr, _Ratio] = {}
    for part in walk(root):
        value = _value(part, [values[arg] for arg in part.args])
        if value is None or (part.dtype.is_float and not part.is_constant and not _fits_float(value)):
            return None
        values[part] = value
    return values[root].numerator if values[root].denominator == 1 else None


def _fits_float(value: _Ratio) -> bool:
    """It leaves a guard, which only huge sizes fail."""
    is_coarse = value.denominator <= _LARGEST_DENOMINATOR
    return is_coarse and -_LARGEST_NUMERATOR <= value.numerator <= _LARGEST_NUMERATOR


def _value(part: Expr, args: list[_Ratio]) -> _Ratio | None:
    if is_number(part):
        if not part.dtype.is_float:
            return _Ratio(part.detail)
        return _Ratio(*part.detail.as_integer_ratio()) if math.isfinite(part.detail) else None
    if part.op in (Op.FLOOR, Op.CEILING, Op.TRUNCATE, Op.CAST):
        return _rounded(part, args[0])
    # A rounded quotient lies between the same whole numbers as the true one, but is good for nothing else.
    is_against_whole = (
        part.op in (*_COMPARISONS, Op.MINIMUM, Op.MAXIMUM) and min(arg.denominator for arg in args) == 1
    )
    if not (is_against_whole or all(arg.is_exact for arg in args)):
        return None
    if part.op is Op.MULTIPLY:
        return _Ratio(args[0].numerator * args[1].numerator, args[0].denominator * args[1].denominator)
    if part.op in (Op.DIVIDE, Op.FLOOR_DIVIDE, Op.MODULO):
        return _divided(part, *args)
    return _on_common_denominator(part, args)


def _on_common_denominator(part: Expr, args: list[_Ratio]) -> _Ratio | None:
    common = math.lcm(*(arg.denominator for arg in args))
    numerators = [arg.numerator * (common // arg.denominator) for arg in args]
    if part.op in _SCALABLE:
        return _Ratio(_SCALABLE[part.op](*numerators), common)
    if part.op is Op.SELECT:
        _, if_true, if_false = numerators
        return _Ratio(if_false + args[0].numerator * (if_true - if_false), common)
    predicate = (_COMPARISONS | _LOGIC).get(part.op)
    return _Ratio(predicate(*numerators)) if predicate and part.dtype is BOOL else None


def _rounded(part: Expr, value: _Ratio) -> _Ratio | None:
    numerator, denominator = value
    if denominator == 1 or (part.op is Op.CAST and part.dtype.is_float):
        return value
    if part.op is Op.CEILING:
        return _Ratio((numerator + denominator - 1) // denominator)
    return _Ratio(numerator // denominator if part.op is Op.FLOOR else _towards_zero(numerator, denominator))


def _towards_zero(dividend: int, divisor: int) -> int:
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor


def _divided(part: Expr, left: _Ratio, right: _Ratio) -> _Ratio | None:
    if not at_most(1, right.numerator):
        return None
    if part.dtype.is_float:
        is_by_constant = part.args[1].is_constant
        quotient = _Ratio(left.numerator * right.denominator, left.denominator * right.numerator)
        return quotient if is_by_constant else None
    if part.op is Op.MODULO:
        return _Ratio(left.numerator % right.numerator)
    divide = operator.floordiv if part.op is Op.FLOOR_DIVIDE else _towards_zero
    return _Ratio(divide(left.numerator, right.numerator))
