"""Resizing: every output position reads the input at a coordinate that the source format defines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.draft import check_size, indices
from litekiln.parsers.builder.movement import along_axis, gather
from litekiln.parsers.builder.value import Value

_NATIVE_MODES = [(False, False), (False, True), (True, False)]  # align_corners, half_pixel_centers


def native_coordinates(extent: int, size: int, linear: bool, align_corners: bool, half_pixel: bool) -> Array:
    """Where TensorFlow and TfLite read an axis of `extent` to make one of `size`."""
    check_size([size])
    step = np.float32((extent - 1) / (size - 1) if align_corners and size > 1 else extent / size)
    centres = (np.arange(size, dtype=np.float32) + 0.5 * half_pixel) * step
    coordinates = centres - 0.5 * half_pixel if linear else np.floor(centres + 0.5 * align_corners)
    return np.asarray(np.clip(coordinates, 0, extent - 1))


def resample(value: Value, coordinates: Sequence[Array], linear: bool) -> Value:
    """Read each axis at its coordinates, which are whole unless `linear`. The edges extend outwards."""
    check_size([len(along) for along in coordinates])
    clamped = [np.clip(along, 0, extent - 1) for along, extent in zip(coordinates, value.shape, strict=True)]
    changed = {
        axis: along
        for axis, along in enumerate(clamped)
        if not np.array_equal(along, np.arange(value.shape[axis]))
    }
    if changed and (result := _native(value, changed, linear)):
        return result
    for axis, along in changed.items():
        lower, upper = (Value.constant(value.draft, indices(side(along))) for side in (np.floor, np.ceil))
        below = gather(value, lower, axis)
        if linear:
            share = along_axis(value.like(along % 1), value.rank, axis)
            below = below + (gather(value, upper, axis) - below) * share
        value = below
    return value


def _native(value: Value, changed: dict[int, Array], linear: bool) -> Value | None:
    """One of TfLite's two resize operators, if some mode of it reads at these coordinates."""
    planes = [plane for plane in ((2, 3), (1, 2)) if set(changed) <= set(plane)]
    if value.rank != 4 or value.dtype is not DType.FLOAT32 or not planes:
        return None
    order = (0, *planes[0], 1 if planes[0] == (2, 3) else 3)
    size = [len(changed[axis]) if axis in changed else value.shape[axis] for axis in planes[0]]
    for align_corners, half_pixel in _NATIVE_MODES:
        native = {
            axis: native_coordinates(value.shape[axis], len(along), linear, align_corners, half_pixel)
            for axis, along in changed.items()
        }
        if all(np.allclose(native[axis], along, rtol=1e-6, atol=1e-6) for axis, along in changed.items()):
            index = value.draft.emit(
                "RESIZE_BILINEAR" if linear else "RESIZE_NEAREST_NEIGHBOR",
                [value.stored(order), indices(size)],
                align_corners=align_corners,
                half_pixel_centers=half_pixel,
            )
            return Value.tensor(value.draft, index, order)
    return None
