"""ONNX's constants, shape arithmetic, and operators that move elements."""

from __future__ import annotations

import itertools

import numpy as np

from litekiln.graph import get_unsigned_axis
from litekiln.graph.errors import ParseError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import channels_first, movement, slicing
from litekiln.parsers.builder.extents import (
    Extent,
    ceiling_quotient,
    is_fixed,
    is_read_from_data,
    minimum,
)
from litekiln.parsers.builder.indexing import (
    arange,
    extents_of,
    positions_along,
    reshape_as_computed,
    shape_of,
)
from litekiln.parsers.builder.movement import merge_axes, reshape, transpose
from litekiln.parsers.builder.value import Value, apply
from litekiln.parsers.onnx.arithmetic import axes_of
from litekiln.parsers.source import Node, Translator

_CONSTANT_KINDS = {
    "value": None,
    "value_float": DType.FLOAT32,
    "value_floats": DType.FLOAT32,
    "value_int": DType.INT64,
    "value_ints": DType.INT64,
}
_PAD_MODES = {name: name for name in ("constant", "reflect", "edge", "wrap")}


def _constant(node: Node) -> Value:
    for name, dtype in _CONSTANT_KINDS.items():
        if node.has(name):
            return node.constant(node.get(name), dtype)
    raise ParseError("it has no numeric value")


def _constant_of_shape(node: Node) -> Value:
    return movement.expand(reshape(node.constant(node.get("value", np.float32(0))), ()), node.extents(0))


def _reshape(node: Node) -> Value:
    value, sizes = node.input(), node.extents(1)
    if node.get("allowzero", 0):
        return reshape_as_computed(value, sizes)
    for axis, (size, own) in enumerate(zip(sizes, value.shape, strict=False)):
        if size == 0 or is_read_from_data(size):
            wanted = Value.of_sizes(node.draft, size, DType.INT32)
            (sizes[axis],) = extents_of(
                apply("SELECT_V2", apply("EQUAL", wanted, 0), wanted.like(own), wanted)
            )
    return reshape_as_computed(value, sizes)


def _flatten(node: Node) -> Value:
    value, axis = node.input(), node.get("axis", 1)
    axis += value.rank if axis < 0 else 0
    return merge_axes(merge_axes(value, axis, value.rank), 0, axis)


def _split(node: Node) -> list[Value]:
    value, count = node.input(), node.output_count
    axis = get_unsigned_axis(value.rank, node.get("axis", 0))
    sizes, extent = node.extents(1) if node.optional(1) else node.get("split", None), value.shape[axis]
    if node.has("num_outputs"):  # the last piece may be smaller
        node.require("num_outputs", count)
        ends = [minimum(ceiling_quotient(extent, count) * place, extent) for place in range(1, count)]
        sizes = [end - start for start, end in itertools.pairwise([0, *ends, extent])]
    return slicing.split(value, axis, sizes or count)


def _slice(node: Node) -> Value:
    value = node.input()
    if node.version < 10:
        starts, ends, axes, steps = node.get("starts"), node.get("ends"), node.get("axes", None), None
    else:
        starts, ends = node.extents(1), node.extents(2)
        axes = node.numbers(3) if node.optional(3) else None
        steps = node.extents(4) if node.optional(4) else None
    parts = [slicing.WHOLE] * value.rank
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = value.shape[get_unsigned_axis(value.rank, axis)]
        # Unlike Python's, a slice that runs backwards never starts before 0.
        parts[axis] = slice(max(start, -size) if is_fixed([start, size]) else start, end, step)
    return slicing.select(value, parts)


def _pad(node: Node) -> Value:
    value, mode = node.input(), node.choose("mode", _PAD_MODES, "constant")
    if node.version < 11:
        amounts, fill = node.get("pads"), node.get("value", 0)
    else:
        amounts, fill = node.extents(1), node.optional(2) or 0
    axes = node.numbers(3) if node.optional(3) else range(value.rank)
    check(len(amounts) == 2 * len(axes), f"{len(amounts)} paddings do not suit {len(axes)} axes")
    margins: list[tuple[Extent, Extent]] = [(0, 0)] * value.rank
    for place, axis in enumerate(axes):
        margins[get_unsigned_axis(value.rank, axis)] = (amounts[place], amounts[place + len(axes)])
    return slicing.pad(value, margins, mode, fill)


def _depth_to_space(node: Node) -> Value:
    blocks_first = node.choose("mode", {"DCR": True, "CRD": False}, "DCR")
    return channels_first.depth_to_space(node.input(), node.get("blocksize"), blocks_first)


def _triangle(node: Node) -> Value:
    value, diagonal = node.input(), node.extent(1) if node.optional(1) else 0
    above = positions_along(value, -1) - positions_along(value, -2)
    kept = apply("GREATER_EQUAL" if node.get("upper", 1) else "LESS_EQUAL", above, diagonal)
    return apply("SELECT_V2", kept, value, value.like(0))


def _shape(node: Node) -> Value:
    return slicing.take(
        shape_of(node.input(), DType.INT64), 0, slice(node.get("start", 0), node.get("end", None))
    )


TRANSLATORS: dict[str, Translator] = {
    "Concat": lambda node: movement.concatenate(node.inputs(), node.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda node: movement.expand(node.input(), node.extents(1)),
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": lambda node: arange(*map(node.input, range(3))),
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda node: Value.of_sizes(node.draft, node.input().size, DType.INT64),
    "Slice": _slice,
    "SpaceToDepth": lambda node: channels_first.space_to_depth(node.input(), node.get("blocksize")),
    "Split": _split,
    "Squeeze": lambda node: movement.squeeze(node.input(), axes_of(node) or None),
    "Tile": lambda node: movement.tile(node.input(), node.extents(1)),
    "Transpose": lambda node: transpose(node.input(), node.get("perm", range(node.input().rank)[::-1])),
    "Trilu": _triangle,
    "Unsqueeze": lambda node: movement.unsqueeze(node.input(), axes_of(node)),
}
