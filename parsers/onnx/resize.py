"""ONNX's Resize, and Upsample before it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from litekiln.graph import get_unsigned_axis
from litekiln.parsers.builder.draft import check_size
from litekiln.parsers.builder.resampling import resample
from litekiln.parsers.builder.value import Value
from litekiln.parsers.source import Node, Translator


class _Axis(NamedTuple):
    extent: int
    size: int  # of the output
    scale: float  # not size / extent, if the model gave a scale and the size was rounded


def _half_pixel(x: Any, axis: _Axis) -> Any:
    return (x + 0.5) / axis.scale - 0.5


_COORDINATES: dict[str, Callable[[Any, _Axis], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda x, axis: _half_pixel(x, axis) + (axis.extent - axis.size / axis.scale) / 2,
    "pytorch_half_pixel": lambda x, axis: _half_pixel(x, axis) if axis.size > 1 else x,
    "align_corners": lambda x, axis: x * (axis.extent - 1) / ((axis.size - 1) or 1),
    "asymmetric": lambda x, axis: x / axis.scale,
    "tf_half_pixel_for_nn": lambda x, axis: (x + 0.5) / axis.scale,
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_ASPECT_POLICIES: dict[str, Callable[[list[float]], float] | None] = {
    "stretch": None,
    "not_larger": min,
    "not_smaller": max,
}


def _axes(node: Node) -> list[_Axis]:
    """What happens to each axis of the input."""
    shape = node.input().shape
    chosen = [get_unsigned_axis(len(shape), axis) for axis in node.get("axes", range(len(shape)))]
    extents = [shape[axis] for axis in chosen]
    policy = node.choose("keep_aspect_ratio_policy", _ASPECT_POLICIES, "stretch")
    if node.optional(3):
        node.optional(2)
        sizes = node.numbers(3)
        scales = [size / extent for size, extent in zip(sizes, extents, strict=True)]
        if policy:
            scales = [policy(scales)] * len(scales)
            sizes = [math.floor(extent * scales[0] + 0.5) for extent in extents]
    else:
        scales = node.get("scales") if node.version < 9 else node.numbers(1 if node.version < 11 else 2)
        sizes = [
            math.floor(np.float32(scale * extent)) for scale, extent in zip(scales, extents, strict=True)
        ]
    check_size(sizes)
    changed = dict(zip(chosen, map(_Axis, extents, sizes, scales), strict=True))
    return [changed.get(axis, _Axis(extent, extent, 1)) for axis, extent in enumerate(shape)]


def _resize(node: Node) -> Value:
    linear = node.choose("mode", {"nearest": False, "linear": True}, "nearest")
    # These, and the region in input 1, concern only modes that are refused.
    node.ignore("cubic_coeff_a", "extrapolation_value", "exclude_outside")
    node.optional(1)
    node.require("antialias", 0)
    old = node.version < 11
    locate = node.choose(
        "coordinate_transformation_mode", _COORDINATES, "asymmetric" if old else "half_pixel"
    )
    rounding = node.choose("nearest_mode", _ROUNDINGS, "floor" if old else "round_prefer_floor")
    axes = _axes(node)
    coordinates = [locate(np.arange(axis.size, dtype=np.float64), axis) for axis in axes]
    # Before there was a choice, a shrinking axis was rounded up.
    roundings = [np.ceil if old and axis.scale < 1 else rounding for axis in axes]
    # Rounding to float32 first keeps a coordinate that should be whole from falling just short of that.
    nearest = [
        to_whole(along.astype(np.float32)) for to_whole, along in zip(roundings, coordinates, strict=True)
    ]
    return resample(node.input(), coordinates if linear else nearest, linear)


TRANSLATORS: dict[str, Translator] = {"Resize": _resize, "Upsample": _resize}
