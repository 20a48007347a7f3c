"""Shape rules of the elementwise operators and the reductions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from litekiln.graph.extents import current, is_fixed, same, same_shape
from litekiln.graph.shapes.operands import Operands, check, resolve_axis, with_size
from litekiln.graph.tensor import Shape


def broadcast_shape(*shapes: Shape) -> Shape:
    if all(same_shape(shape, shapes[0]) for shape in shapes):
        return shapes[0]
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = _stretched(sizes)
        agree = all(size == stretched[0] for size in stretched)
        check(agree, f"shapes {', '.join(map(str, shapes))} do not broadcast")
        result.append(next(filter(is_fixed, stretched), stretched[0]))
    return tuple(reversed(result))


def _stretched(sizes: Sequence[int]) -> list[int]:
    """The sizes of one axis that are not broadcast. A free size of 1 is broadcast only if it has to be."""
    candidates = [size for size in sizes if not same(size, 1)]
    if all(current(size) == 1 for size in candidates):
        return candidates or [1]
    return [size for size in candidates if current(size) != 1 or size != 1]


def reduction_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """The axes to reduce, sorted and without repeats. TfLite ignores those given for a scalar."""
    return tuple(sorted({resolve_axis(int(axis), rank) for axis in axes})) if rank else ()


def unary(operands: Operands) -> Shape:
    operands.expect(1)
    return operands.shape(0)


def along_last_axis(operands: Operands) -> Shape:
    check(operands.shape(0), "the input must not be a scalar")
    return unary(operands)


def local_response(operands: Operands) -> Shape:
    operands.expect(1)
    return operands.shape(0, 4)


def binary(operands: Operands) -> Shape:
    operands.expect(2)
    return broadcast_shape(operands.shape(0), operands.shape(1))


def all_alike(operands: Operands) -> Shape:
    check(len(operands.inputs) >= 2, f"expected at least 2 inputs, got {len(operands.inputs)}")
    for position in range(1, len(operands.inputs)):
        operands.require_shape(position, operands.shape(0))
    return operands.shape(0)


def two_alike(operands: Operands) -> Shape:
    operands.expect(2)
    return all_alike(operands)


def select(operands: Operands) -> Shape:
    """SELECT, whose condition is a scalar, or has the shape of the values, or picks whole rows of them."""
    operands.expect(3)
    condition, chosen, other = shapes = operands.shapes()
    is_rank_usual = len(condition) <= len(chosen) == len(other)
    if not is_rank_usual and all(math.prod(shape) == 1 for shape in shapes):
        return broadcast_shape(*shapes)
    operands.require_shape(2, chosen)
    fits = len(condition) in (0, 1, len(chosen)) and condition == chosen[: len(condition)]
    check(
        fits or math.prod(condition) == math.prod(chosen) == 1,
        f"a condition of shape {condition} cannot pick from {chosen}",
    )
    return chosen


def select_v2(operands: Operands) -> Shape:
    operands.expect(3)
    return broadcast_shape(*operands.shapes())


def reduce(operands: Operands) -> Shape:
    operands.expect(2)
    shape = operands.shape(0)
    axes = reduction_axes(operands.integers(1), len(shape))
    if operands.options["keep_dims"]:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def arg_extreme(operands: Operands) -> Shape:
    operands.expect(2)
    shape = operands.shape(0)
    axis = resolve_axis(operands.integer(1), len(shape))
    result = with_size(shape, axis)
    check(shape[axis] or 0 in result, f"axis {axis} of shape {shape} is empty")
    return result


def along_given_axes(operands: Operands) -> Shape:
    operands.expect(2)
    (count,) = operands.shape(1, 1)
    shape = operands.shape(0)
    check(count <= len(shape), f"{count} axes are too many for shape {shape}")
    return shape


def cumulative(operands: Operands) -> Shape:
    operands.expect(2)
    operands.require_size(1, 1)
    check(operands.shape(0), "the input must not be a scalar")
    return operands.shape(0)
