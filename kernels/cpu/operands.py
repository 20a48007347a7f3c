"""Rewrites each Contract until a register tile can run it, with operands stored as the dot product wants.

The conversions are ordinary maps, so fusion moves most of them into the producers for free.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from litekiln.graph.tensor import DType
from litekiln.kernels.buffer import Buffer
from litekiln.kernels.builder import Builder
from litekiln.kernels.cpu.layout import Halo, round_up
from litekiln.kernels.cpu.targets import FLOAT_DOT, Dot, Target
from litekiln.kernels.expression import INT32, INT64, Expr, axes, cast, load, total
from litekiln.kernels.indexing import Indices, load_padded
from litekiln.kernels.operations import Op
from litekiln.kernels.passes.tidy import redirect_loads
from litekiln.kernels.primitives import Contract, Fold, Map, Primitive, View
from litekiln.kernels.traversal import substitute, walk

LARGEST_DEPTHWISE_WINDOW = 128  # taps; the kernel is unrolled over them


def is_depthwise(contract: Contract) -> bool:
    return contract.groups > 1 and contract.weights.shape[4] == 1


def has_fixed_weights(contract: Contract) -> bool:
    """Whether they can be packed, and their zeros skipped, while compiling."""
    return contract.weights.is_constant and contract.weights.shape[0] == 1


def dot_for(contract: Contract, target: Target) -> Dot:
    if contract.accumulator.is_float:
        return FLOAT_DOT
    fits_bytes = contract.input.dtype.size == contract.weights.dtype.size == 1 and has_fixed_weights(contract)
    return target.byte_dot if target.byte_dot and fits_bytes else target.word_dot


def halo_for(contract: Contract) -> Halo:
    window, sides = contract.window, []
    for dimension in (0, 1):
        reach = (contract.taps[dimension] - 1) * window.dilation[dimension] - window.before[dimension]
        last = (contract.output.shape[1 + dimension] - 1) * window.stride[dimension] + reach
        sides += [max(window.before[dimension], 0), max(last + 1 - contract.input.shape[1 + dimension], 0)]
    return Halo(sides[0], sides[1], sides[2], sides[3], contract.input_zero)


def reshape_contracts(target: Target, primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step for primitive in primitives for step in _reshaped(primitive, target)]


def _reshaped(primitive: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(primitive, Contract):
        return [primitive]
    if not _suits_a_tile(primitive):
        return [primitive.as_reduce()]
    build, per_group = Builder(primitive.origin), primitive.output.shape[3] // primitive.groups
    if primitive.accumulator is INT64 and _greatest_total(primitive) >= 2**31:
        _split_words(build, primitive)
    elif is_depthwise(primitive) and per_group > 1:
        _repeat_channels(build, primitive, per_group)
    elif primitive.groups > 1 and not is_depthwise(primitive) and per_group % target.lanes:
        _pad_groups(build, primitive, per_group, round_up(per_group, target.lanes))
    else:
        return [primitive]
    return reshape_contracts(target, build.primitives, set())


def _suits_a_tile(contract: Contract) -> bool:
    (batch, height, width, channels), halo = contract.input.shape, halo_for(contract)
    padded = (height + halo.top + halo.bottom) * (width + halo.left + halo.right)
    if contract.weights.size == 0 or contract.input.size == 0 or padded > 16 * height * width + 4096:
        return False
    if batch * padded * round_up(channels, 16) >= 2**28:
        return False
    if contract.groups > 1 and not has_fixed_weights(contract):
        return False
    if is_depthwise(contract) and math.prod(contract.taps) > LARGEST_DEPTHWISE_WINDOW:
        return False
    if contract.accumulator.is_float:
        return contract.input.dtype is contract.weights.dtype is DType.FLOAT32
    fits_word = contract.weights.dtype.size == 1 or (
        contract.weights.dtype is DType.INT16 and not contract.weight_zero
    )
    holds_zero = contract.input.dtype.limits[0] <= contract.input_zero <= contract.input.dtype.limits[1]
    if not (
        fits_word
        and holds_zero
        and abs(contract.weight_zero) < 256
        and contract.input.dtype in (DType.INT8, DType.UINT8, DType.INT16)
    ):
        return False
    can_split = contract.input.dtype is DType.INT16 and not contract.input_zero
    return contract.accumulator is INT32 or _greatest_total(contract) < 2**31 * (128 if can_split else 1)


def _greatest_total(contract: Contract) -> int:
    def reach(buffer: Buffer, zero: int) -> int:
        return max(abs(end - zero) for end in buffer.dtype.limits)

    weights = contract.weights
    greatest_row = reach(weights, contract.weight_zero) * math.prod(weights.shape[2:])
    if weights.is_constant:
        greatest_row = int(np.abs(weights.value.astype(np.int32) - contract.weight_zero).sum((2, 3, 4)).max())
    return greatest_row * reach(contract.input, contract.input_zero)


def _with_total(epilogue: Expr, value: Expr) -> Expr:
    return substitute(epilogue, {part: value for part in walk(epilogue) if part.op is Op.TOTAL})


def _split_words(build: Builder, contract: Contract) -> None:
    """Totals too large for 32 bits come from one product of the high bytes and one of the low."""
    source, shape = contract.input, contract.output.shape
    high = build.map(source.shape, DType.INT8, lambda at: load(source, at) >> 8)
    low = build.map(source.shape, DType.UINT8, lambda at: load(source, at) & 255)
    partial, part = Buffer(shape, INT32), total(INT32, INT32.limits)
    whole = (cast(load(partial, axes(shape)), INT64) << 8) + cast(part, INT64)
    build.primitives += [
        replace(contract, input=high, output=partial, accumulator=INT32, epilogue=part),
        replace(contract, input=low, accumulator=INT32, epilogue=_with_total(contract.epilogue, whole)),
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
        Map(contract.output, _with_total(contract.epilogue, picked), origin=contract.origin)
    )


class _Stager:
    """Gives each Contract a private input of the right type, shared among those that can share it."""

    def __init__(self, target: Target, primitives: list[Primitive], kept: set[Buffer]) -> None:
        self._target = target
        self._views = {step.output: step.source for step in primitives if isinstance(step, View)}
        self._shared = {self._views.get(buffer, buffer) for buffer in kept}
        self._computed = {buffer for step in primitives for buffer in step.writes} - self._shared
        self._viewed = set(self._views) | set(self._views.values())
        self._staged: dict[tuple[Buffer, DType, int], Buffer] = {}
        self._fills: dict[Buffer, int] = {}
        self.replacements: dict[Buffer, tuple[Buffer, int]] = {}

    def stage(self, contract: Contract) -> list[Primitive]:
        dot, source = dot_for(contract, self._target), contract.input
        offset, steps = _storage_offset(source.dtype, dot), list[Primitive]()
        key = (source, dot.inputs, contract.input_zero)
        if key not in self._staged and not (source.dtype is dot.inputs and self._reads_in_place(contract)):
            self._staged[key] = staged = Buffer(
                source.shape, dot.inputs, bounds=_moved_limits(source.dtype, offset)
            )
            value = load(source, axes(source.shape))
            steps.append(Map(staged, value + offset if offset else value, origin=contract.origin))
            if source in self._computed and source not in self._viewed:
                self.replacements.setdefault(source, (staged, offset))
        if key in self._staged:
            contract = replace(contract, input=self._staged[key], input_zero=contract.input_zero + offset)
        return steps + (
            [contract] if has_fixed_weights(contract) else _with_packed_weights(contract, dot, self._target)
        )

    def _reads_in_place(self, contract: Contract) -> bool:
        source = contract.input
        if self._views.get(source, source) not in self._computed:
            return False
        if not any(halo_for(contract).sides):
            return True
        return (
            source not in self._viewed
            and self._fills.setdefault(source, contract.input_zero) == contract.input_zero
        )


def _storage_offset(dtype: DType, dot: Dot) -> int:
    """Bytes are stored unsigned, which x86 packs most cheaply, unless the dot product wants them signed."""
    if dtype.size != 1:
        return 0
    return (-128 if dot.inputs is DType.INT8 else 0) - dtype.limits[0]


def _moved_limits(dtype: DType, offset: int) -> tuple[int, int] | None:
    return None if dtype.is_float else (dtype.limits[0] + offset, dtype.limits[1] + offset)


def stage_operands(target: Target, primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    stager = _Stager(target, primitives, kept)
    staged = [
        step
        for primitive in primitives
        for step in (stager.stage(primitive) if isinstance(primitive, Contract) else [primitive])
    ]
    return _read_staged(staged, stager.replacements)


def _read_staged(
    primitives: list[Primitive], replacements: dict[Buffer, tuple[Buffer, int]]
) -> list[Primitive]:
    """Convert right behind the producer and have everyone read the result, so that the original can go."""
    conversions = {staged for staged, _ in replacements.values()}
    makers = {
        step.output: step for step in primitives if isinstance(step, Map) and step.output in conversions
    }

    def from_staged(part: Expr) -> Expr:
        staged, offset = replacements[part.detail]
        return load(staged, part.args) - offset if offset else load(staged, part.args)

    result: list[Primitive] = []
    for step in primitives:
        if not (isinstance(step, Map) and step.output in conversions):
            result.append(redirect_loads(step, replacements, from_staged))
            result += [makers[replacements[buffer][0]] for buffer in step.writes if buffer in replacements]
    return result


class PackedContract(Contract):
    """A Contract whose weights arrive at run time, and are packed by a map before it.

    They are [batch, planes, height, width, units, lanes, dot depth], less their zero point.
    """

    @property
    def groups(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return math.prod(self.taps) * self.input.shape[3]


def _with_packed_weights(contract: Contract, dot: Dot, target: Target) -> list[Primitive]:
    build, weights, lanes = Builder(contract.origin), contract.weights, target.lanes
    batch, outputs, height, width, depth = weights.shape

    def packed(at: Indices) -> Expr:
        where = (at[0], at[1] * lanes + at[5], at[2], at[3], at[4] * dot.depth + at[6])
        value = load_padded(weights, where, contract.weight_zero)
        return value - contract.weight_zero if contract.weight_zero else value

    shape = (batch, -(-outputs // lanes), height, width, -(-depth // dot.depth), lanes, dot.depth)
    fields = contract.output, contract.input, build.map(shape, dot.weights, packed), contract.window
    epilogue = contract.epilogue
    if contract.input_zero:  # the tile multiplies the stored values, so take the zero point's share back
        extents = shape[2:5] + shape[6:]
        sums = build.reduce(
            (batch, shape[1], lanes),
            INT32,
            Fold.SUM,
            extents,
            lambda at, tap: load(fields[2], (at[0], at[1], *tap[:3], at[2], tap[3])),
        )
        image, _, _, channel = axes(contract.output.shape)
        share = load(sums, (image, channel // lanes, channel % lanes)) * contract.input_zero
        epilogue = _with_total(epilogue, cast(total(INT32, INT32.limits) - share, contract.accumulator))
    accumulator = INT32 if contract.input_zero else contract.accumulator
    return [
        *build.primitives,
        PackedContract(*fields, accumulator, epilogue, contract.input_zero, origin=contract.origin),
    ]
