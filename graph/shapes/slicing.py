"""Shape rules of the operators that cut tensors up or index into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from litekiln.graph.extents import as_extent, maximum, minimum, same
from litekiln.graph.integers import ceil_divide
from litekiln.graph.shapes.operands import Operands, check, resolve_axis, with_size
from litekiln.graph.tensor import Shape

_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


class IndexRange(NamedTuple):
    """Evenly spaced indices. Unlike a `range`, it may hold Extents."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def whole(extent: int) -> IndexRange:
        return IndexRange(0, extent)

    def covers(self, extent: int) -> bool:
        """Whether it takes all of an axis in order, at every shape."""
        return same(self.length, extent) and (same(extent, 1) or (same(self.start, 0) and self.step == 1))


def step_count(start: int, stop: int, step: int) -> int:
    """The length of `range(start, stop, step)`."""
    distance = stop - start if step > 0 else start - stop
    return maximum(ceil_divide(distance, abs(step)), 0)


class Slicing(NamedTuple):
    ranges: tuple[IndexRange, ...]  # the indices taken from each axis of the input
    shape: Shape  # their lengths, less the axes that shrink away, plus the new ones


def slice_masks(options: Mapping[str, Any], count: int) -> list[set[str]]:
    """For each of a STRIDED_SLICE's entries, the names of the masks that have its bit set."""
    return [{name for name in _MASKS if options[f"{name}_mask"] & (1 << entry)} for entry in range(count)]


def sliced_axis_count(masks: Sequence[set[str]]) -> int:
    """How many of the input's axes have an entry of their own."""
    return len([mask for mask in masks if mask.isdisjoint({"ellipsis", "new_axis"})])


def strided_slice(
    shape: Shape, begin: Sequence[int], end: Sequence[int], strides: Sequence[int], options: Mapping[str, Any]
) -> Slicing:
    check(len(begin) == len(end) == len(strides), "begin, end and strides differ in length")
    masks = slice_masks(options, len(begin))
    ellipses = [mask for mask in masks if "ellipsis" in mask]
    check(len(ellipses) <= 1, "there is more than one ellipsis")
    skipped = len(shape) - sliced_axis_count(masks)
    check(skipped >= 0, f"there are more slices than shape {shape} has axes")
    ranges: list[IndexRange] = []
    result: list[int] = []
    for mask, *bounds in zip(masks, begin, end, strides, strict=True):
        if "ellipsis" in mask:
            covered = shape[len(ranges) : len(ranges) + skipped]
            result += covered
            ranges += map(IndexRange.whole, covered)
        elif "new_axis" in mask:
            result.append(1)
        else:
            ranges.append(_axis_range(shape[len(ranges)], bounds, mask, options["offset"]))
            if "shrink_axis" not in mask:
                result.append(ranges[-1].length)
    rest = shape[len(ranges) :]
    return Slicing((*ranges, *map(IndexRange.whole, rest)), (*result, *rest))


def _clamped(bound: int, size: int, stride: int) -> int:
    """A slice's start or stop, counted from the front and kept within reach of the axis, as in Python."""
    first, last = (0, size) if stride > 0 else (-1, size - 1)
    return maximum(bound + size, first) if bound < 0 else minimum(bound, last)


def _axis_range(size: int, bounds: Sequence[int], mask: set[str], end_is_offset: bool) -> IndexRange:
    begin, end = map(as_extent, bounds[:2])
    stride = int(bounds[2])
    check(stride, "a stride is zero")
    first, last = (0, size) if stride > 0 else (size - 1, -1)
    start = first if "begin" in mask else _clamped(begin, size, stride)
    if "shrink_axis" in mask:
        check(stride > 0 and start < size, f"index {begin} with stride {stride} is outside an axis of {size}")
        return IndexRange(start, 1)
    stop = last if "end" in mask else _clamped(start + end if end_is_offset else end, size, stride)
    length = step_count(start, stop, stride)
    if end_is_offset:
        # TfLite sizes the output from the offset alone, but fills it from bounds that it wraps and clamps.
        check(step_count(0, end, stride) == length, f"offset {end} from {start} leaves an axis of {size}")
    return IndexRange(start, length, stride)


def slice_ranges(shape: Shape, begin: Sequence[int], sizes: Sequence[int]) -> tuple[IndexRange, ...]:
    """The indices that SLICE takes from each axis. A size of -1 takes the rest."""
    check(
        len(begin) == len(sizes) == len(shape), f"begin and size must have an entry for each axis of {shape}"
    )
    ranges = []
    for extent, start, size in zip(shape, map(as_extent, begin), map(as_extent, sizes), strict=True):
        stop = extent if size == -1 else start + size
        check(0 <= start <= stop <= extent, f"a slice of {size} from {start} leaves an axis of {extent}")
        ranges.append(IndexRange(start, stop - start))
    return tuple(ranges)


def split_sizes(extent: int, parts: int | Sequence[int]) -> list[int]:
    """The sizes of `parts` equal pieces, or the given sizes with a -1 filled in."""
    if isinstance(parts, int):
        check(
            parts > 0 and extent % parts == 0, f"an axis of {extent} cannot be split into {parts} equal parts"
        )
        return [extent // parts] * parts
    given = [as_extent(size) for size in parts]
    rest = extent - sum(size for size in given if size != -1)
    sizes = [rest if size == -1 else size for size in given]
    fits = sizes and given.count(-1) <= 1 and all(size >= 0 for size in sizes) and sum(sizes) == extent
    check(fits, f"an axis of {extent} cannot be split into sizes {given}")
    return sizes


def gather_axes(options: Mapping[str, Any], shape: Shape, indices: Shape) -> tuple[int, int]:
    """GATHER's axis, and how many leading axes the input shares with the indices."""
    axis = resolve_axis(options["axis"], len(shape))
    shared = options["batch_dims"]
    if shared < 0:
        shared += len(indices)
    fits = 0 <= shared <= min(axis, len(indices)) and shape[:shared] == indices[:shared]
    check(fits, f"batch_dims {shared} does not suit axis {axis} of {shape} and indices of shape {indices}")
    return axis, shared


def slice_with_strides(operands: Operands) -> Shape:
    operands.expect(4)
    begin, end, strides = (operands.vector(position) for position in (1, 2, 3))
    return strided_slice(operands.shape(0), begin, end, strides, operands.options).shape


def slice_with_sizes(operands: Operands) -> Shape:
    operands.expect(3)
    ranges = slice_ranges(operands.shape(0), operands.vector(1), operands.vector(2))
    return tuple(taken.length for taken in ranges)


def _pieces(shape: Shape, axis: int, parts: int | Sequence[int]) -> list[Shape]:
    axis = resolve_axis(axis, len(shape))
    return [with_size(shape, axis, size) for size in split_sizes(shape[axis], parts)]


def split(operands: Operands) -> list[Shape]:
    operands.expect(2)
    return _pieces(operands.shape(1), operands.integer(0), operands.options["num_splits"])


def split_v(operands: Operands) -> list[Shape]:
    operands.expect(3)
    sizes = operands.integers(1, (operands.options["num_splits"],))
    return _pieces(operands.shape(0), operands.integer(2), sizes)


def unpack(operands: Operands) -> list[Shape]:
    operands.expect(1)
    shape = operands.shape(0)
    count = operands.options["num"]
    axis = resolve_axis(operands.options["axis"], len(shape))
    check(0 not in shape and shape[axis] == count, f"axis {axis} of {shape} cannot give {count} outputs")
    return [with_size(shape, axis)] * int(count)


def gather(operands: Operands) -> Shape:
    operands.expect(2)
    shape, indices = operands.shapes()
    axis, shared = gather_axes(operands.options, shape, indices)
    return with_size(shape, axis, *indices[shared:])


def _indexed(shape: Shape, indices: Shape) -> Shape:
    """The shape of the slices of `shape` that the rows of `indices` address."""
    check(
        shape and indices and indices[-1] <= len(shape), f"indices of shape {indices} cannot address {shape}"
    )
    return indices[:-1] + shape[indices[-1] :]


def gather_nd(operands: Operands) -> Shape:
    operands.expect(2)
    return _indexed(operands.shape(0), operands.shape(1))


def scatter_nd(operands: Operands) -> Shape:
    operands.expect(3)
    shape = operands.vector(2)
    check(operands.shape(1), "the updates must not be a scalar")
    operands.require_shape(1, _indexed(shape, operands.shape(0)))
    return shape


def embedding_lookup(operands: Operands) -> Shape:
    operands.expect(2)
    table = operands.shape(1)
    check(len(table) >= 2, f"the table must have rank 2 or more, but has shape {table}")
    return operands.shape(0, 1) + table[1:]


def dynamic_update_slice(operands: Operands) -> Shape:
    operands.expect(3)
    shape = operands.shape(0)
    update = operands.shape(1, len(shape))
    operands.require_shape(2, (len(shape),))
    fits = all(part <= whole for part, whole in zip(update, shape, strict=True))
    check(fits, f"an update of shape {update} does not fit in {shape}")
    return shape


def one_hot(operands: Operands) -> Shape:
    operands.expect(4)
    operands.require_size(2, 1)
    operands.require_size(3, 1)
    indices = operands.shape(0)
    axis = operands.options["axis"]
    check(axis >= -1, f"axis {axis} is less than -1")
    axis = resolve_axis(axis, len(indices) + 1)
    return (*indices[:axis], operands.integer(1), *indices[axis:])
