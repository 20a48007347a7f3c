"""Stores each Contract's operands as its dot product wants them.

The conversions are ordinary maps, so fusion moves most of them into the producers for free.
"""

from __future__ import annotations

from dataclasses import replace

from litekiln.graph.extents import is_fixed
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.planning.operands import PackedContract, dot_for, halo_for, has_fixed_weights
from litekiln.kernels.cpu.targets.target import Dot, Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import INT32, Expr, axes, cast, load, total
from litekiln.kernels.ir.indexing import Indices, load_padded
from litekiln.kernels.ir.primitives import Contract, Fold, Map, Primitive, Reduce, View
from litekiln.kernels.ir.traversal import with_total
from litekiln.kernels.passes.cleanup import redirect_loads
from litekiln.kernels.passes.loops import Closing, copy


class _Converter:
    """Gives each Contract a private input of the right type, shared among those that can share it."""

    def __init__(self, target: Target, primitives: list[Primitive], kept: set[Buffer]) -> None:
        self._target = target
        self._views = {step.output: step.source for step in primitives if isinstance(step, View)}
        self._shared = {self._views.get(buffer, buffer) for buffer in kept}
        self._computed = {buffer for step in primitives for buffer in step.writes} - self._shared
        self._viewed = set(self._views) | set(self._views.values())
        self._converted: dict[tuple[Buffer, DType, int], Buffer] = {}
        self.replacements: dict[Buffer, tuple[Buffer, int]] = {}

    def steps_for(self, primitive: Primitive) -> list[Primitive]:
        if isinstance(primitive, Closing):  # a conversion inside that body may not have run
            self._converted.clear()
        return self._convert(primitive) if isinstance(primitive, Contract) else [primitive]

    def _convert(self, contract: Contract) -> list[Primitive]:
        dot, source = dot_for(contract, self._target), contract.input
        offset, steps = _storage_offset(source.dtype, dot), list[Primitive]()
        key = (source, dot.inputs, contract.input_zero)
        is_private = self._views.get(source, source) in self._computed
        is_ready = source.dtype is dot.inputs and (is_private or _reads_no_further(contract, self._target))
        if key not in self._converted and not is_ready:
            self._converted[key] = converted = Buffer(
                source.shape, dot.inputs, bounds=_moved_limits(source.dtype, offset)
            )
            value = load(source, axes(source.shape))
            origin = () if source in self._computed else contract.origin  # it will join its producer
            steps.append(Map(converted, value + offset if offset else value, origin=origin))
            if source in self._computed and source not in self._viewed:
                self.replacements.setdefault(source, (converted, offset))
        if key in self._converted:
            contract = replace(contract, input=self._converted[key], input_zero=contract.input_zero + offset)
        return steps + (
            [contract] if has_fixed_weights(contract) else _with_packed_weights(contract, dot, self._target)
        )


def _reads_no_further(contract: Contract, target: Target) -> bool:
    """Whether its tile stays inside its input. Past the caller's tensors there may be no memory."""
    if not is_fixed(contract.input.shape[3], contract.output.shape[3]):
        return (
            contract.accumulator.is_float and not contract.input.is_constant
        )  # it reads one float at a time
    is_pointwise = contract.taps == (1, 1) and contract.groups == 1 and not halo_for(contract)
    has_thin_plane = target.is_thin(contract.output.shape[3] % target.lanes)
    is_whole = contract.input.shape[3] % 4 == 0 and not has_thin_plane
    return is_pointwise and is_whole and contract.accumulator.is_float and not contract.input.is_constant


def _storage_offset(dtype: DType, dot: Dot) -> int:
    """Bytes are stored unsigned, which x86 packs most cheaply, unless the dot product wants them signed."""
    if dtype.size != 1:
        return 0
    return (-128 if dot.inputs is DType.INT8 else 0) - dtype.limits[0]


def _moved_limits(dtype: DType, offset: int) -> tuple[int, int] | None:
    return None if dtype.is_float else (dtype.limits[0] + offset, dtype.limits[1] + offset)


def convert_operands(target: Target, primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    converter = _Converter(target, primitives, kept)
    converted = [step for primitive in primitives for step in converter.steps_for(primitive)]
    return _read_converted(converted, converter.replacements)


def _read_converted(
    primitives: list[Primitive], replacements: dict[Buffer, tuple[Buffer, int]]
) -> list[Primitive]:
    """Convert right behind the producer and have everyone read the result, so that the original can go."""
    conversions = {converted for converted, _ in replacements.values()}
    makers = {
        step.output: step for step in primitives if isinstance(step, Map) and step.output in conversions
    }

    def from_converted(part: Expr) -> Expr:
        converted, offset = replacements[part.detail]
        return load(converted, part.args) - offset if offset else load(converted, part.args)

    result: list[Primitive] = []
    for step in primitives:
        if not (isinstance(step, Map) and step.output in conversions):
            result.append(redirect_loads(step, replacements, from_converted))
            result += [makers[replacements[buffer][0]] for buffer in step.writes if buffer in replacements]
    return result


def isolate_halos(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    """Copy any input that needs a halo, unless its producer and its other readers are free to have one."""
    free = {step.output for step in primitives if isinstance(step, Map | Reduce | Contract)} - kept
    free -= {step.source for step in primitives if isinstance(step, View)}
    fills: dict[Buffer, int] = {}
    result: list[Primitive] = []
    for step in primitives:
        if isinstance(step, Contract) and halo_for(step):
            source = step.input
            if source not in free or fills.setdefault(source, step.input_zero) != step.input_zero:
                step = replace(step, input=replace(source, compute=None))
                result.append(copy(source, step.input, step.origin))
        result.append(step)
    return result


def _with_packed_weights(contract: Contract, dot: Dot, target: Target) -> list[Primitive]:
    build, weights, lanes = Builder(contract.origin), contract.weights, target.lanes
    batch, outputs, height, width, depth = weights.shape

    def packed(at: Indices) -> Expr:
        where = (at[0], at[1] * lanes + at[5], at[2], at[3], at[4] * dot.depth + at[6])
        value = load_padded(weights, where, contract.weight_zero)
        return value - contract.weight_zero if contract.weight_zero else value

    shape = (
        batch,
        ceil_divide(outputs, lanes),
        height,
        width,
        ceil_divide(depth, dot.depth),
        lanes,
        dot.depth,
    )
    packed_weights = build.map(shape, dot.weights, packed)
    epilogue = contract.epilogue
    if contract.input_zero:  # the tile multiplies the stored values, so take the zero point's share back
        extents = shape[2:5] + shape[6:]
        sums = build.reduce(
            (batch, shape[1], lanes),
            INT32,
            Fold.SUM,
            extents,
            lambda at, tap: load(packed_weights, (at[0], at[1], *tap[:3], at[2], tap[3])),
        )
        image, _, _, channel = axes(contract.output.shape)
        share = load(sums, (image, channel // lanes, channel % lanes)) * contract.input_zero
        epilogue = with_total(epilogue, cast(total(INT32, INT32.limits) - share, contract.accumulator))
    accumulator = INT32 if contract.input_zero else contract.accumulator
    operands = contract.output, contract.input, packed_weights, contract.window
    product = PackedContract(*operands, accumulator, epilogue, contract.input_zero, origin=contract.origin)
    return [*build.primitives, product]
