"""Adapters for the formats that put channels before the spatial axes, in images and in filters."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.shapes.operands import check
from litekiln.parsers.builder import layers
from litekiln.parsers.builder.geometry import Sweep
from litekiln.parsers.builder.movement import merge_axes, move_axis, reshape
from litekiln.parsers.builder.value import Value


def to_last(image: Value) -> Value:
    return move_axis(image, 1, -1)


def to_first(image: Value) -> Value:
    return move_axis(image, -1, 1)


def convolve(
    image: Value, weights: Value, bias: Value | None, axes: Sequence[Sweep], groups: int, transposed: bool
) -> Value:
    """The filter is [outputs, inputs of a group, *window], or [inputs, outputs of a group, *window]."""
    if transposed:
        check(groups > 0, f"there cannot be {groups} groups")
        grouped = reshape(weights, (groups, -1, *weights.shape[1:]))
        weights = merge_axes(move_axis(grouped, 1, 2), 0, 2)
    layer = layers.convolve_transposed if transposed else layers.convolve
    result = layer(to_last(image), to_last(weights), axes, groups)
    return to_first(result if bias is None else result + reshape(bias, result.shape[-1:]))


def depth_to_space(image: Value, block: int, blocks_first: bool = True) -> Value:
    """Spread the channels, [block, block, depth] or else [depth, block, block], over blocks of pixels."""
    check(image.rank == 4, f"an image of shape {image.shape} does not have 4 axes")
    batches, _, height, width = image.shape
    if not blocks_first:
        image = merge_axes(move_axis(reshape(image, (batches, -1, block * block, height, width)), 1, 2), 1, 3)
    shape = (batches, height * block, width * block, image.shape[1] // block**2)
    return to_first(image.emit("DEPTH_TO_SPACE", [to_last(image).stored()], shape, block_size=block))


def space_to_depth(image: Value, block: int) -> Value:
    check(image.rank == 4, f"an image of shape {image.shape} does not have 4 axes")
    batches, depth, height, width = image.shape
    image.draft.may_be_equal([height % block, width % block], [0, 0])
    shape = (batches, height // block, width // block, depth * block**2)
    return to_first(image.emit("SPACE_TO_DEPTH", [to_last(image).stored()], shape, block_size=block))
