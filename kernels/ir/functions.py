"""Elementary functions of float32 expressions, without branches or float64.

They are within about three units in the last place whether or not the device fuses a multiply-add,
and treat NaN, infinities and zeros as C does. The polynomials are minimax fits, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    INT64,
    Expr,
    apply,
    bitcast,
    cast,
    clamp,
    equal,
    load,
    maximum,
    minimum,
    multiply_add,
    not_equal,
    select,
)
from litekiln.kernels.ir.operations import Op

_SIGN_BIT = -(2**31)
_ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the low bits
_ROOT_HALF_BITS = 0x3F3504F3  # sqrt(1 / 2) as a float32
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 22713 / 2**15  # short enough that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP = (1.0, 0.999999702, 0.499991417, 0.166676462, 0.0418991633, 0.00829008687)
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)
_EXPM1_OVER_X = (1.0, 0.49999997, 0.16666542, 0.0416672044, 0.00836669188, 0.00138824887)
_LOG1P_TAIL = (
    *(-0.499999911, 0.333339512, -0.250017554, 0.199620709),
    *(-0.16570507, 0.149179801, -0.143075377, 0.0873484388),
)
_TWICE_ATANH_TAIL = (0.666667759, 0.399774432, 0.29874602)
_SINE_TAIL = (-0.166666597, 0.00833306462, -0.000198095047, 2.60555089e-06)
_ATAN_TAIL = (
    *(-0.333331525, 0.199937731, -0.142110541, 0.106660008),
    *(-0.0755220503, 0.0432117507, -0.0163678564, 0.00292067323),
)
_LOG2_NORMAL_TAIL = (
    *(-1.0, -1.15110731, -0.459182709, -0.0525939129, 0.00723239779),
    *(-0.000285877642, -0.000117266318, 2.35704338e-05, -1.42909028e-06),
)

# Pi in parts whose products with the half turns of a moderate angle are exact, but for the last.
_MODERATE_ANGLE = 4096.0
_PI_PARTS = (3216 / 2**10, 4059 / 2**22, math.pi - 3216 / 2**10 - 4059 / 2**22)
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2**192 / (2 pi)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = multiply_add(result, x, coefficient)
    return result


def _bits(x: Expr) -> Expr:
    return bitcast(x, INT32)


def flip_sign(x: Expr, bits: Expr) -> Expr:
    """`x`, negated where the int32 `bits` is negative."""
    return bitcast(_bits(x) ^ (bits & _SIGN_BIT), FLOAT32)


def _leading_half(x: Expr) -> Expr:
    """The first 12 bits of the significand, so that the product of two such is exact."""
    return bitcast(_bits(x) & -4096, FLOAT32)


def square_root(x: Expr) -> Expr:
    return apply(Op.SQUARE_ROOT, x)


def _nearest_power(x: Expr, rate: float, bias: int) -> tuple[Expr, Expr]:
    """n = round(x * rate) as a float, and an int32 whose low bits hold n + bias."""
    rounded = multiply_add(x, rate, _ROUNDER + bias)
    return rounded - (_ROUNDER + bias), _bits(rounded)


def _power_of_two(biased: Expr) -> Expr:
    return bitcast(biased << 23, FLOAT32)


def _less_logs_of_two(x: Expr, count: Expr, sign: int = 1) -> Expr:
    return multiply_add(count, -sign * _LN2_LOW, multiply_add(count, -sign * _LN2_HIGH, x))


def exp(x: Expr, correction: Expr | None = None) -> Expr:
    """e ** (x + correction), where the correction is small."""
    x = clamp(x, -104.5, 89.0)
    count, biased = _nearest_power(x if correction is None else x + correction, _LOG2_E, 254)
    rest = _less_logs_of_two(x, count)
    # In two factors, the power of two reaches both denormal and infinite results.
    first = (biased << 22) & 0x7F800000
    second = (biased << 23) - first
    near_one = _polynomial(rest if correction is None else rest + correction, _EXP)
    return near_one * bitcast(first, FLOAT32) * bitcast(second, FLOAT32)


def exp_of_negative(x: Expr) -> Expr:
    """A cheaper `exp` for x <= 0, which gives zero in place of most denormals."""
    x = maximum(-88.0, x)
    count, biased = _nearest_power(x, _LOG2_E, 127)
    return _polynomial(_less_logs_of_two(x, count), _EXP) * _power_of_two(biased)


def _expm1(x: Expr) -> Expr:
    """e ** x - 1 for moderate x. It loses accuracy as x grows, which neither caller is sensitive to."""
    count, biased = _nearest_power(x, _LOG2_E, 127)
    rest = multiply_add(count, -math.log(2), x)
    scale = _power_of_two(biased)
    return multiply_add(rest * _polynomial(rest, _EXPM1_OVER_X), scale, -(1.0 - scale))  # keeps -0


def expm1_of_negative(x: Expr) -> Expr:
    return _expm1(maximum(-18.0, x))


def tanh(x: Expr) -> Expr:
    x = clamp(x, -9.5, 9.5)
    grown = _expm1(x + x)
    return grown / (grown + 2.0)


def logistic(x: Expr) -> Expr:
    """1 / (1 + e ** -x), scaled above and below by 2 ** -32 so that denormal results survive."""
    x = clamp(x, -105.0, 20.0)
    count, biased = _nearest_power(x, -_LOG2_E, 127 - 32)
    mirrored = [coefficient * (-1) ** degree for degree, coefficient in enumerate(_EXP)]
    near_one = _polynomial(_less_logs_of_two(x, count, -1), mirrored)
    return 2.0**-32 / multiply_add(near_one, _power_of_two(biased), 2.0**-32)


def normal_distribution(x: Expr) -> Expr:
    """(1 + erf(x / sqrt(2))) / 2, to within 1e-7, as two to the power of a polynomial."""
    exponent = maximum(-127.0, _polynomial(abs(x), _LOG2_NORMAL_TAIL))
    rounded = exponent + (_ROUNDER + 127)
    rest = exponent - (rounded - (_ROUNDER + 127))
    tail = _polynomial(rest, _EXP2) * _power_of_two(_bits(rounded))
    return select(x < 0, tail, 1.0 - tail)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """A positive x as significand * 2 ** exponent, with the significand within a factor sqrt(2) of one."""
    is_denormal = x < 2.0**-126
    bits = _bits(select(is_denormal, x * 2.0**23, x))
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    significand = bitcast(bits - (exponent << 23), FLOAT32)
    return significand, cast(select(is_denormal, exponent - 23, exponent), FLOAT32)


def _with_log_limits(x: Expr, usual: Expr) -> Expr:
    return select(x <= 0, select(x < 0, math.nan, -math.inf), select(x < math.inf, usual, x))


def log(x: Expr) -> Expr:
    significand, exponent = _split_exponent(x)
    excess = significand - 1.0
    log1p = multiply_add(excess * excess, _polynomial(excess, _LOG1P_TAIL), excess)
    return _with_log_limits(x, multiply_add(exponent, math.log(2), log1p))


def _precise_log(x: Expr) -> tuple[Expr, Expr]:
    """The log of a positive x as a 12-bit part and the rest, from log(m) = 2 atanh((m - 1) / (m + 1))."""
    significand, exponent = _split_exponent(x)
    above = significand - 1.0
    below = significand + 1.0
    ratio = above / below
    ratio_high = _leading_half(ratio)
    below_high = _leading_half(below)
    below_low = significand - (below_high - 1.0)
    ratio_low = (above - ratio_high * below_high - ratio_high * below_low) / below
    square = ratio * ratio
    tail = multiply_add(ratio * square, _polynomial(square, _TWICE_ATANH_TAIL), ratio_low * 2.0)
    whole = exponent * _LN2_HIGH
    first = ratio_high * 2.0
    small = multiply_add(exponent, _LN2_LOW, tail)
    high = _leading_half(whole + first + small)
    return high, whole - high + first + small


def power(x: Expr, y: Expr) -> Expr:
    """C's pow. The product y * log|x| is kept in two parts, as exp magnifies its rounding error."""
    size = abs(x)
    log_high, log_low = _precise_log(size)
    y_high = _leading_half(y)
    rough = y * _with_log_limits(size, log_high + log_low)
    in_range = abs(rough) < 104.25
    low = multiply_add(y - y_high, log_high, y * log_low)
    result = exp(select(in_range, y_high * log_high, rough), select(in_range, low, 0.0))
    result = select(equal(size, 1.0) | equal(y, 0.0), 1.0, result)
    is_fraction = not_equal(apply(Op.TRUNCATE, y), y)
    is_odd = ~is_fraction & not_equal(apply(Op.TRUNCATE, y * 0.5), y * 0.5)
    result = select(is_odd, flip_sign(result, _bits(x)), result)
    return select(is_fraction & (x < 0) & (x > -math.inf), math.nan, result)


@cache
def _turns_table() -> Buffer:
    """For each exponent field, the fraction of a turn that a unit in the last place makes, in 64 bits."""
    fractions = [(_TURNS_PER_RADIAN >> (278 - field)) % 2**64 for field in range(256)]
    return Buffer.constant(np.array(fractions, np.uint64).view(np.int64))


def _reduce_large_angle(size: Expr, quarter_turns: int) -> Expr:
    """Payne and Hanek's reduction: whole turns drop out as the product wraps around."""
    bits = _bits(size)
    significand = cast((bits & 0x7FFFFF) | 0x800000, INT64)
    turns = significand * load(_turns_table(), [(bits >> 23) & 0xFF]) + (quarter_turns << 62)
    rest = cast(turns << 1, FLOAT32) * (math.pi / 2**64)
    is_odd = cast((turns + 2**62) >> 32, INT32)
    return flip_sign(rest, is_odd) + (size - size)  # NaN for infinity too


def _reduce_moderate_angle(size: Expr, quarter_turns: int) -> Expr:
    scaled = multiply_add(size, 1 / math.pi, 0.5) if quarter_turns else size * (1 / math.pi)
    rounded = scaled + _ROUNDER
    half_turns = rounded - _ROUNDER - 0.5 if quarter_turns else rounded - _ROUNDER
    for part in _PI_PARTS:
        size = multiply_add(half_turns, -part, size)
    return flip_sign(size, _bits(rounded) << 31)


def _sine(size: Expr, quarter_turns: int) -> Expr:
    """sin(size + quarter_turns * pi / 2), through the angle within a quarter turn that has the same sine."""
    large = _reduce_large_angle(size, quarter_turns)
    moderate = _reduce_moderate_angle(size, quarter_turns)
    angle = select(size > _MODERATE_ANGLE, large, moderate)
    square = angle * angle
    return multiply_add(angle * square, _polynomial(square, _SINE_TAIL), angle)


def sine(x: Expr) -> Expr:
    return flip_sign(_sine(abs(x), 0), _bits(x))


def cosine(x: Expr) -> Expr:
    return _sine(abs(x), 1)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    level = select(equal(run, 0.0), 0.0, 1.0)  # for 0 / 0 and infinity / infinity
    # If either is NaN, one of the two extrema is.
    slope = select(equal(rise, run), level, minimum(rise, run) / maximum(run, rise))
    square = slope * slope
    angle = multiply_add(slope * square, _polynomial(square, _ATAN_TAIL), slope)
    angle = select(rise > run, math.pi / 2 - angle, angle)
    return flip_sign(select(_bits(x) < 0, math.pi - angle, angle), _bits(y))
