"""SOFTMAX and LOG_SOFTMAX, over the last axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir import functions
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Element
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    INT64,
    Expr,
    cast,
    clamp,
    load,
    maximum,
    minimum,
    select,
)
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.primitives import Fold
from litekiln.kernels.ir.requantize import Requantization, quantize_multiplier, requantize, rounding_shift
from litekiln.lowering import fixed_point
from litekiln.lowering.elementwise import FLOAT, FLOATS
from litekiln.lowering.lookup import Table, interpolate, segments, tabulate
from litekiln.lowering.node import Node, Operand, Support, require
from litekiln.lowering.quantized import (
    EIGHT_BIT,
    QUANTIZED,
    require_quantized,
    require_same_type,
    require_symmetric_int16,
    require_type,
    single,
)
from litekiln.lowering.reducing import Folding

_NOT_NEGATIVE = (0, INT32.limits[1])


def _rows(node: Node) -> tuple[Folding, Element]:
    """The rows, and each element less its row's maximum."""
    source = node.input(0).buffer
    rows = Folding.rows(node.build, source.shape)
    peaks = rows.fold(Fold.MAXIMUM, source.dtype, partial(load, source))
    return rows, lambda at: load(source, at) - load(peaks, at)


def _float_softmax(node: Node) -> Buffer:
    rows, difference = _rows(node)
    beta = node.options["beta"]
    exp: Callable[[Expr], Expr] = functions.exp_of_negative if beta >= 0 else functions.exp
    powers = rows.each_element(FLOAT32, lambda at: exp(difference(at) * beta))
    shares = rows.fold(Fold.SUM, FLOAT32, partial(load, powers), lambda total: 1 / total)
    return rows.each_element(node.output.dtype, lambda at: load(powers, at) * load(shares, at))


@dataclass(frozen=True)
class _Exponent:
    """Turns the difference of two 8-bit values into the Q5 argument of exp."""

    multiplier: float

    @staticmethod
    def of(real_step: float) -> _Exponent:
        require(real_step > 2.0**-26, "beta times the input's scale is too small")
        return _Exponent(min(real_step * 2**26, 2**31 - 1))

    @property
    def least_difference(self) -> int:
        """The difference below which the argument may overflow, and the power counts as zero."""
        _, exponent = quantize_multiplier(self.multiplier)
        return -((31 << 26) >> int(exponent))

    def argument(self, difference: Expr) -> Expr:
        return requantize(difference, Requantization.of(self.multiplier))

    def power(self, difference: Expr) -> Expr:
        """exp of a difference, as a Q0."""
        return load(tabulate((-255, 0), INT32, self._power, _NOT_NEGATIVE), [difference + 255])

    def _power(self, difference: Expr) -> Expr:
        power = fixed_point.exp_of_negative(self.argument(difference))
        return select(difference < self.least_difference, 0, power)


def _shift_rounding_up(value: Expr, count: Expr | int) -> Expr:
    """Shift right by 1 to 32 bits, rounding halves up, with no overflow."""
    return ((value >> (count - 1)) + 1) >> 1


def _sum_of_powers(rows: Folding, power: Element) -> Buffer:
    """Each row's sum, as an unsigned Q12. Where TfLite's would wrap around, this one saturates."""
    wide = INT32 if rows.shape[-1] < 2**13 else INT64

    def finish(total: Expr) -> Expr:
        return total if wide is INT32 else minimum(total, 2**32 - 1)

    return rows.fold(
        Fold.SUM, INT32, lambda at: cast(_shift_rounding_up(power(at), fixed_point.SUM_BITS), wide), finish
    )


def _eight_bit_softmax(node: Node) -> Buffer:
    rows, difference = _rows(node)
    dtype = node.output.dtype
    exponent = _Exponent.of(single(node.options["beta"]) * node.input(0).scale)
    powers = rows.each_element(INT32, lambda at: exponent.power(difference(at)))
    sums = _sum_of_powers(rows, partial(load, powers))
    shares = rows.each_result(INT32, lambda at: fixed_point.reciprocal(load(sums, at)))

    def element(at: Indices) -> Expr:
        count = (fixed_point.SUM_BITS + 31 - 8 * dtype.size) - fixed_point.leading_zeros(load(sums, at))
        steps = _shift_rounding_up(
            fixed_point.multiply(load(powers, at), load(shares, at)), clamp(count, 1, 32)
        )
        return clamp(steps + dtype.limits[0], *dtype.limits)

    return rows.each_element(dtype, element)


@cache
def _int16_tables() -> tuple[Table, Table]:
    """exp from -10 to 0, and 1 / (1 + x) from 0 to 1."""

    def exp(x: Array) -> Array:
        return np.array([math.exp(value) for value in x])

    step = np.float64(2 / 65535)
    return (
        segments(exp, np.float64(10 / 65535), step, 32767, 0),
        segments(lambda x: 1 / (1 + x), np.float64(1 / 65535), step, -32768, 0),
    )


def _int16_softmax(node: Node) -> Buffer:
    rows, difference = _rows(node)
    exp, inverse = _int16_tables()
    short = DType.INT16
    multiplier = node.input(0).scale * single(node.options["beta"]) / (10 / 65535)
    require(abs(multiplier) < 2**30, "beta times the input's scale is too large")
    scaling = Requantization.of(multiplier, zero_point=32767, limits=short.limits)
    powers = rows.each_element(short, lambda at: interpolate(requantize(difference(at), scaling), exp))
    sums = rows.fold(Fold.SUM, INT32, partial(load, powers))

    def share(at: Indices) -> Expr:
        normal = load(sums, at) << (fixed_point.leading_zeros(load(sums, at)) - 1)
        return interpolate(clamp(_shift_rounding_up(normal, 14) - 3 * 2**15, *short.limits), inverse)

    def element(at: Indices) -> Expr:
        count = 31 - fixed_point.leading_zeros(load(sums, at))
        return clamp(_shift_rounding_up(load(powers, at) * load(shares, at), count), 0, 32767)

    shares = rows.each_result(short, share)
    return rows.each_element(short, element)


def _require_output(output: Operand, steps: int, zero_point: int, tolerance: float = 0) -> None:
    require(
        abs(output.scale * steps - 1) <= tolerance and output.zero_point == zero_point,
        f"the output must have scale 1/{steps} and zero point {zero_point}",
    )


def validate_softmax_operator(node: Node) -> Buffer:
    source = node.input(0)
    output = node.output
    require_type(source, (*FLOATS, *QUANTIZED))
    if not (source.dtype in EIGHT_BIT and output.dtype is DType.INT16):
        require_same_type(source, output)
    if source.dtype.is_float:
        return _float_softmax(node)
    require_quantized(source)
    if source.dtype is DType.INT16:
        require_symmetric_int16(source)
        _require_output(output, 32768, 0, tolerance=1e-3)
        return _int16_softmax(node)
    if output.dtype is DType.INT8:
        _require_output(output, 256, -128, tolerance=1e-3)
    return _eight_bit_softmax(node)


def _eight_bit_log_softmax(node: Node) -> Buffer:
    rows, difference = _rows(node)
    least, greatest = node.output.dtype.limits
    exponent = _Exponent.of(node.input(0).scale)
    sums = _sum_of_powers(rows, lambda at: exponent.power(difference(at)))

    def log(at: Indices) -> Expr:
        return fixed_point.log_of_sum(select(load(sums, at) < 0, INT32.limits[1], load(sums, at)))

    def element(at: Indices) -> Expr:
        # Under -16 the result is the least value anyway; raising the argument to that keeps it in range.
        is_negligible = difference(at) < exponent.least_difference
        argument = maximum(exponent.argument(difference(at)), -(16 << 26))
        steps = rounding_shift(argument - load(logs, at), 22)
        return select(is_negligible, least, clamp(steps + greatest, least, greatest))

    logs = rows.each_result(INT32, log)
    return rows.each_element(node.output.dtype, element)


def validate_log_softmax_operator(node: Node) -> Buffer:
    source = node.input(0)
    output = node.output
    require_type(source, (*FLOAT, *EIGHT_BIT))
    require_same_type(source, output)
    if source.dtype in EIGHT_BIT:
        require_quantized(source)
        _require_output(output, 16, output.dtype.limits[1])
        return _eight_bit_log_softmax(node)
    rows, difference = _rows(node)
    logs = rows.fold(Fold.SUM, FLOAT32, lambda at: functions.exp_of_negative(difference(at)), functions.log)
    return rows.each_element(FLOAT32, lambda at: difference(at) - load(logs, at))


OPERATORS = {
    "SOFTMAX": Support(validate_softmax_operator, "float32, float16, int8, uint8, int16"),
    "LOG_SOFTMAX": Support(validate_log_softmax_operator, "float32, int8, uint8"),
}
