"""Rewrites each Contract until a register tile can run it, or else into a Reduce."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from litekiln.graph.extents import exact_quotient, same, typical
from litekiln.graph.integers import round_up
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.planning.operands import (
    free_product_tile,
    halo_for,
    has_fixed_weights,
    is_depthwise,
    is_free_product,
)
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, greatest_total, reach
from litekiln.kernels.ir.expression import INT32, INT64, Expr, axes, cast, load, total
from litekiln.kernels.ir.indexing import Indices, load_padded
from litekiln.kernels.ir.primitives import Contract, Map, Primitive, Window
from litekiln.kernels.ir.traversal import with_total

LARGEST_DEPTHWISE_WINDOW = 128  # taps; the kernel is unrolled over them


def legalize_contracts(target: Target, primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step for primitive in primitives for step in _legalized(primitive, target)]


def _legalized(primitive: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(primitive, Contract):
        return [primitive]
    if not _suits_a_tile(primitive):
        return [primitive.as_reduce()]
    build, per_group = Builder(primitive.origin), primitive.output.shape[3] // primitive.groups
    tile_width = free_product_tile(primitive, target).planes * target.lanes
    if primitive.accumulator is INT64 and _greatest_total(primitive) >= 2**31:
        _split_shorts(build, primitive)
    elif is_depthwise(primitive) and per_group > 1:
        _repeat_channels(build, primitive, per_group)
    elif primitive.groups > 1 and not is_depthwise(primitive) and per_group % target.lanes:
        _pad_groups(build, primitive, per_group, round_up(per_group, target.lanes))
    elif is_free_product(primitive) and exact_quotient(per_group, tile_width) is None:
        _pad_columns(build, primitive, round_up(per_group, tile_width))
    else:
        return [primitive]
    return legalize_contracts(target, build.primitives, set())


def _suits_a_tile(contract: Contract) -> bool:
    (batch, height, width, channels), halo = contract.input.shape, halo_for(contract)
    padded = (height + halo.top + halo.bottom) * (width + halo.left + halo.right)
    if (
        contract.weights.size == 0
        or contract.input.size == 0
        or typical(padded) > 16 * typical(height * width) + 4096
    ):
        return False
    if batch * padded * round_up(channels, 16) >= 2**28:
        return False
    if is_free_product(contract) and not _is_matrix_product(contract):
        return False
    if contract.groups > 1 and not has_fixed_weights(contract):
        return False
    if is_depthwise(contract) and math.prod(contract.taps) > LARGEST_DEPTHWISE_WINDOW:
        return False
    if contract.accumulator.is_float:
        return contract.input.dtype is contract.weights.dtype is DType.FLOAT32
    fits_short = contract.weights.dtype.size == 1 or (
        contract.weights.dtype is DType.INT16 and not contract.weight_zero
    )
    holds_zero = contract.input.dtype.limits[0] <= contract.input_zero <= contract.input.dtype.limits[1]
    if not (
        fits_short
        and holds_zero
        and abs(contract.weight_zero) < 256
        and contract.input.dtype in (DType.INT8, DType.UINT8, DType.INT16)
    ):
        return False
    can_split = contract.input.dtype is DType.INT16 and not contract.input_zero
    return contract.accumulator is INT32 or _greatest_total(contract) < 2**31 * (128 if can_split else 1)


def _is_matrix_product(contract: Contract) -> bool:
    is_pointwise = same(math.prod(contract.taps), 1) and contract.window == Window()
    return is_pointwise and same(contract.input.shape[1], 1) and not halo_for(contract)


def _pad_columns(build: Builder, contract: Contract, columns: int) -> None:
    """Give the product whole tiles of columns, and pick the real ones afterwards."""
    weights, accumulator = contract.weights, contract.accumulator
    wide_weights = build.map(
        (weights.shape[0], columns, *weights.shape[2:]),
        weights.dtype,
        lambda at: load_padded(weights, at, contract.weight_zero),
    )
    wide = Buffer((*contract.output.shape[:3], columns), accumulator)
    unfinished = total(accumulator, (0, 0) if accumulator.is_float else accumulator.limits)
    finished = with_total(contract.epilogue, load(wide, axes(contract.output.shape)))
    build.primitives += [
        replace(contract, output=wide, weights=wide_weights, epilogue=unfinished),
        Map(contract.output, finished, origin=contract.origin),
    ]


def _greatest_total(contract: Contract) -> int:
    weights = contract.weights
    if not weights.is_constant:
        return greatest_total(contract.input, weights, contract.input_zero, contract.weight_zero)
    greatest_row = int(np.abs(weights.value.astype(np.int32) - contract.weight_zero).sum((2, 3, 4)).max())
    return greatest_row * reach(contract.input, contract.input_zero)


def _split_shorts(build: Builder, contract: Contract) -> None:
    """Totals too large for 32 bits come from one product of the high bytes and one of the low."""
    source, shape = contract.input, contract.output.shape
    high = build.map(source.shape, DType.INT8, lambda at: load(source, at) >> 8)
    low = build.map(source.shape, DType.UINT8, lambda at: load(source, at) & 255)
    partial, part = Buffer(shape, INT32), total(INT32, INT32.limits)
    whole = (cast(load(partial, axes(shape)), INT64) << 8) + cast(part, INT64)
    build.primitives += [
        replace(contract, input=high, output=partial, accumulator=INT32, epilogue=part),
        replace(contract, input=low, accumulator=INT32, epilogue=with_total(contract.epilogue, whole)),
    ]


def _repeat_channels(build: Builder, contract: Contract, multiplier: int) -> None:
    source = contract.input
    shape = (*source.shape[:3], contract.output.shape[3])
    repeated = build.map(shape, source.dtype, lambda at: load(source, (*at[:3], at[3] // multiplier)))
    build.primitives.append(replace(contract, input=repeated))


def _pad_groups(build: Builder, contract: Contract, per_group: int, padded: int) -> None:
    """Give each group whole vectors of outputs, and pick the real ones afterwards."""
    weights, channels = contract.weights, contract.groups * padded

    def spread(at: Indices) -> Expr:
        source = at[1] // padded * per_group + at[1] % padded
        return load(weights, (at[0], source, *at[2:]))

    wide = Buffer((*contract.output.shape[:3], channels), contract.accumulator)
    wide_weights = build.map((weights.shape[0], channels, *weights.shape[2:]), weights.dtype, spread)
    unfinished = total(
        contract.accumulator, (0, 0) if contract.accumulator.is_float else contract.accumulator.limits
    )
    build.primitives.append(replace(contract, output=wide, weights=wide_weights, epilogue=unfinished))
    *pixel, channel = axes(contract.output.shape)
    picked = load(wide, (*pixel, channel // per_group * padded + channel % per_group))
    build.primitives.append(
        Map(contract.output, with_total(contract.epilogue, picked), origin=contract.origin)
    )
