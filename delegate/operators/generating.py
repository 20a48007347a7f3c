"""Operators that make a tensor out of shapes and scalars. Most of their results are constants."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litekiln.graph.extents import is_fixed
from litekiln.graph.shapes import broadcast_shape, resolve_axis
from litekiln.graph.shapes.rearranging import are_exact_in_float32
from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import FLOAT32, Expr, as_index, cast, constant, equal, load, select
from litekiln.kernels.ir.indexing import Indices
from litekiln.lowering.data_movement import (
    ANY,
    INDICES,
    INT32_ONLY,
    NUMBERS,
    Types,
    copied_input,
    integers,
    listed,
    only_element,
    require_copyable,
    require_quantization_kept,
)
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import require_type

WIDE_TYPES: Types = INDICES | {FLOAT32}
ONE_HOT_TYPES: Types = NUMBERS - {DType.INT16} | {DType.BOOL}


def _known(node: Node, values: ArrayLike) -> Buffer:
    return node.build.literal(np.array(values, object), node.output.dtype)


def validate_shape_operator(node: Node) -> Buffer:
    require_type(node.output, INDICES, "sizes")
    require(node.output.dtype is node.options["out_type"], "the output does not have the type `out_type`")
    return _known(node, node.input(0).shape)


def validate_rank_operator(node: Node) -> Buffer:
    require_type(node.output, INT32_ONLY, "ranks")
    return _known(node, len(node.input(0).shape))


def validate_broadcast_args_operator(node: Node) -> Buffer:
    require_copyable(node, INDICES, *node.inputs)
    return _known(node, broadcast_shape(*(tuple(integers(node, position, "sizes")) for position in (0, 1))))


def validate_fill_operator(node: Node) -> Buffer:
    integers(node, 0, "sizes")
    value = copied_input(node, ANY, 1)
    require_quantization_kept(node, value)
    return node.build.map(node.output.shape, value.dtype, lambda _: only_element(value.buffer))


def validate_zeros_like_operator(node: Node) -> Buffer:
    dtype = copied_input(node, WIDE_TYPES).dtype
    return node.build.map(node.output.shape, dtype, lambda _: constant(0, dtype))


def validate_range_operator(node: Node) -> Buffer:
    require_copyable(node, WIDE_TYPES, *node.inputs)
    dtype = node.output.dtype
    bounds: list[Any] = [operand.sizes("bounds")[()] for operand in node.inputs]
    if is_fixed(*bounds) or not (dtype.is_integer or are_exact_in_float32(bounds)):
        return _fixed_range(node)
    start, _, step = (constant(bound, dtype) for bound in bounds)
    return node.build.map(node.output.shape, dtype, lambda at: cast(at[0], dtype) * step + start)


def _fixed_range(node: Node) -> Buffer:
    start = node.input(0).constant("start")
    step = node.input(2).constant("step")
    shape = tuple(map(int, node.output.shape))

    def running_sum() -> Array:
        """TfLite adds one step at a time, so a float's rounding errors build up."""
        terms = np.full(shape, step)
        terms[:1] = start
        return np.cumsum(terms, dtype=terms.dtype)

    return Buffer(shape, node.output.dtype, running_sum)


def validate_one_hot_operator(node: Node) -> Buffer:
    indices, _, on, off = node.inputs
    require_type(indices, INDICES, "indices")
    integers(node, 1, "depths")
    require_copyable(node, ONE_HOT_TYPES, on, off)
    axis = resolve_axis(node.options["axis"], len(node.output.shape))

    def element(at: Indices) -> Expr:
        chosen = as_index(load(indices.buffer, (*at[:axis], *at[axis + 1 :])))
        return select(equal(chosen, at[axis]), only_element(on.buffer), only_element(off.buffer))

    return node.build.map(node.output.shape, on.dtype, element)


OPERATORS = {
    "BROADCAST_ARGS": Support(validate_broadcast_args_operator, listed(INDICES), "constant shapes"),
    "FILL": Support(validate_fill_operator, listed(ANY)),
    "ONE_HOT": Support(validate_one_hot_operator, listed(ONE_HOT_TYPES)),
    "RANGE": Support(validate_range_operator, listed(WIDE_TYPES)),
    "RANK": Support(validate_rank_operator, "any"),
    "SHAPE": Support(validate_shape_operator, "any"),
    "ZEROS_LIKE": Support(validate_zeros_like_operator, listed(WIDE_TYPES)),
}
