"""ONNX's Resize, Upsample before it, and GridSample."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from litekiln.graph import get_unsigned_axis
from litekiln.graph.errors import UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder import resampling
from litekiln.parsers.builder.arithmetic import clip
from litekiln.parsers.builder.channels_first import to_first, to_last
from litekiln.parsers.builder.draft import check_size
from litekiln.parsers.builder.extents import Extent, fixed, is_fixed
from litekiln.parsers.builder.indexing import counting, extents_of, gather, positions_along
from litekiln.parsers.builder.movement import along_axis, merge_axes, unsqueeze
from litekiln.parsers.builder.resampling import LINEAR, Kernel, Tap, cubic, taps
from litekiln.parsers.builder.slicing import folded_inside
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator

_CROPPING = "tf_crop_and_resize"
# Extents and sizes on which the coordinate modes all differ, and so do the ways to round.
_TRIAL_SIZES = ((5, 13), (13, 5), (6, 4), (4, 6), (4, 2))


class _Axis(NamedTuple):
    extent: Extent
    size: Extent  # of the output
    scale: float | Value | None = None  # where the model gives one, and the size is rounded from it
    region: tuple[Value, Value] | None = None  # the part to crop, from 0 to 1


class _Lengths(NamedTuple):
    """An axis in floats."""

    extent: Value
    size: Value
    scale: Value


def _half_pixel(x: Value, axis: _Lengths) -> Value:
    return (x + 0.5) / axis.scale - 0.5


def _corners_aligned(x: Value, axis: _Lengths) -> Value:
    return x * (axis.extent - 1) / clip(axis.size - 1, 1, None)


_COORDINATES: dict[str, Callable[[Value, _Lengths], Value]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda x, axis: _half_pixel(x, axis) + (axis.extent - axis.size / axis.scale) / 2,
    "pytorch_half_pixel": lambda x, axis: _half_pixel(x, axis) * clip(axis.size - 1, None, 1),
    "align_corners": _corners_aligned,
    "asymmetric": lambda x, axis: x / axis.scale,
    "tf_half_pixel_for_nn": lambda x, axis: (x + 0.5) / axis.scale,
    _CROPPING: lambda x, axis: (
        _corners_aligned(x, axis) + (axis.extent - 1) / 2 * clip(x.like(2) - axis.size, 0, None)
    ),
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: apply("CEIL", x - 0.5),
    "round_prefer_ceil": lambda x: apply("FLOOR", x + 0.5),
    "floor": lambda x: apply("FLOOR", x),
    "ceil": lambda x: apply("CEIL", x),
}
_ASPECT_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


def _elements(value: Value) -> list[Value]:
    return [gather(value, Value.constant(value.draft, place), 0) for place in range(value.size)]


def _scaled(extent: Extent, scale: Value) -> _Axis:
    if scale.data is not None:
        numerator, denominator = scale.data.item().as_integer_ratio()
        if not is_fixed([extent]) and denominator <= 64:
            return _Axis(extent, extent * numerator // denominator, scale.data.item())
    (size,) = extents_of(cast(apply("FLOOR", scale * extent), DType.INT32))
    return _Axis(extent, size, scale if scale.data is None else scale.data.item())


def _stated_axes(node: Node, extents: list[Extent]) -> list[_Axis]:
    policy = node.choose("keep_aspect_ratio_policy", _ASPECT_POLICIES, "stretch")
    if not node.optional(3):
        scales = (
            node.constant(node.get("scales"), DType.FLOAT32)
            if node.version < 9
            else node.input(1 if node.version < 11 else 2)
        )
        return [_scaled(extent, scale) for extent, scale in zip(extents, _elements(scales), strict=True)]
    node.optional(2)
    if not policy:
        return [_Axis(extent, size) for extent, size in zip(extents, node.extents(3), strict=True)]
    scale = policy(size / extent for size, extent in zip(node.numbers(3), fixed(extents), strict=True))
    return [_Axis(extent, math.floor(extent * scale + 0.5), scale) for extent in fixed(extents)]


class _Resize:
    def __init__(self, node: Node) -> None:
        self.node, self.is_old = node, node.version < 11
        kernels = {"nearest": None, "linear": LINEAR, "cubic": cubic(node.get("cubic_coeff_a", -0.75))}
        self.kernel = node.choose("mode", kernels, "nearest")
        modes = {name: name for name in _COORDINATES}
        self.mode = node.choose(
            "coordinate_transformation_mode", modes, "asymmetric" if self.is_old else "half_pixel"
        )
        self.rounding = node.choose(
            "nearest_mode", _ROUNDINGS, "floor" if self.is_old else "round_prefer_floor"
        )
        self.antialiases = node.get("antialias", 0) and self.kernel
        self.excludes_outside = node.get("exclude_outside", 0) and self.kernel
        self.outside = node.get("extrapolation_value", 0.0)
        self.axes = self._changed_axes()

    def _changed_axes(self) -> dict[int, _Axis]:
        node, shape = self.node, self.node.input().shape
        chosen = [get_unsigned_axis(len(shape), axis) for axis in node.get("axes", range(len(shape)))]
        axes = _stated_axes(node, [shape[axis] for axis in chosen])
        check_size([axis.size for axis in axes])
        node.optional(1)
        if self.mode == _CROPPING:
            bounds = _elements(node.input(1))
            axes = [
                axis._replace(region=(bounds[place], bounds[place + len(axes)]))
                for place, axis in enumerate(axes)
            ]
        if self.mode == "align_corners" and any(isinstance(axis.scale, Value) for axis in axes):
            raise UnsupportedError(
                "ONNX's versions disagree on align_corners with scales that are not constants"
            )
        return {
            place: axis
            for place, axis in zip(chosen, axes, strict=True)
            if axis.size != axis.extent or axis.scale not in (None, 1) or axis.region
        }

    def coordinates(self, axis: _Axis) -> Value:
        """Where each output position reads. Constants are worked out in float64."""
        operands = [item for item in (axis.scale, *(axis.region or ())) if isinstance(item, Value)]
        is_constant = is_fixed(axis[:2]) and all(item.data is not None for item in operands)
        x = counting(self.node.draft, axis.size, DType.FLOAT64 if is_constant else DType.FLOAT32)
        extent, size = x.like(axis.extent), x.like(axis.size)
        scale = size / extent if axis.scale is None else axis.scale
        found = _COORDINATES[self.mode](
            x, _Lengths(extent, size, scale if isinstance(scale, Value) else x.like(scale))
        )
        if axis.region:
            start, end = (cast(bound, x.dtype) for bound in axis.region)
            found = found * (end - start) + start * (extent - 1)
        return found

    def rounded(self, axis: _Axis, coordinates: Value) -> Value:
        if self.kernel:
            return coordinates
        # Rounding to float32 first keeps a coordinate that should be whole from falling just short of that.
        coordinates = cast(coordinates, DType.FLOAT32)
        if not self.is_old or axis.scale is None:
            return self.rounding(coordinates)
        # Before there was a choice, a shrinking axis was rounded up.
        scale = axis.scale if isinstance(axis.scale, Value) else coordinates.like(axis.scale)
        return apply(
            "SELECT_V2", apply("LESS", scale, 1), apply("CEIL", coordinates), apply("FLOOR", coordinates)
        )

    def samples(self, axis: _Axis) -> list[tuple[int, Array | None]]:
        """Extents and their coordinates, which between them stand for every size that the axis may have."""
        ratio = 0 if is_fixed(axis[:2]) else axis.size // axis.extent
        if is_fixed(axis[:2]):
            trials = [axis]
        elif isinstance(ratio, int):
            trials = [axis._replace(extent=extent, size=extent * ratio) for extent in (1, 2, 5)]
        elif axis.scale is None:
            may_be_single = axis.size == 1 or not is_fixed([axis.size])
            trials = [_Axis(*pair) for pair in (*_TRIAL_SIZES, *[(4, 1)] * may_be_single)]
        else:
            return [(0, None)]
        return [(int(trial.extent), self.rounded(trial, self.coordinates(trial)).data) for trial in trials]

    def natively(self) -> Value | None:
        if self.kernel not in (None, LINEAR) or self.antialiases or self.mode == _CROPPING:
            return None
        samples = [sample for axis in self.axes.values() for sample in self.samples(axis)]
        known = [(extent, along) for extent, along in samples if along is not None and along.size]
        mode = resampling.native_mode(known, bool(self.kernel)) if len(known) == len(samples) else None
        sizes = {place: axis.size for place, axis in self.axes.items()}
        return resampling.resize_natively(self.node.input(), sizes, bool(self.kernel), mode) if mode else None

    def taps(self, axis: _Axis, coordinates: Value) -> list[Tap]:
        kernel = self.kernel
        if kernel and self.antialiases:
            if isinstance(axis.scale, Value):
                raise UnsupportedError("antialiasing needs constant scales")
            kernel = kernel.widened(
                max(1, 1 / axis.scale if axis.scale else int(axis.extent) / int(axis.size))
            )
        found = taps(self.rounded(axis, coordinates), kernel)
        if self.excludes_outside:
            found = [tap.only_inside(axis.extent) for tap in found]
        return resampling.normalized(found) if self.antialiases or self.excludes_outside else found

    def result(self) -> Value:
        value = self.node.input()
        if self.axes and (native := self.natively()):
            return native
        for place, axis in self.axes.items():
            coordinates = self.coordinates(axis)
            value = resampling.resample(value, place, self.taps(axis, coordinates))
            if axis.region:
                is_inside = apply("EQUAL", clip(coordinates, 0, axis.extent - 1), coordinates)
                value = apply(
                    "SELECT_V2", along_axis(is_inside, value.rank, place), value, value.like(self.outside)
                )
        return value


_GRID_KERNELS: dict[str, Kernel | None] = {
    "nearest": None,
    **dict.fromkeys(["linear", "bilinear"], LINEAR),
    **dict.fromkeys(["cubic", "bicubic"], cubic(-0.75)),
}


def _grid_taps(node: Node, along: Value, extent: Extent) -> list[Tap]:
    """What to read on one axis for coordinates that run from -1 to 1."""
    kernel, aligns_corners = node.choose("mode", _GRID_KERNELS, "linear"), node.get("align_corners", 0)
    mirror = "reflect" if aligns_corners else "symmetric"
    padding = node.choose("padding_mode", {"zeros": None, "border": "edge", "reflection": mirror}, "zeros")
    coordinates = (along + 1) / 2 * (extent - 1) if aligns_corners else ((along + 1) * extent - 1) / 2
    coordinates = clip(coordinates, -(2**30), 2**30)  # so that they fit in int32
    found = taps(coordinates if kernel else apply("ROUND", coordinates), kernel)
    found = found if padding else [tap.only_inside(extent) for tap in found]
    return [Tap(folded_inside(tap.positions, extent, padding or "edge"), tap.weights) for tap in found]


def _grid_sample(node: Node) -> Value:
    image, grid = node.input(0), node.input(1)
    extents = image.shape[2:]
    fits = grid.rank == image.rank and grid.shape[-1] == len(extents)
    check(fits, f"a grid of shape {grid.shape} does not suit an image of shape {image.shape}")
    pixels = merge_axes(to_last(image), 0, image.rank - 1)
    # The grid lists the innermost axis first.
    alongs = [gather(grid, node.constant(-1 - place), -1) for place in range(len(extents))]
    terms = []
    for corner in itertools.product(*map(functools.partial(_grid_taps, node), alongs, extents)):
        rows = positions_along(alongs[0], 0)
        for tap, extent in zip(corner, extents, strict=True):
            rows = rows * extent + tap.positions
        weights = functools.reduce(Value.__mul__, [tap.weights for tap in corner])
        terms.append(gather(pixels, rows, 0) * unsqueeze(weights, [-1]))
    return to_first(functools.reduce(Value.__add__, terms))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["Resize", "Upsample"], lambda node: _Resize(node).result()),
    "GridSample": _grid_sample,
}
