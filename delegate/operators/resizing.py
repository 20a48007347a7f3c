"""Image resizing. Where each row and column comes from is worked out here, once, into small tables."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.buffer import Buffer
from litekiln.kernels.builder import Element
from litekiln.kernels.expression import FLOAT32, INT32, INT64, Expr, cast, load
from litekiln.kernels.indexing import Indices, look_up
from litekiln.kernels.requantize import per_channel, rounding_shift
from litekiln.operators.copying import (
    ANY,
    INT32_ONLY,
    Types,
    copied_input,
    integers,
    listed,
    tabulated,
)
from litekiln.operators.node import Node, Support
from litekiln.operators.quantized import QUANTIZED

BILINEAR_TYPES: Types = frozenset({FLOAT32, *QUANTIZED})
NEAREST_TYPES: Types = ANY - {INT64, DType.FLOAT64}

ROWS, COLUMNS = 1, 2
FRACTION_BITS = 10  # of the int8 and int16 kernels' coordinates
FEWEST_VECTOR_CHANNELS = 8
_HALF = np.float32(0.5)


class Samples(NamedTuple):
    """For each output index of one axis: the two inputs around it, and the share of the upper one."""

    lower: Array
    upper: Array
    share: Array
    bits: int = 0  # an integer share is out of 2 ** bits


def _image(node: Node, types: Types) -> Buffer:
    integers(node, 1, "sizes", INT32_ONLY)
    return copied_input(node, types).buffer


def _spans(node: Node, axis: int) -> tuple[int, int]:
    """The lengths of the input and of the output that are laid over each other."""
    old, new = node.input(0).shape[axis], node.output.shape[axis]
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
    blend = _blend_in_float if image.dtype in (FLOAT32, DType.UINT8) else _blend_in_fixed_point
    return node.build.map(node.output.shape, image.dtype, blend(node, image))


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
    positions, last = _scaled_positions(node, axis), node.input(0).shape[axis] - 1
    positions = positions - _HALF if node.options["half_pixel_centers"] else positions
    lower, upper = np.floor(positions).clip(0, last), np.ceil(positions).clip(0, last)
    return Samples(lower.astype(np.int32), upper.astype(np.int32), positions - lower)


def _blend_in_float(node: Node, image: Buffer) -> Element:
    """Four products of three factors, in TfLite's order: a separable form would round differently."""
    rows, columns = _float_samples(node, ROWS), _float_samples(node, COLUMNS)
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
        total = sum(others, first)
        return total if image.dtype is FLOAT32 else total + 0.5

    return element


def _fixed_point_samples(node: Node, axis: int) -> Samples:
    (old, new), one = _spans(node, axis), 1 << FRACTION_BITS
    step, last = (one * old + new // 2) // new, node.input(0).shape[axis] - 1
    start = step // 2 - one // 2 if node.options["half_pixel_centers"] else 0
    # A step that was rounded up can pass the last pixel. TfLite reads outside the row; we repeat the edge.
    positions = (np.arange(node.output.shape[axis]) * step + start).clip(0, last * one)
    share = positions % one
    # Dropping the low bits that every share lacks changes no result, and allows narrower types.
    common = int(np.bitwise_or.reduce(share)) | one
    spare = (common & -common).bit_length() - 1
    return Samples(positions // one, positions // one + (share > 0), share >> spare, FRACTION_BITS - spare)


def _between(samples: Samples, axis: int, element: Element, dtype: DType) -> Element:
    """Interpolate along one axis, without rounding: the result is greater by a factor of 2 ** bits."""

    def interpolated(at: Indices) -> Expr:
        lower, upper = (cast(element(_at(at, axis, table)), dtype) for table in samples[:2])
        return (lower << samples.bits) + (upper - lower) * per_channel(samples.share, at[axis], dtype)

    return interpolated


def _blend_in_fixed_point(node: Node, image: Buffer) -> Element:
    """Nothing is rounded until the end, so the two axes can be done one after the other."""
    rows, columns = _fixed_point_samples(node, ROWS), _fixed_point_samples(node, COLUMNS)
    widened_bits = 8 * image.dtype.size + columns.bits
    widened = _between(columns, COLUMNS, lambda at: load(image, at), INT32)
    if _gains_rows(node):
        widened = _stored(node, DType.INT16 if widened_bits <= 16 else INT32, widened)
    total = _between(rows, ROWS, widened, INT32 if widened_bits + rows.bits < 32 else INT64)
    return lambda at: rounding_shift(total(at), rows.bits + columns.bits)


OPERATORS = {
    "RESIZE_BILINEAR": Support(validate_resize_bilinear_operator, listed(BILINEAR_TYPES)),
    "RESIZE_NEAREST_NEIGHBOR": Support(validate_resize_nearest_neighbor_operator, listed(NEAREST_TYPES)),
}
