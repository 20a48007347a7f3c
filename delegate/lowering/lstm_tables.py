"""The logistic function and tanh of the integer LSTMs: gemmlowp's, in 16-bit fixed point, as tables.

Qn has n integer bits: the int16 `raw` stands for raw * 2 ** (n - 15). Results are Q0. Every step rounds to
16 bits, so these are not the top halves of the 32-bit functions.
"""

from __future__ import annotations

import math
from functools import cache

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.expression import Expr, Operand, clamp, equal, load, minimum, not_equal, select
from litekiln.kernels.ir.requantize import rounding_shift
from litekiln.lowering.lookup import Table, tabulate

GATE_BITS = 3  # gates are Q3 before their activation
ONE = 32767  # the nearest that Q0 has
_DOMAIN = DType.INT16.limits


def _multiply(left: Expr, right: Operand) -> Expr:
    """A Qm times a Qn is a Q(m + n)."""
    return minimum((left * right + (1 << 14)) >> 15, ONE)


def saturate(value: Expr) -> Expr:
    return clamp(value, *_DOMAIN)


def logistic(gate: Expr) -> Expr:
    return load(_logistic_table(), [gate - _DOMAIN[0]])


def tanh(value: Expr, integer_bits: int = GATE_BITS) -> Expr:
    return load(_tanh_table(integer_bits), [value - _DOMAIN[0]])


@cache
def _logistic_table() -> Table:
    def function(value: Expr) -> Expr:
        upper = saturate(_two_over_one_plus(_decay(abs(value), GATE_BITS)) << 1)
        return select(equal(value, 0), _raw(0.5), select(value > 0, upper, ONE - upper))

    return tabulate(_DOMAIN, DType.INT16, function, (0, ONE))


@cache
def _tanh_table(integer_bits: int) -> Table:
    def function(value: Expr) -> Expr:
        size = saturate((_two_over_one_plus(_decay(abs(value), integer_bits + 1)) - _raw(1, 2)) << 2)
        return select(equal(value, 0), 0, select(value > 0, size, -size))

    return tabulate(_DOMAIN, DType.INT16, function, (-ONE, ONE))


def _raw(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 15 - integer_bits))


def _decay(value: Expr, integer_bits: int) -> Expr:
    """exp(-value) for a positive value: a series within one quarter, and a factor for each higher bit."""
    quarter = _raw(0.25, integer_bits)
    quarters = (value - 1) // quarter
    offset = ((quarters * quarter - value) << integer_bits) + _raw(1 / 8)
    second = _multiply(offset, offset)
    tail = _multiply(rounding_shift(_multiply(second, second), 2) + _multiply(second, offset), _raw(1 / 3))
    centre = _raw(math.exp(-1 / 8))
    result = saturate(_multiply(offset + rounding_shift(tail + second, 1), centre) + centre)
    for bit in range(integer_bits + 2):
        factor = _raw(math.exp(-math.ldexp(0.25, bit)))
        result = select(not_equal(quarters & (1 << bit), 0), _multiply(result, factor), result)
    return result


def _two_over_one_plus(value: Expr) -> Expr:
    """2 / (1 + value), from a Q0 to a Q2, by Newton's method."""
    mean = (value + ONE + 1) >> 1
    result = _multiply(mean, _raw(-32 / 17, 2)) + _raw(48 / 17, 2)
    for _ in range(3):
        result = result + saturate(_multiply(result, _raw(1, 2) - _multiply(mean, result)) << 2)
    return result
