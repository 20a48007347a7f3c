"""Operations that cut tensors up, or pad them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litekiln.graph import get_unsigned_axis
from litekiln.graph.shapes import split_sizes
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.draft import check_size
from litekiln.parsers.builder.extents import (
    LARGEST,
    Extent,
    Size,
    derived,
    fixed,
    is_fixed,
    maximum,
    with_extent,
)
from litekiln.parsers.builder.indexing import counting, gather
from litekiln.parsers.builder.movement import expand, moved, reshape
from litekiln.parsers.builder.value import Operand, Value, apply, check_same_type

Margins = Sequence[tuple[Extent, Extent]]  # before and after each axis
WHOLE = slice(None)


class _Cut(NamedTuple):
    """What is kept of one axis, with bounds that mean what they do in Python."""

    start: Extent
    stop: Extent
    step: Extent
    length: Extent


def _slice_length(extent: int, start: int, stop: int, step: int) -> int:
    return len(range(extent)[start:stop:step])


def _cut(extent: Extent, part: slice) -> _Cut:
    step = 1 if part.step is None else part.step
    check(step != 0, "a slice has a step of 0")
    if is_fixed([extent, part.start, part.stop, step]):
        taken = range(extent)[part]
        if len(taken) <= 1:
            return _Cut(taken.start, taken.start + len(taken), 1, len(taken))
        # A slice that runs backwards to the front must end before it, and -1 would mean the last index.
        return _Cut(taken[0], taken[-1] + 1 if step > 0 else taken[-1] - 1 - extent, step, len(taken))
    if part.start is None or part.stop is None:
        first, last = (0, LARGEST) if step > 0 else (-1, -LARGEST)
        part = slice(first if part.start is None else part.start, last if part.stop is None else part.stop)
    start, stop, step = map(_within_int32, (part.start, part.stop, step))
    if (start, stop, step) in ((0, LARGEST, 1), (0, extent, 1), (-1, -LARGEST, -1)):
        return _Cut(start, stop, step, extent)
    return _Cut(start, stop, step, derived(_slice_length, [extent, start, stop, step]))


def _within_int32(bound: Extent) -> Extent:
    return bound if isinstance(bound, Size) else min(max(int(bound), -LARGEST), LARGEST)


def select(value: Value, parts: Sequence[slice]) -> Value:
    """Slice each axis, as Python would."""
    cuts = [_cut(extent, part) for extent, part in zip(value.shape, parts, strict=True)]
    shape = tuple(cut.length for cut in cuts)
    if 0 in shape and is_fixed(shape):
        return value.like(np.empty(fixed(shape)))
    if shape == value.shape and all(cut.step == 1 for cut in cuts):
        return value
    if value.known is not None and is_fixed(itertools.chain(*cuts)):
        return value.like(value.known[tuple(slice(*cut[:3]) for cut in cuts)])
    if all(
        cut.step == 1 and (cut.length == extent or is_fixed(cut))
        for cut, extent in zip(cuts, value.shape, strict=True)
    ):
        return crop(value, [cut.start for cut in cuts], shape)
    starts, stops, steps, _ = zip(*value.in_order(cuts), strict=True)
    return moved(value, "STRIDED_SLICE", shape, *map(value.draft.sizes.vector, (starts, stops, steps)))


def crop(value: Value, starts: Sequence[Extent], shape: Sequence[Extent]) -> Value:
    """The box of the given shape that begins at `starts`. It must lie within the value."""
    if tuple(shape) == value.shape and not any(starts):
        return value
    ends = [start + size for start, size in zip(starts, shape, strict=True)]
    for start, end, extent in zip(starts, ends, value.shape, strict=True):
        is_inside = not is_fixed([start, end, extent]) or 0 <= start <= end <= extent
        check(is_inside, f"a slice from {start} to {end} leaves an axis of {extent}")
        value.draft.family.naturals.update((start, extent - end))
    if is_fixed([*starts, *shape]) and (value.known is not None or 0 in shape):
        return select(value, list(map(slice, starts, ends)))
    sizes = [
        -1 if isinstance(size, Size) and end == extent else size
        for size, end, extent in zip(shape, ends, value.shape, strict=True)
    ]
    return moved(
        value, "SLICE", shape, *[value.draft.sizes.vector(value.in_order(row)) for row in (starts, sizes)]
    )


def take(value: Value, axis: int, part: slice) -> Value:
    """Slice one axis, as Python would."""
    axis = get_unsigned_axis(value.rank, axis)
    return select(value, [part if other == axis else WHOLE for other in range(value.rank)])


def narrow(value: Value, axis: int, start: Extent, length: Extent) -> Value:
    axis = get_unsigned_axis(value.rank, axis)
    return crop(value, with_extent([0] * value.rank, axis, start), with_extent(value.shape, axis, length))


def reverse(value: Value, axis: int) -> Value:
    return take(value, axis, slice(None, None, -1))


def split(value: Value, axis: int, parts: int | Sequence[Extent]) -> list[Value]:
    """Cut an axis into so many equal pieces, or into pieces of the given sizes, of which one may be -1."""
    extent = value.shape[get_unsigned_axis(value.rank, axis)]
    sizes: Sequence[Extent]
    if isinstance(parts, int):
        sizes = [extent // parts] * parts if isinstance(extent, Size) else split_sizes(extent, parts)
    else:
        sizes = [extent - sum(parts) - 1 if size == -1 else size for size in parts]
    if extent == 0:
        sizes = [0 if isinstance(size, Size) else size for size in sizes]
    fits = value.draft.may_be_equal([sum(sizes)], [extent])
    check(fits, f"an axis of {extent} cannot be split into {list(sizes)}")
    return [narrow(value, axis, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


def pad(value: Value, margins: Margins, mode: str = "constant", fill: Operand = 0) -> Value:
    """Pad in one of NumPy's modes: constant, reflect, symmetric, edge or wrap. A negative margin crops."""
    check(len(margins) == value.rank, f"{len(margins)} pairs of paddings do not suit shape {value.shape}")
    shape = [before + size + after for size, (before, after) in zip(value.shape, margins, strict=True)]
    check_size(shape)

    def positive_part(margin: Extent) -> Extent:
        return margin if value.draft.is_natural(margin) else maximum(margin, 0)

    added = [(positive_part(before), positive_part(after)) for before, after in margins]
    starts = [grown - before for (grown, _), (before, _) in zip(added, margins, strict=True)]
    if mode == "constant":  # cropped last, since a crop may reach into the other side's padding
        filler = fill if isinstance(fill, Value) else value.like(fill)
        return crop(_pad_constant(value, added, filler), starts, shape)
    kept = [size - sum(pair) for size, pair in zip(shape, added, strict=True)]
    return _pad_from_edges(crop(value, starts, kept), added, mode)


def _padding(value: Value, margins: Margins) -> tuple[list[Extent], Value]:
    """The padded shape, and the operand that says how much to pad."""
    shape = [before + size + after for size, (before, after) in zip(value.shape, margins, strict=True)]
    return shape, Value.of_sizes(value.draft, value.in_order(margins), DType.INT32)


def _pad_constant(value: Value, margins: Margins, fill: Value) -> Value:
    check_same_type([value, fill])
    if not any(itertools.chain(*margins)):
        return value
    fill, (shape, amounts) = reshape(fill, ()), _padding(value, margins)
    if value.size == 0:
        return expand(fill, shape)
    if value.data is not None and fill.data is not None and amounts.data is not None:
        return value.like(np.pad(value.data, amounts.data, constant_values=fill.data))
    if fill.data is not None and not fill.data:
        return moved(value, "PAD", shape, amounts.stored())
    return moved(value, "PADV2", shape, amounts.stored(), fill.stored())


def _pad_from_edges(value: Value, margins: Margins, mode: str) -> Value:
    if not any(itertools.chain(*margins)):
        return value
    spares = [size - 1 - margin for size, pair in zip(value.shape, margins, strict=True) for margin in pair]
    mirrors = all(isinstance(spare, Size) or spare >= 0 for spare in spares)
    if value.data is None and mode in ("reflect", "symmetric") and mirrors:
        value.draft.family.naturals.update(spares)
        shape, amounts = _padding(value, margins)
        return moved(value, "MIRROR_PAD", shape, amounts.stored(), mode=mode.upper())
    for axis, (before, after) in enumerate(margins):
        if before or after:
            extent = value.shape[axis]
            positions = counting(value.draft, before + extent + after) - before
            value = gather(value, folded_inside(positions, extent, mode), axis)
    return value


def folded_inside(positions: Value, extent: Extent, mode: str) -> Value:
    """The positions within an axis that padding in one of NumPy's modes copies to the given ones."""
    if mode == "edge" or extent == 1:
        return apply("MINIMUM", apply("MAXIMUM", positions, 0), extent - 1)
    if mode == "wrap":
        return apply("FLOOR_MOD", positions, extent)
    period = 2 * extent - 2 if mode == "reflect" else 2 * extent
    phase = apply("FLOOR_MOD", positions, period)
    return apply("MINIMUM", phase, phase.like(period - (mode == "symmetric")) - phase)
