"""TensorFlow's constants, shape arithmetic, and operators that move elements."""

from __future__ import annotations

from functools import partial, reduce

from litekiln.graph import get_unsigned_axis
from litekiln.graph.options import with_defaults
from litekiln.graph.shapes import slice_ranges, split_sizes, strided_slice
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import movement
from litekiln.parsers.builder.draft import indices
from litekiln.parsers.builder.movement import reshape, select, squeeze, unsqueeze
from litekiln.parsers.builder.value import Value
from litekiln.parsers.source import Node, Translator, unary


def _identity(node: Node) -> list[Value]:
    node.ignore("dtype", "shape", "message")
    return node.inputs()


def _constant(node: Node) -> Value:
    return node.constant(node.get("value"), node.get("dtype"))


def _concatenate(node: Node) -> Value:
    values = node.inputs()
    place = 0 if node.operator == "Concat" else len(values) - 1
    return movement.concatenate(values[:place] + values[place + 1 :], node.number(place))


def _pack(node: Node) -> Value:
    axis = node.get("axis", 0)
    return movement.concatenate([unsqueeze(value, [axis]) for value in node.inputs()], axis)


def _pieces(value: Value, axis: int, parts: int | list[int]) -> list[Value]:
    return movement.split(value, axis, split_sizes(value.shape[get_unsigned_axis(value.rank, axis)], parts))


def _unpack(node: Node) -> list[Value]:
    axis = node.get("axis", 0)
    return [squeeze(piece, [axis]) for piece in _pieces(node.input(), axis, node.get("num"))]


def _split_unevenly(node: Node) -> list[Value]:
    node.require("num_split", len(node.numbers(1)))
    return _pieces(node.input(), node.number(2), node.numbers(1))


def _strided_slice(node: Node) -> Value:
    masks = {name: node.get(name, 0) for name in with_defaults("STRIDED_SLICE", {}) if name.endswith("_mask")}
    begin, end, strides = map(node.numbers, (1, 2, 3))
    ranges, shape = strided_slice(
        node.input().shape, begin, end, strides, with_defaults("STRIDED_SLICE", masks)
    )
    return reshape(select(node.input(), ranges), shape)


def _gather(node: Node) -> Value:
    node.ignore("validate_indices")  # they always are
    node.require("batch_dims", 0)
    return movement.gather(node.input(0), node.input(1), node.number(2) if node.operator == "GatherV2" else 0)


def _pad(node: Node) -> Value:
    mode = "constant"
    if node.operator == "MirrorPad":
        mode = node.choose("mode", {"REFLECT": "reflect", "SYMMETRIC": "symmetric"})
    return movement.pad(node.input(), node.data(1).tolist(), mode, node.optional(2) or 0)


def _batch_blocks(code: str, node: Node) -> Value:
    """TensorFlow 1 wraps a dilated convolution in these two."""
    inputs = [node.input().stored(), indices(node.data(1)), indices(node.data(2))]
    return Value.tensor(node.draft, node.draft.emit(code, inputs))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["Identity", "IdentityN", "StopGradient", "Snapshot"], _identity),
    **dict.fromkeys(["PlaceholderWithDefault", "CheckNumerics", "EnsureShape"], _identity),
    **dict.fromkeys(["Pad", "PadV2", "MirrorPad"], _pad),
    "BatchToSpaceND": partial(_batch_blocks, "BATCH_TO_SPACE_ND"),
    "BroadcastTo": lambda node: movement.expand(node.input(), node.numbers(1)),
    "Concat": _concatenate,
    "ConcatV2": _concatenate,
    "Const": _constant,
    "ExpandDims": lambda node: unsqueeze(node.input(), [node.number(1)]),
    "Fill": lambda node: movement.expand(node.input(1), node.numbers(0)),
    "Gather": _gather,
    "GatherV2": _gather,
    "OnesLike": unary(lambda value: movement.expand(value.like(1), value.shape)),
    "Pack": _pack,
    "Range": lambda node: movement.arange(node.input(), *map(node.number, range(3))),
    "Rank": lambda node: node.constant(node.input().rank, DType.INT32),
    "Reshape": lambda node: reshape(node.input(), node.numbers(1)),
    "ReverseV2": lambda node: reduce(movement.reverse, node.numbers(1), node.input()),
    "Shape": lambda node: node.constant(node.input().shape, node.get("out_type", DType.INT32)),
    "Size": lambda node: node.constant(node.input().size, node.get("out_type", DType.INT32)),
    "Slice": lambda node: select(
        node.input(), slice_ranges(node.input().shape, node.numbers(1), node.numbers(2))
    ),
    "SpaceToBatchND": partial(_batch_blocks, "SPACE_TO_BATCH_ND"),
    "Split": lambda node: _pieces(node.input(1), node.number(0), node.get("num_split")),
    "SplitV": _split_unevenly,
    "Squeeze": lambda node: squeeze(node.input(), node.get("squeeze_dims", None) or None),
    "Stack": _pack,
    "StridedSlice": _strided_slice,
    "Tile": lambda node: movement.tile(node.input(), node.numbers(1)),
    "Transpose": lambda node: movement.transpose(node.input(), node.numbers(1)),
    "Unpack": _unpack,
    "ZerosLike": unary(lambda value: movement.expand(value.like(0), value.shape)),
}
