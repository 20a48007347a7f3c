"""The stage of a Contract: one register tile for convolutions of every kind and for matrix products.

Neighbouring work-items take neighbouring parts of a sum, and then neighbouring channels, of the same pixels.
So they read the same or adjacent input, and weights that were packed to lie side by side, 16 bytes each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, reduce

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    INT32,
    Expr,
    as_index,
    cast,
    constant,
    load,
    minimum,
    multiply_add,
    select,
)
from litekiln.kernels.ir.indexing import Indices, is_inside, load_padded
from litekiln.kernels.ir.primitives import Contract, Window
from litekiln.opencl.code import Variable
from litekiln.opencl.device import Device
from litekiln.opencl.halves import halved_weights
from litekiln.opencl.kernel import VECTOR_BYTES, Kernel
from litekiln.opencl.stage import (
    INDEX_COST,
    LOAD_COST,
    Point,
    Stage,
    Task,
    Tiling,
    epilogue_at,
    expression_cost,
    splits,
    store_points,
    tile_points,
)

MOST_UNROLLED_PRODUCTS = 200
WEIGHT_BYTE_COST = 1.5  # in instructions: unlike the input, each work-item reads weights of its own
_EVERY_BYTE = 0x01010101

Tap = tuple[Expr, Expr]


def _add_product(value: Expr, weight: Expr, total: Expr) -> Expr:
    return multiply_add(value, weight, total) if total.dtype.is_float else value * weight + total


class ContractStage(Stage):
    """A *block* is the run of input channels that a work-item multiplies in one trip of its loop."""

    step: Contract

    def __init__(self, step: Contract, halves_weights: bool = False) -> None:
        super().__init__(step, step.output.shape[:3])
        self.accumulator = step.accumulator
        self._halves_weights = halves_weights
        self._outputs, self._depth = step.output.shape[3], step.weights.shape[4]
        self._block = self._block_length()
        self._blocks = -(-self._depth // self._block)
        self._packed: dict[Tiling, Buffer] = {}

    def _block_length(self) -> int:
        return min(self._depth, 4)

    @cached_property
    def tilings(self) -> list[Tiling]:
        pixels = math.prod(self.unit_shape[1:])
        has_one_matrix = self.step.weights.shape[0] == 1
        heights = [h for h in (1, 2, 4, 8) if h <= self.units and (has_one_matrix or pixels % h == 0)]
        widths = {1, min(self._outputs, 4), *([8] if self._outputs % 8 == 0 else [])}
        shapes = itertools.product(heights, sorted(widths), splits(self._blocks))
        epilogues = {width: expression_cost(self.step.epilogue, width) + LOAD_COST for width in widths}
        return [self._tiling(height, width, split, epilogues[width]) for height, width, split in shapes]

    def _tiling(self, height: int, width: int, split: int, epilogue_cost: float) -> Tiling:
        trips = math.prod(self.step.taps) * -(-self._blocks // split)
        cost = INDEX_COST + height * epilogue_cost + trips * self._trip_cost(height, width)
        waits = trips // math.prod(self._unrolled_taps(height, width))
        totals, columns = self._totals(height, width), -(-self._outputs // width)
        return Tiling(height, cost, waits, split, totals, width, columns, has_adjacent_parts=True)

    def _totals(self, height: int, width: int) -> int:
        return height * width

    def _trip_cost(self, height: int, width: int) -> float:
        step, inputs = self.step, height * self._block * (width if self.step.groups == self._outputs else 1)
        unpacking = 0 if step.input.dtype.is_float else 2 * (inputs + width * self._block)
        return height * width * self._block + unpacking + self._load_cost(height, width)

    def _load_cost(self, height: int, width: int) -> float:
        weight_bytes = max(width * self._block * self.step.weights.dtype.size, VECTOR_BYTES // 2)
        return height * LOAD_COST * (1 if self._is_pointwise else 1.5) + weight_bytes * WEIGHT_BYTE_COST

    @cached_property
    def _is_pointwise(self) -> bool:
        step = self.step
        return step.taps == (1, 1) and step.window == Window() and step.input.shape[:3] == self.unit_shape

    def reads_own_rows(self, buffer: Buffer, rows: int) -> bool:
        if buffer is self.step.weights or (buffer is self.step.input and not self._is_pointwise):
            return False
        return super().reads_own_rows(buffer, rows)

    # The loop nest

    def accumulate(self, kernel: Kernel, task: Task, totals: Sequence[Variable]) -> None:
        pixels = [point.indices for point in tile_points(task, self.unit_shape)]
        with (
            self._tap_loops(kernel, task.tiling) as taps,
            kernel.loop(self._blocks, task.part, task.tiling.split) as block,
        ):
            sums = list(map(kernel.read, totals))
            for tap in taps:
                sums = self._add_products(kernel, task, pixels, tap, block, sums)
            kernel.assign(totals, sums)

    def _unrolled_taps(self, height: int, width: int) -> tuple[int, int]:
        """Unrolled along a row, neighbouring pixels' windows share their loads."""
        (rows, columns), products = self.step.taps, height * width * self._block
        if products * columns > MOST_UNROLLED_PRODUCTS:
            return 1, 1
        return (rows if products * columns * rows <= MOST_UNROLLED_PRODUCTS else 1), columns

    @contextmanager
    def _tap_loops(self, kernel: Kernel, tiling: Tiling) -> Iterator[list[Tap]]:
        unrolled = self._unrolled_taps(tiling.height, tiling.width)
        with ExitStack() as loops:
            row, column = (
                loops.enter_context(kernel.loop(extent // count))
                for extent, count in zip(self.step.taps, unrolled, strict=True)
            )
            yield [(row + i, column + j) for i, j in itertools.product(*map(range, unrolled))]

    def _add_products(
        self, kernel: Kernel, task: Task, pixels: Sequence[Indices], tap: Tap, block: Expr, sums: list[Expr]
    ) -> list[Expr]:
        step, groups = self.step, self._groups(task)
        weights = kernel.computed(
            [self._centred(value, step.weight_zero) for value in self._weights(task, pixels, tap, block)]
        )
        inputs = kernel.computed(
            [
                self._centred(value, step.input_zero)
                for pixel, group in itertools.product(pixels, groups)
                for value in self._inputs(pixel, tap, group, block)
            ]
        )
        sums = list(sums)
        for position, value in enumerate(inputs):
            cell = position // self._block
            sums[cell] = _add_product(value, weights[position % len(weights)], sums[cell])
        return sums

    def _centred(self, value: Expr, zero: int) -> Expr:
        return cast(value - zero if zero else value, self.accumulator)

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        cells = itertools.product(tile_points(task, self.unit_shape), self._channels(task))
        points = [
            Point(
                (*pixel.indices, minimum(channel, self._outputs - 1)),
                pixel.exists & (channel < self._outputs),
            )
            for pixel, channel in cells
        ]
        values = [
            epilogue_at(kernel, self.step.epilogue, point.indices, total)
            for point, total in zip(points, totals, strict=True)
        ]
        store_points(kernel, self.step.output, points, values)

    # Operands

    def _channels(self, task: Task) -> list[Expr]:
        return [task.column * task.tiling.width + lane for lane in range(task.tiling.width)]

    def _groups(self, task: Task) -> list[Expr]:
        """The group of each of the tile's channels."""
        width, each = task.tiling.width, self._outputs // self.step.groups
        if each % width == 0:
            return [task.column // (each // width)] * width
        return [minimum(channel, self._outputs - 1) // each for channel in self._channels(task)]

    def _place(self, pixel: Indices, tap: Tap) -> Indices:
        window = self.step.window
        return pixel[0], window.position(0, pixel[1], tap[0]), window.position(1, pixel[2], tap[1])

    def _inputs(self, pixel: Indices, tap: Tap, group: Expr, block: Expr) -> list[Expr]:
        """One block, which holds the zero point wherever the input has nothing."""
        source, place = self.step.input, self._place(pixel, tap)
        return [
            select(
                is_inside(place, source.shape[:3]) & (channel < self._depth),
                load(source, (*place, group * self._depth + minimum(channel, self._depth - 1))),
                self.step.input_zero,
            )
            for channel in (block * self._block + lane for lane in range(self._block))
        ]

    def _weights(self, task: Task, pixels: Sequence[Indices], tap: Tap, block: Expr) -> list[Expr]:
        """One block for each of the tile's channels, end to end."""
        weights, batch = self.step.weights, pixels[0][0]
        if not weights.is_constant:
            depths = [block * self._block + lane for lane in range(self._block)]
            return [
                load_padded(weights, (batch % weights.shape[0], channel, *tap, depth), self.step.weight_zero)
                for channel, depth in itertools.product(self._channels(task), depths)
            ]
        tiling = task.tiling
        if tiling not in self._packed:
            self._packed[tiling] = Buffer.constant(self._pack(tiling.width, tiling.split))
        packed, trip = self._packed[tiling], block // tiling.split
        return [
            load(packed, (batch, *tap, trip, piece, task.column, task.part, lane))
            for piece, lane in itertools.product(range(packed.shape[4]), range(packed.shape[-1]))
        ]

    def _padded_weights(self, width: int) -> Array:
        weights = self.step.weights.value
        padding = [(0, 0), (0, -self._outputs % width), (0, 0), (0, 0), (0, -self._depth % self._block)]
        return np.pad(weights, padding, constant_values=self.step.weight_zero)

    def _stored_weights(self, width: int) -> Array:
        weights = self._padded_weights(width)
        return halved_weights(weights) if self._halves_weights else weights

    def _pack(self, width: int, split: int) -> Array:
        """[batch, row, column, trip, piece, the tile's column, part, lane]. A piece is one vector load."""
        weights = self._stored_weights(width)
        batch, outputs, *taps, _ = weights.shape
        blocked = weights.reshape(batch, outputs // width, width, *taps, self._blocks, -1)
        blocked = np.pad(blocked, [*[(0, 0)] * 5, (0, -self._blocks % split), (0, 0)])
        lanes = math.gcd(width * blocked.shape[-1], VECTOR_BYTES // weights.itemsize)
        trips = (batch, *taps, blocked.shape[5] // split, split, outputs // width, -1, lanes)
        tiles = blocked.transpose(0, 3, 4, 5, 1, 2, 6).reshape(trips)
        return np.ascontiguousarray(tiles.swapaxes(4, 6))


class DotStage(ContractStage):
    """8-bit products, four at a time. Unsigned operands are first moved down by 128, with their zero points.

    With x and w for the operands and X and W for their zero points, the sum of (x - X)(w - W) is
    sum(x w) - W sum(x) - X sum(w - W). The last term is a constant, and the second takes one more total for
    each pixel.
    """

    def __init__(self, step: Contract) -> None:
        super().__init__(step)
        self._input_shift, self._weight_shift = (
            128 * (buffer.dtype is DType.UINT8) for buffer in (step.input, step.weights)
        )
        self._weight_zero = step.weight_zero - self._weight_shift

    @staticmethod
    def takes(step: Contract, device: Device) -> bool:
        is_bytes = step.input.dtype.size == step.weights.dtype.size == 1 and step.accumulator is INT32
        is_dense = step.groups == 1 and step.weights.shape[4] > 1
        return device.dot is not None and is_bytes and is_dense and step.weights.is_constant

    def _block_length(self) -> int:
        return max(math.gcd(self._depth, VECTOR_BYTES), 4)

    def _totals(self, height: int, width: int) -> int:
        return height * (width + bool(self._weight_zero))

    def _trip_cost(self, height: int, width: int) -> float:
        gathering = height * self._block * LOAD_COST if self._depth % 4 else 0
        return self._totals(height, width) * self._block / 2 + gathering + self._load_cost(height, width)

    def _stored_weights(self, width: int) -> Array:
        signed = self._padded_weights(width).astype(np.int16) - self._weight_shift
        return np.ascontiguousarray(signed, np.int8).view(np.int32)

    def _add_products(
        self, kernel: Kernel, task: Task, pixels: Sequence[Indices], tap: Tap, block: Expr, sums: list[Expr]
    ) -> list[Expr]:
        length, weights = self._block // 4, kernel.computed(self._weights(task, pixels, tap, block))
        weights += [constant(_EVERY_BYTE, INT32)] * length * bool(self._weight_zero)
        remaining, results = iter(sums), []
        for pixel in pixels:
            words = self._words(kernel, pixel, tap, block)
            words = kernel.computed([word ^ (self._input_shift * _EVERY_BYTE) for word in words])
            for first in range(0, len(weights), length):
                total = next(remaining)
                for word, weight in zip(words, weights[first:], strict=False):
                    total = kernel.dot(word, weight, total)
                results.append(total)
        return results

    def _words(self, kernel: Kernel, pixel: Indices, tap: Tap, block: Expr) -> list[Expr]:
        source, length = self.step.input, self._block // 4
        if self._depth % 4:
            values = self._inputs(pixel, tap, as_index(0), block)
            return [reduce(Expr.__or__, [(value & 255) << 8 * lane for lane, value in enumerate(values)])]
        words = kernel.alias(source, (*source.shape[:3], self._depth // 4), INT32)
        place, fill = self._place(pixel, tap), (self.step.input_zero & 255) * _EVERY_BYTE
        return [load_padded(words, (*place, block * length + lane), fill) for lane in range(length)]

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        step, width = self.step, task.tiling.width
        weight_sums = (self._padded_weights(width).astype(np.int64) - step.weight_zero).sum((2, 3, 4))
        offsets = Buffer.constant((weight_sums * (self._input_shift - step.input_zero)).astype(np.int32))
        batch, each = tile_points(task, self.unit_shape)[0].indices[0], self._totals(1, width)
        corrected = [
            totals[first + lane]
            - totals[first + each - 1] * self._weight_zero
            + load(offsets, (batch, channel))
            for first in range(0, len(totals), each)
            for lane, channel in enumerate(self._channels(task))
        ]
        super().finish(kernel, task, kernel.computed(corrected))
