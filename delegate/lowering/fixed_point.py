"""The fixed-point functions of the reference kernels, as int32 expressions that give the same bits.

Qn is a number with n integer bits: the int32 `raw` stands for raw * 2 ** (n - 31). A product of a Qm and
a Qn is a Q(m + n).
"""

from __future__ import annotations

import math

from litekiln.kernels.ir.expression import (
    INT32,
    Expr,
    Operand,
    apply,
    clamp,
    constant,
    equal,
    maximum,
    minimum,
    not_equal,
    select,
)
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.requantize import rounding_shift

_LEAST, _GREATEST = INT32.limits
SUM_BITS = 12  # sums of exponentials are Q12
_FOURTH_ROOT_OF_TWO = 2**0.25


def _raw(real: float, integer_bits: int = 0) -> int:
    return round(real * 2.0 ** (31 - integer_bits))


def multiply(left: Operand, right: Operand) -> Expr:
    return apply(Op.MULTIPLY_HIGH, left, right)


def leading_zeros(value: Expr) -> Expr:
    return apply(Op.LEADING_ZEROS, value)


def _saturating_shift(value: Expr, count: int) -> Expr:
    limit = _GREATEST >> count
    return select(value > limit, _GREATEST, select(value < -limit, _LEAST, value << count))


def _half_sum(value: Expr, positive: int) -> Expr:
    """(value + positive) / 2, rounded up, for a sum that is not negative but may overflow."""
    return ((value + positive + 1) >> 1) & _GREATEST


def scale_by(value: Expr, mantissa: Expr, exponent: Expr) -> Expr:
    """MultiplyByQuantizedMultiplier, for a multiplier that is only known at run time."""
    product = multiply(value << clamp(exponent, 0, 31), mantissa)
    return select(exponent < -31, 0, rounding_shift(product, clamp(-exponent, 0, 31)))


def exp_of_negative(value: Expr) -> Expr:
    """exp of a Q5 that is not positive, as a Q0.

    It takes a series about -1/8 for the last quarter, and a factor for each higher bit.
    """
    quarter = _raw(0.25, 5)
    last_quarter = (value & (quarter - 1)) - quarter
    x = (last_quarter << 5) + _raw(0.125)
    square = multiply(x, x)
    higher = rounding_shift(multiply(square, square), 2) + multiply(square, x)
    series = x + rounding_shift(multiply(higher, _raw(1 / 3)) + square, 1)
    result = multiply(series, _raw(math.exp(-0.125))) + _raw(math.exp(-0.125))
    for bit in range(7):
        is_set = not_equal((last_quarter - value) & (quarter << bit), 0)
        result = select(is_set, multiply(result, _raw(math.exp(-0.25 * 2**bit))), result)
    return select(equal(value, 0), _GREATEST, result)


def _one_over_one_plus(value: Expr) -> Expr:
    """1 / (1 + value), from a Q0 to a Q0, by three of Newton's steps in Q2."""
    half_divisor = _half_sum(value, _GREATEST)
    estimate = multiply(half_divisor, _raw(-32 / 17, 2)) + _raw(48 / 17, 2)
    for _ in range(3):
        error = _raw(1, 2) - multiply(half_divisor, estimate)
        estimate = estimate + (multiply(estimate, error) << 2)
    return _saturating_shift(estimate, 1)


def reciprocal(value: Expr) -> Expr:
    """The Q0 reciprocal of an unsigned value that has been scaled by a power of two into [1, 2)."""
    return _one_over_one_plus((value << leading_zeros(value)) & _GREATEST)


def inverse_square_root(value: Expr) -> tuple[Expr, Expr]:
    """GetInvSqrtQuantizedMultiplierExp: the mantissa and the exponent (at most 0) for `scale_by`."""
    pairs = (
        (leading_zeros(value) - 1) >> 1
    ) - 1  # of bits: shifting by them brings it into [2 ** 27, 2 ** 29)
    normal = select(pairs < 0, value >> 2, value << (maximum(pairs, 0) * 2))
    half = rounding_shift(normal >> 1, 1)
    estimate = constant(_raw(1, 3), INT32)
    for _ in range(5):
        cube = _saturating_shift(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = _saturating_shift(multiply(estimate, _raw(1.5, 3)) - multiply(half, cube), 3)
    mantissa = multiply(estimate, _raw(0.5**0.5)) << maximum(pairs - 11, 0)
    return select(value <= 1, _GREATEST, mantissa), select(value <= 1, 0, minimum(pairs - 11, 0))


def log_of_sum(value: Expr) -> Expr:
    """The logarithm of a Q12 that is at least one, as a Q5.

    It is a rational function of the significand, which is scaled in steps of sqrt(2).
    """
    root_half = _raw(0.5**0.5)
    quarter = _raw(0.25, 6)
    zeros = leading_zeros(value)
    scaled_zeros = leading_zeros(multiply(value, root_half))
    odd = _saturating_shift(multiply(value << (zeros - 1), root_half), 1)
    even = select(scaled_zeros > zeros, _GREATEST, value << (scaled_zeros - 1))
    significand = minimum(odd, even)
    octaves = maximum(((SUM_BITS - zeros) << 25) + quarter, ((SUM_BITS + 1 - scaled_zeros) << 25) - quarter)
    centre = _raw(1 / _FOURTH_ROOT_OF_TWO)
    mean = _half_sum(significand, centre)
    offset = (significand - centre) * 2
    square = multiply(offset, offset)
    cubic = multiply(multiply(offset, square), _raw(11 / 240 * _FOURTH_ROOT_OF_TWO))
    series = offset + multiply(square, _raw(_FOURTH_ROOT_OF_TWO / 20))
    series = series + _raw(2 / _FOURTH_ROOT_OF_TWO - _FOURTH_ROOT_OF_TWO)
    excess = multiply(mean, series) + multiply(offset, _raw(_FOURTH_ROOT_OF_TWO / 4))
    numerator = rounding_shift(multiply(offset, significand) + cubic, 6)
    fraction = multiply(numerator, _one_over_one_plus(excess))
    return _saturating_shift(multiply(octaves, _raw(math.log(2))) + fraction, 1)
