"""Pools and local response normalization. Images have their channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import Array
from litekiln.parsers.builder.arithmetic import reduce
from litekiln.parsers.builder.geometry import Sweep, margins, stride_options
from litekiln.parsers.builder.movement import along_axis, pad, squeeze, take, unsqueeze
from litekiln.parsers.builder.value import Value, apply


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
        inside = _taps_within(used, extent, 0, extent)
        wanted = _taps_within(used, extent, -axis.before, extent + axis.after) if count_padding else inside
        ratio = (inside if skips_padding else axis.size) / np.maximum(wanted, 1)
        correction = correction * along_axis(image.like(ratio), image.rank, place)
    return result * correction


def _rounded_up(axis: Sweep, extent: int) -> Sweep:
    last_start = (
        -(-(axis.before + extent + axis.after - axis.span) // axis.stride) * axis.stride - axis.before
    )
    if last_start >= extent:  # a window that starts past the image is dropped
        last_start -= axis.stride
    return axis._replace(after=max(0, last_start + axis.span - extent))


def _taps_within(axis: Sweep, extent: int, start: int, stop: int) -> Array:
    """For each window, how many of its taps fall from `start` up to `stop`."""
    origins = np.arange(axis.count(extent)) * axis.stride - axis.before
    first, last = (np.clip(-((origins - bound) // axis.dilation), 0, axis.size) for bound in (start, stop))
    return np.asarray(last - first)


def _pooled(image: Value, axes: Sequence[Sweep], average: bool) -> tuple[Value, bool]:
    """The pooled image, and whether its averages leave the padding out."""
    extents = image.shape[1:-1]
    if all(axis == Sweep(extent, axis.stride) for axis, extent in zip(axes, extents, strict=True)):
        return reduce("MEAN" if average else "REDUCE_MAX", image, range(1, image.rank - 1)), True
    native = len(axes) == 2 and all(axis.dilation == 1 for axis in axes)
    fitting = [axis.is_same(extent) for axis, extent in zip(axes, extents, strict=True)]  # checks every axis
    same = native and all(fitting)
    if not same:
        image = image if image.data is not None else image.arranged(range(image.rank))
        image = pad(image, margins(axes), fill=0 if average else -math.inf)
    if not native:
        for place, axis in enumerate(axes, 1):
            image = _fold_taps("ADD" if average else "MAXIMUM", image, place, axis)
        return image / math.prod(axis.size for axis in axes) if average else image, False
    index = image.draft.emit(
        "AVERAGE_POOL_2D" if average else "MAX_POOL_2D",
        [image.stored()],
        padding="SAME" if same else "VALID",
        filter_height=axes[0].size,
        filter_width=axes[1].size,
        **stride_options(axes),
    )
    return Value.tensor(image.draft, index), same


def _fold_taps(code: str, padded: Value, place: int, axis: Sweep) -> Value:
    """Pool along one axis with a slice for each tap. Stock TfLite has no dilated or 3-D pool."""
    starts = padded.shape[place] - axis.span + 1
    taps = [
        take(padded, place, slice(tap, tap + starts, axis.stride))
        for tap in range(0, axis.span, axis.dilation)
    ]
    return functools.reduce(functools.partial(apply, code), taps)


def local_response(image: Value, size: int, bias: float, alpha: float, beta: float) -> Value:
    """x / (bias + alpha * the sum of the squares over `size` neighbouring channels) ^ beta."""
    check(0 < size < 2**15, f"a window of {size} channels is out of range")
    if size % 2 and image.rank == 4:
        options = {"radius": size // 2, "bias": bias, "alpha": alpha, "beta": beta}
        return Value.tensor(
            image.draft, image.draft.emit("LOCAL_RESPONSE_NORMALIZATION", [image.stored()], **options)
        )
    squares = pad(apply("SQUARE", image), [*[(0, 0)] * (image.rank - 1), ((size - 1) // 2, size // 2)])
    return image * apply("POW", _fold_taps("ADD", squares, -1, Sweep(size)) * alpha + bias, -beta)
