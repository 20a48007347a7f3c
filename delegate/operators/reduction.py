"""Reductions over given axes, ARG_MAX and ARG_MIN, and CUMSUM."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from litekiln.graph.extents import greatest, is_fixed, typical
from litekiln.graph.shapes import reduction_axes, resolve_axis
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, Element
from litekiln.kernels.ir.expression import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Expr,
    as_index,
    cast,
    clamp,
    constant,
    equal,
    load,
    minimum,
    select,
)
from litekiln.kernels.ir.indexing import Indices, load_padded, look_up, unflatten
from litekiln.kernels.ir.primitives import Fold
from litekiln.kernels.ir.requantize import Requantization, Rounding, requantize
from litekiln.lowering.elementwise import FLOAT, INTEGERS, SIGNED_QUANTIZED, type_names
from litekiln.lowering.fixed_point import leading_zeros, scale_by
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import (
    EIGHT_BIT,
    FLOAT32_MAX,
    QUANTIZED,
    quantize,
    requantization_to,
    require_quantized,
    require_same_type,
    require_symmetric_int16,
    require_type,
)
from litekiln.lowering.reducing import Folding

Reducer = Callable[[Node, Folding], Buffer]
_PLAIN = (*FLOAT, *INTEGERS)
_NUMBERS = (*_PLAIN, *QUANTIZED)
_ORDERED = (*FLOAT, INT32, *EIGHT_BIT, BOOL)
_NAN = "NaN is passed over, apart from the rows in which it hides numbers from TfLite on x86-64"
_STOCK_LANES = 4  # of the vectors in which TfLite searches a row of floats
_FEWEST_LANES = 4
_INDEX_BITS = 22  # what an 8-bit value leaves of an int32, with room to spare


def _filled(node: Node, folding: Folding, value: float) -> Buffer:
    return folding.each_result(node.output.dtype, lambda _: constant(value, node.output.dtype))


def _plain_fold(fold: Fold, node: Node, folding: Folding) -> Buffer:
    source = node.input(0)
    output = node.output
    require(source.quantization == output.quantization, "the input and output must be quantized alike")
    return folding.fold(fold, output.dtype, partial(load, source.buffer))


def _extreme(fold: Fold, node: Node, folding: Folding) -> Buffer:
    source = node.input(0).buffer
    if source.dtype is not FLOAT32:
        if 0 in folding.extents:  # the fold's own identity is that of the widened type
            low, high = source.dtype.limits
            return _filled(node, folding, low if fold is Fold.MAXIMUM else high)
        return _plain_fold(fold, node, folding)
    if source.size == 0:
        return _filled(node, folding, -FLOAT32_MAX if fold is Fold.MAXIMUM else FLOAT32_MAX)
    if len(folding.axes) < source.rank:
        return folding.fold(fold, FLOAT32, partial(load, source))
    first = load(source, [0] * source.rank)  # TfLite starts from it, and keeps it if it is NaN
    return folding.fold(fold, FLOAT32, partial(load, source), lambda extreme: fold.combine(first, extreme))


def _divided_multiplier(build: Builder, scaling: Requantization, divisor: int) -> tuple[Buffer, Buffer]:
    """The mantissa and the exponent of a multiplier over `divisor`. The mantissa is rounded down."""
    exponent = int(scaling.exponents[0])
    shift = cast(minimum(31 - leading_zeros(as_index(divisor)), 31 + exponent), INT64)
    raised = constant(int(scaling.mantissas[0]), INT64) << shift
    return build.map((1,), INT64, lambda _: raised / divisor), build.map(
        (1,), INT64, lambda _: exponent - shift
    )


def _quantized_sum(node: Node, folding: Folding, divisor: int) -> Buffer:
    source = node.input(0)
    output = node.output
    count = math.prod(folding.extents)
    require_quantized(source, output)
    if count == 0:
        return _filled(node, folding, 0)
    scaling = requantization_to(output, source.scale / output.scale)
    mantissa, exponent = _divided_multiplier(node.build, scaling, divisor)

    def finish(total: Expr) -> Expr:
        centred = total - source.zero_point * count
        if is_fixed(divisor):
            return requantize(centred, replace(scaling, mantissas=mantissa.value, exponents=exponent.value))
        scaled = scale_by(centred, cast(load(mantissa, [0]), INT32), cast(load(exponent, [0]), INT32))
        return clamp(scaled + scaling.zero_point, scaling.low, scaling.high)

    return folding.fold(Fold.SUM, output.dtype, partial(load, source.buffer), finish)


def _sum(node: Node, folding: Folding) -> Buffer:
    if node.output.dtype in QUANTIZED:
        return _quantized_sum(node, folding, 1)
    return folding.fold(Fold.SUM, node.output.dtype, partial(load, node.input(0).buffer))


def _mean(node: Node, folding: Folding) -> Buffer:
    source = node.input(0).buffer
    count = math.prod(folding.extents)
    if source.dtype in QUANTIZED:
        return _quantized_sum(node, folding, count)
    if count == 0:
        return _filled(node, folding, math.nan if source.dtype.is_float else 0)
    wide = FLOAT32 if source.dtype.is_float else INT64
    return folding.fold(
        Fold.SUM, source.dtype, lambda at: cast(load(source, at), wide), lambda total: total / count
    )


def _quantized_product(node: Node, folding: Folding) -> Buffer:
    """A quantized REDUCE_PROD. TfLite rounds after each factor, so the factors are taken in order."""
    source = node.input(0)
    output = node.output
    count = math.prod(folding.extents)
    require_type(source, SIGNED_QUANTIZED)
    require_quantized(source, output)
    if count == 0:
        return folding.each_result(output.dtype, lambda _: quantize(constant(1, FLOAT32), output))
    multiplier = source.scale / output.scale ** (1 / count)
    require(multiplier < 2**14, "the output's scale is too small for the input's")
    scaling = Requantization.of(multiplier, Rounding.WIDE)

    def factor(at: Indices, step: Expr) -> Expr:
        return load(source.buffer, folding.position(at, unflatten(step, folding.extents))) - source.zero_point

    def body(build: Builder, step: Expr, states: Sequence[Buffer]) -> list[Buffer]:
        def element(at: Indices) -> Expr:
            return requantize(cast(load(states[0], at), INT64) * cast(factor(at, step + 1), INT64), scaling)

        return [build.map(folding.result_shape, INT32, element)]

    def finish(at: Indices) -> Expr:
        return clamp(
            requantize(cast(load(product, at), INT64), scaling) + output.zero_point, *output.dtype.limits
        )

    product = folding.each_result(INT32, lambda at: factor(at, as_index(0)))
    if count > 1 and product.size:
        product = node.build.scan(count - 1, [product], body)[0].state
    return folding.each_result(output.dtype, finish)


def _product(node: Node, folding: Folding) -> Buffer:
    if node.input(0).quantization:
        return _quantized_product(node, folding)
    return _plain_fold(Fold.PRODUCT, node, folding)


def _axis_values(node: Node, dtypes: Sequence[DType] = (INT32,)) -> list[int]:
    axes = node.input(1)
    require(axes.dtype in dtypes, f"the axes must be {type_names(dtypes)}, not {axes.dtype}")
    return [int(axis) for axis in np.ravel(axes.constant("axes"))]


def validate_reduce_operator(reducer: Reducer, dtypes: Sequence[DType], node: Node) -> Buffer:
    source = node.input(0)
    output = node.output
    require_type(source, dtypes)
    require_same_type(source, output)
    require_symmetric_int16(source, output)
    folding = Folding(node.build, source.shape, reduction_axes(_axis_values(node), len(source.shape)))
    return node.build.view(reducer(node, folding), output.shape)


def _first_extreme(fold: Fold, folding: Folding, source: Buffer, dtype: DType) -> Buffer:
    """The first index of the extreme, passing over NaN; 0 if there is nothing else."""
    (axis,) = folding.axes
    (count,) = folding.extents
    if source.dtype.size == 1 and count <= 2**_INDEX_BITS:
        sign = -1 if fold is Fold.MAXIMUM else 1

        def key(at: Indices) -> Expr:
            return cast(load(source, at), INT32) * (sign << _INDEX_BITS) + at[axis]

        return folding.fold(Fold.MINIMUM, dtype, key, lambda least: least & (2**_INDEX_BITS - 1))
    element: Element = partial(load, source)
    if (
        source.dtype is FLOAT32
        and greatest(count) >= _STOCK_LANES
        and math.prod(source.shape[axis + 1 :]) == 1
    ):
        element = _hidden_behind_nan(folding, source)
    best = folding.fold(fold, source.dtype, element)
    return folding.fold(
        Fold.MINIMUM,
        dtype,
        lambda at: select(equal(element(at), load(best, at)), at[axis], count),
        lambda first: select(first < count, first, 0),
    )


def _hidden_behind_nan(folding: Folding, source: Buffer) -> Element:
    """The elements of contiguous rows, with NaN for those that TfLite overlooks.

    It searches a row's whole vectors lane by lane, and joins the four lanes in pairs, where the first of a
    pair wins if it is NaN. So nothing but NaN in the first lane hides all lanes, and in the third hides the
    fourth. The elements after the last whole vector are always seen.
    """
    (axis,) = folding.axes
    (count,) = folding.extents
    vectors = count // _STOCK_LANES
    counter = INT32 if vectors < 2**15 else INT64
    half = 4 * counter.size  # each half of a sum's bits counts the numbers in one lane

    def by_lane(values: list[int], in_tail: int, dtype: DType) -> Buffer:
        def entry(at: Indices) -> Expr:
            in_vector = look_up(np.array(values, dtype.numpy), at[0] % _STOCK_LANES)
            return select(at[0] < vectors * _STOCK_LANES, in_vector, in_tail)

        return folding.build.map((count,), dtype, entry)

    def counted(at: Indices) -> Expr:
        is_number = equal(load(source, at), load(source, at))
        return select(is_number, load(units, [at[axis]]), 0)

    def hiding_level(counts: Expr) -> Expr:
        in_first_lane = counts & (2**half - 1)
        in_third_lane = counts >> half
        return select(equal(in_first_lane, 0), 2, select(equal(in_third_lane, 0), 1, 0))

    units = by_lane([1, 0, 2**half, 0], 0, counter)
    highest_level_seen = by_lane([1, 1, 1, 0], 2, INT32)
    levels = folding.fold(Fold.SUM, INT32, counted, hiding_level)

    def element(at: Indices) -> Expr:
        is_seen = load(levels, at) <= load(highest_level_seen, [at[axis]])
        return select(is_seen, load(source, at), math.nan)

    return element


def validate_arg_min_max_operator(fold: Fold, node: Node) -> Buffer:
    source = node.input(0)
    dtype = node.options["output_type"]
    require_type(source, _ORDERED)
    require(dtype in INTEGERS, f"indices of type {dtype} are not supported")
    axis = resolve_axis(_axis_values(node, INTEGERS)[0], len(source.shape))
    indices = _first_extreme(fold, Folding(node.build, source.shape, [axis]), source.buffer, dtype)
    return node.build.view(indices, node.output.shape)


def validate_cumsum_operator(node: Node) -> Buffer:
    source = node.input(0).buffer
    require_type(node.input(0), _PLAIN)
    require_same_type(node.input(0), node.output)
    axis = resolve_axis(_axis_values(node)[0], source.rank)
    if source.size == 0:
        return source
    if (
        typical(math.prod(source.shape[axis + 1 :]))
        < _FEWEST_LANES
        <= typical(math.prod(source.shape[:axis]))
    ):
        order = [axis, *range(axis), *range(axis + 1, source.rank)]  # so that each step reads one run
        sums = _cumulative_sum(node, node.build.transpose(source, order), 0)
        return node.build.transpose(sums, [order.index(place) for place in range(source.rank)])
    return _cumulative_sum(node, source, axis)


def _cumulative_sum(node: Node, source: Buffer, axis: int) -> Buffer:
    folding = Folding(node.build, source.shape, [axis])
    count = source.shape[axis]

    def in_order(index: Expr) -> Expr:
        return (count - 1) - index if node.options["reverse"] else index

    def body(build: Builder, step: Expr, sums: Sequence[Buffer]) -> list[Buffer]:
        def element(at: Indices) -> Expr:
            return load(sums[0], at) + load(source, folding.position(at, [in_order(step)]))

        return [build.map(folding.result_shape, source.dtype, element)]

    zeros = _filled(node, folding, 0)
    history = node.build.scan(count, [zeros], body)[0].history
    lag = 1 if node.options["exclusive"] else 0
    return folding.each_element(
        source.dtype,
        lambda at: load_padded(history, [in_order(at[axis]) - lag, *folding.position(at, [as_index(0)])], 0),
    )


REDUCTIONS: dict[str, tuple[Reducer, tuple[DType, ...]]] = {
    "MEAN": (_mean, _NUMBERS),
    "SUM": (_sum, (*_NUMBERS, DType.FLOAT16)),
    "REDUCE_PROD": (_product, _NUMBERS),
    "REDUCE_MAX": (partial(_extreme, Fold.MAXIMUM), (*_NUMBERS, BOOL)),
    "REDUCE_MIN": (partial(_extreme, Fold.MINIMUM), (*_NUMBERS, BOOL)),
    "REDUCE_ANY": (partial(_plain_fold, Fold.MAXIMUM), (BOOL,)),
    "REDUCE_ALL": (partial(_plain_fold, Fold.MINIMUM), (BOOL,)),
}

OPERATORS = {
    **{
        code: Support(partial(validate_reduce_operator, reducer, dtypes), type_names(dtypes))
        for code, (reducer, dtypes) in REDUCTIONS.items()
    },
    "ARG_MAX": Support(partial(validate_arg_min_max_operator, Fold.MAXIMUM), type_names(_ORDERED), _NAN),
    "ARG_MIN": Support(partial(validate_arg_min_max_operator, Fold.MINIMUM), type_names(_ORDERED), _NAN),
    "CUMSUM": Support(validate_cumsum_operator, type_names(_PLAIN), "constant axis"),
}
