"""The stage of a Contract: one register tile for convolutions of every kind and for matrix products.

Neighbouring work-items take neighbouring parts of a sum, and then neighbouring channels, of the same pixels.
So they read the same or adjacent input, and weights that were packed to lie side by side, 16 bytes each.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from litekiln.graph.integers import ceil_divide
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
from litekiln.kernels.ir.zero_points import input_zero_offsets
from litekiln.opencl import costs
from litekiln.opencl.code import Variable
from litekiln.opencl.costs import expression_cost
from litekiln.opencl.device import Device
from litekiln.opencl.halves import halved_weights
from litekiln.opencl.kernel import VECTOR_BYTES, Kernel
from litekiln.opencl.stage import (
    Point,
    Stage,
    Task,
    Tiling,
    epilogue_at,
    splits,
    store_points,
    tile_points,
)

TILE_HEIGHTS = (1, 2, 4, 8)  # in pixels
NARROW_TILE, WIDE_TILE = 4, 8  # in channels
BLOCK_CHANNELS = 4  # one vector load of floats
MOST_UNROLLED_PRODUCTS = 200  # bounds a kernel's size; a 3x3 window on 4 channels of 4 outputs fits
WORD_BYTES = 4  # a *word* is an int32 that holds the four bytes of one dot product
_EVERY_BYTE = 0x01010101


class Tap(NamedTuple):
    """A position in the window."""

    row: Expr
    column: Expr


def _add_product(value: Expr, weight: Expr, total: Expr) -> Expr:
    return multiply_add(value, weight, total) if total.dtype.is_float else value * weight + total


class ContractStage(Stage):
    """A contraction by plain multiplications.

    A *block* is the run of input channels that a work-item multiplies in one trip of its loop.
    """

    step: Contract

    def __init__(self, step: Contract, halves_weights: bool = False) -> None:
        super().__init__(step, step.output.shape[:3])
        self.accumulator = step.accumulator
        self._halves_weights = halves_weights
        self._outputs = step.output.shape[3]  # channels
        self._depth = step.weights.shape[4]  # input channels of each group
        self._block = self._block_length()
        self._blocks = ceil_divide(self._depth, self._block)
        self._packed: dict[Tiling, Buffer] = {}

    def _block_length(self) -> int:
        return min(self._depth, BLOCK_CHANNELS)

    @cached_property
    def tilings(self) -> list[Tiling]:
        widths = self._widths()
        epilogues = {width: expression_cost(self.step.epilogue, width) + costs.LOAD for width in widths}
        shapes = itertools.product(self._heights(), widths, splits(self._blocks))
        return [self._tiling(height, width, split, epilogues[width]) for height, width, split in shapes]

    def _heights(self) -> list[int]:
        """The tile heights to try. Where each image has weights of its own, no tile may span two."""
        heights = [height for height in TILE_HEIGHTS if height <= self.units]
        if self.step.weights.shape[0] == 1:
            return heights
        pixels = math.prod(self.unit_shape[1:])
        return [height for height in heights if pixels % height == 0]

    def _widths(self) -> list[int]:
        widths = {1, min(self._outputs, NARROW_TILE)}
        if self._outputs % WIDE_TILE == 0:
            widths.add(WIDE_TILE)
        return sorted(widths)

    def _tiling(self, height: int, width: int, split: int, epilogue_cost: float) -> Tiling:
        trips = math.prod(self.step.taps) * ceil_divide(self._blocks, split)
        return Tiling(
            height=height,
            cost=costs.TILE_INDEX + height * epilogue_cost + trips * self._trip_cost(height, width),
            waits=trips // math.prod(self._unrolled_taps(height, width)),
            split=split,
            totals=self._totals(height, width),
            width=width,
            columns=ceil_divide(self._outputs, width),
            has_adjacent_parts=True,
        )

    def _totals(self, height: int, width: int) -> int:
        return height * width

    def _trip_cost(self, height: int, width: int) -> float:
        is_depthwise = self.step.groups == self._outputs
        input_count = height * self._block * (width if is_depthwise else 1)
        weight_count = width * self._block
        unpacking = 0 if self.step.input.dtype.is_float else costs.UNPACK * (input_count + weight_count)
        return height * weight_count + unpacking + self._load_cost(height, width)

    def _load_cost(self, height: int, width: int) -> float:
        input_load = costs.LOAD if self._is_pointwise else costs.WINDOW_LOAD
        weight_bytes = width * self._block * self.step.weights.dtype.size
        charged_bytes = max(weight_bytes, VECTOR_BYTES // 2)  # a narrower load is no cheaper
        return height * input_load + charged_bytes * costs.WEIGHT_BYTE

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
        """How many rows and columns of the window are unrolled. Along a row, neighbours share loads."""
        rows, columns = self.step.taps
        products_per_row = height * width * self._block * columns
        if products_per_row > MOST_UNROLLED_PRODUCTS:
            return 1, 1
        if products_per_row * rows > MOST_UNROLLED_PRODUCTS:
            return 1, columns
        return rows, columns

    @contextmanager
    def _tap_loops(self, kernel: Kernel, tiling: Tiling) -> Iterator[list[Tap]]:
        """Loop over the window, giving the taps that one trip handles."""
        rows, columns = self.step.taps
        unrolled_rows, unrolled_columns = self._unrolled_taps(tiling.height, tiling.width)
        with kernel.loop(rows // unrolled_rows) as row, kernel.loop(columns // unrolled_columns) as column:
            offsets = itertools.product(range(unrolled_rows), range(unrolled_columns))
            yield [Tap(row + down, column + across) for down, across in offsets]

    def _add_products(
        self, kernel: Kernel, task: Task, pixels: Sequence[Indices], tap: Tap, block: Expr, sums: list[Expr]
    ) -> list[Expr]:
        """`sums`, a row of channels for each pixel, with the products of one tap and block added."""
        step = self.step
        groups = self._groups(task)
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
        width = task.tiling.width
        group_outputs = self._outputs // self.step.groups
        if group_outputs % width == 0:
            return [task.column // (group_outputs // width)] * width
        return [minimum(channel, self._outputs - 1) // group_outputs for channel in self._channels(task)]

    def _place(self, pixel: Indices, tap: Tap) -> Indices:
        """The input pixel that an output pixel reads at `tap`."""
        image, y, x = pixel
        window = self.step.window
        return image, window.position(0, y, tap.row), window.position(1, x, tap.column)

    def _inputs(self, pixel: Indices, tap: Tap, group: Expr, block: Expr) -> list[Expr]:
        """One block of the input, which holds the zero point wherever the input has nothing."""
        source = self.step.input
        place = self._place(pixel, tap)
        return [
            select(
                is_inside(place, source.shape[:3]) & (channel < self._depth),
                load(source, (*place, group * self._depth + minimum(channel, self._depth - 1))),
                self.step.input_zero,
            )
            for channel in (block * self._block + lane for lane in range(self._block))
        ]

    def _weights(self, task: Task, pixels: Sequence[Indices], tap: Tap, block: Expr) -> list[Expr]:
        """One block of weights for each of the tile's channels, end to end."""
        weights = self.step.weights
        batch, _, _ = pixels[0]
        if not weights.is_constant:
            depths = [block * self._block + lane for lane in range(self._block)]
            return [
                load_padded(weights, (batch % weights.shape[0], channel, *tap, depth), self.step.weight_zero)
                for channel, depth in itertools.product(self._channels(task), depths)
            ]
        tiling = task.tiling
        if tiling not in self._packed:
            self._packed[tiling] = Buffer.constant(self._pack(tiling.width, tiling.split))
        packed = self._packed[tiling]
        trip = block // tiling.split
        *_, pieces, _columns, _parts, lanes = packed.shape
        return [
            load(packed, (batch, *tap, trip, piece, task.column, task.part, lane))
            for piece, lane in itertools.product(range(pieces), range(lanes))
        ]

    def _padded_weights(self, width: int) -> Array:
        """The weights, filled out to whole tiles and blocks with their zero point."""
        weights = self.step.weights.value
        padding = [(0, 0), (0, -self._outputs % width), (0, 0), (0, 0), (0, -self._depth % self._block)]
        return np.pad(weights, padding, constant_values=self.step.weight_zero)

    def _stored_weights(self, width: int) -> Array:
        weights = self._padded_weights(width)
        return halved_weights(weights) if self._halves_weights else weights

    def _pack(self, width: int, split: int) -> Array:
        """The weights in the order that they are read: [batch, row, column, trip, piece, tile, part, lane].

        A piece is one vector load. Neighbouring work-items take neighbouring parts, and then tiles.
        """
        weights = self._stored_weights(width)
        batch, outputs, rows, columns, _ = weights.shape
        tiles = outputs // width
        trips = ceil_divide(self._blocks, split)
        # [batch, tile, channel, row, column, block, element]
        blocked = weights.reshape(batch, tiles, width, rows, columns, self._blocks, -1)
        padding = [(0, 0)] * blocked.ndim
        padding[-2] = (0, trips * split - self._blocks)
        blocked = np.pad(blocked, padding)
        # [batch, row, column, block, tile, channel, element]
        by_tap = blocked.transpose(0, 3, 4, 5, 1, 2, 6)
        lanes = math.gcd(width * blocked.shape[-1], VECTOR_BYTES // weights.itemsize)
        # [batch, row, column, trip, part, tile, piece, lane]
        in_pieces = by_tap.reshape(batch, rows, columns, trips, split, tiles, -1, lanes)
        return np.ascontiguousarray(in_pieces.swapaxes(4, 6))


def _shift_to_signed(dtype: DType) -> int:
    return 128 if dtype is DType.UINT8 else 0


class DotStage(ContractStage):
    """8-bit products, four at a time. Unsigned operands are first moved down by 128, with their zero points.

    With x and w for the operands and X and W for their zero points, the sum of (x - X)(w - W) is
    sum(x w) - W sum(x) - X sum(w - W). The last term is a constant, and the second takes one more total for
    each pixel.
    """

    def __init__(self, step: Contract) -> None:
        super().__init__(step)
        self._input_shift = _shift_to_signed(step.input.dtype)
        self._weight_shift = _shift_to_signed(step.weights.dtype)
        self._weight_zero = step.weight_zero - self._weight_shift

    @staticmethod
    def takes(step: Contract, device: Device) -> bool:
        is_bytes = step.input.dtype.size == step.weights.dtype.size == 1 and step.accumulator is INT32
        is_dense = step.groups == 1 and step.weights.shape[4] > 1
        return device.dot is not None and is_bytes and is_dense and step.weights.is_constant

    def _block_length(self) -> int:
        return max(math.gcd(self._depth, VECTOR_BYTES), WORD_BYTES)

    def _totals(self, height: int, width: int) -> int:
        input_sums = 1 if self._weight_zero else 0
        return height * (width + input_sums)

    def _trip_cost(self, height: int, width: int) -> float:
        dots = self._totals(height, width) * self._block // WORD_BYTES
        gathering = height * self._block * costs.LOAD if self._depth % WORD_BYTES else 0
        return dots * costs.DOT + gathering + self._load_cost(height, width)

    def _stored_weights(self, width: int) -> Array:
        signed = self._padded_weights(width).astype(np.int16) - self._weight_shift
        return np.ascontiguousarray(signed, np.int8).view(np.int32)

    def _add_products(
        self, kernel: Kernel, task: Task, pixels: Sequence[Indices], tap: Tap, block: Expr, sums: list[Expr]
    ) -> list[Expr]:
        length = self._block // WORD_BYTES
        words = kernel.computed(self._weights(task, pixels, tap, block))
        channels = [words[first : first + length] for first in range(0, len(words), length)]
        if self._weight_zero:  # a channel of ones gives the sum of the inputs
            channels.append([constant(_EVERY_BYTE, INT32)] * length)
        remaining = iter(sums)
        results = []
        for pixel in pixels:
            stored = self._input_words(kernel, pixel, tap, block)
            inputs = kernel.computed([word ^ (self._input_shift * _EVERY_BYTE) for word in stored])
            for weights in channels:
                total = next(remaining)
                for word, weight in zip(inputs, weights, strict=True):
                    total = kernel.dot(word, weight, total)
                results.append(total)
        return results

    def _input_words(self, kernel: Kernel, pixel: Indices, tap: Tap, block: Expr) -> list[Expr]:
        """One block of the input, as words. Where pixels are not whole words, it is gathered by the byte."""
        if self._depth % WORD_BYTES:
            values = self._inputs(pixel, tap, as_index(0), block)
            shifted = [(value & 0xFF) << (8 * lane) for lane, value in enumerate(values)]
            return [reduce(operator.or_, shifted)]
        source = self.step.input
        words = kernel.alias(source, (*source.shape[:3], self._depth // WORD_BYTES), INT32)
        place = self._place(pixel, tap)
        fill = (self.step.input_zero & 0xFF) * _EVERY_BYTE
        length = self._block // WORD_BYTES
        return [load_padded(words, (*place, block * length + lane), fill) for lane in range(length)]

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        offsets = self._input_zero_offsets(task.tiling.width)
        batch, _, _ = tile_points(task, self.unit_shape)[0].indices
        totals_per_pixel = self._totals(1, task.tiling.width)
        corrected = []
        for first in range(0, len(totals), totals_per_pixel):
            pixel_totals = totals[first : first + totals_per_pixel]
            weight_zero_term = pixel_totals[-1] * self._weight_zero
            for total, channel in zip(pixel_totals, self._channels(task), strict=False):
                corrected.append(total - weight_zero_term + load(offsets, (batch, channel)))
        super().finish(kernel, task, kernel.computed(corrected))

    def _input_zero_offsets(self, width: int) -> Buffer:
        """The term -X sum(w - W), for each image's weights and each channel."""
        centred = self._padded_weights(width).astype(np.int64) - self.step.weight_zero
        input_zero = self.step.input_zero - self._input_shift
        return Buffer.constant(input_zero_offsets(centred, input_zero, axis=(2, 3, 4)).astype(np.int32))
