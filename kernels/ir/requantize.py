"""Scaling an integer by a real multiplier, with the reference kernels' exact rounding.

It stays one node that knows its range, so that a back end may use any form that it proves equal.
`expand` is the definition.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    INT32,
    INT64,
    Expr,
    apply,
    as_index,
    cast,
    clamp,
    constant,
    load,
    node,
    select,
)
from litekiln.kernels.ir.operations import Op


class Rounding(Enum):
    DOUBLE = "double"  # int32: a high multiply that rounds half up, then a shift that rounds half away
    WIDE = "wide"  # int64: the multiplier cut to 16 bits, then one rounding, half up
    FLOAT64 = "float64"  # the float64 product, rounded half away from zero


@dataclass(frozen=True, eq=False)
class Requantization:
    """clamp(round(value * multiplier) + zero_point, low, high), with one multiplier or one a channel."""

    mantissas: Array  # multiplier = mantissa * 2 ** (exponent - 31); whole numbers, except for FLOAT64
    exponents: Array
    rounding: Rounding = Rounding.DOUBLE
    zero_point: int = 0
    low: int = -(2**31)
    high: int = 2**31 - 1

    @staticmethod
    def of(
        multipliers: ArrayLike,
        rounding: Rounding = Rounding.DOUBLE,
        zero_point: int = 0,
        limits: tuple[int, int] = INT32.limits,
    ) -> Requantization:
        real = np.atleast_1d(np.asarray(multipliers, np.float64))
        if rounding is Rounding.FLOAT64:
            return Requantization(real, np.full(len(real), 31), rounding, zero_point, *limits)
        return Requantization(*quantize_multiplier(real), rounding, zero_point, *limits)

    @property
    def multipliers(self) -> Array:
        return np.asarray(self.mantissas * np.exp2(self.exponents - 31.0))

    def shifted(self, offset: int) -> Requantization:
        """The requantization whose results are greater by `offset`."""
        return replace(
            self, zero_point=self.zero_point + offset, low=self.low + offset, high=self.high + offset
        )


def quantize_multiplier(real: ArrayLike) -> tuple[Array, Array]:
    """TfLite's QuantizeMultiplier: 31-bit mantissas and their exponents, as int64."""
    fractions, exponents = np.frexp(np.asarray(real, np.float64))
    mantissas = np.trunc(fractions * 2**31 + np.copysign(0.5, fractions)).astype(np.int64)
    carried = mantissas == 2**31
    mantissas, exponents = np.where(carried, 2**30, mantissas), exponents.astype(np.int64) + carried
    vanishes = exponents < -31
    return np.where(vanishes, 0, mantissas), np.where(vanishes, 0, exponents)


def requantize(value: Expr, requantization: Requantization, channel: Expr | int = 0) -> Expr:
    """An int32. `channel` picks the multiplier, if there are several."""
    index = as_index(channel if len(requantization.mantissas) > 1 else 0)
    if value.is_constant and index.is_constant:
        return _expand(value, index, requantization)
    return node(Op.REQUANTIZE, INT32, (value, index), requantization, _result_bounds(value, requantization))


def _result_bounds(value: Expr, requantization: Requantization) -> tuple[int, int]:
    low, high = requantization.low, requantization.high
    largest = max(-value.bounds[0], value.bounds[1]) * float(np.abs(requantization.multipliers).max())
    if not largest < 2**29:
        return low, high
    reach = int(largest * 1.001) + 2  # covers every rounding, the 16-bit multiplier's too
    ends = (requantization.zero_point - reach, requantization.zero_point + reach)
    return min(max(ends[0], low), high), min(max(ends[1], low), high)


def per_channel(values: Array, channel: Expr, dtype: DType) -> Expr:
    """values[channel], or a constant if they are all the same."""
    values = values.astype(dtype.numpy)
    if (values == values[0]).all():
        return constant(values[0].item(), dtype)
    return load(Buffer.constant(values), [channel])


def rounding_shift(value: Expr, count: Expr | int) -> Expr:
    """value / 2**count, rounding half away from zero: gemmlowp's RoundingDivideByPOT."""
    count = count if isinstance(count, Expr) else constant(count, value.dtype)
    mask = (constant(1, value.dtype) << count) - 1
    if count.bounds[0] > 0 and (value + mask).bounds != value.dtype.limits:
        minus_one_if_negative = value >> (8 * value.dtype.size - 1)
        return (value + minus_one_if_negative + ((mask >> 1) + 1)) >> count
    threshold = (mask >> 1) + cast(value < 0, value.dtype)
    return (value >> count) + cast((value & mask) > threshold, value.dtype)


def round_half_away(value: Expr) -> Expr:
    """C's round(). Adding the float just under a half cannot carry a smaller fraction over."""
    nearly_half = float(np.nextafter(value.dtype.numpy.type(0.5), value.dtype.numpy.type(0)))
    nudge = select(value < 0, constant(-nearly_half, value.dtype), nearly_half)
    return apply(Op.TRUNCATE, value + nudge)


def expand(requantized: Expr) -> Expr:
    """A REQUANTIZE node in plain arithmetic."""
    return _expand(requantized.args[0], requantized.args[1], requantized.detail)


def _expand(value: Expr, channel: Expr, requantization: Requantization) -> Expr:
    mantissas, exponents = requantization.mantissas, requantization.exponents
    if requantization.rounding is Rounding.DOUBLE:
        raised = cast(value, INT32) << per_channel(exponents.clip(0, 31), channel, INT32)
        product = apply(Op.MULTIPLY_HIGH, raised, per_channel(mantissas, channel, INT32))
        scaled = rounding_shift(product, per_channel((-exponents).clip(0, 31), channel, INT32))
    elif requantization.rounding is Rounding.WIDE:
        reduced = np.where(mantissas < 0x7FFF0000, (mantissas + (1 << 15)) >> 16, 0x7FFF)
        counts = (15 - exponents).clip(1, 62)
        product = cast(value, INT64) * per_channel(reduced, channel, INT64)
        half = per_channel(np.int64(1) << (counts - 1), channel, INT64)
        scaled = cast((product + half) >> per_channel(counts, channel, INT64), INT32)
    else:
        product = cast(value, DType.FLOAT64) * per_channel(mantissas, channel, DType.FLOAT64)
        scaled = cast(round_half_away(product), INT32)
    return clamp(scaled + requantization.zero_point, requantization.low, requantization.high)
