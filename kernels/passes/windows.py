"""Passes over windows: padding joins the convolution that reads it, and small windows unroll."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import reduce

from litekiln.graph.extents import at_most, is_fixed, same_shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import as_index, axes, linear_form
from litekiln.kernels.ir.indexing import load_padded
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract, Fold, Map, Primitive, Reduce
from litekiln.kernels.ir.traversal import at_indices, walk, with_total

LARGEST_UNROLLED_WINDOW = 9
LARGEST_UNROLLED_EXPRESSION = 200


def absorb_padding(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    maps: dict[Buffer, Map] = {}
    result = []
    for primitive in primitives:
        if isinstance(primitive, Map):
            maps[primitive.output] = primitive
        elif isinstance(primitive, Contract) and primitive.input in maps:
            primitive = _without_padding(primitive, maps[primitive.input])
        result.append(primitive)
    return result


def _without_padding(contract: Contract, pad: Map) -> Contract:
    if pad.value.op is not Op.SELECT or pad.value.args[1].op is not Op.LOAD:
        return contract
    read, shape = pad.value.args[1], pad.output.shape
    source: Buffer = read.detail
    if (
        source.rank != 4
        or not same_shape(source.shape[::3], shape[::3])
        or source.dtype is not pad.output.dtype
    ):
        return contract
    batch, y, x, channel = axes(shape)
    top, left = (-linear_form(index)[1] for index in read.args[1:3])
    sides = top, left, shape[1] - top - source.shape[1], shape[2] - left - source.shape[2]
    is_whole = all(at_most(0, side) for side in sides)
    if not is_whole or pad.value is not load_padded(
        source, (batch, y - top, x - left, channel), contract.input_zero
    ):
        return contract
    before = contract.window.before[0] + top, contract.window.before[1] + left
    window = replace(contract.window, before=before)
    return replace(contract, input=source, window=window, origin=pad.origin + contract.origin)


def unroll_small_reductions(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    """As a Map, a small pool can fuse with its neighbours and lose its bounds tests."""
    return [_unrolled(step) if isinstance(step, Reduce) and _is_small(step) else step for step in primitives]


def _is_small(reduction: Reduce) -> bool:
    count = math.prod(reduction.extents)
    if not is_fixed(count):
        return False
    is_brief = count * len(walk(reduction.value)) <= LARGEST_UNROLLED_EXPRESSION
    return count <= 1 or (count <= LARGEST_UNROLLED_WINDOW and is_brief)


def _unrolled(reduction: Reduce) -> Map:
    outer, dtype = axes(reduction.output.shape), reduction.value.dtype
    points = itertools.product(*map(range, reduction.extents))
    elements = [at_indices(reduction.value, (*outer, *map(as_index, point))) for point in points]
    # A float extremum starts from its identity, or it would keep a leading NaN.
    if not elements or (dtype.is_float and reduction.fold is not Fold.PRODUCT):
        elements.insert(0, reduction.fold.identity(dtype))
    folded = reduce(reduction.fold.combine, elements)
    return Map(reduction.output, with_total(reduction.epilogue, folded), origin=reduction.origin)
