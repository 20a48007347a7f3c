"""Operations that move elements without changing them. Each folds when its operand is a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litekiln.graph import expand_dims, get_num_elements_between, get_unsigned_axis
from litekiln.graph.errors import LayerValidationError
from litekiln.graph.shapes import broadcast_shape, permutation, reshaped, with_size
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType, Shape
from litekiln.parsers.builder.draft import check_size, indices
from litekiln.parsers.builder.value import Value, apply, check_same_type, common_order

Margins = Sequence[tuple[int, int]]  # before and after each axis


def transpose(value: Value, axes: Sequence[int]) -> Value:
    axes = permutation(axes, value.rank)
    if value.data is not None:
        return value.like(value.data.transpose(axes))
    return value.viewed(tuple(value.shape[axis] for axis in axes), tuple(map(axes.index, value.order)))


def move_axis(value: Value, source: int, destination: int) -> Value:
    source = get_unsigned_axis(value.rank, source)
    axes = [axis for axis in range(value.rank) if axis != source]
    axes.insert(get_unsigned_axis(value.rank, destination), source)
    return transpose(value, axes)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    """Elements move only if axes that merge do not already follow each other in memory."""
    shape = reshaped(value.shape, shape)
    if value.data is not None:
        return value.like(value.data.reshape(shape))
    if shape == value.shape:
        return value
    groups = sorted(
        _matching_axes(value.shape, shape), key=lambda group: max(map(value.order.index, group[0]))
    )
    source = value.arranged(_with_short_axes([axis for old, _ in groups for axis in old], value.rank))
    return source.viewed(shape, _with_short_axes([axis for _, new in groups for axis in new], len(shape)))


def _matching_axes(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements, leaving out axes of size 1."""
    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    groups: list[tuple[list[int], list[int]]] = []
    held = wanted = 1
    while old or new:
        if held == wanted:
            groups.append(([], []))
        if held <= wanted:
            groups[-1][0].append(old[0])
            held *= before[old.pop(0)]
        else:
            groups[-1][1].append(new[0])
            wanted *= after[new.pop(0)]
    return groups


def _with_short_axes(order: list[int], rank: int) -> tuple[int, ...]:
    for axis in range(rank):
        if axis not in order:
            order.insert(axis, axis)
    return tuple(order)


def merge_axes(value: Value, first: int, last: int) -> Value:
    """Join the axes from `first` up to, but without, `last` into one; an empty run gives an axis of 1."""
    merged = get_num_elements_between(value.shape, first, last)
    return reshape(value, (*value.shape[:first], merged, *value.shape[last:]))


def unsqueeze(value: Value, axes: Sequence[int]) -> Value:
    shape = value.shape
    for axis in sorted(get_unsigned_axis(value.rank + len(axes), axis) for axis in axes):
        shape = expand_dims(shape, axis)
    return reshape(value, shape)


def squeeze(value: Value, axes: Sequence[int] | None = None) -> Value:
    """Drop the given axes, or all of size 1."""
    short = {axis for axis, size in enumerate(value.shape) if size == 1}
    dropped = short if axes is None else {get_unsigned_axis(value.rank, axis) for axis in axes}
    check(dropped <= short, f"axes {sorted(dropped)} of shape {value.shape} are not all of size 1")
    return reshape(value, [size for axis, size in enumerate(value.shape) if axis not in dropped])


def along_axis(value: Value, rank: int, axis: int) -> Value:
    """Line a value's axes up with those from `axis` on, for broadcasting against a tensor of `rank`."""
    trailing = rank - get_unsigned_axis(rank, axis) - value.rank
    check(trailing >= 0, f"shape {value.shape} does not fit from axis {axis} of rank {rank}")
    return reshape(value, value.shape + (1,) * trailing)


def select(value: Value, ranges: Sequence[range]) -> Value:
    """Keep the given indices of each axis."""
    shape = tuple(map(len, ranges))
    if 0 in shape:
        return value.like(np.empty(shape))
    if all(taken == range(size) for taken, size in zip(ranges, value.shape, strict=True)):
        return value
    # A slice that runs backwards to the front must end before it, and -1 would mean the last index.
    slices = [
        slice(taken[0], taken[-1] + 1, taken.step if len(taken) > 1 else 1)
        if taken[0] <= taken[-1]
        else slice(taken[0], taken[-1] - 1 - size, taken.step)
        for taken, size in zip(ranges, value.shape, strict=True)
    ]
    if value.data is not None:
        return value.like(value.data[tuple(slices)])
    starts, stops, steps = indices(value.in_order([(item.start, item.stop, item.step) for item in slices])).T
    if (steps == 1).all():
        return _moved(value, "SLICE", starts, stops - starts)
    return _moved(value, "STRIDED_SLICE", starts, stops, steps)


def _moved(value: Value, code: str, *operands: object, **options: object) -> Value:
    """An operator that works in any order of the axes. Its operands must be given in the value's order."""
    inputs = [value.stored(value.order), *map(np.asarray, operands)]
    return Value.tensor(value.draft, value.draft.emit(code, inputs, **options), value.order)


def take(value: Value, axis: int, part: slice) -> Value:
    """Slice one axis, as Python would."""
    axis = get_unsigned_axis(value.rank, axis)
    ranges = [range(size) for size in value.shape]
    ranges[axis] = ranges[axis][part]
    return select(value, ranges)


def reverse(value: Value, axis: int) -> Value:
    return take(value, axis, slice(None, None, -1))


def split(value: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    extent = value.shape[get_unsigned_axis(value.rank, axis)]
    check(min(sizes) >= 0 and sum(sizes) == extent, f"an axis of {extent} cannot be split into {list(sizes)}")
    ends = np.cumsum(sizes).tolist()
    return [take(value, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def concatenate(values: Sequence[Value], axis: int) -> Value:
    check_same_type(values)
    values = [value for value in values if value.size] or values
    first = values[0]
    axis = get_unsigned_axis(first.rank, axis)
    if len({(value.rank, with_size(value.shape, axis)) for value in values}) > 1:
        shapes = ", ".join(str(value.shape) for value in values)
        raise LayerValidationError(f"shapes {shapes} differ on an axis other than {axis}")
    check_size([sum(value.size for value in values)])
    constants = [value.data for value in values if value.data is not None]
    if len(constants) == len(values):
        return first.like(np.concatenate(constants, axis))
    if len(values) == 1:
        return first
    order = common_order(values)
    index = first.draft.emit(
        "CONCATENATION", [value.stored(order) for value in values], axis=order.index(axis)
    )
    return Value.tensor(first.draft, index, order)


def pad(value: Value, margins: Margins, mode: str = "constant", fill: Value | float = 0) -> Value:
    """Pad in one of NumPy's modes: constant, reflect, symmetric, edge or wrap. A negative margin crops."""
    check(len(margins) == value.rank, f"{len(margins)} pairs of paddings do not suit shape {value.shape}")
    sides = list(zip(value.shape, margins, strict=True))
    check_size([before + size + after for size, (before, after) in sides])
    if mode == "constant" and any(
        max(0, -before) + max(0, -after) >= size > 0 for size, (before, after) in sides
    ):
        # Nothing of the input is left, and the crop may reach into the other side's padding.
        filler = reshape(fill if isinstance(fill, Value) else value.like(fill), ())
        return expand(filler, [before + size + after for size, (before, after) in sides])
    value = select(value, [range(max(0, -before), size + min(0, after)) for size, (before, after) in sides])
    margins = [(max(0, before), max(0, after)) for before, after in margins]
    if not np.any(margins):
        return value
    if mode == "constant":
        return _pad_constant(value, margins, fill if isinstance(fill, Value) else value.like(fill))
    mirrors = all(max(pair) < size for size, pair in zip(value.shape, margins, strict=True))
    if value.data is None and mode in ("reflect", "symmetric") and mirrors:
        return _moved(value, "MIRROR_PAD", indices(value.in_order(margins)), mode=mode.upper())
    for axis, pair in enumerate(margins):
        if any(pair):
            positions = np.pad(np.arange(value.shape[axis], dtype=np.int32), pair, mode)  # type: ignore[call-overload]
            value = gather(value, Value.constant(value.draft, positions), axis)
    return value


def _pad_constant(value: Value, margins: Margins, fill: Value) -> Value:
    check_same_type([value, fill])
    fill = reshape(fill, ())
    if value.data is not None and fill.data is not None:
        return value.like(np.pad(value.data, margins, constant_values=fill.data))
    inputs = [value.stored(value.order), indices(value.in_order(margins))]
    if fill.data is not None and not fill.data:
        return Value.tensor(value.draft, value.draft.emit("PAD", inputs), value.order)
    return Value.tensor(value.draft, value.draft.emit("PADV2", [*inputs, fill.stored()]), value.order)


def gather(value: Value, positions: Value, axis: int) -> Value:
    """Take the given positions along an axis. Only constant ones may be negative."""
    axis = get_unsigned_axis(value.rank, axis)
    extent, shape = value.shape[axis], with_size(value.shape, axis, *positions.shape)
    check(
        positions.dtype in (DType.INT32, DType.INT64),
        f"indices must be int32 or int64, not {positions.dtype}",
    )
    check_size(shape)
    if positions.data is not None:
        check(
            ((-extent <= positions.data) & (positions.data < extent)).all(),
            f"an index is outside 0 to {extent - 1}",
        )
        if value.data is not None:
            return value.like(value.data.take(positions.data, axis))
        chosen = indices(positions.data % extent)
        if chosen.size == 1:
            return reshape(take(value, axis, slice(chosen.item(), chosen.item() + 1)), shape)
        positions = Value.constant(value.draft, chosen)
    place, grown = value.order.index(axis), positions.rank - 1
    index = value.draft.emit("GATHER", [value.stored(value.order), positions.stored()], axis=place)
    order = tuple(other + grown * (other > axis) for other in value.order)
    return Value.tensor(value.draft, index, with_size(order, place, *range(axis, axis + positions.rank)))


def wrap_negative(positions: Value, extent: int) -> Value:
    """Positions that count from the back where they are negative, as ones that count from the front."""
    if positions.data is not None:
        check((positions.data >= -extent).all(), f"an index is less than {-extent}")
    return apply("SELECT_V2", apply("LESS", positions, 0), positions + extent, positions)


def tile(value: Value, copies: Sequence[int]) -> Value:
    check(len(copies) == value.rank, f"{len(copies)} repeat counts do not suit shape {value.shape}")
    check_size([size * count for size, count in zip(value.shape, copies, strict=True)])
    if value.data is not None:
        return value.like(np.tile(value.data, copies))
    return value if math.prod(copies) == 1 else _moved(value, "TILE", indices(value.in_order(copies)))


def expand(value: Value, shape: Sequence[int]) -> Value:
    """Broadcast a value and a shape against each other."""
    shape = broadcast_shape(value.shape, tuple(shape))
    check_size(shape)
    if value.data is not None:
        return value.like(np.broadcast_to(value.data, shape))
    value = value.with_rank(len(shape))
    return value if value.shape == shape else _moved(value, "BROADCAST_TO", indices(value.in_order(shape)))


def arange(example: Value, first: float, limit: float, step: float) -> Value:
    """The constant from `first` up to `limit`, in the type of `example`."""
    count = max(0, math.ceil((limit - first) / step))
    check_size([count])
    return example.like(first + np.arange(count) * step)
