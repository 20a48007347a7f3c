"""Image resizing. Where each row and column comes from is worked out once, into small tables."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from litekiln.graph.extents import exact_quotient, is_fixed, minimum, typical
from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Element
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    INT64,
    Expr,
    apply,
    cast,
    clamp,
    constant,
    load,
    multiply_add,
)
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.operations import Op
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
_LONGEST_UNROUNDED_SIDE = 2**23  # up to this, float32 holds each index and a half


class Samples(NamedTuple):
    """For each output index of one axis: the two inputs around it, and the share of the upper one.

    The tables are constants, unless a side is free.
    """

    lower: Buffer
    upper: Buffer
    share: Buffer
    bits: int = 0  # an integer share is out of 2 ** bits


def _image(node: Node, types: Types) -> Buffer:
    sizes = integers(node, 1, "sizes", INT32_ONLY)
    require(all(size <= LONGEST_SIDE for size in sizes), f"sides over {LONGEST_SIDE} are not supported")
    return copied_input(node, types).buffer


def _spans(node: Node, axis: int) -> tuple[int, int]:
    """The lengths of the input and of the output that are laid over each other."""
    old = node.input(0).shape[axis]
    new = node.output.shape[axis]
    trimmed = minimum(new - 1, 1) if node.options["align_corners"] else 0  # one pixel has no two corners
    return old - trimmed, new - trimmed


def _table(node: Node, axis: int, dtype: DType, entry: Callable[[Expr], Expr]) -> Buffer:
    """An entry for each output index of an axis."""
    return node.build.map((node.output.shape[axis],), dtype, lambda at: entry(at[0]))


def _scaled_position(node: Node, axis: int, index: Expr) -> Expr:
    old, new = (constant(span, FLOAT32) for span in _spans(node, axis))
    offset = 0.5 if node.options["half_pixel_centers"] else 0.0
    return (cast(index, FLOAT32) + offset) * (old / new)


def _source_index(table: Buffer, index: Expr) -> Expr:
    return tabulated(table.value, index) if table.is_constant else load(table, [index])


def _weight(table: Buffer, index: Expr, dtype: DType) -> Expr:
    return per_channel(table.value, index, dtype) if table.is_constant else cast(load(table, [index]), dtype)


def _complement(node: Node, shares: Buffer) -> Buffer:
    return node.build.map(shares.shape, FLOAT32, lambda at: 1 - load(shares, at))


def _at(indices: Indices, axis: int, table: Buffer) -> Indices:
    """`indices`, with the one of `axis` passed through `table`."""
    return (*indices[:axis], _source_index(table, indices[axis]), *indices[axis + 1 :])


def validate_resize_nearest_neighbor_operator(node: Node) -> Buffer:
    image = _image(node, NEAREST_TYPES)
    row, column = (_nearest(node, axis) for axis in _AXES)
    return node.build.map(
        node.output.shape, image.dtype, lambda at: load(image, (at[0], row(at[1]), column(at[2]), at[3]))
    )


def _nearest(node: Node, axis: int) -> Callable[[Expr], Expr]:
    """The input index for each output index of an axis."""
    if factor := _free_whole_factor(node, axis):
        return lambda index: index // factor
    nudge = 0.5 if node.options["align_corners"] else 0.0
    last = node.input(0).shape[axis] - 1

    def entry(index: Expr) -> Expr:
        position = cast(_scaled_position(node, axis, index), DType.FLOAT64)
        return clamp(cast(position + nudge, INT32), 0, last)

    return partial(_source_index, _table(node, axis, INT32, entry))


def _free_whole_factor(node: Node, axis: int) -> int | None:
    """The power of two by which a free side always grows, if there is one. Then no position is rounded."""
    new = node.output.shape[axis]
    factor = exact_quotient(new, node.input(0).shape[axis])
    if is_fixed(new) or factor is None or not is_fixed(factor) or node.options["align_corners"]:
        return None
    return factor if factor.bit_count() == 1 and new <= _LONGEST_UNROUNDED_SIDE else None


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
    return typical(node.output.shape[ROWS]) > typical(node.input(0).shape[ROWS])


def _float_samples(node: Node, axis: int) -> Samples:
    last = node.input(0).shape[axis] - 1
    offset = 0.5 if node.options["half_pixel_centers"] else 0.0

    def position(index: Expr) -> Expr:
        return _scaled_position(node, axis, index) - offset

    def rounded(rounding: Op, index: Expr) -> Expr:
        return clamp(apply(rounding, position(index)), 0, last)

    return Samples(
        _table(node, axis, INT32, partial(rounded, Op.FLOOR)),
        _table(node, axis, INT32, partial(rounded, Op.CEILING)),
        _table(node, axis, FLOAT32, lambda index: position(index) - rounded(Op.FLOOR, index)),
    )


def _as_fixed_point(samples: Samples) -> Samples | None:
    if not samples.share.is_constant:
        return None
    share = samples.share.value.astype(np.float64) * (1 << EXACT_FRACTION_BITS)
    if (share % 1).any() or np.abs(samples.share.value).max(initial=0) > 1:
        return None
    return _shortened(
        samples._replace(share=Buffer.constant(share.astype(np.int32)), bits=EXACT_FRACTION_BITS)
    )


def _shortened(samples: Samples) -> Samples:
    """The same samples without the low bits that every share lacks, which allows narrower types."""
    if not samples.share.is_constant:
        return samples
    common_factor = math.gcd(2**samples.bits, *np.unique(samples.share.value).tolist())
    spare = int(math.log2(common_factor))
    return samples._replace(share=Buffer.constant(samples.share.value >> spare), bits=samples.bits - spare)


def _blend_bytes_in_float(node: Node, image: Buffer, rows: Samples, columns: Samples) -> Element:
    """Blend uint8 by four float products, in TfLite's order: a separable form would round differently."""
    channels = image.shape[-1]
    # With few channels a vector has to span pixels. Spreading the columns out first makes whole rows
    # contiguous, and leaves the slow gathers to the smaller image.
    is_spread = typical(channels) < FEWEST_VECTOR_CHANNELS and _gains_rows(node)

    def side(sources: Buffer, weights: Buffer) -> tuple[Element, Element]:
        def pixel(at: Indices) -> Expr:
            return cast(load(image, _at(at, COLUMNS, sources)), FLOAT32)

        if not is_spread:
            return pixel, lambda at: load(weights, [at[COLUMNS]])
        spread = node.build.map((*weights.shape, channels), FLOAT32, lambda at: load(weights, at[:1]))
        return _stored(node, FLOAT32, pixel), lambda at: load(spread, at[COLUMNS:])

    sides = [side(columns.lower, _complement(node, columns.share)), side(columns.upper, columns.share)]
    levels = [(rows.lower, _complement(node, rows.share)), (rows.upper, rows.share)]

    def element(at: Indices) -> Expr:
        first, *others = (
            pixel(_at(at, ROWS, sources)) * load(weights, [at[ROWS]]) * column_weight(at)
            for pixel, column_weight in sides
            for sources, weights in levels
        )
        return sum(others, first) + 0.5

    return element


def _fixed_point_samples(node: Node, axis: int) -> Samples:
    old, new = (constant(span, INT64) for span in _spans(node, axis))
    one = 1 << FRACTION_BITS
    step = node.build.map((), INT64, lambda _: (old * one + (new >> 1)) / new)
    start = (load(step, ()) >> 1) - one // 2 if node.options["half_pixel_centers"] else 0
    last = constant(node.input(0).shape[axis] - 1, INT64)

    def position(index: Expr) -> Expr:
        # A step that was rounded up can pass the last pixel. TfLite reads outside; we repeat the edge.
        return clamp(cast(index, INT64) * load(step, ()) + start, 0, last * one)

    lower = _table(node, axis, INT32, lambda index: position(index) >> FRACTION_BITS)
    upper = _table(node, axis, INT32, lambda index: (position(index) + (one - 1)) >> FRACTION_BITS)
    share = _table(node, axis, INT32, lambda index: position(index) & (one - 1))
    return _shortened(Samples(lower, upper, share, FRACTION_BITS))


def _between(node: Node, samples: Samples, axis: int, element: Element, dtype: DType) -> Element:
    """Interpolate along one axis. An integer result is not rounded, but greater by a factor of 2 ** bits."""
    rest = _complement(node, samples.share) if dtype.is_float else None

    def interpolated(at: Indices) -> Expr:
        lower, upper = (
            cast(element(_at(at, axis, table)), dtype) for table in (samples.lower, samples.upper)
        )
        share = _weight(samples.share, at[axis], dtype)
        if rest is not None:
            return multiply_add(upper, share, lower * _weight(rest, at[axis], dtype))
        return (lower << samples.bits) + (upper - lower) * share

    return interpolated


def _axis_by_axis(
    node: Node, image: Buffer, rows: Samples, columns: Samples, stored: DType, total: DType
) -> Element:
    widened = _between(
        node, columns, COLUMNS, lambda at: load(image, at), FLOAT32 if stored.is_float else INT32
    )
    return _between(node, rows, ROWS, _stored(node, stored, widened) if _gains_rows(node) else widened, total)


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
