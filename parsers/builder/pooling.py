"""Pools and local response normalization. Images have their channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from litekiln.graph.shapes.operands import check
from litekiln.parsers.builder.arithmetic import clip, reduce
from litekiln.parsers.builder.extents import Extent, Size, maximum, minimum
from litekiln.parsers.builder.geometry import Sweep, margins, stride_options, swept_shape
from litekiln.parsers.builder.indexing import counting
from litekiln.parsers.builder.movement import along_axis, squeeze, unsqueeze
from litekiln.parsers.builder.slicing import pad, take
from litekiln.parsers.builder.value import Value, apply, cast


def pool(
    image: Value, axes: Sequence[Sweep], *, average: bool, round_up: bool = False, count_padding: bool = False
) -> Value:
    """The maximum or the average of each window.

    `round_up` keeps a last window that sticks out past the padding. `count_padding` makes the padding count
    towards an average, as zeros; what sticks out never does.
    """
    check(
        image.rank == len(axes) + 2,
        f"a window of {len(axes)} axes does not suit an image of rank {image.rank}",
    )
    if len(axes) == 1:
        planar = unsqueeze(image, [1]), [Sweep(1), *axes]
        return squeeze(pool(*planar, average=average, round_up=round_up, count_padding=count_padding), [1])
    extents = image.shape[1:-1]
    placed = list(map(_rounded_up, axes, extents)) if round_up else axes
    result, skips_padding = _pooled(image, placed, average)
    if not average:
        return result
    # Where the kernel divided by another count than the source does, the difference is multiplied back.
    correction = image.like(1)
    for place, (axis, used, extent) in enumerate(zip(axes, placed, extents, strict=True), 1):
        divided_by = (0, 0) if skips_padding else (used.before, used.after)
        wanted = (axis.before, axis.after) if count_padding else (0, 0)
        if divided_by != wanted:
            taps, due = (_taps_within(image, used, extent, *reach) for reach in (divided_by, wanted))
            correction = correction * along_axis(taps / apply("MAXIMUM", due, 1), image.rank, place)
    return result * correction


def _rounded_up(axis: Sweep, extent: Extent) -> Sweep:
    # A last window may stick out by less than a stride, but one that starts past the image is dropped.
    after = minimum(axis.after + axis.stride - 1, axis.span - 1)
    unused = (axis.before + extent + after - axis.span) % axis.stride
    return axis._replace(after=after if isinstance(unused, Size) else maximum(after - unused, 0))


def _taps_within(image: Value, axis: Sweep, extent: Extent, before: Extent, after: Extent) -> Value:
    """For each window, how many of its taps fall on the axis or on so much of its padding."""
    origins = counting(image.draft, axis.window_count(extent)) * axis.stride - axis.before
    first, last = (
        clip(apply("FLOOR_DIV", origins - bound, axis.dilation) * -1, 0, axis.size)
        for bound in (-before, extent + after)
    )
    return cast(last - first, image.dtype)


def _pooled(image: Value, axes: Sequence[Sweep], average: bool) -> tuple[Value, bool]:
    """The pooled image, and whether its averages leave the padding out."""
    extents = image.shape[1:-1]
    if all(
        (axis.size, axis.dilation, axis.before, axis.after) == (extent, 1, 0, 0)
        for axis, extent in zip(axes, extents, strict=True)
    ):
        return reduce("MEAN" if average else "REDUCE_MAX", image, range(1, image.rank - 1)), True
    shape = swept_shape(image.shape, axes, image.shape[-1])
    native = len(axes) == 2 and all(axis.dilation == 1 for axis in axes)
    fitting = [axis.is_same(extent) for axis, extent in zip(axes, extents, strict=True)]  # checks every axis
    same = native and all(fitting)
    if not same:
        image = pad(image.arranged(range(image.rank)), margins(axes), fill=0 if average else -math.inf)
    if not native:
        for place, axis in enumerate(axes, 1):
            image = _fold_taps("ADD" if average else "MAXIMUM", image, place, axis)
        return image / math.prod(axis.size for axis in axes) if average else image, False
    result = image.emit(
        "AVERAGE_POOL_2D" if average else "MAX_POOL_2D",
        [image.stored()],
        shape,
        None,
        padding="SAME" if same else "VALID",
        filter_height=axes[0].size,
        filter_width=axes[1].size,
        **stride_options(axes),
    )
    return result, same


def _fold_taps(code: str, padded: Value, place: int, axis: Sweep) -> Value:
    """Pool along one axis with a slice for each tap. Stock TfLite has no dilated or 3-D pool."""
    taps = [
        take(padded, place, slice(tap, tap + 1 - axis.span or None, axis.stride))
        for tap in range(0, axis.span, axis.dilation)
    ]
    return functools.reduce(functools.partial(apply, code), taps)


def local_response(image: Value, size: int, bias: float, alpha: float, beta: float) -> Value:
    """x / (bias + alpha * the sum of the squares over `size` neighbouring channels) ^ beta."""
    check(0 < size < 2**15, f"a window of {size} channels is out of range")
    if size % 2 and image.rank == 4:
        options = {"radius": size // 2, "bias": bias, "alpha": alpha, "beta": beta}
        return image.emit("LOCAL_RESPONSE_NORMALIZATION", [image.stored()], image.shape, None, **options)
    squares = pad(apply("SQUARE", image), [*[(0, 0)] * (image.rank - 1), ((size - 1) // 2, size // 2)])
    return image * apply("POW", _fold_taps("ADD", squares, -1, Sweep(size)) * alpha + bias, -beta)
