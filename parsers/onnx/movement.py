"""ONNX's constants, shape arithmetic, and operators that move elements."""

from __future__ import annotations

import numpy as np

from litekiln.graph import get_num_elements_after, get_unsigned_axis
from litekiln.graph.errors import ParseError
from litekiln.graph.shapes import split_sizes
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import channels_first, movement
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
    return movement.expand(reshape(node.constant(node.get("value", np.float32(0))), ()), node.numbers(0))


def _reshape(node: Node) -> Value:
    value, sizes = node.input(), node.numbers(1)
    if not node.get("allowzero", 0):
        sizes = [size or value.shape[axis] for axis, size in enumerate(sizes)]
    return reshape(value, sizes)


def _flatten(node: Node) -> Value:
    value, axis = node.input(), node.get("axis", 1)
    axis += value.rank if axis < 0 else 0
    return merge_axes(merge_axes(value, axis, value.rank), 0, axis)


def _split(node: Node) -> list[Value]:
    value = node.input()
    axis = get_unsigned_axis(value.rank, node.get("axis", 0))
    sizes, extent = node.numbers(1) if node.optional(1) else node.get("split", None), value.shape[axis]
    if node.has("num_outputs"):  # the last piece may be smaller
        node.require("num_outputs", node.output_count)
        step = -(-extent // node.output_count)
        sizes = np.diff(np.minimum(np.arange(node.output_count + 1) * step, extent)).tolist()
    return movement.split(value, axis, sizes or split_sizes(extent, node.output_count))


def _slice(node: Node) -> Value:
    value = node.input()
    if node.version < 10:
        starts, ends, axes, steps = node.get("starts"), node.get("ends"), node.get("axes", None), None
    else:
        starts, ends = node.numbers(1), node.numbers(2)
        axes, steps = (node.numbers(position) if node.optional(position) else None for position in (3, 4))
    ranges = [range(size) for size in value.shape]
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = value.shape[get_unsigned_axis(value.rank, axis)]
        ranges[axis] = range(size)[max(start, -size) : end : step]  # unlike Python, it never starts before 0
    return movement.select(value, ranges)


def _gather(node: Node) -> Value:
    value = node.input()
    axis = get_unsigned_axis(value.rank, node.get("axis", 0))
    return movement.gather(value, movement.wrap_negative(node.input(1), value.shape[axis]), axis)


def _gather_elements(node: Node) -> Value:
    """A gather from the flattened input, at positions that add those along the other axes."""
    value, positions = node.input(0), node.input(1)
    axis = get_unsigned_axis(value.rank, node.get("axis", 0))
    check(value.rank == positions.rank, f"indices of shape {positions.shape} do not suit shape {value.shape}")
    flat = movement.wrap_negative(positions, value.shape[axis]) * get_num_elements_after(value.shape, axis)
    offsets = positions.like(0)
    for other, along in enumerate(np.indices(positions.shape, sparse=True)):
        if other != axis:
            check(along.size <= value.shape[other], f"the indices are longer than axis {other}")
            offsets = offsets + positions.like(along * get_num_elements_after(value.shape, other))
    return movement.gather(reshape(value, [-1]), flat + offsets, 0)


def _pad(node: Node) -> Value:
    value, mode = node.input(), node.choose("mode", _PAD_MODES, "constant")
    if node.version < 11:
        amounts, fill = node.get("pads"), node.get("value", 0)
    else:
        amounts, fill = node.numbers(1), node.optional(2) or 0
    axes = node.numbers(3) if node.optional(3) else range(value.rank)
    check(len(amounts) == 2 * len(axes), f"{len(amounts)} paddings do not suit {len(axes)} axes")
    margins = [(0, 0)] * value.rank
    for place, axis in enumerate(axes):
        margins[get_unsigned_axis(value.rank, axis)] = (amounts[place], amounts[place + len(axes)])
    return movement.pad(value, margins, mode, fill)


def _depth_to_space(node: Node) -> Value:
    blocks_first = node.choose("mode", {"DCR": True, "CRD": False}, "DCR")
    return channels_first.depth_to_space(node.input(), node.get("blocksize"), blocks_first)


def _triangle(node: Node) -> Value:
    value, diagonal = node.input(), node.number(1) if node.optional(1) else 0
    rows, columns = np.indices(value.shape[-2:], sparse=True)
    kept = columns - rows >= diagonal if node.get("upper", 1) else columns - rows <= diagonal
    return apply("SELECT_V2", node.constant(kept), value, value.like(0))


TRANSLATORS: dict[str, Translator] = {
    "Concat": lambda node: movement.concatenate(node.inputs(), node.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda node: movement.expand(node.input(), node.numbers(1)),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Pad": _pad,
    "Range": lambda node: movement.arange(node.input(), *map(node.number, range(3))),
    "Reshape": _reshape,
    "Shape": lambda node: node.constant(
        node.input().shape[node.get("start", 0) : node.get("end", None)], DType.INT64
    ),
    "Size": lambda node: node.constant(node.input().size, DType.INT64),
    "Slice": _slice,
    "SpaceToDepth": lambda node: channels_first.space_to_depth(node.input(), node.get("blocksize")),
    "Split": _split,
    "Squeeze": lambda node: movement.squeeze(node.input(), axes_of(node) or None),
    "Tile": lambda node: movement.tile(node.input(), node.numbers(1)),
    "Transpose": lambda node: transpose(node.input(), node.get("perm", range(node.input().rank)[::-1])),
    "Trilu": _triangle,
    "Unsqueeze": lambda node: movement.unsqueeze(node.input(), axes_of(node)),
}
