"""What the kernels of a Contract share: the input's geometry, and finishing a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litekiln.graph.extents import same, typical
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.epilogue import Epilogue
from litekiln.kernels.cpu.kernel import Kernel, KernelContext
from litekiln.kernels.cpu.planning.operands import PackedContract, dot_for
from litekiln.kernels.cpu.vectors.evaluator import Point, Position, Vectors
from litekiln.kernels.cpu.vectors.stores import Store
from litekiln.kernels.cpu.vectors.strength_reduce import Form
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, USES_TOTAL, Expr, axes, axis
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract
from litekiln.kernels.ir.traversal import substitute, walk
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import Value

_MANY_PIXELS = 96  # enough to keep several threads busy for each pass over the weights


class TileKind(NamedTuple):
    """Tiles of channels that agree in these share a kernel."""

    form: Form
    planes: int
    last_lanes: int  # how many lanes of the last plane are written


class Corner(NamedTuple):
    """Where a tile starts."""

    batch: Index
    y: Index
    x: Index
    plane: Index


class Sum(NamedTuple):
    """A finished accumulator, and its place in the tile."""

    value: Value
    y: int
    x: int
    plane: int
    pixels: int = 1  # a thin layer has several in a vector, end to end


class Convolution:
    """A Contract together with where its operands lie. If it `is_banded`, its tasks' items must be rows."""

    def __init__(self, context: KernelContext, contract: Contract, is_banded: bool) -> None:
        self.context, self.contract, self.is_banded = context, contract, is_banded
        self.target, self.memory, self.lanes = context.target, context.memory, context.target.lanes
        self.dot, self.groups = dot_for(contract, context.target), contract.groups
        self.source = context.memory.image_layout(contract.input)
        self.batch, self.height, self.width, self.channels = contract.output.shape
        self.plane_count = ceil_divide(self.channels, self.lanes)
        self.axes = (*axes(contract.output.shape[:3]), axis(3, self.plane_count), axis(4, self.lanes))
        self.weights = None if isinstance(contract, PackedContract) else _weight_matrix(contract)
        self.epilogue = Epilogue(contract, self.weights, context.target)
        if self.weights is not None and self.epilogue.is_constant.any():  # their rounds can then be skipped
            self.weights[self.epilogue.is_constant] = 0
        self._roots: dict[Form, tuple[Expr, Expr]] = {}

    @property
    def element_bytes(self) -> int:
        return self.dot.inputs.size

    @property
    def pixel_bytes(self) -> int:
        """Between the inputs of neighbouring outputs."""
        return self.contract.window.stride[1] * self.source.block * self.element_bytes

    @property
    def vector_pitch(self) -> int:
        """Elements from one vector of a pixel's input channels to the next."""
        return self.source.plane_pitch if self.source.block == self.lanes else self.lanes

    @property
    def origin(self) -> int:
        """The element under the first output's first tap."""
        top, left = self.contract.window.before
        return self.source.start - top * self.source.row_pitch - left * self.source.block

    @property
    def has_small_weights(self) -> bool:
        """Whether the weights take less memory than the activations, and so are better kept in the cache."""
        activations = typical(self.contract.input.byte_count + self.contract.output.byte_count)
        return typical(self.contract.weights.size) * self.dot.weights.size < activations

    @property
    def shares_pixels(self) -> bool:
        """Whether threads share out rows rather than channels. Each then keeps its own activations."""
        has_many_pixels = typical(self.batch * self.height * self.width) >= _MANY_PIXELS
        return self.is_banded or has_many_pixels or self.plane_count < 4

    @property
    def pixels_per_vector(self) -> int:
        return max(self.lanes // self.channels, 1)

    @property
    def has_batched_weights(self) -> bool:
        return not same(self.contract.weights.shape[0], 1)

    def fold_factors(self) -> None:
        """Move the fitted requantization's factors into the weights, if those have the bits to spare."""
        is_widened = self.contract.weights.dtype.size == 1 and self.dot.weights.size == 2
        if self.weights is not None and is_widened:
            self.weights *= self.epilogue.take_factors()[:, None].astype(self.weights.dtype)

    def channels_in(self, planes: range) -> int:
        return min(self.channels - planes.start * self.lanes, len(planes) * self.lanes)

    def roots(self, form: Form) -> tuple[Expr, Expr]:
        """The output's address and value, flattened, with the channel as a plane and a lane."""
        if form not in self._roots:
            memory, output = self.memory, self.contract.output
            indices, (*_, plane, lane) = axes(output.shape), self.axes
            split = {} if indices[3].is_constant else {indices[3]: plane * self.lanes + lane}
            address = memory.layout(output).position(indices)
            value = memory.flattened(self.epilogue.expression(form))
            self._roots[form] = substitute(address, split), substitute(value, split)
        return self._roots[form]

    def tile_kinds(
        self, tiles: Sequence[range], is_epilogue_negligible: bool
    ) -> tuple[list[TileKind], Buffer]:
        """The kind of each tile of planes, and what each channel's sum starts from."""
        spans = [slice(tile.start * self.lanes, tile.stop * self.lanes) for tile in tiles]
        forms, kinds = self.epilogue.forms(spans, is_epilogue_negligible), []
        for tile, span, form in zip(tiles, spans, forms, strict=True):
            spare = max(span.stop - self.channels, 0)
            if spare and self._may_write_spare_lanes(form):
                spare = 0
            kinds.append(TileKind(form, len(tile), self.lanes - spare))
        start = np.pad(self.epilogue.start(spans, forms), (0, -self.channels % self.lanes))
        return kinds, Buffer.constant(start)

    def _may_write_spare_lanes(self, form: Form) -> bool:
        _, value = self.roots(form)
        return self.memory.is_blocked(self.contract.output) and self.memory.tolerates_spare_lanes(value)


def _weight_matrix(contract: Contract) -> Array:
    """[outputs, taps], less the zero point."""
    matrix = contract.weights.value.reshape(contract.output.shape[3], -1)
    if contract.accumulator.is_float:
        return matrix
    return np.asarray(matrix.astype(np.int16) - np.int16(contract.weight_zero))


def _scales_in(epilogue: Expr) -> list[Expr]:
    """The constants that come from a layer's own quantization: factors that no shift could stand for.

    The offset after an integer product of that kind is one too.
    """
    scales = []
    for part in _values_in(epilogue):
        if part.op in (Op.MULTIPLY, Op.ADD) and part.dtype.size == 4 and part.args[1].is_constant:
            number = part.args[1].detail
            is_scale = part.op is Op.MULTIPLY and abs(math.frexp(number)[0]) != 0.5
            is_offset = part.op is Op.ADD and part.args[0].op is Op.ADD and part.dtype is INT32
            if is_scale or is_offset:
                scales.append(part.args[1])
    return list(dict.fromkeys(scales))


def _values_in(root: Expr) -> list[Expr]:
    """The nodes that depend on data. The others are addresses."""
    return [part for part in walk(root) if part.has_load or part.uses & USES_TOTAL]


class Finisher:
    """Emits the epilogue of one kind of tile. Make it before the kernel's loops."""

    def __init__(self, convolution: Convolution, kernel: Kernel, kind: TileKind) -> None:
        self._convolution, self._kind = convolution, kind
        storage = kernel.memory.storage(convolution.contract.output)
        address, value = convolution.roots(kind.form)
        kernel.pointer(storage)
        kernel.prepare_for([value])
        kernel.pass_factors(_scales_in(value))
        self._code = kernel.code
        self._store = Store(Vectors(kernel, convolution.lanes), storage, address, value)

    def finish(self, corner: Corner, runs: Sequence[Sequence[Sum]]) -> None:
        """Each run lists sums that are neighbours in the output's memory."""
        for run in runs:
            self._store.emit([self._point(corner, item) for item in run])

    def finish_row(self, corner: Corner, runs: Sequence[Sequence[Sum]], pixels: int) -> None:
        """Like `finish`, for a tile of one row. A long epilogue runs in a loop, a few pixels at a time.

        Its sums then pass through memory, but most would be spilled for its constants anyway.
        """
        code, planes, chains = self._code, self._kind.planes, self._store.chains
        sums = sorted((item for run in runs for item in run), key=lambda item: (item.x, item.plane))
        steps = [step for step in range(ceil_divide(chains, planes), pixels // 2 + 1) if pixels % step == 0]
        if chains == 1 or not steps or any(item.pixels > 1 for item in sums):
            self.finish(corner, runs)
            return
        step, size = steps[0], self._convolution.target.vector_bytes
        spilled = code.stack(len(sums) * size)
        for position, item in enumerate(sums):
            code.store(item.value, spilled, position * size)
        with code.loop(0, pixels // step) as loop:
            own = code.offset(spilled, loop.index, step * planes * size)
            run = [
                item._replace(value=code.load(item.value.type, own, position * size))
                for position, item in enumerate(sums[: step * planes])
            ]
            self.finish(corner._replace(x=code.linear(corner.x, (loop.index, step))), [run])

    def _point(self, corner: Corner, item: Sum) -> Point:
        convolution, kind = self._convolution, self._kind
        count = kind.last_lanes if item.plane == kind.planes - 1 else convolution.lanes
        positions = list(map(Position, corner, (0, item.y, item.x, item.plane)))
        if item.pixels > 1:
            count = convolution.channels % convolution.lanes
            positions[2] = Position(
                corner.x, item.x, tuple(lane // count for lane in range(count * item.pixels))
            )
        positions.append(Position(0, 0, tuple(range(count)) * item.pixels))
        return Point(
            dict(zip(convolution.axes, positions, strict=True)),
            count * item.pixels,
            {convolution.epilogue.sums: item.value},
        )
