"""Convolutions: plain, grouped, depthwise, transposed and 3-D. Each becomes one Contract."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litekiln.graph import shapes
from litekiln.graph.tensor import Array, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import Expr, load
from litekiln.kernels.ir.indexing import Indices, load_padded
from litekiln.kernels.ir.primitives import Window
from litekiln.kernels.ir.requantize import Rounding
from litekiln.lowering.dynamic_range import IMAGES, Rescale, lower_hybrid, scales_first, total_first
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
from litekiln.lowering.quantized import clamp_to_activation, fused_activation

_FLOAT_WEIGHTS: WeightTypes = {FLOAT32: (FLOAT32,)}
_TRANSPOSED_WEIGHTS: WeightTypes = {FLOAT32: (FLOAT32, INT8), UINT8: (UINT8,), INT8: (INT8,), INT16: (INT8,)}
_DEPTHWISE_WEIGHTS: WeightTypes = {**_TRANSPOSED_WEIGHTS, INT8: (INT8, INT4)}
_CONV_WEIGHTS: WeightTypes = {
    **_DEPTHWISE_WEIGHTS,
    FLOAT32: (FLOAT32, INT8, UINT8, INT4),
    INT16: (INT8, INT4),
}


def validate_conv2d_operator(node: Node) -> Buffer:
    image, weights, bias = node.input(0), node.input(1), node.input(2)
    check_types(node, image, weights, _CONV_WEIGHTS)
    window = _window(shapes.windows(node.options, image.shape[1:3], weights.shape[1:3]))
    product = Product(image.buffer, weights.buffer, node.output.shape, window, read_bias(node, image, bias))
    if weights.dtype.is_float:
        return lower_float(node, product)
    scales = weight_scales(weights, 0)
    if not image.dtype.is_float:
        require(image.dtype is UINT8 or is_symmetric(weights), "the weights must have a zero point of 0")
        return _lower_quantized(node, product, image, bias, scales)
    # TfLite has one kernel for equal scales and another, with a zero point, for the rest.
    is_grouped = image.shape[3] != weights.shape[3]
    if not is_grouped and (scales == scales[0]).all():
        return _lower_dynamic(node, product, scales, scales_first, is_asymmetric=False)
    require((scales != scales[0]).any(), "grouped dynamic-range weights need unequal scales for each channel")
    return _lower_dynamic(node, product, scales, total_first)


def validate_depthwise_conv2d_operator(node: Node) -> Buffer:
    image, weights = node.input(0), node.input(1)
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
    volume, weights, build = node.input(0), node.input(1), node.build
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
    return build.view(lower_float(node, product), node.output.shape)


def validate_transpose_conv_operator(node: Node) -> Buffer:
    image, weights = node.input(2), node.input(1)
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
    """The kernels for signed weights take them to be symmetric."""
    return weights.zero_point if weights.dtype is UINT8 else 0


def _lower_quantized(node: Node, product: Product, image: Input, bias: Input | None, scales: Array) -> Buffer:
    weights, sums = node.input(1), sum_type(node, image)
    scaling = output_scaling(node, image, scales, Rounding.WIDE if sums is INT64 else Rounding.DOUBLE)
    if image.dtype is UINT8:
        check_bias_scale(node, image, weights, bias)
    return lower_integer(node, product, (image.zero_point, _weight_zero(weights)), scaling, sums)


def _lower_dynamic(
    node: Node, product: Product, scales: Array, rescale: Rescale, *, is_asymmetric: bool = True
) -> Buffer:
    return lower_hybrid(
        node.build,
        product,
        scales,
        lambda value, _: clamp_to_activation(value, fused_activation(node)),
        shared_from=IMAGES,
        is_asymmetric=is_asymmetric,
        rescale=rescale,
    )


def _lower_transposed(node: Node, image: Input, bias: Input | None) -> Buffer:
    """Output pixels come in blocks of stride by stride, and each place in a block has its own taps.

    So a stride-1 convolution gives a whole block as its channels, and no inserted zero is multiplied.
    """
    weights, build, shape = node.input(1), node.build, node.output.shape
    axes = [  # a block need not reach past the output
        axis._replace(stride=min(axis.stride, max(axis.before + extent, 1)))
        for axis, extent in zip(
            shapes.windows(node.options, shape[1:3], weights.shape[1:3]), shape[1:3], strict=True
        )
    ]
    places = axes[0].stride * axes[1].stride
    taps = [-(-axis.size // axis.stride) for axis in axes]
    first = [axis.before // axis.stride for axis in axes]  # padding crops the blocks before these
    ends = [-(-(axis.before + extent) // axis.stride) for axis, extent in zip(axes, shape[1:3], strict=True)]
    product = Product(
        image.buffer,
        _block_weights(build, weights, axes, taps, _weight_zero(weights)),
        (shape[0], ends[0] - first[0], ends[1] - first[1], places * shape[3]),
        Window(before=(taps[0] - 1 - first[0], taps[1] - 1 - first[1])),
    )
    if (vector := read_bias(node, image, bias)) is not None:
        repeated = build.map((places, shape[3]), vector.dtype, lambda at: load(vector, at[1:]))
        product = replace(product, bias=build.view(repeated, (repeated.size,)))
    if weights.dtype.is_float:
        return _spread_blocks(build, lower_float(node, product), axes, shape)
    scales = weight_scales(weights, 0)
    scales = np.tile(scales, places) if len(scales) > 1 else scales
    if image.dtype.is_float:
        return _spread_blocks(build, _lower_dynamic(node, product, scales, total_first), axes, shape)
    return _spread_blocks(build, _lower_quantized(node, product, image, bias, scales), axes, shape)


def _block_weights(
    build: Builder, weights: Input, axes: list[shapes.Window], taps: list[int], zero: int
) -> Buffer:
    """[places in a block * outputs, taps, taps, channels], with the taps reversed."""
    (rows, columns), (outputs, _, _, channels) = axes, weights.shape

    def element(at: Indices) -> Expr:
        y, x, output, row, column, channel = at
        where = y + (taps[0] - 1 - row) * rows.stride, x + (taps[1] - 1 - column) * columns.stride
        return load_padded(weights.buffer, (output, *where, channel), zero)

    blocks = build.map((rows.stride, columns.stride, outputs, *taps, channels), weights.buffer.dtype, element)
    return build.view(blocks, (rows.stride * columns.stride * outputs, *taps, channels))


def _spread_blocks(build: Builder, blocks: Buffer, axes: list[shapes.Window], shape: Shape) -> Buffer:
    """Depth to space, then crop to `shape`."""
    (batch, height, width, _), (rows, columns) = blocks.shape, axes
    split = build.view(blocks, (batch, height, width, rows.stride, columns.stride, shape[3]))
    spread = build.transpose(split, (0, 1, 3, 2, 4, 5))
    image = build.view(spread, (batch, height * rows.stride, width * columns.stride, shape[3]))
    if image.shape == shape:
        return image
    top, left = rows.before % rows.stride, columns.before % columns.stride
    return build.map(shape, image.dtype, lambda at: load(image, (at[0], at[1] + top, at[2] + left, at[3])))


_TYPES = "float32, int8, uint8, int16 with int8 weights, dynamic range"

OPERATORS: dict[str, Support] = {
    "CONV_2D": Support(validate_conv2d_operator, f"{_TYPES}, int4 weights"),
    "DEPTHWISE_CONV_2D": Support(validate_depthwise_conv2d_operator, f"{_TYPES}, int8 with int4 weights"),
    "CONV_3D": Support(validate_conv3d_operator, "float32"),
    "TRANSPOSE_CONV": Support(validate_transpose_conv_operator, _TYPES),
    "Convolution2DTransposeBias": Support(validate_transpose_conv_with_bias_operator, "float32"),
}
