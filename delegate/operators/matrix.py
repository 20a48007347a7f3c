"""Matrix products: FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

import math
from functools import partial
from itertools import zip_longest

import numpy as np

from litekiln.graph.extents import same
from litekiln.graph.tensor import Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.indexing import load_broadcast
from litekiln.kernels.ir.requantize import Rounding
from litekiln.lowering.dynamic_range import Sharing, apply_activation, lower_dynamic_range, quantize_source
from litekiln.lowering.node import Input, Node, Support, require
from litekiln.lowering.products import (
    FLOAT32,
    INT4,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Product,
    WeightTypes,
    check_bias_scale,
    check_types,
    is_symmetric,
    lower_float,
    lower_integer,
    matrix_product,
    output_scaling,
    read_bias,
    sum_type,
    weight_scales,
)

_FULLY_CONNECTED_WEIGHTS: WeightTypes = {
    FLOAT32: (FLOAT32, INT8, UINT8, INT4),
    UINT8: (UINT8,),
    INT8: (INT8, INT4),
    INT16: (INT8, INT4, INT16),
}
_MATMUL_WEIGHTS: WeightTypes = {FLOAT32: (FLOAT32, INT8), INT8: (INT8,), INT16: (INT16, INT8)}
_CLIPPING = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6")


def validate_fully_connected_operator(node: Node) -> Buffer:
    rows = node.input(0)
    weights = node.input(1)
    require(node.options["weights_format"] == "DEFAULT", "shuffled weights are not supported")
    if (rows.dtype, weights.dtype, node.output.dtype) != (UINT8, UINT8, INT16):
        check_types(node, rows, weights, _FULLY_CONNECTED_WEIGHTS)
    require(weights.dtype is not INT4 or is_symmetric(weights), "int4 weights must have a zero point of 0")
    # With int16 weights, and only then, the bias is int32 unless the options say otherwise.
    is_narrow = weights.dtype is INT16 and node.options["quantized_bias_type"] is FLOAT32
    bias = read_bias(node, rows, node.optional_input(2), INT32 if is_narrow else None)
    product = matrix_product(node.build, rows.buffer, weights.buffer, bias)
    return node.build.view(_lower_fully_connected(node, product), node.output.shape)


def _lower_fully_connected(node: Node, product: Product) -> Buffer:
    rows = node.input(0)
    weights = node.input(1)
    activation = node.options["fused_activation_function"]
    if rows.dtype.is_float and not weights.dtype.is_float:
        return _lower_dynamic(node, product, 0, activation)
    require(activation in _CLIPPING, f"the fused activation {activation} needs dynamic-range weights")
    if rows.dtype.is_float:
        return lower_float(node, product)
    scales = weight_scales(weights, 0)
    rounding = Rounding.FLOAT64
    sums = sum_type(node, rows)
    if weights.dtype is INT16:
        rounding = Rounding.WIDE
        sums = INT64
    weight_zero = weights.zero_point if len(scales) == 1 else 0
    if weights.is_sparse:  # TfLite has only its optimised kernel for these
        require(
            rows.dtype is weights.dtype is INT8 and not weight_zero,
            "quantized sparse weights must be symmetric int8, with int8 input",
        )
        rounding = Rounding.DOUBLE
    scaling = output_scaling(node, rows, scales, rounding)
    if len(scales) == 1:
        check_bias_scale(node, rows, weights, node.optional_input(2))
    return lower_integer(node, product, (rows.zero_point, weight_zero), scaling, sums)


def _lower_dynamic(node: Node, product: Product, channel_axis: int, activation: str = "NONE") -> Buffer:
    scales = weight_scales(node.input(1), channel_axis)
    quantize = partial(quantize_source, node.build, product, Sharing.ROW)
    rows = node.input(0).buffer
    if same(product.source.size, rows.size) and not node.options.get("adj_x"):
        # Layers that read the same rows, as attention's three projections do, quantise them once.
        source = node.once(("quantized rows", rows, product.source.shape), quantize)
    else:
        source = quantize()
    return lower_dynamic_range(
        node.build, product, source, scales, lambda value, _: apply_activation(value, activation)
    )


def validate_batch_matmul_operator(node: Node) -> Buffer:
    left, right = node.inputs
    if (left.dtype, right.dtype, node.output.dtype) != (INT8, INT8, INT32):
        check_types(node, left, right, _MATMUL_WEIGHTS)
    return node.build.view(_lower_matmul(node, _batched_product(node, left, right)), node.output.shape)


def _lower_matmul(node: Node, product: Product) -> Buffer:
    left, right = node.inputs
    if right.dtype.is_float or node.output.dtype is INT32:
        require(is_symmetric(left) and is_symmetric(right), "an int32 output needs zero points of 0")
        return product.contract(node.build, node.output.dtype, product.biased)
    if left.dtype.is_float:
        # Over more, TfLite takes one row's scale for another's, and the results could not be checked.
        require(len(node.output.shape) <= 3, "dynamic range allows at most one batch axis")
        last = len(right.shape) - 1
        return _lower_dynamic(node, product, channel_axis=last - 1 if node.options["adj_y"] else last)
    is_wide = left.dtype is INT16
    require(not is_wide or right.zero_point == 0, "int16 input needs weights with a zero point of 0")
    require(right.scale > 0, "the weights have no scale")
    scales = np.array([right.scale], np.float32)
    scaling = output_scaling(node, left, scales, Rounding.WIDE if is_wide else Rounding.DOUBLE)
    zero_points = left.zero_point, right.zero_point
    return lower_integer(node, product, zero_points, scaling, INT64 if is_wide else INT32)


def _batched_product(node: Node, left: Input, right: Input) -> Product:
    """BATCH_MATMUL as a product. Trailing batch axes over which `right` is broadcast join the rows."""
    build = node.build
    *batch, rows, columns = node.output.shape
    source = _oriented(build, left.buffer, node.options["adj_x"])
    weights = _oriented(build, right.buffer, not node.options["adj_y"])
    depth = source.shape[-1]
    right_batch = (1,) * (len(batch) + 2 - weights.rank) + weights.shape[:-2]
    outer = max((axis + 1 for axis, extent in enumerate(right_batch) if not same(extent, 1)), default=0)
    matrices = math.prod(batch[:outer])
    all_rows = math.prod(batch[outer:]) * rows
    source = _broadcast(build, source, (*batch, rows, depth))
    weights = _broadcast(build, weights, (*batch[:outer], *right_batch[outer:], columns, depth))
    return Product(
        build.view(source, (matrices, 1, all_rows, depth)),
        build.view(weights, (matrices, columns, 1, 1, depth)),
        (matrices, 1, all_rows, columns),
    )


def _oriented(build: Builder, matrices: Buffer, is_transposed: bool) -> Buffer:
    last = matrices.rank - 1
    return build.transpose(matrices, (*range(last - 1), last, last - 1)) if is_transposed else matrices


def _broadcast(build: Builder, source: Buffer, shape: Shape) -> Buffer:
    pairs = zip_longest(reversed(source.shape), reversed(shape), fillvalue=1)
    is_stretched = any(same(own, 1) and not same(wanted, 1) for own, wanted in pairs)
    if source.size == 0 or not is_stretched:
        return source
    return build.map(shape, source.dtype, lambda at: load_broadcast(source, at))


OPERATORS: dict[str, Support] = {
    "FULLY_CONNECTED": Support(
        validate_fully_connected_operator,
        "float32, int8, uint8, int16 with int8 or int16 weights, dynamic range, int4 and sparse weights",
        "no shuffled weights",
    ),
    "BATCH_MATMUL": Support(
        validate_batch_matmul_operator,
        "float32, int8 (to int8 or int32), int16, dynamic range",
        "dynamic range up to rank 3",
    ),
}
