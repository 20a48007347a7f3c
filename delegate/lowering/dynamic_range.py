"""Dynamic-range products: float inputs, quantised as they arrive, times integer weights.

A float that lands on the other side of a step changes later layers by far more than its own
error, so the float operations here are TfLite's, in TfLite's order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, Epilogue
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    Expr,
    as_index,
    bitcast,
    cast,
    clamp,
    equal,
    load,
    maximum,
    minimum,
    select,
)
from litekiln.kernels.ir.functions import logistic, tanh
from litekiln.kernels.ir.indexing import Indices, load_padded
from litekiln.kernels.ir.primitives import Fold
from litekiln.kernels.ir.requantize import per_channel, round_half_away
from litekiln.lowering.products import Product
from litekiln.lowering.quantized import activation_bounds

ROWS, IMAGES = 3, 1  # the source's first axis of those that share one scale

Rescale = Callable[[Expr, Expr, Expr], Expr]  # (total, the weights' scale, the input's scale) -> value


def scales_first(total: Expr, weight_scale: Expr, input_scale: Expr) -> Expr:
    return total * (weight_scale * input_scale)


def total_first(total: Expr, weight_scale: Expr, input_scale: Expr) -> Expr:
    return total * weight_scale * input_scale


@dataclass(frozen=True)
class _Ranges:
    """How each row or image is quantised. The buffers broadcast against the source."""

    scales: Buffer
    inverses: Buffer
    zero_points: Buffer | None = None

    def quantize(self, value: Expr, at: Indices) -> Expr:
        scaled = value * load(self.inverses, at)
        steps = cast(scaled + select(scaled < 0, -0.5, 0.5), INT32)
        if self.zero_points is None:
            return clamp(steps, -127, 127)
        return clamp(steps + load(self.zero_points, at), -128, 127)


def lower_hybrid(
    build: Builder,
    product: Product,
    scales: Array,
    finish: Epilogue,
    *,
    shared_from: int,
    is_asymmetric: bool,
    rescale: Rescale = scales_first,
) -> Buffer:
    """`scales` are the weights', and `finish` gets the float result with its bias."""
    ranges = (_asymmetric if is_asymmetric else _symmetric)(build, product.source, shared_from)
    weights = signed(build, product.weights)
    integers = replace(_quantized(build, product, ranges), weights=weights)
    weight_sums = _weight_sums(build, weights) if is_asymmetric else None

    def epilogue(total: Expr, at: Indices) -> Expr:
        if ranges.zero_points is not None and weight_sums is not None:
            total = total - load(ranges.zero_points, at) * cast(load(weight_sums, at), INT32)
        value = rescale(cast(total, FLOAT32), per_channel(scales, at[3], FLOAT32), load(ranges.scales, at))
        return finish(product.biased(value, at), at)

    return integers.contract(build, FLOAT32, epilogue)


def apply_activation(value: Expr, activation: str) -> Expr:
    """For dynamic-range matrix products and LSTM cells, whose activations may be more than clamps."""
    if activation == "SIGN_BIT":
        return select(bitcast(value, INT32) < 0, 1.0, 0.0)
    if activation in ("TANH", "SIGMOID"):
        return tanh(value) if activation == "TANH" else logistic(value)
    return clamp(value, *activation_bounds(activation))


def signed(build: Builder, weights: Buffer) -> Buffer:
    """Old converters stored symmetric int8 weights under the type uint8."""
    if weights.dtype is not DType.UINT8:
        return weights
    return build.map(weights.shape, DType.INT8, lambda at: load(weights, at))


def _extreme(build: Builder, source: Buffer, first: int, fold: Fold, of: Callable[[Expr], Expr]) -> Buffer:
    shape = source.shape[:first] + (1,) * (source.rank - first)
    return build.reduce(
        shape, FLOAT32, fold, source.shape[first:], lambda at, inner: of(load(source, (*at[:first], *inner)))
    )


def _symmetric(build: Builder, source: Buffer, first: int) -> _Ranges:
    greatest = _extreme(build, source, first, Fold.MAXIMUM, abs)

    def reach(at: Indices) -> Expr:
        return select(equal(load(greatest, at), 0), 127.0, load(greatest, at))

    return _Ranges(
        build.map(greatest.shape, FLOAT32, lambda at: reach(at) / 127),
        build.map(greatest.shape, FLOAT32, lambda at: 127 / reach(at)),
    )


def _asymmetric(build: Builder, source: Buffer, first: int) -> _Ranges:
    least = _extreme(build, source, first, Fold.MINIMUM, lambda value: value)
    greatest = _extreme(build, source, first, Fold.MAXIMUM, lambda value: value)

    def ends(at: Indices) -> tuple[Expr, Expr]:
        return minimum(load(least, at), 0), maximum(load(greatest, at), 0)

    def scale(at: Indices) -> Expr:
        low, high = ends(at)
        return select(equal(low, high), 1.0, (high - low) / 255)

    def inverse(at: Indices) -> Expr:
        return select(equal(scale(at), 0), 0.0, 1 / scale(at))

    return _Ranges(
        build.map(least.shape, FLOAT32, scale),
        build.map(least.shape, FLOAT32, inverse),
        build.map(least.shape, DType.INT8, lambda at: _zero_point(*ends(at))),
    )


def _zero_point(low: Expr, high: Expr) -> Expr:
    """Counted from whichever end of the range gives the smaller rounding error."""
    step = cast(high - low, DType.FLOAT64) / 255
    below, above = (cast(end, DType.FLOAT64) / step for end in (low, high))
    exact = select(128 + abs(below) < 127 + abs(above), -128 - below, 127 - above)
    return select(equal(low, high), 0, clamp(cast(round_half_away(exact), INT32), -128, 127))


def _quantized(build: Builder, product: Product, ranges: _Ranges) -> Product:
    """A zero point is known only at run time, so padding with it is written out."""
    source, window, before = product.source, product.window, (0, 0)
    shape: Shape = source.shape
    if ranges.zero_points is not None and 0 not in product.shape:
        taps = product.weights.shape[-3:-1]
        last = [
            window.position(axis, as_index(product.shape[1 + axis] - 1), as_index(taps[axis] - 1)).detail
            for axis in (0, 1)
        ]
        before, window = window.before, replace(window, before=(0, 0))
        extents = [before[axis] + max(last[axis] + 1, shape[1 + axis]) for axis in (0, 1)]
        shape = (shape[0], *extents, shape[3])

    def element(at: Indices) -> Expr:
        inside = (at[0], at[1] - before[0], at[2] - before[1], at[3])
        return ranges.quantize(load_padded(source, inside, 0.0), at)

    return replace(product, source=build.map(shape, DType.INT8, element), window=window)


def _weight_sums(build: Builder, weights: Buffer) -> Buffer:
    """[1 or batch, 1, 1, outputs]. Held as floats, since loading an integer constant would compute it."""
    batch = weights.shape[0] if weights.rank == 5 else 1
    outputs, depth = weights.shape[-4], math.prod(weights.shape[-3:])
    ones = build.map((batch, 1, 1, depth), DType.INT8, lambda _: as_index(1))
    rows = build.view(weights, (batch, outputs, 1, 1, depth))
    return build.contract((batch, 1, 1, outputs), FLOAT32, ones, rows)
