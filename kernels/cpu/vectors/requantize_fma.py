"""Proves that one fused multiply-add gives exactly a requantization's results.

An accumulator that starts near 0x4B000000 *is* a float between 2**23 and 2**24, so it needs no
conversion. Multiplied, and added to a whole number near -1.5 * 2**23, it is rounded to a whole
number whose low bits are the result. Both that and the reference are monotonic, so they are equal
if they agree on each side of every *threshold*, a value at which the result goes up by one. The
thresholds confine the line's offset to an interval, and the freedom in the start and in the addend
nearly always reaches into it.

The result is a negative float because its high half then saturates to zero when x86 packs it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.ir.requantize import Requantization, Rounding

_UNIT_SPACING = 2**23  # floats from here to twice this are the whole numbers
_UNIT_SPACING_BITS = 0x4B000000
_MAGIC = 3 << 22
MAGIC_BITS = int(np.float32(-_MAGIC).view(np.int32))  # the bits that stand for a result of zero
LARGEST_RESULT = 2**22 - 1
_FACTORS = range(1, 32, 2)
_CHANNELS_AT_ONCE = 512  # bounds the temporaries
_ADDENDS_TRIED = (range(16), range(16, 64), range(64, 256), range(256, 1024))  # most channels need few
_FAILED = 2**31  # as a reach


@dataclass
class Fit:
    """For each channel, with wrapping int32 arithmetic:

        x = (value + start) * factor
        if x < zero_crossing: x += negative_shift; addend = negative_addend
        result = bits(fma(float_with_bits(x), slope, addend)) - MAGIC_BITS, then clamped

    An odd factor rounds the slope differently, which is a fresh chance. A factor of 0 marks failure.
    """

    start: Array
    factor: Array
    slope: Array
    addend: Array
    zero_crossing: Array
    negative_shift: Array
    negative_addend: Array
    reach: Array  # the greatest magnitude of a result before the clamp
    is_constant: Array
    is_two_sided: bool

    @staticmethod
    def failed(count: int, is_two_sided: bool) -> Fit:
        """A fit of `count` channels, none of which has been found yet."""
        start, factor, crossing, shift, reach = np.zeros((5, count), np.int64)
        slope, addend, negative_addend = np.zeros((3, count), np.float32)
        is_constant = np.zeros(count, bool)
        return Fit(
            start, factor, slope, addend, crossing, shift, negative_addend, reach, is_constant, is_two_sided
        )


class _Side(NamedTuple):
    """For some channels, the values that one line must serve."""

    low: int  # the result below the first threshold
    thresholds: Array  # [channel, k]: the least value whose result is at least low + 1 + k
    least: Array
    greatest: Array

    def of_channels(self, chosen: Array) -> _Side:
        if chosen.all():
            return self
        return _Side(self.low, self.thresholds[chosen], self.least[chosen], self.greatest[chosen])


class _Line(NamedTuple):
    """For some channels, the line through x = value * factor + origin."""

    origin: Array
    addend: Array
    reach: Array  # above LARGEST_RESULT where there is no such line


def can_fit(requantization: Requantization) -> bool:
    is_narrow = 0 < requantization.high - requantization.low < 256 and abs(requantization.low) < 2**14
    return is_narrow and requantization.rounding is not Rounding.WIDE


def fit(requantization: Requantization, least: Array, greatest: Array) -> Fit:
    """Search each channel, whose values are known to lie between `least` and `greatest`."""
    count, zero = len(least), requantization.zero_point
    # Negative values round with another offset, so they need a line of their own.
    has_negatives = requantization.low < zero and bool(least.min() < 0)
    result = Fit.failed(count, has_negatives and requantization.rounding is Rounding.DOUBLE)
    mantissas, exponents, multipliers = (
        np.broadcast_to(part, count)
        for part in (requantization.mantissas, requantization.exponents, requantization.multipliers)
    )
    cannot_overflow = np.maximum(-least, greatest) * np.maximum(2 * multipliers, 1) < 2**31
    candidates = np.flatnonzero((multipliers > 2.0**-30) & (multipliers < 2**7) & cannot_overflow)
    for first in range(0, len(candidates), _CHANNELS_AT_ONCE):
        channels = candidates[first : first + _CHANNELS_AT_ONCE]
        thresholds = _thresholds(requantization, mantissas[channels, None], exponents[channels, None])
        whole = _Side(requantization.low, thresholds, least[channels], greatest[channels])
        _fit_constants(result, channels, whole)
        sides = _split_at_zero(whole, zero) if result.is_two_sided else [whole]
        magnitudes = np.maximum(-whole.least, whole.greatest)
        for factor in _FACTORS:
            is_left = (result.factor[channels] == 0) & (magnitudes * factor < 2**28)
            if not is_left.any():
                break
            left = channels[is_left]
            _try_factor(
                result, left, factor, multipliers[left], [side.of_channels(is_left) for side in sides]
            )
    return result


def _thresholds(requantization: Requantization, mantissas: Array, exponents: Array) -> Array:
    """[channel, k]: the least value whose result is at least low + 1 + k."""
    results = np.arange(requantization.low + 1, requantization.high + 1) - requantization.zero_point
    if requantization.rounding is Rounding.FLOAT64:
        estimate = np.ceil((results - 0.5) / mantissas)

        def reaches(values: Array) -> Array:
            products = values * mantissas
            return np.where(results > 0, products >= results - 0.5, products > results - 0.5)

        return np.asarray(estimate + ~reaches(estimate) - reaches(estimate - 1)).astype(np.int64)
    # Undo the rounding shift, once for each of the few exponents, and then the rounding multiplication.
    distinct, positions = np.unique(exponents.ravel(), return_inverse=True)
    right = np.maximum(-distinct, 0)[:, None]
    products = (results << right) - (1 << right >> 1) + ((results <= 0) & (right > 0))
    thresholds = ((products.clip(-(2**31), 2**31) << 31) - 2**30 - 1)[positions]
    thresholds //= mantissas << np.maximum(exponents, 0)
    thresholds += 1  # with the 1 taken off above, the division has rounded up
    return np.asarray(thresholds)


def _fit_constants(result: Fit, channels: Array, whole: _Side) -> None:
    """Give a line with no slope to each channel whose values all have one result."""
    first, last = (
        whole.low + (whole.thresholds <= end[:, None]).sum(1, dtype=np.int32)
        for end in (whole.least, whole.greatest)
    )
    result.is_constant[channels] = result.factor[channels] = first == last
    result.start[channels] = _UNIT_SPACING_BITS - whole.least
    result.addend[channels] = result.negative_addend[channels] = -(_MAGIC + first)
    result.reach[channels] = abs(first)


def _split_at_zero(whole: _Side, zero_point: int) -> list[_Side]:
    """The positive side and the negative. They overlap by one threshold, as nothing clamps them there."""
    low, thresholds, least, greatest = whole
    meeting = min(zero_point - low, thresholds.shape[1])
    return [
        _Side(low + meeting - 1, thresholds[:, meeting - 1 :], np.maximum(least, 0), np.maximum(greatest, 0)),
        _Side(low, thresholds[:, : meeting + 1], np.minimum(least, -1), np.minimum(greatest, -1)),
    ]


def _try_factor(result: Fit, channels: Array, factor: int, multipliers: Array, sides: list[_Side]) -> None:
    slope = (multipliers / factor).astype(np.float32)
    lines = [_fit_line(slope.astype(np.float64), factor, side) for side in sides]
    positive, negative = lines[0], lines[-1]
    reach = np.maximum(positive.reach, negative.reach)
    is_found = reach <= LARGEST_RESULT

    def store(field: Array, values: Array | int) -> None:
        field[channels] = np.where(is_found, values, 0)

    store(result.start, positive.origin.astype(np.uint32) * np.uint32(pow(factor, -1, 2**32)))
    store(result.factor, factor)
    store(result.slope, -slope)
    store(result.addend, positive.addend)
    store(result.zero_crossing, positive.origin)
    store(result.negative_shift, negative.origin - positive.origin)
    store(result.negative_addend, negative.addend)
    store(result.reach, reach)


def _fit_line(slope: Array, factor: int, side: _Side) -> _Line:
    """No product here has more than 48 significant bits, so float64 holds each exactly."""
    _, thresholds, least, greatest = side
    base, top = (
        np.minimum(np.maximum(end, least), greatest) for end in (thresholds[:, 0] - 1, thresholds[:, -1])
    )
    floor, roof = _offset_interval(slope * factor, base, side)
    room = 2 * _UNIT_SPACING - (top - base) * factor
    whole, at_base = _search_offset(slope, floor, roof, room)
    origin = at_base.astype(np.int64) - _UNIT_SPACING + _UNIT_SPACING_BITS - base * factor
    with np.errstate(all="ignore"):
        lowest, highest = (
            (origin + end * factor).astype(np.int32).view(np.float32) * slope - whole
            for end in (least, greatest)
        )
        reach = np.maximum(np.fmin(np.maximum(-lowest, highest) + 1, _FAILED), 0)
    is_found = (at_base > 0) & (np.abs(_MAGIC - whole) < 2 * _UNIT_SPACING)
    return _Line(origin, whole - _MAGIC, np.where(is_found, reach, _FAILED).astype(np.int64))


def _offset_interval(gain: Array, base: Array, side: _Side) -> tuple[Array, Array]:
    """The open interval of offsets at which gain * (value - base) + offset rounds to the right results."""
    low, thresholds, least, greatest = side
    halves = np.arange(low + 0.5, low + thresholds.shape[1])
    # The offset must be above each of these, and below it for the value before the threshold.
    offsets = np.subtract(base[:, None], thresholds, dtype=np.float64)
    offsets *= gain[:, None]
    offsets += halves
    is_passed, is_reached = thresholds <= least[:, None], thresholds <= greatest[:, None]
    is_inside = is_reached & ~is_passed
    first_inside, first_beyond = is_passed.sum(1, dtype=np.int16), is_reached.sum(1, dtype=np.int16)
    floor = offsets.max(1, where=is_inside, initial=-np.inf)
    roof = offsets.min(1, where=is_inside, initial=np.inf) + gain
    # A threshold out of reach constrains the offset from one side only, and the nearest does so most.
    at_least = low + first_inside - 0.5 - gain * (least - base)
    at_greatest = low + first_beyond + 0.5 - gain * (greatest - base)
    floor = np.where(first_inside > 0, np.maximum(floor, at_least), floor)
    roof = np.where(first_beyond < len(halves), np.minimum(roof, at_greatest), roof)
    return np.where(np.isinf(floor), roof - 2, floor), roof


def _search_offset(slope: Array, floor: Array, roof: Array, room: Array) -> tuple[Array, Array]:
    """Whole numbers (w, z) with floor < z * slope - w < roof and 2**23 <= z < room. Failure leaves z at 0."""
    whole, at_base = np.zeros((2, len(slope)))
    first = np.floor(slope * _UNIT_SPACING - floor)
    left = np.flatnonzero((floor < roof) & (room > _UNIT_SPACING))
    for numbers in _ADDENDS_TRIED:
        # Further addends only need a larger z, so a channel that has run out of room is done.
        left = left[floor[left] + first[left] + numbers.start < (room[left] + 1) * slope[left]]
        if not len(left):
            break
        gain, low, high = slope[left, None], floor[left, None], roof[left, None]
        tried = first[left, None] + np.arange(numbers.start, numbers.stop, dtype=np.float64)
        position = np.maximum(np.floor((low + tried) / gain) + 1, _UNIT_SPACING)
        offset = position * gain - tried
        is_good = (offset > low) & (offset < high) & (position < room[left, None])
        is_found = is_good.any(1)
        best = is_found, is_good[is_found].argmax(1)
        whole[left[is_found]], at_base[left[is_found]] = tried[best], position[best]
        left = left[~is_found]
    return whole, at_base
