"""Dynamic-range products: float inputs, quantised as they arrive, times integer weights.

Inputs always use all 256 steps, with a zero point. XNNPACK does that whatever the file's
`asymmetric_quantize_inputs` says, and it halves the error behind a ReLU or a GELU.

A float that lands on the other side of a step changes later layers by far more than its own error, so
the steps are exactly those of the reference kernels with that flag set.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from litekiln.graph import extents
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
    multiply_add,
    select,
)
from litekiln.kernels.ir.functions import logistic, tanh
from litekiln.kernels.ir.indexing import Indices, load_padded, look_up
from litekiln.kernels.ir.primitives import Fold, Window
from litekiln.kernels.ir.requantize import per_channel, round_half_away
from litekiln.lowering.products import Product
from litekiln.lowering.quantized import activation_bounds

Rescale = Callable[[Expr, Expr, Expr], Expr]  # (total, the weights' scale, the input's scale) -> value

_STEPS = 255  # between the least int8 and the greatest


class Sharing(Enum):
    """What shares one scale. The value is the first of the source's axes that it spans."""

    IMAGE = 1
    ROW = 3


def scales_first(total: Expr, weight_scale: Expr, input_scale: Expr) -> Expr:
    return total * (weight_scale * input_scale)


def total_first(total: Expr, weight_scale: Expr, input_scale: Expr) -> Expr:
    return total * weight_scale * input_scale


@dataclass(frozen=True)
class _Ranges:
    """How each row or image is quantised. The buffers hold floats, and broadcast against the source."""

    factors: Buffer  # the scales, and then their inverses, along an extra first axis
    zero_points: Buffer

    def scale(self, at: Indices) -> Expr:
        return load(self.factors, (0, *at))

    def quantize(self, value: Expr, at: Indices) -> Expr:
        scaled = value * load(self.factors, (1, *at))
        steps = cast(scaled + select(scaled < 0, -0.5, 0.5), INT32)
        return clamp(steps + cast(load(self.zero_points, at), INT32), *DType.INT8.limits)


@dataclass(frozen=True)
class QuantizedSource:
    """A product's source in int8."""

    values: Buffer
    window: Window  # the product's, over `values`
    ranges: _Ranges


def quantize_source(build: Builder, product: Product, sharing: Sharing) -> QuantizedSource:
    """Quantise a product's source. Its padding is written out, as the zero point is not a constant."""
    source = product.source
    top, left = product.window.before
    ranges = _find_ranges(build, source, sharing)

    def element(at: Indices) -> Expr:
        image, y, x, channel = at
        return ranges.quantize(load_padded(source, (image, y - top, x - left, channel), 0.0), at)

    values = build.map(_padded_shape(product), DType.INT8, element)
    return QuantizedSource(values, replace(product.window, before=(0, 0)), ranges)


def lower_dynamic_range(
    build: Builder,
    product: Product,
    source: QuantizedSource,
    weight_scales: Array,
    finish: Epilogue,
    rescale: Rescale = scales_first,
) -> Buffer:
    """`product`, with `source` in place of its own. `finish` gets the float result with its bias."""
    weights = _signed(build, product.weights)
    negated_sums = _negated_weight_sums(build, weights)

    def epilogue(total: Expr, at: Indices) -> Expr:
        zero_point = load(source.ranges.zero_points, at)
        centred = multiply_add(zero_point, load(negated_sums, at), cast(total, FLOAT32))
        value = rescale(centred, per_channel(weight_scales, at[3], FLOAT32), source.ranges.scale(at))
        return finish(product.biased(value, at), at)

    integers = replace(product, source=source.values, weights=weights, window=source.window)
    return integers.contract(build, FLOAT32, epilogue)


def apply_activation(value: Expr, activation: str) -> Expr:
    """Any fused activation. Only dynamic-range matrix products and LSTM cells have more than clamps."""
    if activation == "SIGN_BIT":
        return select(bitcast(value, INT32) < 0, 1.0, 0.0)
    if activation in ("TANH", "SIGMOID"):
        return tanh(value) if activation == "TANH" else logistic(value)
    return clamp(value, *activation_bounds(activation))


def _signed(build: Builder, weights: Buffer) -> Buffer:
    """The weights as int8. Old converters stored symmetric int8 weights under the type uint8."""
    if weights.dtype is not DType.UINT8:
        return weights
    return build.map(weights.shape, DType.INT8, lambda at: load(weights, at))


def _find_ranges(build: Builder, source: Buffer, sharing: Sharing) -> _Ranges:
    """The range of each row or image. Pairs of values share a kernel, as starting one takes time."""
    first = sharing.value
    shape = source.shape[:first] + (1,) * (source.rank - first)
    signs = np.array([-1, 1], np.float32)

    def signed_element(at: Indices, inner: Indices) -> Expr:
        side, *outer = at
        return load(source, (*outer[:first], *inner)) * look_up(signs, side)

    # How far the values reach below zero, and how far above.
    reaches = build.reduce(
        (len(signs), *shape),
        FLOAT32,
        Fold.MAXIMUM,
        source.shape[first:],
        signed_element,
        lambda greatest, _: maximum(greatest, 0),
    )

    def below_and_above(at: Indices) -> tuple[Expr, Expr]:
        return load(reaches, (0, *at)), load(reaches, (1, *at))

    def factor(at: Indices) -> Expr:
        side, *outer = at
        scale = _scale(*below_and_above(outer))
        return select(look_up(signs, side) < 0, scale, _inverse(scale))

    return _Ranges(
        build.map(reaches.shape, FLOAT32, factor),
        build.map(shape, FLOAT32, lambda at: _zero_point(*below_and_above(at))),
    )


def _scale(below: Expr, above: Expr) -> Expr:
    width = below + above
    return select(equal(width, 0), 1.0, width / _STEPS)


def _inverse(scale: Expr) -> Expr:
    return select(equal(scale, 0), 0.0, 1 / scale)


def _zero_point(below: Expr, above: Expr) -> Expr:
    """The step that stands for zero, counted from the nearer end of the range, which rounds less."""
    least, greatest = DType.INT8.limits
    width = below + above
    is_from_below = below * 128 < above * 127
    step = cast(width, DType.FLOAT64) / _STEPS
    distance = cast(select(is_from_below, below, above), DType.FLOAT64) / step
    exact = select(is_from_below, least + distance, greatest - distance)
    return select(equal(width, 0), 0.0, clamp(cast(round_half_away(exact), FLOAT32), least, greatest))


def _padded_shape(product: Product) -> Shape:
    """The source's shape, with all the padding that the window reads."""
    batch, *sides, channels = product.source.shape
    window = product.window
    taps = product.weights.shape[-3:-1]
    padded = []
    for axis, extent in enumerate(sides):
        last_read = window.position(axis, as_index(product.shape[1 + axis] - 1), as_index(taps[axis] - 1))
        padded.append(window.before[axis] + extents.maximum(last_read.detail + 1, extent))
    return (batch, *padded, channels)


def _negated_weight_sums(build: Builder, weights: Buffer) -> Buffer:
    """What each step of the zero point adds to a total, negated: [1 or batch, 1, 1, outputs]."""
    batch = weights.shape[0] if weights.rank == 5 else 1
    outputs = weights.shape[-4]
    depth = math.prod(weights.shape[-3:])
    shape = (batch, 1, 1, outputs)
    rows = build.view(weights, (batch, outputs, depth))
    if rows.is_constant:  # NumPy's own sum is many times as fast as folding a Reduce
        return Buffer(shape, FLOAT32, lambda: -rows.value.sum(axis=-1, dtype=np.int32))
    return build.reduce(
        shape,
        FLOAT32,
        Fold.SUM,
        (depth,),
        lambda at, inner: load(rows, (at[0], at[3], *inner)),
        lambda total, _: -total,
    )
