"""Proves that one fused multiply-add gives exactly a requantization's results.

An accumulator that starts near 0x4B000000 *is* a float between 2**23 and 2**24, so it needs no
conversion. Multiplied, and added to a whole number near -1.5 * 2**23, it is rounded to a whole
number whose low bits are the result. Both that and the reference are monotonic, so they are equal
if they agree on each side of every step of the output. Those steps confine the line's offset to an
interval, and the freedom in the start and in the addend nearly always reaches into it.

The result is a negative float because its high half then saturates to zero when x86 packs it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.ir.requantize import Requantization, Rounding

_UNIT_SPACING = 2**23  # floats from here to twice this are the whole numbers
_UNIT_SPACING_BITS = 0x4B000000
_MAGIC = 3 << 22
MAGIC_BITS = int(np.float32(-_MAGIC).view(np.int32))  # the bits that stand for a result of zero
LARGEST_RESULT = 2**22 - 1
_FACTORS = range(1, 32, 2)
_CHANNELS_AT_ONCE = 256  # keeps the temporaries in the cache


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


def can_fit(requantization: Requantization) -> bool:
    is_narrow = 0 < requantization.high - requantization.low < 256 and abs(requantization.low) < 2**14
    return is_narrow and requantization.rounding is not Rounding.WIDE


def fit(requantization: Requantization, least: Array, greatest: Array) -> Fit:
    """Search each channel, whose values are known to lie between `least` and `greatest`."""
    count, zero = len(least), requantization.zero_point
    rows = np.zeros((9, count), np.int64)
    # Negative values round with another offset, so they need a line of their own.
    is_two_sided = (
        requantization.low < zero and requantization.rounding is Rounding.DOUBLE and least.min() < 0
    )
    mantissas, exponents = (
        np.broadcast_to(part, count) for part in (requantization.mantissas, requantization.exponents)
    )
    multipliers = np.broadcast_to(requantization.multipliers, count)
    usable = (
        (multipliers > 2.0**-30)
        & (multipliers < 2**7)
        & (np.maximum(-least, greatest) * np.maximum(2 * multipliers, 1) < 2**31)
    )
    candidates = np.flatnonzero(usable)
    for first in range(0, len(candidates), _CHANNELS_AT_ONCE):
        some = candidates[first : first + _CHANNELS_AT_ONCE]
        steps = _steps(requantization, mantissas[some, None], exponents[some, None])
        rows[:, some] = _fit_channels(
            requantization, steps, multipliers[some], least[some], greatest[some], is_two_sided
        )
    start, factor, crossing, shift, reach, is_constant = rows[[0, 1, 4, 5, 7, 8]]
    slope, addend, negative_addend = rows[[2, 3, 6]].astype(np.int32).view(np.float32)
    return Fit(
        start,
        factor,
        slope,
        addend,
        crossing,
        shift,
        negative_addend,
        reach,
        is_constant > 0,
        bool(is_two_sided),
    )


def _steps(requantization: Requantization, mantissas: Array, exponents: Array) -> Array:
    """[channel, k]: the least value whose result is at least low + 1 + k."""
    results = np.arange(requantization.low + 1, requantization.high + 1) - requantization.zero_point
    if requantization.rounding is Rounding.FLOAT64:
        estimate = np.ceil((results - 0.5) / mantissas)

        def reaches(values: Array) -> Array:
            products = values * mantissas
            return np.where(results > 0, products >= results - 0.5, products > results - 0.5)

        return np.asarray(estimate + ~reaches(estimate) - reaches(estimate - 1)).astype(np.int64)
    right, left = np.maximum(-exponents, 0), np.maximum(exponents, 0)
    product = ((results << right) - (1 << right >> 1) + ((results <= 0) & (right > 0))).clip(-(2**31), 2**31)
    return np.asarray(-((2**30 - (product << 31)) // (mantissas << left)))


def _fit_channels(
    requantization: Requantization,
    steps: Array,
    multipliers: Array,
    least: Array,
    greatest: Array,
    is_two_sided: bool,
) -> Array:
    low, zero = requantization.low, requantization.zero_point
    rows = np.zeros((9, len(least)), np.int64)
    first, last = (low + (steps <= end[:, None]).sum(1) for end in (least, greatest))
    addend = _bits(-(_MAGIC + first))
    rows[1], rows[3], rows[6], rows[7], rows[8] = first == last, addend, addend, abs(first), first == last
    rows[0] = _UNIT_SPACING_BITS - least
    sides = [(low, steps, least, greatest)]
    if is_two_sided:  # the sides overlap by one step, as nothing clamps them where they meet
        meeting = min(zero - low, steps.shape[1])
        sides = [
            (low + meeting - 1, steps[:, meeting - 1 :], least.clip(0), greatest.clip(0)),
            (low, steps[:, : meeting + 1], least.clip(max=-1), greatest.clip(max=-1)),
        ]
    for factor in _FACTORS:
        left = np.flatnonzero((rows[1] == 0) & (np.maximum(-least, greatest) * factor < 2**28))
        if len(left):
            slope = (multipliers[left] / factor).astype(np.float32).astype(np.float64)
            lines = [
                _fit_line(slope, factor, base, part[left], start[left], stop[left])
                for base, part, start, stop in sides
            ]
            (origin, addend, reach), (negative_origin, negative_addend, negative_reach) = lines[0], lines[-1]
            start = origin.astype(np.uint32) * np.uint32(pow(factor, -1, 2**32))
            found = (
                start,
                np.full(len(left), factor),
                _bits(-slope),
                addend,
                origin,
                negative_origin - origin,
                negative_addend,
                np.maximum(reach, negative_reach),
            )
            rows[:8, left] = np.stack(found) * (found[-1] <= LARGEST_RESULT)
    return rows


def _bits(values: Array) -> Array:
    return np.asarray(values, np.float32).view(np.int32)


def _fit_line(
    slope: Array, factor: int, low: int, steps: Array, least: Array, greatest: Array
) -> tuple[Array, Array, Array]:
    """(origin, the addend's bits, reach) with x = value * factor + origin. A reach too large marks failure.

    No product here has more than 48 significant bits, so float64 holds each exactly.
    """
    base, top = (np.clip(step, least, greatest) for step in (steps[:, 0] - 1, steps[:, -1]))
    halves, gain = np.arange(low + 0.5, low + steps.shape[1]), (slope * factor)[:, None]
    relative = (steps - base[:, None]).astype(np.float64)
    bottom, ceiling = (least - base)[:, None], (greatest - base)[:, None]
    # A step out of reach constrains the offset from one side only.
    floor = (halves - gain * np.maximum(relative, bottom)).max(1, where=relative <= ceiling, initial=-np.inf)
    roof = (halves - gain * np.minimum(relative - 1, ceiling)).min(1, where=relative > bottom, initial=np.inf)
    floor = np.where(np.isinf(floor), roof - 2, floor)
    room = 2 * _UNIT_SPACING - (top - base) * factor
    whole, at_base = _search_offset(slope, floor, roof, room)
    origin = at_base.astype(np.int64) - _UNIT_SPACING + _UNIT_SPACING_BITS - base * factor
    with np.errstate(all="ignore"):
        ends = [
            (origin + end * factor).astype(np.int32).view(np.float32) * slope - whole
            for end in (least, greatest)
        ]
        reach = np.nan_to_num(np.maximum(-ends[0], ends[1]) + 1, nan=np.inf).clip(0, 2**31)
    is_found = (at_base > 0) & (np.abs(_MAGIC - whole) < 2 * _UNIT_SPACING)
    return origin, _bits(whole - _MAGIC), np.where(is_found, reach, 2**31).astype(np.int64)


def _search_offset(slope: Array, floor: Array, roof: Array, room: Array) -> tuple[Array, Array]:
    """Whole numbers (w, z) with floor < z * slope - w < roof and 2**23 <= z < room. Failure leaves z at 0."""
    whole, at_base = np.zeros((2, len(slope)))
    left = np.flatnonzero((floor < roof) & (room > _UNIT_SPACING))
    for first, stop in ((0, 16), (16, 128), (128, 1024)):
        gain, low, high = slope[left, None], floor[left, None], roof[left, None]
        tried = np.floor(gain * _UNIT_SPACING - low) + np.arange(first, stop)
        position = np.maximum(np.floor((low + tried) / gain) + 1, _UNIT_SPACING)
        offset = position * gain - tried
        is_good = (offset > low) & (offset < high) & (position < room[left, None])
        best = np.arange(len(left)), is_good.argmax(1)
        whole[left], at_base[left] = tried[best] * is_good[best], position[best] * is_good[best]
        left = left[~is_good[best]]
    return whole, at_base
