"""Convolutions: plain, grouped, depthwise, transposed and 3-D. They become Contracts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litekiln.graph import shapes
from litekiln.graph.extents import greatest, same_shape
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import Expr, load, select
from litekiln.kernels.ir.indexing import Indices, load_padded
from litekiln.kernels.ir.primitives import Window
from litekiln.kernels.ir.requantize import Rounding
from litekiln.lowering.dynamic_range import (
    Rescale,
    Sharing,
    lower_dynamic_range,
    quantize_source,
    scales_first,
    total_first,
)
from litekiln.lowering.node import Input, Node, Support, require
from litekiln.lowering.products import (
    FLOAT32,
    INT4,
    INT8,
    INT16,
    INT64,
    UINT8,
    Product,
    WeightTypes,
    check_bias_scale,
    check_types,
    is_symmetric,
    lower_float,
    lower_integer,
    output_scaling,
    read_bias,
    sum_type,
    weight_scales,
)
from litekiln.lowering.quantized import clamp_to_activation, fused_activation, saturate

_FLOAT_WEIGHTS: WeightTypes = {FLOAT32: (FLOAT32,)}
_TRANSPOSED_WEIGHTS: WeightTypes = {FLOAT32: (FLOAT32, INT8), UINT8: (UINT8,), INT8: (INT8,), INT16: (INT8,)}
_DEPTHWISE_WEIGHTS: WeightTypes = {**_TRANSPOSED_WEIGHTS, INT8: (INT8, INT4)}
_CONV_WEIGHTS: WeightTypes = {
    **_DEPTHWISE_WEIGHTS,
    FLOAT32: (FLOAT32, INT8, UINT8, INT4),
    INT16: (INT8, INT4),
}


def validate_conv2d_operator(node: Node) -> Buffer:
    image = node.input(0)
    weights = node.input(1)
    bias = node.input(2)
    check_types(node, image, weights, _CONV_WEIGHTS)
    window = _window(shapes.windows(node.options, image.shape[1:3], weights.shape[1:3]))
    product = Product(image.buffer, weights.buffer, node.output.shape, window, read_bias(node, image, bias))
    if weights.dtype.is_float:
        return lower_float(node, product)
    scales = weight_scales(weights, 0)
    if not image.dtype.is_float:
        require(image.dtype is UINT8 or is_symmetric(weights), "the weights must have a zero point of 0")
        return _lower_quantized(node, product, image, bias, scales)
    # XNNPACK runs such a layer as FULLY_CONNECTED, so that each pixel has a scale of its own.
    is_pointwise = weights.shape[1:] == (1, 1, image.shape[3]) and window.stride == (1, 1)
    if is_pointwise:
        return _lower_dynamic(node, product, scales, scales_first, Sharing.ROW)
    return _lower_dynamic(node, product, scales, total_first)


def validate_depthwise_conv2d_operator(node: Node) -> Buffer:
    image = node.input(0)
    weights = node.input(1)
    bias = node.input(2) if len(node.operands) == 3 else None
    check_types(node, image, weights, _DEPTHWISE_WEIGHTS)
    require(bias is None or len(bias.shape) == 1, "the bias must be a vector")
    window = _window(shapes.windows(node.options, image.shape[1:3], weights.shape[1:3]))
    by_output = node.build.transpose(weights.buffer, (3, 1, 2, 0))
    product = Product(image.buffer, by_output, node.output.shape, window, read_bias(node, image, bias))
    if weights.dtype.is_float:
        return lower_float(node, product)
    scales = weight_scales(weights, 3)
    # The other kernels ignore this option.
    require(
        image.dtype in (INT8, UINT8) or node.options["depth_multiplier"] * image.shape[3] == weights.shape[3],
        "depth_multiplier disagrees with the shapes",
    )
    if not image.dtype.is_float:
        return _lower_quantized(node, product, image, bias, scales)
    require(len(scales) == weights.shape[3], "dynamic-range weights need a scale for each channel")
    return _lower_dynamic(node, product, scales, scales_first)


def validate_conv3d_operator(node: Node) -> Buffer:
    """Each output depth becomes an image of the batch, with the depths under the filter as its channels."""
    volume = node.input(0)
    weights = node.input(1)
    build = node.build
    check_types(node, volume, weights, _FLOAT_WEIGHTS)
    batch, _, height, width, channels = volume.shape
    depth, *plane = shapes.windows(node.options, volume.shape[1:4], weights.shape[:3])

    def under_filter(at: Indices) -> Expr:
        sample, output, y, x, tap, channel = at
        z = output * depth.stride + tap * depth.dilation - depth.before
        return load_padded(volume.buffer, (sample, z, y, x, channel), 0.0)

    stacked = build.map((batch, depth.output, height, width, depth.size, channels), FLOAT32, under_filter)
    by_output = build.transpose(weights.buffer, (4, 1, 2, 0, 3))
    product = Product(
        build.view(stacked, (batch * depth.output, height, width, depth.size * channels)),
        build.view(by_output, (*by_output.shape[:3], depth.size * channels)),
        (batch * depth.output, *node.output.shape[2:]),
        _window(plane),
        read_bias(node, volume, node.optional_input(2)),
    )
    result = lower_float(node, product)
    return build.view(
        build.map(result.shape, FLOAT32, lambda at: saturate(load(result, at))), node.output.shape
    )


def validate_transpose_conv_operator(node: Node) -> Buffer:
    image = node.input(2)
    weights = node.input(1)
    check_types(node, image, weights, _TRANSPOSED_WEIGHTS)
    return _lower_transposed(node, image, node.optional_input(3))


def validate_transpose_conv_with_bias_operator(node: Node) -> Buffer:
    check_types(node, node.input(0), node.input(1), _FLOAT_WEIGHTS)
    return _lower_transposed(node, node.input(0), node.input(2))


def _window(axes: list[shapes.Window]) -> Window:
    rows, columns = axes
    return Window(
        (rows.stride, columns.stride), (rows.dilation, columns.dilation), (rows.before, columns.before)
    )


def _weight_zero(weights: Input) -> int:
    """The weights' zero point as TfLite uses it. Its kernels for signed weights ignore theirs."""
    return weights.zero_point if weights.dtype is UINT8 else 0


def _lower_quantized(node: Node, product: Product, image: Input, bias: Input | None, scales: Array) -> Buffer:
    weights = node.input(1)
    sums = sum_type(node, image)
    scaling = output_scaling(node, image, scales, Rounding.WIDE if sums is INT64 else Rounding.DOUBLE)
    if image.dtype is UINT8:
        check_bias_scale(node, image, weights, bias)
    return lower_integer(node, product, (image.zero_point, _weight_zero(weights)), scaling, sums)


def _lower_dynamic(
    node: Node, product: Product, scales: Array, rescale: Rescale, sharing: Sharing = Sharing.IMAGE
) -> Buffer:
    def finish(value: Expr, _: Indices) -> Expr:
        return clamp_to_activation(value, fused_activation(node))

    source = quantize_source(node.build, product, sharing)
    return lower_dynamic_range(node.build, product, source, scales, finish, rescale)


class _Phase(NamedTuple):
    """On one axis of a transposed convolution, the places in a block that have this many taps."""

    axis: shapes.Window
    places: range
    taps: int

    def filter_index(self, place: Expr, tap: Expr) -> Expr:
        """Where the filter has the weight of a place's tap. Its taps run in the opposite direction."""
        return self.places.start + place + (self.taps - 1 - tap) * self.axis.stride


def _phases(axis: shapes.Window, may_pad: bool) -> list[_Phase]:
    """A block's places, by their number of taps, which differs unless the stride divides the filter.

    Integers may pad the shorter with a weight of zero. In floats, zero times infinity would be NaN.
    """
    fewest, longer = divmod(axis.size, axis.stride)
    if may_pad or not longer:
        return [_Phase(axis, range(axis.stride), ceil_divide(axis.size, axis.stride))]
    return [_Phase(axis, range(longer), fewest + 1), _Phase(axis, range(longer, axis.stride), fewest)]


def _lower_transposed(node: Node, image: Input, bias: Input | None) -> Buffer:
    """Output pixels come in blocks of stride by stride, and each place in a block has its own taps.

    So a stride-1 convolution gives a block's places as its channels, and no inserted zero is multiplied.
    """
    weights = node.input(1)
    shape = node.output.shape
    windows = shapes.windows(node.options, shape[1:3], weights.shape[1:3])
    rows, columns = map(_within_output, windows, shape[1:3])
    row_phases, column_phases = (_phases(axis, not weights.dtype.is_float) for axis in (rows, columns))
    parts = {
        (row_phase, column_phase): _lower_phase(node, image, bias, row_phase, column_phase)
        for row_phase in row_phases
        for column_phase in column_phases
    }

    def element(at: Indices) -> Expr:
        sample, y, row, x, column, channel = at

        def read(row_phase: _Phase, column_phase: _Phase) -> Expr:
            place = row - row_phase.places.start, column - column_phase.places.start
            return load(parts[row_phase, column_phase], (sample, y, x, *place, channel))

        def read_row(row_phase: _Phase) -> Expr:
            return _by_phase(column, column_phases, lambda column_phase: read(row_phase, column_phase))

        return _by_phase(row, row_phases, read_row)

    height, width = _block_count(rows, shape[1]), _block_count(columns, shape[2])
    blocks = node.build.map(
        (shape[0], height, rows.stride, width, columns.stride, shape[3]), image.dtype, element
    )
    whole = node.build.view(blocks, (shape[0], height * rows.stride, width * columns.stride, shape[3]))
    if same_shape(whole.shape, shape):
        return whole
    top, left = rows.before % rows.stride, columns.before % columns.stride
    return node.build.map(
        shape, whole.dtype, lambda at: load(whole, (at[0], at[1] + top, at[2] + left, at[3]))
    )


def _within_output(axis: shapes.Window, extent: int) -> shapes.Window:
    """The window, with a block that reaches no further than the output can."""
    return axis._replace(stride=min(axis.stride, max(greatest(axis.before + extent), 1)))


def _by_phase(place: Expr, phases: list[_Phase], value: Callable[[_Phase], Expr]) -> Expr:
    return select(place < phases[0].places.stop, value(phases[0]), value(phases[-1]))


def _cropped_blocks(axis: shapes.Window) -> int:
    """How many whole blocks the padding takes off the start of the output."""
    return axis.before // axis.stride


def _block_count(axis: shapes.Window, extent: int) -> int:
    return ceil_divide(axis.before + extent, axis.stride) - _cropped_blocks(axis)


def _lower_phase(node: Node, image: Input, bias: Input | None, rows: _Phase, columns: _Phase) -> Buffer:
    """These places of every block: [batch, block row, block column, row, column, outputs]."""
    weights = node.input(1)
    build = node.build
    batch, height, width, outputs = node.output.shape
    grid = (batch, _block_count(rows.axis, height), _block_count(columns.axis, width))
    places = len(rows.places) * len(columns.places)
    top, left = (phase.taps - 1 - _cropped_blocks(phase.axis) for phase in (rows, columns))
    filters = _phase_weights(build, weights, rows, columns)
    product = Product(image.buffer, filters, (*grid, places * outputs), Window(before=(top, left)))
    if (vector := read_bias(node, image, bias)) is not None:
        repeated = build.map((places, outputs), vector.dtype, lambda at: load(vector, at[1:]))
        product = replace(product, bias=build.view(repeated, (repeated.size,)))
    if weights.dtype.is_float:
        result = lower_float(node, product)
    else:
        scales = weight_scales(weights, 0)
        scales = np.tile(scales, places) if len(scales) > 1 else scales
        if image.dtype.is_float:
            result = _lower_dynamic(node, product, scales, total_first)
        else:
            result = _lower_quantized(node, product, image, bias, scales)
    return build.view(result, (*grid, len(rows.places), len(columns.places), outputs))


def _phase_weights(build: Builder, weights: Input, rows: _Phase, columns: _Phase) -> Buffer:
    """The filter of a phase's convolution: [places * outputs, taps, taps, channels]."""
    outputs, _, _, channels = weights.shape
    places = len(rows.places), len(columns.places)
    window = rows.taps, columns.taps, channels

    def element(at: Indices) -> Expr:
        row, column, output, row_tap, column_tap, channel = at
        y, x = rows.filter_index(row, row_tap), columns.filter_index(column, column_tap)
        return load_padded(weights.buffer, (output, y, x, channel), _weight_zero(weights))

    filters = build.map((*places, outputs, *window), weights.buffer.dtype, element)
    return build.view(filters, (places[0] * places[1] * outputs, *window))


_TYPES = "float32, int8, uint8, int16 with int8 weights, dynamic range"

OPERATORS: dict[str, Support] = {
    "CONV_2D": Support(validate_conv2d_operator, f"{_TYPES}, int4 weights"),
    "DEPTHWISE_CONV_2D": Support(validate_depthwise_conv2d_operator, f"{_TYPES}, int8 with int4 weights"),
    "CONV_3D": Support(validate_conv3d_operator, "float32"),
    "TRANSPOSE_CONV": Support(validate_transpose_conv_operator, _TYPES),
    "Convolution2DTransposeBias": Support(validate_transpose_conv_with_bias_operator, "float32"),
}
