"""Reading elements by their positions, and making positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litekiln.graph import get_unsigned_axis
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.draft import Draft, check_size
from litekiln.parsers.builder.extents import (
    LARGEST,
    Extent,
    Size,
    ceiling_quotient,
    fixed,
    is_fixed,
    is_read_from_data,
    maximum,
    product,
    unknown_size,
    with_extent,
    with_placeholders,
)
from litekiln.parsers.builder.measuring import indices
from litekiln.parsers.builder.movement import along_axis, merge_axes, moved, reshape
from litekiln.parsers.builder.value import INDEX_TYPES, Value, apply, cast


def extents_of(value: Value) -> list[Extent]:
    """The integers in a value, as extents. Those that only a run can tell become unknowns."""
    if value.known is not None:
        return list(value.known.reshape(-1).tolist())
    check(value.dtype in INDEX_TYPES, f"sizes must be int32 or int64, not {value.dtype}")
    if value.parts:
        return [extent for part in value.parts for extent in extents_of(part)]
    (count,), draft = fixed([value.size]), value.draft
    check(count <= 16, f"{count} numbers are too many to be sizes")
    if value.dtype is DType.INT64:  # bounds may be as large as the type allows
        value = apply("MAXIMUM", apply("MINIMUM", value, LARGEST), -LARGEST)
    row = reshape(cast(value, DType.INT32), [count]).stored()
    sizes = [unknown_size(lowest=-math.inf) for _ in range(count)]
    for place, size in enumerate(sizes):
        bounds = indices([place]), indices([place + 1]), indices([1])
        draft.sizes.define(size, draft.emit("STRIDED_SLICE", [row, *bounds], shrink_axis_mask=1))
    return list(sizes)


def reshape_as_computed(value: Value, sizes: Sequence[Extent]) -> Value:
    """A reshape to sizes of which any that is read from a tensor may turn out to be the -1."""
    if not any(map(is_read_from_data, sizes)):
        return reshape(value, sizes)
    shape = [unknown_size() if size == -1 or is_read_from_data(size) else size for size in sizes]
    return value.emit("RESHAPE", [value.stored(), value.draft.sizes.vector(sizes)], shape)


def shape_of(value: Value, dtype: DType) -> Value:
    if value.data is None:
        value.draft.sizes.note(value.index)
    return Value.of_sizes(value.draft, value.shape, dtype)


def counting(draft: Draft, count: Extent, dtype: DType = DType.INT32) -> Value:
    """0, 1, 2 and so on."""
    check_size([count])
    if not isinstance(count, Size):
        return Value.constant(draft, np.arange(count, dtype=dtype.numpy))
    index = draft.emit("RANGE", [indices(0), draft.sizes.scalar(count), indices(1)], shape=[count])
    return cast(Value.tensor(draft, index), dtype)


def positions_along(value: Value, axis: int, dtype: DType = DType.INT32) -> Value:
    """Each element's position along an axis, ready to broadcast against the value."""
    return along_axis(counting(value.draft, value.shape[axis], dtype), value.rank, axis)


def arange(first: Value, limit: Value, step: Value) -> Value:
    """The numbers from `first` up to `limit`."""
    first, limit, step = (reshape(value, ()) for value in (first, limit, step))
    if first.data is not None and limit.data is not None and step.data is not None:
        length = max(0, math.ceil((limit.data.item() - first.data.item()) / step.data.item()))
        check_size([length])
        return first.like(first.data.item() + np.arange(length) * step.data.item())
    if limit.whole and all(value.data is not None and value.data % 1 == 0 for value in (first, step)):
        dtype = limit.whole.dtype
        return cast(arange(cast(first, dtype), limit.whole, cast(step, dtype)), limit.dtype)
    if first.dtype in INDEX_TYPES and step.data is not None:
        stride = int(step.data)
        (distance,) = extents_of(limit - first if stride > 0 else first - limit)
        count = ceiling_quotient(distance, abs(stride))
    else:
        steps = cast(limit - first, DType.FLOAT32) / cast(step, DType.FLOAT32)
        (count,) = extents_of(cast(apply("CEIL", steps), DType.INT32))
    count = count if first.draft.is_natural(count) else maximum(count, 0)
    return counting(first.draft, count, first.dtype) * step + first


def _check_positions(positions: Value) -> None:
    check(positions.dtype in INDEX_TYPES, f"indices must be int32 or int64, not {positions.dtype}")


def gather(value: Value, positions: Value, axis: int) -> Value:
    """Take the given positions along an axis. Only constant ones may be negative."""
    axis = get_unsigned_axis(value.rank, axis)
    extent, shape = value.shape[axis], with_extent(value.shape, axis, *positions.shape)
    _check_positions(positions)
    check_size(shape)
    if positions.data is not None:
        chosen = positions.data
        is_inside = isinstance(extent, Size) or ((-extent <= chosen) & (chosen < extent)).all()
        check(is_inside, f"an index is outside 0 to {extent - 1}")
        if value.known is not None:
            return value.like(value.known.take(chosen, axis))
        if chosen.size == 1 and value.rank <= 5:
            return reshape(_one_position(value, axis, chosen.item()), shape)
        positions = wrap_negative(cast(positions, DType.INT32), extent)
    place, grown = value.order.index(axis), positions.rank - 1
    kept = [other + grown * (other > axis) for other in value.order]
    order = [*kept[:place], *range(axis, axis + positions.rank), *kept[place + 1 :]]
    return value.emit("GATHER", [value.stored(value.order), positions.stored()], shape, order, axis=place)


def _one_position(value: Value, axis: int, position: int) -> Value:
    extent = value.shape[axis]
    if extent == 1:
        return value
    start = extent + position if position < 0 else position
    value.draft.family.naturals.update((start, extent - 1 - start))
    starts, sizes = with_extent([0] * value.rank, axis, start), with_extent(value.shape, axis, 1)
    bounds = [value.in_order(starts), value.in_order(with_placeholders(sizes, -1))]
    return moved(value, "SLICE", sizes, *map(value.draft.sizes.vector, bounds))


def wrap_negative(positions: Value, extent: Extent | Value) -> Value:
    """Positions that count from the back where they are negative, as ones that count from the front."""
    if positions.data is not None:
        if (positions.data >= 0).all():
            return positions
        if isinstance(extent, int):
            check((positions.data >= -extent).all(), f"an index is less than {-extent}")
    return apply("SELECT_V2", apply("LESS", positions, 0), positions + extent, positions)


def gather_from_either_end(value: Value, positions: Value, axis: int) -> Value:
    """A gather in which any position may be negative."""
    if positions.data is None:
        positions = wrap_negative(positions, value.shape[get_unsigned_axis(value.rank, axis)])
    return gather(value, positions, axis)


def flat_positions(shape: Sequence[Extent], positions: Value, axis: int) -> Value:
    """Where elements lie once flattened: at `positions` along one axis, and in place on the others."""
    _check_positions(positions)
    check(
        len(shape) == positions.rank, f"indices of shape {positions.shape} do not suit shape {tuple(shape)}"
    )
    offsets = positions.like(0)
    for other, (length, extent) in enumerate(zip(positions.shape, shape, strict=True)):
        if other != axis and length != 1:
            check(
                not is_fixed([length, extent]) or length <= extent,
                f"the indices are longer than axis {other}",
            )
            offsets = offsets + positions_along(positions, other, positions.dtype) * product(
                shape[other + 1 :]
            )
    return wrap_negative(positions, shape[axis]) * product(shape[axis + 1 :]) + offsets


def gather_elements(value: Value, positions: Value, axis: int) -> Value:
    """NumPy's take_along_axis, without broadcasting."""
    flat = flat_positions(value.shape, positions, get_unsigned_axis(value.rank, axis))
    return reshape(gather(merge_axes(value, 0, value.rank), merge_axes(flat, 0, flat.rank), 0), flat.shape)


def flat_rows(shape: Sequence[Extent], positions: Value, shared: int = 0) -> Value:
    """The row that each tuple along the last axis of `positions` names, if the axes it spans are merged.

    The first `shared` axes are batches, which the positions have too.
    """
    _check_positions(positions)
    depth = int(positions.shape[-1])
    check(
        0 < depth <= len(shape) - shared, f"indices of shape {positions.shape} cannot address {tuple(shape)}"
    )
    spanned = shape[shared : shared + depth]
    rows = positions.like(0)
    for place, extent in enumerate(spanned):
        along = wrap_negative(gather(positions, positions.like(place), -1), extent)
        rows = rows * extent + along if place else along
    for axis in range(shared):
        rows = rows + positions_along(rows, axis, rows.dtype) * product(shape[axis + 1 : shared + depth])
    return rows


def gather_tuples(value: Value, positions: Value, shared: int = 0) -> Value:
    """The slices that the tuples along the last axis of `positions` name."""
    rows = flat_rows(value.shape, positions, shared)
    return gather(merge_axes(value, 0, shared + int(positions.shape[-1])), rows, 0)


def true_positions(condition: Value) -> Value:
    """The int64 position of each true element, one a row."""
    if condition.data is not None:
        return Value.constant(condition.draft, np.argwhere(condition.data).astype(np.int64))
    shape = (unknown_size(), condition.rank)
    index = condition.draft.emit("WHERE", [condition.stored()], shapes=[shape], dtype=DType.INT64)
    return Value.tensor(condition.draft, index)
