"""Image resizing. Where each row and column comes from is worked out here, once, into small tables."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Element
from litekiln.kernels.ir.expression import FLOAT32, INT32, INT64, Expr, cast, load, multiply_add
from litekiln.kernels.ir.indexing import Indices, look_up
from litekiln.kernels.ir.requantize import per_channel, rounding_shift
from litekiln.lowering.data_movement import (
    ANY,
    INT32_ONLY,
    Types,
    copied_input,
    integers,
    listed,
    tabulated,
)
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import QUANTIZED

BILINEAR_TYPES: Types = frozenset({FLOAT32, *QUANTIZED})
NEAREST_TYPES: Types = ANY - {INT64, DType.FLOAT64}

ROWS = 1
COLUMNS = 2
_AXES = (ROWS, COLUMNS)
LONGEST_SIDE = 2**24  # each index has a row in a table, even if the image is empty
FRACTION_BITS = 10  # of the int8 and int16 kernels' coordinates
EXACT_FRACTION_BITS = 7  # twice this, a byte and a carry fit a float's significand
FEWEST_VECTOR_CHANNELS = 8
_HALF = np.float32(0.5)


class Samples(NamedTuple):
    """For each output index of one axis: the two inputs around it, and the share of the upper one."""

    lower: Array
    upper: Array
    share: Array
    bits: int = 0  # an integer share is out of 2 ** bits


def _image(node: Node, types: Types) -> Buffer:
    sizes = integers(node, 1, "sizes", INT32_ONLY)
    require(max(sizes) <= LONGEST_SIDE, f"sides over {LONGEST_SIDE} are not supported")
    return copied_input(node, types).buffer


def _spans(node: Node, axis: int) -> tuple[int, int]:
    """The lengths of the input and of the output that are laid over each other."""
    old = node.input(0).shape[axis]
    new = node.output.shape[axis]
    return (old - 1, new - 1) if node.options["align_corners"] and new > 1 else (old, new)


def _scaled_positions(node: Node, axis: int) -> Array:
    old, new = _spans(node, axis)
    positions = np.arange(node.output.shape[axis], dtype=np.float32)
    offset = _HALF if node.options["half_pixel_centers"] else np.float32(0)
    return (positions + offset) * (np.float32(old) / np.float32(new))


def _at(indices: Indices, axis: int, table: Array) -> Indices:
    """`indices`, with the one of `axis` passed through `table`."""
    return (*indices[:axis], tabulated(table, indices[axis]), *indices[axis + 1 :])


def validate_resize_nearest_neighbor_operator(node: Node) -> Buffer:
    image = _image(node, NEAREST_TYPES)
    nudge = 0.5 if node.options["align_corners"] else 0.0
    rows, columns = (
        (_scaled_positions(node, axis).astype(np.float64) + nudge).astype(np.int32).clip(0, extent - 1)
        for axis, extent in enumerate(image.shape[1:3], ROWS)
    )
    return node.build.map(
        node.output.shape, image.dtype, lambda at: load(image, _at(_at(at, ROWS, rows), COLUMNS, columns))
    )


def validate_resize_bilinear_operator(node: Node) -> Buffer:
    image = _image(node, BILINEAR_TYPES)
    return node.build.map(node.output.shape, image.dtype, _blend(node, image))


def _blend(node: Node, image: Buffer) -> Element:
    if image.dtype not in (FLOAT32, DType.UINT8):
        return _blend_in_fixed_point(node, image, *(_fixed_point_samples(node, axis) for axis in _AXES))
    rows, columns = (_float_samples(node, axis) for axis in _AXES)
    if image.dtype is FLOAT32:
        return _axis_by_axis(node, image, rows, columns, FLOAT32, FLOAT32)
    # TfLite blends uint8 in floats. With the short fractions of most scales, none of that rounds.
    exact_rows = _as_fixed_point(rows)
    exact_columns = _as_fixed_point(columns)
    if exact_rows and exact_columns:
        return _blend_in_fixed_point(node, image, exact_rows, exact_columns)
    return _blend_bytes_in_float(node, image, rows, columns)


def _widened_shape(node: Node) -> Shape:
    """The shape of the image once its columns are resized, but not yet its rows."""
    return (*node.input(0).shape[:COLUMNS], *node.output.shape[COLUMNS:])


def _stored(node: Node, dtype: DType, element: Element) -> Element:
    """`element` over the widened image, computed once for all the output rows that read it."""
    widened = node.build.map(_widened_shape(node), dtype, element)
    return lambda at: load(widened, at)


def _gains_rows(node: Node) -> bool:
    return node.output.shape[ROWS] > node.input(0).shape[ROWS]


def _float_samples(node: Node, axis: int) -> Samples:
    positions = _scaled_positions(node, axis)
    last = node.input(0).shape[axis] - 1
    positions = positions - _HALF if node.options["half_pixel_centers"] else positions
    lower = np.floor(positions).clip(0, last)
    upper = np.ceil(positions).clip(0, last)
    return Samples(lower.astype(np.int32), upper.astype(np.int32), positions - lower)


def _as_fixed_point(samples: Samples) -> Samples | None:
    share = samples.share.astype(np.float64) * (1 << EXACT_FRACTION_BITS)
    if (share % 1).any() or np.abs(samples.share).max(initial=0) > 1:
        return None
    return _shortened(Samples(samples.lower, samples.upper, share.astype(np.int64), EXACT_FRACTION_BITS))


def _shortened(samples: Samples) -> Samples:
    """The same samples without the low bits that every share lacks, which allows narrower types."""
    common_factor = math.gcd(2**samples.bits, *np.unique(samples.share).tolist())
    spare = int(math.log2(common_factor))
    return samples._replace(share=samples.share >> spare, bits=samples.bits - spare)


def _blend_bytes_in_float(node: Node, image: Buffer, rows: Samples, columns: Samples) -> Element:
    """Blend uint8 by four float products, in TfLite's order: a separable form would round differently."""
    channels = image.shape[-1]
    # With few channels a vector has to span pixels. Spreading the columns out first makes whole rows
    # contiguous, and leaves the slow gathers to the smaller image.
    is_spread = channels < FEWEST_VECTOR_CHANNELS and _gains_rows(node)

    def side(sources: Array, weights: Array) -> tuple[Element, Element]:
        def pixel(at: Indices) -> Expr:
            return cast(load(image, _at(at, COLUMNS, sources)), FLOAT32)

        if not is_spread:
            return pixel, lambda at: look_up(weights, at[COLUMNS])
        spread = Buffer.constant(weights[:, None].repeat(channels, 1))
        return _stored(node, FLOAT32, pixel), lambda at: load(spread, at[COLUMNS:])

    sides = [side(columns.lower, np.float32(1) - columns.share), side(columns.upper, columns.share)]
    levels = [(rows.lower, np.float32(1) - rows.share), (rows.upper, rows.share)]

    def element(at: Indices) -> Expr:
        first, *others = (
            pixel(_at(at, ROWS, sources)) * look_up(weights, at[ROWS]) * column_weight(at)
            for pixel, column_weight in sides
            for sources, weights in levels
        )
        return sum(others, first) + 0.5

    return element


def _fixed_point_samples(node: Node, axis: int) -> Samples:
    old, new = _spans(node, axis)
    one = 1 << FRACTION_BITS
    step = (one * old + new // 2) // new
    last = node.input(0).shape[axis] - 1
    start = step // 2 - one // 2 if node.options["half_pixel_centers"] else 0
    # A step that was rounded up can pass the last pixel. TfLite reads outside the row; we repeat the edge.
    positions = (np.arange(node.output.shape[axis]) * step + start).clip(0, last * one)
    share = positions % one
    lower = positions // one
    upper = np.where(share > 0, lower + 1, lower)
    return _shortened(Samples(lower, upper, share, FRACTION_BITS))


def _between(samples: Samples, axis: int, element: Element, dtype: DType) -> Element:
    """Interpolate along one axis. An integer result is not rounded, but greater by a factor of 2 ** bits."""

    def interpolated(at: Indices) -> Expr:
        lower, upper = (
            cast(element(_at(at, axis, table)), dtype) for table in (samples.lower, samples.upper)
        )
        share = per_channel(samples.share, at[axis], dtype)
        if dtype.is_float:
            return multiply_add(upper, share, lower * per_channel(1 - samples.share, at[axis], dtype))
        return (lower << samples.bits) + (upper - lower) * share

    return interpolated


def _axis_by_axis(
    node: Node, image: Buffer, rows: Samples, columns: Samples, stored: DType, total: DType
) -> Element:
    widened = _between(columns, COLUMNS, lambda at: load(image, at), FLOAT32 if stored.is_float else INT32)
    return _between(rows, ROWS, _stored(node, stored, widened) if _gains_rows(node) else widened, total)


def _blend_in_fixed_point(node: Node, image: Buffer, rows: Samples, columns: Samples) -> Element:
    """Blend integers, one axis after the other, which is exact because nothing is rounded until the end."""
    is_unsigned = image.dtype is DType.UINT8
    bits = rows.bits + columns.bits
    value_bits = 9 if is_unsigned else 8 * image.dtype.size  # with a sign
    stored = DType.INT16 if value_bits + columns.bits <= 16 else INT32
    total = _axis_by_axis(node, image, rows, columns, stored, INT32 if value_bits + bits < 32 else INT64)
    if is_unsigned:
        return lambda at: (total(at) + 2**bits // 2) >> bits
    return lambda at: rounding_shift(total(at), bits)


_LIMITS = "sides up to 2^24"

OPERATORS = {
    "RESIZE_BILINEAR": Support(validate_resize_bilinear_operator, listed(BILINEAR_TYPES), _LIMITS),
    "RESIZE_NEAREST_NEIGHBOR": Support(
        validate_resize_nearest_neighbor_operator, listed(NEAREST_TYPES), _LIMITS
    ),
}
