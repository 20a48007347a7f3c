"""Operations that reorder, join or repeat elements. Each folds when its operand's elements are known."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litekiln.graph import get_unsigned_axis
from litekiln.graph.builder import Input
from litekiln.graph.errors import LayerValidationError
from litekiln.graph.shapes import permutation, reshaped
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.draft import Draft, check_size
from litekiln.parsers.builder.extents import (
    Extent,
    Extents,
    Size,
    fixed,
    is_fixed,
    product,
    with_extent,
    with_placeholders,
)
from litekiln.parsers.builder.measuring import indices
from litekiln.parsers.builder.value import INDEX_TYPES, Value, apply, check_same_type, checked, common_order

_MAX_SHAPE_LENGTH = 16  # a longer vector is data, and not the sizes or the paddings of some axes


def transpose(value: Value, axes: Sequence[int]) -> Value:
    axes = permutation(axes, value.rank)
    if value.known is not None:
        return value.like(value.known.transpose(axes))
    return value.viewed(tuple(value.shape[axis] for axis in axes), tuple(map(axes.index, value.order)))


def move_axis(value: Value, source: int, destination: int) -> Value:
    source = get_unsigned_axis(value.rank, source)
    axes = [axis for axis in range(value.rank) if axis != source]
    axes.insert(get_unsigned_axis(value.rank, destination), source)
    return transpose(value, axes)


def reshape(value: Value, shape: Sequence[Extent]) -> Value:
    """Elements move only if axes that merge do not already follow each other in memory."""
    shape = _reshaped(value.draft, value.shape, shape)
    if value.known is not None and is_fixed(shape):
        return value.like(value.known.reshape(fixed(shape)))
    if value.data is not None:
        return Value.tensor(value.draft, value.draft.copy(value.data, shape))
    if shape == value.shape:
        return value
    groups = sorted(
        _matching_axes(value.shape, shape), key=lambda group: max(map(value.order.index, group[0]), default=0)
    )
    source = value.arranged(_with_short_axes([axis for old, _ in groups for axis in old], value.rank))
    return source.viewed(shape, _with_short_axes([axis for _, new in groups for axis in new], len(shape)))


def _reshaped(draft: Draft, shape: Extents, wanted: Sequence[Extent]) -> Extents:
    """`wanted` with its -1, if it has one, filled in."""
    if is_fixed([*shape, *wanted]):
        return reshaped(fixed(shape), fixed(wanted))
    remaining, divisors = list(shape), []
    for extent in wanted:
        if extent in remaining:
            remaining.remove(extent)
        elif extent != -1:
            divisors.append(extent)
    result = tuple(product(remaining) // product(divisors) if extent == -1 else extent for extent in wanted)
    fits = list(wanted).count(-1) <= 1 and draft.may_be_equal([product(shape)], [product(result)])
    check(fits, f"shape {shape} cannot be reshaped to {tuple(wanted)}")
    check_size(result)
    return result


def _matching_axes(before: Extents, after: Extents) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements, leaving out axes of size 1."""
    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    groups: list[tuple[list[int], list[int]]] = []
    while old or new:
        # Runs that leave something of both shapes; if none match, all the rest is one group.
        runs = itertools.product(range(1, len(old)), range(1, len(new)))
        matching = (
            (held, wanted)
            for held, wanted in runs
            if product(before[axis] for axis in old[:held]) == product(after[axis] for axis in new[:wanted])
        )
        held, wanted = next(matching, (len(old), len(new)))
        groups.append((old[:held], new[:wanted]))
        old, new = old[held:], new[wanted:]
    return groups


def _with_short_axes(order: list[int], rank: int) -> tuple[int, ...]:
    for axis in range(rank):
        if axis not in order:
            order.insert(axis, axis)
    return tuple(order)


def merge_axes(value: Value, first: int, last: int) -> Value:
    """Join the axes from `first` up to, but without, `last` into one; an empty run gives an axis of 1."""
    check(0 <= first <= last <= value.rank, f"axes {first} to {last} are out of range for rank {value.rank}")
    merged = product(value.shape[first:last])
    return reshape(value, (*value.shape[:first], merged, *value.shape[last:]))


def unsqueeze(value: Value, axes: Sequence[int]) -> Value:
    shape = value.shape
    for axis in sorted(get_unsigned_axis(value.rank + len(axes), axis) for axis in axes):
        shape = (*shape[:axis], 1, *shape[axis:])
    return reshape(value, shape)


def squeeze(value: Value, axes: Sequence[int] | None = None) -> Value:
    """Drop the given axes, or all of size 1."""
    if axes is None:
        axes = [axis for axis, size in enumerate(fixed(value.shape)) if size == 1]
    dropped = sorted({get_unsigned_axis(value.rank, axis) for axis in axes})
    sizes = [value.shape[axis] for axis in dropped]
    are_short = value.draft.may_be_equal(sizes, [1] * len(sizes))
    check(are_short, f"axes {dropped} of shape {value.shape} are not all of size 1")
    shape = [size for axis, size in enumerate(value.shape) if axis not in dropped]
    if is_fixed(sizes):
        return reshape(value, shape)
    if not value.draft.parent:
        return value.emit("SQUEEZE", [value.stored()], shape, squeeze_dims=dropped)  # which checks the sizes
    # TfLite prepares the branch that is not taken too, so here other sizes must fail only when it runs.
    first = [1 if axis in dropped else size for axis, size in enumerate(value.shape)]
    bounds = indices([0] * value.rank), indices(value.in_order(with_placeholders(first, -1)))
    are_single = apply("EQUAL", Value.of_sizes(value.draft, sizes, DType.INT32), 1)
    return checked(reshape(moved(value, "SLICE", first, *bounds), shape), are_single)


def along_axis(value: Value, rank: int, axis: int) -> Value:
    """Line a value's axes up with those from `axis` on, for broadcasting against a tensor of `rank`."""
    trailing = rank - get_unsigned_axis(rank, axis) - value.rank
    check(trailing >= 0, f"shape {value.shape} does not fit from axis {axis} of rank {rank}")
    return reshape(value, value.shape + (1,) * trailing)


def moved(value: Value, code: str, shape: Sequence[Extent], *operands: Input, **options: object) -> Value:
    """An operator that works in any order of the axes. Its operands must be given in the value's order."""
    inputs, stored = [value.stored(value.order), *operands], value.in_order(shape)
    return Value.tensor(value.draft, value.draft.emit(code, inputs, shapes=[stored], **options), value.order)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    check_same_type(values)
    values = [value for value in values if value.size != 0] or values
    first = values[0]
    axis = get_unsigned_axis(first.rank, axis)
    others = [with_extent(value.shape, axis) for value in values]
    if any(value.rank != first.rank for value in values) or not all(
        first.draft.may_be_equal(others[0], shape) for shape in others
    ):
        shapes = ", ".join(str(value.shape) for value in values)
        raise LayerValidationError(f"shapes {shapes} differ on an axis other than {axis}")
    shape = with_extent(
        [
            min(sizes, key=lambda size: isinstance(size, Size))
            for sizes in zip(*[value.shape for value in values], strict=True)
        ],
        axis,
        sum(value.shape[axis] for value in values),
    )
    check_size(shape)
    known = [value.known for value in values if value.known is not None]
    is_short = is_fixed(shape) and product(shape) <= _MAX_SHAPE_LENGTH
    if len(known) == len(values) and (is_short or all(value.sizes is None for value in values)):
        return first.like(np.concatenate(known, axis))
    if len(values) == 1:
        return first
    order = common_order(values)
    inputs = [value.stored(order) for value in values]
    result = first.emit("CONCATENATION", inputs, shape, order, axis=order.index(axis))
    return (
        replace(result, parts=values)
        if is_short and first.rank == 1 and first.dtype in INDEX_TYPES
        else result
    )


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return concatenate([unsqueeze(value, [axis]) for value in values], axis)


def tile(value: Value, copies: Sequence[Extent]) -> Value:
    check(len(copies) == value.rank, f"{len(copies)} repeat counts do not suit shape {value.shape}")
    shape = [size * count for size, count in zip(value.shape, copies, strict=True)]
    check_size(shape)
    if value.data is not None and is_fixed(copies):
        return value.like(np.tile(value.data, fixed(copies)))
    if all(count == 1 for count in copies):
        return value
    return moved(value, "TILE", shape, value.draft.sizes.vector(value.in_order(copies)))


def expand(value: Value, shape: Sequence[Extent]) -> Value:
    """Broadcast a value and a shape against each other."""
    wanted = (1,) * (value.rank - len(shape)) + tuple(shape)
    shape = value.draft.broadcast(value.shape, wanted)
    check_size(shape)
    if value.data is not None and is_fixed(shape):
        return value.like(np.broadcast_to(value.data, fixed(shape)))
    value, sizes = value.with_rank(len(shape)), value.draft.sizes
    if value.shape == shape:
        return value
    if all(map(sizes.can_compute, shape)):
        return moved(value, "BROADCAST_TO", shape, sizes.vector(value.in_order(shape)))
    both = [sizes.vector(value.in_order(extents)) for extents in (value.shape, wanted)]
    return moved(value, "BROADCAST_TO", shape, value.draft.emit("BROADCAST_ARGS", both))
