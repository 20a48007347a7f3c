"""Operators that keep every element, and change only the shape or the order."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.extents import same
from litekiln.graph.shapes import permutation, resolve_axis
from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import load
from litekiln.kernels.ir.indexing import Indices
from litekiln.lowering.data_movement import (
    ANY,
    INT32_ONLY,
    NUMBERS,
    USUAL,
    Types,
    copied_input,
    integers,
    listed,
    require_quantization_kept,
)
from litekiln.lowering.node import Node, Support, require

BLOCK_TYPES: Types = NUMBERS - {DType.INT16}
SPARSE_TYPES: Types = frozenset({DType.INT8, DType.FLOAT16, DType.FLOAT32})


def validate_reshape_operator(node: Node) -> Buffer:
    return node.build.view(copied_input(node, ANY).buffer, node.output.shape)


def validate_expand_dims_operator(node: Node) -> Buffer:
    integers(node, 1, "axes")
    require_quantization_kept(node, node.input(0))
    return validate_reshape_operator(node)


def validate_densify_operator(node: Node) -> Buffer:
    """Nothing is left to do, since a lowering gets every sparse input as a dense buffer."""
    source = copied_input(node, SPARSE_TYPES).buffer
    require(source.is_constant, "the sparse tensor must be constant")
    return source


def validate_transpose_operator(node: Node) -> Buffer:
    source = copied_input(node, ANY).buffer
    order = permutation(integers(node, 1, "axes", INT32_ONLY), source.rank)
    return _transposed(node, source, source.shape, order)


def validate_depth_to_space_operator(node: Node) -> Buffer:
    source = copied_input(node, BLOCK_TYPES).buffer
    block = node.options["block_size"]
    batches, height, width, depth = source.shape
    return _transposed(node, source, (batches, height, width, block, depth // block), (0, 1, 3, 2, 4))


def validate_space_to_depth_operator(node: Node) -> Buffer:
    source = copied_input(node, BLOCK_TYPES).buffer
    block = node.options["block_size"]
    batches, height, width, depth = node.output.shape
    return _transposed(node, source, (batches, height, block, width, depth // block), (0, 1, 3, 2, 4))


def _transposed(node: Node, source: Buffer, shape: Shape, order: Sequence[int]) -> Buffer:
    """The output that results from seeing `source` under `shape` and putting those axes in `order`."""
    moving = [axis for axis in order if not same(shape[axis], 1)]
    if moving != sorted(moving):
        source = node.build.transpose(node.build.view(source, shape), order)
    return node.build.view(source, node.output.shape)


def validate_reverse_v2_operator(node: Node) -> Buffer:
    source = copied_input(node, USUAL).buffer
    axes = sorted(resolve_axis(axis, source.rank) for axis in integers(node, 1, "axes", INT32_ONLY))
    require(axes and axes == list(range(axes[0], axes[-1] + 1)), f"axes {axes} are not adjacent")

    def mirrored(at: Indices) -> Indices:
        return [source.shape[axis] - 1 - index if axis in axes else index for axis, index in enumerate(at)]

    return node.build.map(source.shape, source.dtype, lambda at: load(source, mirrored(at)))


OPERATORS = {
    "DENSIFY": Support(validate_densify_operator, listed(SPARSE_TYPES)),
    "DEPTH_TO_SPACE": Support(validate_depth_to_space_operator, listed(BLOCK_TYPES)),
    "EXPAND_DIMS": Support(validate_expand_dims_operator, listed(ANY)),
    "RESHAPE": Support(validate_reshape_operator, listed(ANY)),
    "REVERSE_V2": Support(validate_reverse_v2_operator, listed(USUAL), "constant, adjacent axes"),
    "SPACE_TO_DEPTH": Support(validate_space_to_depth_operator, listed(BLOCK_TYPES)),
    "SQUEEZE": Support(validate_reshape_operator, listed(ANY)),
    "TRANSPOSE": Support(validate_transpose_operator, listed(ANY)),
}
