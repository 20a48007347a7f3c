"""Depthwise convolutions: one plane of channels at a time, its weights held in registers.

A *window* is `depth` neighbouring pixels of one row, transposed so that each lane holds one
channel's. A dot product with it applies up to `depth` taps, and neighbouring outputs share it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from litekiln.graph.extents import is_fixed
from litekiln.graph.tensor import Array
from litekiln.kernels import blobs
from litekiln.kernels.cpu.contraction.convolution import Convolution, Corner, Finisher, Sum, TileKind
from litekiln.kernels.cpu.contraction.packing import split_weights
from litekiln.kernels.cpu.kernel import Kernel, Task
from litekiln.kernels.cpu.loops.covering import cover
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.cpu.targets.instructions import dot_product, row_pointer, unit_type
from litekiln.kernels.cpu.vectors.access import Place, load_lanes
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import I32, I64, Value

Slots = tuple[int, ...]  # the tap that meets each pixel of a window, or -1
_GROUP = 4  # pixels that are finished together
_MOST_DOTS = 160  # in one tile's code
_MOST_DOTS_OF_WIDE_TILE = 6  # for each output, in a tile of two groups
_WORKING_REGISTERS = 6  # for windows and the epilogue


def _cover(convolution: Convolution, pixel: int) -> list[tuple[int, Slots]]:
    """The windows that hold an output pixel's taps. They start at even pixels, so that they are shared."""
    contract, depth = convolution.contract, convolution.dot.depth
    windows: list[tuple[int, list[int]]] = []
    for tap in range(contract.taps[1]):
        x = pixel * contract.window.stride[1] + tap * contract.window.dilation[1]
        if not windows or x >= windows[-1][0] + depth:
            windows.append((x - x % min(depth, 2), [-1] * depth))
        windows[-1][1][x - windows[-1][0]] = tap
    return [(start, tuple(slots)) for start, slots in windows]


@dataclass(frozen=True)
class _DepthwisePlan:
    """What the kernels of one layer share."""

    most_rows: int  # in a tile
    shapes: list[Slots]  # every way in which a window meets a row of taps
    weights: Array
    planes: Buffer  # in the order of the items, which keeps each kernel's together
    start: Buffer


def emit_depthwise(convolution: Convolution, most_rows: int) -> list[Task]:
    convolution.fold_factors()
    tiles = [range(plane, plane + 1) for plane in range(convolution.plane_count)]
    kinds, start = convolution.tile_kinds(tiles, is_epilogue_negligible=False)
    shapes = list(dict.fromkeys(slots for pixel in range(2) for _, slots in _cover(convolution, pixel)))
    weights = _packed(convolution, shapes)
    needs = [(kind, _parts_used(own)) for kind, own in zip(kinds, weights, strict=True)]
    order = sorted(range(len(needs)), key=needs.__getitem__)
    plan = _DepthwisePlan(most_rows, shapes, weights, Buffer.constant(np.array(order, np.int32)), start)
    tasks, first = [], 0
    for (kind, parts), count in Counter(needs[plane] for plane in order).items():
        tasks.append(_DepthwiseKernel(convolution, plan, kind, parts).emit(range(first, first + count)))
        first += count
    return tasks


def _parts_used(plane: Array) -> int:
    """How many of the parts that a plane's weights were split into hold anything."""
    return max((number + 1 for number, part in enumerate(plane) if part.any()), default=1)


def _packed(convolution: Convolution, shapes: list[Slots]) -> Array:
    """[planes, parts, kernel rows, shapes, lanes, depth]"""
    assert convolution.weights is not None
    lanes, parts = convolution.lanes, split_weights(convolution.weights, convolution.dot)
    parts = parts.reshape(len(parts), convolution.channels, *convolution.contract.taps)
    parts = np.tile(parts, (1, convolution.pixels_per_vector, 1, 1))
    parts = np.pad(parts, [(0, 0), (0, -parts.shape[1] % lanes), (0, 0), (0, 1)])[..., np.array(shapes)]
    return parts.reshape(len(parts), -1, lanes, *parts.shape[2:]).transpose(1, 0, 3, 4, 2, 5)


class _DepthwiseKernel:
    def __init__(self, convolution: Convolution, plan: _DepthwisePlan, kind: TileKind, parts: int) -> None:
        self._convolution, self._plan, self._parts, self._shapes = convolution, plan, parts, plan.shapes
        self._kernel = kernel = Kernel(convolution.context)
        self._code, self._unit = kernel.code, unit_type(convolution.dot).vector(convolution.lanes)
        self._input = kernel.pointer(kernel.memory.storage(convolution.contract.input))
        self._planes, self._start = kernel.pointer(plan.planes), kernel.pointer(plan.start)
        self._weights = kernel.weights(blobs.as_bytes(plan.weights))
        self._finisher = Finisher(convolution, kernel, kind)
        self._each = convolution.pixels_per_vector
        self._rows, self._pixels = self._tile_shape()

    def _tile_shape(self) -> tuple[int, int]:
        """(rows, pixels)"""
        convolution = self._convolution
        dots = self._parts * convolution.contract.taps[0] * len(_cover(convolution, 0))
        is_wide = dots <= _MOST_DOTS_OF_WIDE_TILE or (
            is_fixed(convolution.width) and convolution.width < 2 * _GROUP
        )
        vectors = 2 * _GROUP if is_wide else _GROUP
        rows = self._plan.most_rows if self._plan.most_rows * vectors * dots <= _MOST_DOTS else 1
        return rows, vectors * self._each

    def emit(self, records: range) -> Task:
        """Its items are rows of tiles, or else planes."""
        kernel, convolution = self._kernel, self._convolution
        tile_rows = convolution.batch * convolution.height // self._rows
        own = kernel.begin, kernel.end
        if convolution.shares_pixels:
            self._compute((kernel.number(records.start), kernel.number(records.stop)), own)
            return kernel.finish("depthwise", tile_rows, self._rows)
        self._compute(own, (0, tile_rows))
        return replace(
            kernel.finish("depthwise", convolution.plane_count), begin=records.start, end=records.stop
        )

    def _compute(self, records: tuple[Index, Index], tile_rows: tuple[Index, Index]) -> None:
        code = self._code
        with code.loop(*records) as record:
            plane = code.resize(code.load_fixed(I32, code.offset(self._planes, record.index, 4)), I64)
            weights = code.offset(self._weights, plane, self._plan.weights[0].nbytes)
            self._hold_in_registers(weights, plane)
            with code.loop(*tile_rows) as tile_row:
                self._row_of_tiles(plane, weights, tile_row.index)

    def _hold_in_registers(self, weights: Value, plane: Value) -> None:
        """Load a plane's constants before its loops, if they fit. The builder reuses an earlier load."""
        count = self._parts * self._convolution.contract.taps[0] * len(self._shapes)
        if count + _GROUP + _WORKING_REGISTERS <= self._convolution.target.registers:
            self._first_sum(plane)
            for number in range(count):
                self._weight(weights, number)

    def _weight(self, weights: Value, number: int) -> Value:
        return self._code.load_fixed(self._unit, weights, number * self._unit.lanes * self._unit.bits // 8)

    def _first_sum(self, plane: Index) -> Value:
        kind = stored_type(self._convolution.epilogue.sums.dtype).vector(self._convolution.lanes)
        start = self._code.load_fixed(
            kind, self._code.offset(self._start, plane, self._convolution.target.vector_bytes)
        )
        period = self._convolution.channels if self._each > 1 else kind.lanes
        return self._code.shuffle(start, [lane % period for lane in range(kind.lanes)])

    def _row_of_tiles(self, plane: Value, weights: Value, tile_row: Index) -> None:
        code, convolution, source = self._code, self._convolution, self._convolution.source
        batch, tile_row = code.split(tile_row, convolution.height // self._rows, convolution.batch)
        y = code.linear(0, (tile_row, self._rows))
        stride, size = convolution.contract.window.stride, convolution.element_bytes
        row = code.linear(
            convolution.origin,
            (batch, source.image_pitch),
            (plane, convolution.vector_pitch),
            (y, stride[0] * source.row_pitch),
        )
        inputs = code.offset(self._input, code.linear(0, (row, size)))
        for x, pixels in cover(code, convolution.width, self._pixels, _GROUP * self._each):
            self._tile(
                code.offset(inputs, x, convolution.pixel_bytes), weights, Corner(batch, y, x, plane), pixels
            )

    def _tile(self, inputs: Value, weights: Value, corner: Corner, pixels: int) -> None:
        each = self._each
        for first, row in itertools.product(range(0, pixels, _GROUP * each), range(self._rows)):
            group = range(first, min(first + _GROUP * each, pixels), each)
            sums = self._sum_group(inputs, weights, self._first_sum(corner.plane), row, group)
            run = [Sum(value, row, x, 0, min(each, pixels - x)) for value, x in zip(sums, group, strict=True)]
            self._finisher.finish(corner, [run])

    def _sum_group(self, inputs: Value, weights: Value, start: Value, row: int, group: range) -> list[Value]:
        convolution, contract = self._convolution, self._convolution.contract
        sums, covers = [start] * len(group), [_cover(convolution, pixel) for pixel in group]
        work = sorted(
            (x, cell, self._shapes.index(slots)) for cell, cover in enumerate(covers) for x, slots in cover
        )
        for tap, (x, cell, shape), part in itertools.product(
            range(contract.taps[0]), work, range(self._parts)
        ):
            window = self._window(
                inputs, row * contract.window.stride[0] + tap * contract.window.dilation[0], x
            )
            weight = self._weight(weights, (part * contract.taps[0] + tap) * len(self._shapes) + shape)
            sums[cell] = dot_product(
                self._code, convolution.target, convolution.dot, sums[cell], window, weight
            )
        return sums

    def _window(self, inputs: Value, row: int, x: int) -> Value:
        code, convolution, source = self._code, self._convolution, self._convolution.source
        lanes, depth, element = convolution.lanes, convolution.dot.depth, stored_type(convolution.dot.inputs)
        offsets = [(x + pixel) * source.block * convolution.element_bytes for pixel in range(depth)]
        inputs = code.offset(inputs, row * source.row_pitch * convolution.element_bytes)
        inputs = row_pointer(code, convolution.target, inputs)
        if self._each > 1:
            return self._thin_window(inputs, x)
        if source.block == lanes:
            pixels = code.load_fixed(element.vector(lanes * depth), inputs, offsets[0])
        else:
            pixels = code.concatenate(
                [code.load_fixed(element.vector(lanes), inputs, offset) for offset in offsets]
            )
        by_channel = code.shuffle(
            pixels, [pixel * lanes + lane for lane in range(lanes) for pixel in range(depth)]
        )
        return code.reinterpret(by_channel, self._unit.scalar)

    def _thin_window(self, row: Value, x: int) -> Value:
        """The windows of all the pixels that share a vector."""
        convolution, block = self._convolution, self._convolution.source.block
        stride, depth = convolution.contract.window.stride[1], convolution.dot.depth
        pattern = tuple(
            (pixel * stride + tap) * block + channel
            for pixel, channel, tap in itertools.product(
                *map(range, (self._each, convolution.channels, depth))
            )
        )
        kind = stored_type(convolution.dot.inputs).vector(convolution.lanes * depth)
        window = load_lanes(self._kernel, kind, Place(row, x * block, pattern), may_overrun=True)
        return self._code.reinterpret(window, self._unit.scalar)
