"""Resizing and sampling: every output position reads the input at a coordinate that the source defines."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.arithmetic import clip
from litekiln.parsers.builder.draft import check_size
from litekiln.parsers.builder.extents import Extent
from litekiln.parsers.builder.indexing import gather
from litekiln.parsers.builder.movement import along_axis
from litekiln.parsers.builder.value import Value, apply, cast


class NativeMode(NamedTuple):
    """The options of TensorFlow's and TfLite's two resize operators."""

    align_corners: bool = False
    half_pixel_centers: bool = False

    def coordinates(self, extent: int, size: int, linear: bool) -> Array:
        """Where they read an axis of `extent` to make one of `size`."""
        check_size([size])
        shift = 0.5 * self.half_pixel_centers
        step = np.float32((extent - 1) / (size - 1) if self.align_corners and size > 1 else extent / size)
        centres = (np.arange(size, dtype=np.float32) + shift) * step
        coordinates = centres - shift if linear else np.floor(centres + 0.5 * self.align_corners)
        return np.asarray(np.clip(coordinates, 0, extent - 1))


_NATIVE_MODES = [NativeMode(), NativeMode(half_pixel_centers=True), NativeMode(align_corners=True)]


def native_mode(samples: Sequence[tuple[int, Array]], linear: bool) -> NativeMode | None:
    """The mode that reads an axis of each given extent at the coordinates beside it."""
    for mode in _NATIVE_MODES:
        if all(
            np.allclose(
                mode.coordinates(extent, len(along), linear), np.clip(along, 0, extent - 1), 1e-6, 1e-6
            )
            for extent, along in samples
        ):
            return mode
    return None


def resize_natively(
    value: Value, sizes: Mapping[int, Extent], linear: bool, mode: NativeMode
) -> Value | None:
    """Give some axes new sizes with one of TfLite's operators, if they are the two of a float image."""
    planes = [plane for plane in ((2, 3), (1, 2)) if set(sizes) <= set(plane)]
    if value.rank != 4 or value.dtype is not DType.FLOAT32 or not planes:
        return None
    order = (0, *planes[0], 1 if planes[0] == (2, 3) else 3)
    shape = [sizes.get(axis, extent) for axis, extent in enumerate(value.shape)]
    inputs = [value.stored(order), value.draft.sizes.vector([shape[axis] for axis in planes[0]])]
    code = "RESIZE_BILINEAR" if linear else "RESIZE_NEAREST_NEIGHBOR"
    return value.emit(code, inputs, shape, order, **mode._asdict())


class Kernel(NamedTuple):
    """The weight of an element by its distance from a coordinate. It is zero from `radius` on."""

    radius: float
    weight: Callable[[Value], Value]

    def widened(self, factor: float) -> Kernel:
        return Kernel(self.radius * factor, lambda distance: self.weight(distance / factor))


LINEAR = Kernel(1, lambda distance: clip(distance.like(1) - distance, 0, None))


def cubic(slope: float) -> Kernel:
    """Keys' cubic, which has the given slope at a distance of 1."""

    def weight(distance: Value) -> Value:
        near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
        capped = clip(distance, None, 2)
        far = (capped - 1) * (capped - 2) * (capped - 2) * slope
        return apply("SELECT_V2", apply("LESS_EQUAL", distance, 1), near, far)

    return Kernel(2, weight)


class Tap(NamedTuple):
    positions: Value  # int32, and not yet kept inside the axis
    weights: Value

    def only_inside(self, extent: Extent) -> Tap:
        is_inside = apply("EQUAL", clip(self.positions, 0, extent - 1), self.positions)
        return Tap(self.positions, self.weights * cast(is_inside, self.weights.dtype))


def taps(coordinates: Value, kernel: Kernel | None) -> list[Tap]:
    """What to read for each coordinate. Without a kernel the coordinates are whole."""
    if not kernel:
        return [Tap(cast(coordinates, DType.INT32), coordinates.like(1))]
    below, reach = apply("FLOOR", coordinates), math.ceil(kernel.radius)
    return [
        Tap(cast(below + offset, DType.INT32), kernel.weight(apply("ABS", below + offset - coordinates)))
        for offset in range(1 - reach, reach + 1)
    ]


def normalized(some_taps: Sequence[Tap]) -> list[Tap]:
    total = functools.reduce(Value.__add__, [tap.weights for tap in some_taps])
    return [Tap(tap.positions, tap.weights / total) for tap in some_taps]


def resample(value: Value, axis: int, some_taps: Sequence[Tap]) -> Value:
    """The weighted sum of the taps along one axis. Its edges extend outwards."""
    read = [gather(value, clip(tap.positions, 0, value.shape[axis] - 1), axis) for tap in some_taps]
    if len(read) == 1:
        return read[0]
    weights = [along_axis(cast(tap.weights, DType.FLOAT32), value.rank, axis) for tap in some_taps]
    return functools.reduce(Value.__add__, map(Value.__mul__, read, weights))
