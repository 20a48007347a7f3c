"""Functions of a quantized value as tables, filled as TfLite fills them and only when first read."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir.bounds import Bounds
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import INT32, Expr, load
from litekiln.lowering.node import Operand
from litekiln.lowering.quantized import round_away

Transform = Callable[[Array], Array]  # computes in the float type of its argument
_SEGMENTS = 512


@dataclass(frozen=True, eq=False)
class Table(Buffer):
    """A constant whose bounds are stated, so that loading from it does not fill it."""

    bounds: Bounds = INT32.limits

    @cached_property
    def limits(self) -> Bounds:
        return self.bounds


@cache
def _c_function(name: str) -> Any:
    function = ctypes.CDLL("libm.so.6")[name]
    function.restype = ctypes.c_float
    function.argtypes = [ctypes.c_float]
    return function


def c_library(name: str, values: Array) -> Array:
    """Apply a float function of C's, such as "expf". NumPy's own may differ in the last bit."""
    return np.array([_c_function(name)(value) for value in values.tolist()], np.float32)


def tabulate(domain: Bounds, dtype: DType, function: Callable[[Expr], Expr], bounds: Bounds) -> Table:
    """`function` at each integer of `domain`. Its results must be within `bounds`."""
    shape = (domain[1] - domain[0] + 1,)
    return Table(
        shape,
        dtype,
        lambda: Builder().map(shape, dtype, lambda at: function(at[0] + domain[0])).value,
        bounds,
    )


def through_table(value: Expr, source: Operand, output: Operand, function: Callable[[Expr], Expr]) -> Expr:
    """`function` of an 8-bit value, where building it anew at each lowering would take too long."""
    domain = source.dtype.limits
    return load(tabulate(domain, output.dtype, function, output.dtype.limits), [value - domain[0]])


def transformed(value: Expr, source: Operand, output: Operand, transform: Transform) -> Expr:
    """A real function of a quantized value: TfLite's LUTPopulate and LUTLookup."""
    if source.dtype is DType.INT16:
        scales = np.float32(source.scale), np.float32(output.scale)
        return interpolate(value, segments(transform, *scales, source.zero_point, output.zero_point))
    limits = source.dtype.limits
    table = Table((256,), output.dtype, lambda: _fill_bytes(transform, source, output), limits)
    return load(table, [value - limits[0]])


def _fill_bytes(transform: Transform, source: Operand, output: Operand) -> Array:
    least, greatest = source.dtype.limits
    steps = (np.arange(least, greatest + 1) - source.zero_point).astype(np.float32)
    with np.errstate(all="ignore"):
        scaled = transform(steps * np.float32(source.scale)) * (np.float32(1) / np.float32(output.scale))
        stored = round_away(scaled) + np.float32(output.zero_point)
    return np.asarray(np.fmin(np.fmax(stored, least), greatest))


def segments(
    transform: Transform, scale: np.floating[Any], output_scale: np.floating[Any], zero: int, output_zero: int
) -> Table:
    """The table that `interpolate` reads. It is computed in the float type of the scales."""

    def fill() -> Array:
        with np.errstate(all="ignore"):
            knots = _knots(transform, scale, output_scale, zero, output_zero)
        return pack_segments(np.nan_to_num(knots))

    return Table((_SEGMENTS,), INT32, fill)


def _knots(transform: Transform, scale: Any, output_scale: Any, zero: int, output_zero: int) -> Array:
    """Samples, each moved by half of the error that its segment's chord makes at the midpoint."""
    real = type(scale)
    ends = np.array(DType.INT16.limits)
    first, last = scale * (ends - zero).astype(real)
    lowest, highest = output_scale * (ends - output_zero).astype(real)
    step = (last - first) / real(_SEGMENTS)
    gain = real(65536) / (highest - lowest)
    two = real(2)
    points = first + np.arange(_SEGMENTS + 1, dtype=real) * step
    values = transform(points) * gain
    samples = round_away(values[:-1])
    midpoints = round_away(transform(points[:-1] + step / two) * gain)
    errors = round_away((values[1:] + samples) / two) - midpoints
    final = round_away(transform(np.array([last], real)) * gain)
    return np.concatenate([samples - round_away(errors / two), final]).clip(*DType.INT16.limits)


def pack_segments(knots: Array) -> Array:
    """Each segment's start in the low half and its slope in the high half, so that one load gets both."""
    knots = knots.astype(np.int32)
    return np.asarray((knots[:-1] & 0xFFFF) | (np.diff(knots) << 16))


def interpolate(value: Expr, table: Table) -> Expr:
    """The int16 function that a table of segments holds, at an int16 value."""
    segment = load(table, [(value >> 7) + _SEGMENTS // 2])
    slope = segment >> 16
    moved = segment + ((slope * (value & 127) + 64) >> 7)
    return (moved << 16) >> 16  # the low half, with its sign
