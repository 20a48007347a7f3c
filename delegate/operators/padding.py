"""Operators that add a border, and the two that trade a padded image's blocks for batches."""

from __future__ import annotations

from litekiln.graph.extents import same_shape
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, load, select
from litekiln.kernels.ir.indexing import Indices, flatten, load_padded, unflatten
from litekiln.lowering.data_movement import (
    ANY,
    INDICES,
    INT32_ONLY,
    USUAL,
    copied_input,
    integers,
    listed,
    offset_by,
    only_element,
    require_copyable,
    require_quantization_kept,
    require_quantized_alike,
)
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import QUANTIZED

LARGEST_PADDED_RANK = 5


def validate_pad_operator(node: Node) -> Buffer:
    """PAD and PADV2 are one kernel, whose third input is optional."""
    source = copied_input(node, USUAL).buffer
    require(source.rank <= LARGEST_PADDED_RANK, f"ranks above {LARGEST_PADDED_RANK} are not supported")
    before = integers(node, 1, "paddings", INDICES | {DType.INT8, DType.INT16})[::2]
    fill = _fill_value(node)
    if same_shape(node.output.shape, source.shape):
        return source
    offsets = [-amount for amount in before]
    return node.build.map(
        node.output.shape, source.dtype, lambda at: load_padded(source, offset_by(at, offsets), fill)
    )


def _fill_value(node: Node) -> Expr | int:
    source = node.input(0)
    given = node.optional_input(2)
    is_quantized = source.dtype is DType.UINT8 or (source.dtype in QUANTIZED and source.quantization)
    if given is None:
        return node.output.zero_point if is_quantized else 0
    require_copyable(node, USUAL, given)
    if is_quantized:
        require_quantized_alike(node, given)
    return only_element(given.buffer)


def validate_mirror_pad_operator(node: Node) -> Buffer:
    source = copied_input(node, ANY).buffer
    require_quantization_kept(node, node.input(0))
    before = integers(node, 1, "paddings")[::2]
    skipped = 1 if node.options["mode"] == "REFLECT" else 0  # a reflection leaves the edge itself out

    def mirrored(index: Expr, start: int, extent: int) -> Expr:
        # Comparisons on the index itself let a back end split its loop into three straight runs.
        end = start + extent
        right = select(index < end, index - start, end + extent - 1 - skipped - index)
        return select(index < start, start - 1 + skipped - index, right)

    return node.build.map(
        node.output.shape, source.dtype, lambda at: load(source, map(mirrored, at, before, source.shape))
    )


def _blocks_and_margins(node: Node) -> tuple[Buffer, list[int], list[int]]:
    """The source, the block's size on each spatial axis, and the padding or crop at the start of each."""
    source = copied_input(node, ANY)
    require_quantization_kept(node, source)
    blocks = [int(block) for block in integers(node, 1, "block sizes", INT32_ONLY)]
    margins = integers(node, 2, "margins", INT32_ONLY)
    return source.buffer, blocks, margins[::2]


def validate_space_to_batch_nd_operator(node: Node) -> Buffer:
    source, blocks, before = _blocks_and_margins(node)
    fill = node.output.zero_point if source.dtype in QUANTIZED else 0

    def element(at: Indices) -> Expr:
        *phases, batch = unflatten(at[0], (*blocks, source.shape[0]))
        corner = [index * size - start for index, size, start in zip(at[1:-1], blocks, before, strict=True)]
        return load_padded(source, (batch, *offset_by(corner, phases), at[-1]), fill)

    return node.build.map(node.output.shape, source.dtype, element)


def validate_batch_to_space_nd_operator(node: Node) -> Buffer:
    source, blocks, crops = _blocks_and_margins(node)

    def element(at: Indices) -> Expr:
        uncropped = list(zip(offset_by(at[1:-1], crops), blocks, strict=True))
        phases = [index % size for index, size in uncropped]
        batch = flatten((*phases, at[0]), (*blocks, node.output.shape[0]))
        return load(source, (batch, *(index // size for index, size in uncropped), at[-1]))

    return node.build.map(node.output.shape, source.dtype, element)


_PAD = Support(validate_pad_operator, listed(USUAL), f"rank up to {LARGEST_PADDED_RANK}")

OPERATORS = {
    "BATCH_TO_SPACE_ND": Support(validate_batch_to_space_nd_operator, listed(ANY)),
    "MIRROR_PAD": Support(validate_mirror_pad_operator, listed(ANY)),
    "PAD": _PAD,
    "PADV2": _PAD,
    "SPACE_TO_BATCH_ND": Support(validate_space_to_batch_nd_operator, listed(ANY)),
}
