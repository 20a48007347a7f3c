"""TensorFlow's constants, shape arithmetic, and operators that move elements."""

from __future__ import annotations

from functools import partial, reduce

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import indexing, movement, slicing
from litekiln.parsers.builder.extents import Extent, product
from litekiln.parsers.builder.measuring import indices
from litekiln.parsers.builder.movement import squeeze, unsqueeze
from litekiln.parsers.builder.value import Value
from litekiln.parsers.source import Node, Translator, unary

_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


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
    return movement.stack(node.inputs(), node.get("axis", 0))


def _unpack(node: Node) -> list[Value]:
    axis = node.get("axis", 0)
    return [squeeze(piece, [axis]) for piece in slicing.split(node.input(), axis, node.get("num"))]


def _split_unevenly(node: Node) -> list[Value]:
    node.require("num_split", len(node.extents(1)))
    return slicing.split(node.input(), node.number(2), node.extents(1))


def _slice(node: Node) -> Value:
    value, starts = node.input(), node.extents(1)
    sides = zip(value.shape, starts, node.extents(2), strict=True)
    return slicing.crop(
        value, starts, [extent - start if size == -1 else size for extent, start, size in sides]
    )


def _strided_slice(node: Node) -> Value:
    bounds = list(zip(*map(node.extents, (1, 2, 3)), strict=True))
    masks = [
        {name for name in _MASKS if node.get(f"{name}_mask", 0) >> entry & 1} for entry in range(len(bounds))
    ]
    skipped = node.input().rank - sum(not mask & {"ellipsis", "new_axis"} for mask in masks)
    check(skipped >= 0, f"there are more slices than shape {node.input().shape} has axes")
    value, parts, shrunk = node.input(), [], []
    for mask, (begin, end, stride) in zip(masks, bounds, strict=True):
        if "ellipsis" in mask:
            parts += [slicing.WHOLE] * skipped
        elif "new_axis" in mask:
            value = unsqueeze(value, [len(parts)])
            parts.append(slicing.WHOLE)
        elif "shrink_axis" in mask:
            shrunk.append((len(parts), begin))
            parts.append(slicing.WHOLE)
        else:
            parts.append(slice(None if "begin" in mask else begin, None if "end" in mask else end, stride))
    value = slicing.select(value, parts + [slicing.WHOLE] * (value.rank - len(parts)))
    for axis, position in reversed(shrunk):
        value = indexing.gather_from_either_end(
            value, Value.of_sizes(node.draft, position, DType.INT32), axis
        )
    return value


def _pairs(node: Node, position: int) -> list[tuple[Extent, Extent]]:
    amounts = node.extents(position)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _gather(node: Node) -> Value:
    node.ignore("validate_indices")  # they always are
    node.require("batch_dims", 0)
    return indexing.gather(node.input(0), node.input(1), node.number(2) if node.operator == "GatherV2" else 0)


def _pad(node: Node) -> Value:
    mode = "constant"
    if node.operator == "MirrorPad":
        mode = node.choose("mode", {"REFLECT": "reflect", "SYMMETRIC": "symmetric"})
    return slicing.pad(node.input(), _pairs(node, 1), mode, node.optional(2) or 0)


def _batch_blocks(code: str, node: Node) -> Value:
    """TensorFlow 1 wraps a dilated convolution in these two."""
    image, blocks, margins = node.input(), node.numbers(1), _pairs(node, 2)
    sides = list(zip(image.shape[1:-1], blocks, map(sum, margins), strict=True))
    if code == "SPACE_TO_BATCH_ND":
        shape = [
            image.shape[0] * product(blocks),
            *[(extent + margin) // block for extent, block, margin in sides],
        ]
    else:
        shape = [
            image.shape[0] // product(blocks),
            *[extent * block - margin for extent, block, margin in sides],
        ]
    inputs = [image.stored(), indices(blocks), Value.of_sizes(node.draft, margins, DType.INT32).stored()]
    return image.emit(code, inputs, [*shape, image.shape[-1]])


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["Identity", "IdentityN", "StopGradient", "Snapshot"], _identity),
    **dict.fromkeys(["PlaceholderWithDefault", "CheckNumerics", "EnsureShape"], _identity),
    **dict.fromkeys(["Pad", "PadV2", "MirrorPad"], _pad),
    "BatchToSpaceND": partial(_batch_blocks, "BATCH_TO_SPACE_ND"),
    "BroadcastTo": lambda node: movement.expand(node.input(), node.extents(1)),
    "Concat": _concatenate,
    "ConcatV2": _concatenate,
    "Const": _constant,
    "ExpandDims": lambda node: unsqueeze(node.input(), [node.number(1)]),
    "Fill": lambda node: movement.expand(node.input(1), node.extents(0)),
    "Gather": _gather,
    "GatherV2": _gather,
    "OnesLike": unary(lambda value: movement.expand(value.like(1), value.shape)),
    "Pack": _pack,
    "Range": lambda node: indexing.arange(*map(node.input, range(3))),
    "Rank": lambda node: node.constant(node.input().rank, DType.INT32),
    "Reshape": lambda node: indexing.reshape_as_computed(node.input(), node.extents(1)),
    "ReverseV2": lambda node: reduce(slicing.reverse, node.numbers(1), node.input()),
    "Shape": lambda node: indexing.shape_of(node.input(), node.get("out_type", DType.INT32)),
    "Size": lambda node: Value.of_sizes(node.draft, node.input().size, node.get("out_type", DType.INT32)),
    "Slice": _slice,
    "SpaceToBatchND": partial(_batch_blocks, "SPACE_TO_BATCH_ND"),
    "Split": lambda node: slicing.split(node.input(1), node.number(0), node.get("num_split")),
    "SplitV": _split_unevenly,
    "Squeeze": lambda node: squeeze(node.input(), node.get("squeeze_dims", None) or None),
    "Stack": _pack,
    "StridedSlice": _strided_slice,
    "Tile": lambda node: movement.tile(node.input(), node.extents(1)),
    "Transpose": lambda node: movement.transpose(node.input(), node.numbers(1)),
    "Unpack": _unpack,
    "ZerosLike": unary(lambda value: movement.expand(value.like(0), value.shape)),
}
