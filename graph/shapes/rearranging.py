"""Shape rules of the operators that reshape, join, pad or generate tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from litekiln.graph.extents import as_extent, is_fixed, maximum
from litekiln.graph.shapes.elementwise import broadcast_shape
from litekiln.graph.shapes.operands import Operands, check, resolve_axis, with_size
from litekiln.graph.shapes.slicing import step_count
from litekiln.graph.tensor import DType, Shape

_LARGEST_EXACT = 2**22


def reshaped(shape: Shape, wanted: Sequence[int]) -> Shape:
    """`wanted` with its -1, if it has one, filled in. Where both have zeros, the other sizes decide it."""
    known = math.prod(size for size in wanted if size > 0)
    free = math.prod(size for size in shape if size or 0 not in wanted) // known
    result = tuple(free if size == -1 else as_extent(size) for size in wanted)
    is_valid = list(wanted).count(-1) <= 1 and all(size >= 0 for size in result)
    fits = is_valid and math.prod(result) == math.prod(shape)
    check(fits, f"shape {shape} cannot be reshaped to {tuple(wanted)}")
    return result


def permutation(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    resolved = tuple(resolve_axis(int(axis), rank) for axis in axes)
    check(sorted(resolved) == list(range(rank)), f"{list(axes)} is not a permutation of {rank} axes")
    return resolved


def reshape(operands: Operands) -> Shape:
    operands.expect(1, 2)
    if operands.has(1) and operands.info(1).rank == 1 and operands.info(1).dtype is DType.INT32:
        return reshaped(operands.shape(0), operands.vector(1))
    wanted = operands.options["new_shape"]
    return reshaped(operands.shape(0), () if wanted == (0,) else wanted)  # old files spell a scalar [0]


def squeeze(operands: Operands) -> Shape:
    operands.expect(1)
    shape = operands.shape(0)
    axes = {resolve_axis(axis, len(shape)) for axis in operands.options["squeeze_dims"]}
    check(all(shape[axis] == 1 for axis in axes), f"axes {sorted(axes)} of {shape} are not all of size 1")
    return tuple(size for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1))


def _with_new_axis(shape: Shape, axis: int, size: int) -> Shape:
    axis = resolve_axis(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])


def expand_dims(operands: Operands) -> Shape:
    operands.expect(2)
    return _with_new_axis(operands.shape(0), operands.integer(1), 1)


def transpose(operands: Operands) -> Shape:
    operands.expect(2)
    shape = operands.shape(0)
    return tuple(shape[axis] for axis in permutation(operands.vector(1), len(shape)))


def concatenation(operands: Operands) -> Shape:
    shapes = operands.shapes()
    if not any(shapes) and operands.options["axis"] == 0:
        return (len(shapes),)
    axis = resolve_axis(operands.options["axis"], len(shapes[0]))
    others = with_size(shapes[0], axis)
    alike = all(len(shape) == len(shapes[0]) and with_size(shape, axis) == others for shape in shapes)
    check(alike, f"shapes {', '.join(map(str, shapes))} differ on an axis other than {axis}")
    return with_size(shapes[0], axis, sum(shape[axis] for shape in shapes))


def pack(operands: Operands) -> Shape:
    operands.expect(operands.options["values_count"])
    for position in range(1, len(operands.inputs)):
        operands.require_shape(position, operands.shape(0))
    return _with_new_axis(operands.shape(0), operands.options["axis"], len(operands.inputs))


def _padded(shape: Shape, paddings: Sequence[tuple[int, int]]) -> Shape:
    return tuple(before + size + after for size, (before, after) in zip(shape, paddings, strict=True))


def pad(operands: Operands) -> Shape:
    operands.expect(2, 3)
    if operands.has(2):
        operands.require_size(2, 1)
    shape = operands.shape(0)
    return _padded(shape, operands.pairs(1, len(shape)))


def mirror_pad(operands: Operands) -> Shape:
    operands.expect(2)
    shape = operands.shape(0)
    skipped = 1 if operands.options["mode"] == "REFLECT" else 0  # a reflection leaves the edge itself out
    paddings = operands.pairs(1, len(shape))
    fits = all(maximum(*pair) <= size - skipped for size, pair in zip(shape, paddings, strict=True))
    check(fits, f"paddings {paddings} are more than shape {shape} can mirror")
    return _padded(shape, paddings)


def tile(operands: Operands) -> Shape:
    operands.expect(2)
    shape = operands.shape(0)
    operands.require_size(1, len(shape))
    return tuple(size * copies for size, copies in zip(shape, operands.integers(1), strict=True))


def broadcast_to(operands: Operands) -> Shape:
    operands.expect(2)
    shape = operands.shape(0)
    wanted = operands.vector(1)
    check(broadcast_shape(shape, wanted) == wanted, f"shape {shape} cannot be broadcast to {wanted}")
    return wanted


def _block_size(operands: Operands) -> int:
    operands.expect(1)
    block = int(operands.options["block_size"])
    check(block > 0, f"block size {block} must be positive")
    return block


def space_to_depth(operands: Operands) -> Shape:
    block = _block_size(operands)
    batches, height, width, depth = operands.shape(0, 4)
    check(height % block == width % block == 0, f"blocks of {block} do not tile {height} by {width}")
    return (batches, height // block, width // block, depth * block**2)


def depth_to_space(operands: Operands) -> Shape:
    block = _block_size(operands)
    batches, height, width, depth = operands.shape(0, 4)
    check(depth % block**2 == 0, f"a depth of {depth} is not made of blocks of {block} by {block}")
    return (batches, height * block, width * block, depth // block**2)


def _blocks_and_margins(operands: Operands) -> tuple[Shape, list[int], list[tuple[int, int]]]:
    operands.expect(3)
    shape = operands.shape(0, 3, 4)
    blocks = [int(block) for block in operands.integers(1, (len(shape) - 2,))]
    check(min(blocks) > 0, f"block shape {blocks} must be positive")
    return shape, blocks, operands.pairs(2, len(blocks))


def space_to_batch(operands: Operands) -> Shape:
    shape, blocks, paddings = _blocks_and_margins(operands)
    padded = _padded(shape[1:-1], paddings)
    sizes, remainders = zip(*map(divmod, padded, blocks), strict=True)
    check(not any(remainders), f"blocks of {blocks} do not tile {padded}")
    return (shape[0] * math.prod(blocks), *sizes, shape[-1])


def batch_to_space(operands: Operands) -> Shape:
    shape, blocks, crops = _blocks_and_margins(operands)
    batches, remainder = divmod(shape[0], math.prod(blocks))
    check(not remainder, f"a batch of {shape[0]} is not made of blocks of {blocks}")
    sizes = [size * block - sum(crop) for size, block, crop in zip(shape[1:-1], blocks, crops, strict=True)]
    return (batches, *sizes, shape[-1])


def fill(operands: Operands) -> Shape:
    operands.expect(2)
    operands.require_shape(1, ())
    return operands.vector(0)


def number_range(operands: Operands) -> Shape:
    operands.expect(3)
    for position in range(3):
        operands.require_shape(position, ())
    values: list[Any] = [operands.constant(position)[()] for position in range(3)]
    start, limit, step = values
    is_integer = all(operands.info(position).dtype.is_integer for position in range(3))
    if not (is_integer or is_fixed(*values)):
        is_integer = are_exact_in_float32(values)
        if not is_integer:
            start, limit, step = (np.float32(float(value)) for value in values)
    if is_integer:
        start, limit, step = map(as_extent, values)
    reaches = (step > 0 and start <= limit) or (step < 0 and start >= limit)
    is_finite = is_integer or math.isfinite(start + limit)
    check(reaches and is_finite, f"steps of {step} do not lead from {start} to {limit}")
    return (step_count(start, limit, step) if is_integer else math.ceil((limit - start) / step),)


def are_exact_in_float32(values: Sequence[Any]) -> bool:
    """Whether they are whole numbers, so small that float32 holds their sums and differences too."""
    is_whole = all(not is_fixed(value) or float(value).is_integer() for value in values)
    return is_whole and all(-_LARGEST_EXACT <= value <= _LARGEST_EXACT for value in values)


def shape_of(operands: Operands) -> Shape:
    operands.expect(1)
    return (operands.info(0).rank,)


def rank_of(operands: Operands) -> Shape:
    operands.expect(1)
    return ()


def broadcast_args(operands: Operands) -> Shape:
    operands.expect(2)
    return max(operands.shape(0, 1), operands.shape(1, 1))
