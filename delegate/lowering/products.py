"""Sums of products in each number type: what convolutions and matrix products share."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.extents import at_most
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, Epilogue, greatest_total
from litekiln.kernels.ir.expression import Expr, cast, load
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.primitives import Window
from litekiln.kernels.ir.requantize import Requantization, Rounding, requantize
from litekiln.lowering.node import Input, Node, require
from litekiln.lowering.quantized import (
    clamp_to_activation,
    fused_activation,
    requantization_to,
    require_quantized,
    require_symmetric_int16,
)

FLOAT32 = DType.FLOAT32
INT4 = DType.INT4
INT8 = DType.INT8
UINT8 = DType.UINT8
INT16 = DType.INT16
INT32 = DType.INT32
INT64 = DType.INT64

WeightTypes = dict[DType, tuple[DType, ...]]  # the weights that go with each type of input
BIAS_SCALE_TOLERANCE = 0.02  # in steps of the output
_LARGEST_WIDE_MULTIPLIER = 2**13  # past this, TfLite's shift is undefined


@dataclass(frozen=True)
class Product:
    """An operator's operands, arranged for a Contract whose output has `shape`."""

    source: Buffer
    weights: Buffer
    shape: Shape
    window: Window = field(default_factory=Window)
    bias: Buffer | None = None

    def contract(
        self,
        build: Builder,
        dtype: DType,
        finish: Epilogue,
        zero_points: tuple[int, int] = (0, 0),
        accumulator: DType = INT32,
    ) -> Buffer:
        """Add the Contract. `finish` gets totals with no bias; `zero_points` are (source, weights)."""
        return build.contract(
            self.shape,
            dtype,
            self.source,
            self.weights,
            finish,
            window=self.window,
            input_zero=zero_points[0],
            weight_zero=zero_points[1],
            accumulator=accumulator,
        )

    def biased(self, total: Expr, at: Indices) -> Expr:
        return total if self.bias is None else total + cast(load(self.bias, at[3:]), total.dtype)


def matrix_product(build: Builder, rows: Buffer, weights: Buffer, bias: Buffer | None = None) -> Product:
    """`rows`, cut into rows as long as those of `weights` [units, depth], times each of those."""
    units, depth = weights.shape
    count = rows.size // depth
    source = build.view(rows, (1, 1, count, depth))
    return Product(source, build.view(weights, (1, units, 1, 1, depth)), (1, 1, count, units), bias=bias)


def check_types(node: Node, source: Input, weights: Input, weight_types: WeightTypes) -> None:
    require(source.dtype in weight_types, f"{source.dtype} input is not supported")
    require(
        weights.dtype in weight_types[source.dtype],
        f"{source.dtype} input cannot have {weights.dtype} weights",
    )
    require(node.output.dtype is source.dtype, f"{source.dtype} input cannot give {node.output.dtype} output")


def sum_type(node: Node, source: Input) -> DType:
    """The type in which TfLite adds the products up, which is also that of the bias."""
    if source.dtype is not INT16:
        return FLOAT32 if source.dtype.is_float else INT32
    stated: DType = node.options.get("quantized_bias_type", FLOAT32)
    require(stated in (FLOAT32, INT32, INT64), f"quantized_bias_type cannot be {stated}")
    return INT32 if stated is INT32 else INT64


def read_bias(node: Node, source: Input, bias: Input | None, dtype: DType | None = None) -> Buffer | None:
    """The bias as a vector. Its type must be `dtype`, by default that of the sums."""
    if bias is None:
        return None
    expected = dtype or sum_type(node, source)
    require(bias.dtype is expected, f"the bias must be {expected} here, not {bias.dtype}")
    require(bias.dtype.is_float or is_symmetric(bias), "the bias must have a zero point of 0")
    return node.build.view(bias.buffer, (bias.buffer.size,))


def is_symmetric(operand: Input) -> bool:
    return operand.quantization is None or not operand.quantization.zero_points.any()


def weight_scales(weights: Input, channel_axis: int) -> Array:
    """One float32 scale, or one for each output channel."""
    quantization = weights.quantization
    if quantization is None:
        raise UnsupportedError("the weights have no scale")
    if quantization.is_per_axis:
        require(weights.dtype is not UINT8, "uint8 weights cannot have a scale for each channel")
        is_by_channel = len(quantization.scales) == weights.shape[channel_axis]
        require(
            is_by_channel and quantization.axis == channel_axis,
            f"the weights' scales must run along axis {channel_axis}",
        )
    return quantization.scales


def check_bias_scale(node: Node, source: Input, weights: Input, bias: Input | None) -> None:
    """Refuse a bias whose scale is not that of the sums. Only some of TfLite's kernels check it."""
    if bias is not None:
        error = abs(source.scale * weights.scale - bias.scale)
        require(
            error <= BIAS_SCALE_TOLERANCE * node.output.scale,
            "the bias's scale must be the input's times the weights'",
        )


def output_scaling(node: Node, source: Input, scales: Array, rounding: Rounding) -> Requantization:
    """The scaling from sums of `source` times weights with these `scales` to the node's output."""
    output = node.output
    require_quantized(source, output)
    if source.dtype is INT16:
        require_symmetric_int16(source, output)
    multipliers = source.scale * scales.astype(np.float64) / output.scale
    require(
        rounding is not Rounding.WIDE or multipliers.max(initial=0) < _LARGEST_WIDE_MULTIPLIER,
        "the scales give a multiplier that is out of range",
    )
    return requantization_to(output, multipliers, fused_activation(node), rounding)


def lower_float(node: Node, product: Product) -> Buffer:
    activation = fused_activation(node)
    return product.contract(
        node.build, FLOAT32, lambda total, at: clamp_to_activation(product.biased(total, at), activation)
    )


def lower_integer(
    node: Node, product: Product, zero_points: tuple[int, int], scaling: Requantization, sums: DType
) -> Buffer:
    """An integer product, requantized to the node's output. `sums` is the type in which TfLite adds up."""

    def finish(total: Expr, at: Indices) -> Expr:
        return requantize(product.biased(cast(total, sums), at), scaling, at[3])

    # Where no sum can leave int32, that is much the faster type.
    fits_int32 = at_most(greatest_total(product.source, product.weights, *zero_points), 2**31 - 1)
    accumulator = INT32 if sums is INT32 or fits_int32 else INT64
    return product.contract(node.build, node.output.dtype, finish, zero_points, accumulator)
