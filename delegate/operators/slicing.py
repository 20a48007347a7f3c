"""Operators that take evenly spaced elements out of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.extents import same
from litekiln.graph.shapes import IndexRange, resolve_axis, slice_ranges, strided_slice
from litekiln.graph.shapes.slicing import slice_masks, sliced_axis_count
from litekiln.graph.tensor import Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT64, Expr, load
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
    require_quantized_alike,
)
from litekiln.lowering.node import Node, Support, require

UNPACK_TYPES: Types = USUAL - {INT64}


def _take(node: Node, source: Buffer, ranges: Sequence[IndexRange], shape: Shape) -> Buffer:
    """The elements at `ranges`, under a `shape` that differs from their lengths only by axes of extent 1."""
    if 0 in shape:
        return node.build.map(shape, source.dtype, lambda _: load(source, [0] * source.rank))
    if all(map(IndexRange.covers, ranges, source.shape)):
        return node.build.view(source, shape)

    def element(at: Indices) -> Expr:
        moving = (index for index, extent in zip(at, shape, strict=True) if not same(extent, 1))
        offsets = [0 if same(taken.length, 1) else next(moving) * taken.step for taken in ranges]
        return load(source, [offset + taken.start for offset, taken in zip(offsets, ranges, strict=True)])

    return node.build.map(shape, source.dtype, element)


def validate_slice_operator(node: Node) -> Buffer:
    source = copied_input(node, ANY).buffer
    ranges = slice_ranges(source.shape, integers(node, 1, "starts"), integers(node, 2, "sizes"))
    return _take(node, source, ranges, node.output.shape)


def validate_strided_slice_operator(node: Node) -> Buffer:
    source = copied_input(node, ANY).buffer
    begin, end, strides = (integers(node, position, "bounds", INT32_ONLY) for position in (1, 2, 3))
    # TfLite lets an ellipsis swallow at least one axis, and then misreads the entries that follow it.
    masks = slice_masks(node.options, len(begin))
    has_inner_ellipsis = any("ellipsis" in mask for mask in masks[:-1])
    covers_an_axis = sliced_axis_count(masks) < source.rank
    require(covers_an_axis or not has_inner_ellipsis, "an inner ellipsis covers no axis")
    return _take(node, source, *strided_slice(source.shape, begin, end, strides, node.options))


def _cut(node: Node, source: Buffer, axis: int, keeps_axis: bool = True) -> list[Buffer]:
    """The outputs as consecutive pieces of one axis."""
    axis = resolve_axis(axis, source.rank)
    ranges = list(map(IndexRange.whole, source.shape))
    pieces = []
    start = 0
    for output in node.outputs:
        ranges[axis] = IndexRange(start, output.shape[axis] if keeps_axis else 1)
        pieces.append(_take(node, source, ranges, output.shape))
        start += ranges[axis].length
    return pieces


def validate_split_operator(node: Node) -> list[Buffer]:
    return _cut(node, copied_input(node, NUMBERS, 1).buffer, integers(node, 0, "axes", INT32_ONLY)[0])


def validate_split_v_operator(node: Node) -> list[Buffer]:
    integers(node, 1, "sizes")
    return _cut(node, copied_input(node, NUMBERS).buffer, integers(node, 2, "axes", INT32_ONLY)[0])


def validate_unpack_operator(node: Node) -> list[Buffer]:
    source = copied_input(node, UNPACK_TYPES)
    require_quantized_alike(node, source)
    return _cut(node, source.buffer, node.options["axis"], keeps_axis=False)


OPERATORS = {
    "SLICE": Support(validate_slice_operator, listed(ANY)),
    "SPLIT": Support(validate_split_operator, listed(NUMBERS)),
    "SPLIT_V": Support(validate_split_v_operator, listed(NUMBERS)),
    "STRIDED_SLICE": Support(validate_strided_slice_operator, listed(ANY)),
    "UNPACK": Support(validate_unpack_operator, listed(UNPACK_TYPES)),
}
