"""The kernel of a Winograd convolution: transform a block of patches, multiply, transform back.

A block stays in one thread's cache throughout. A patch that the guard finds unsafe is summed directly.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from litekiln.graph.extents import is_fixed, same
from litekiln.graph.integers import ceil_divide, pieces, round_up
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.convolution import Convolution, Corner, Finisher, Sum
from litekiln.kernels.cpu.contraction.packing import pack_once
from litekiln.kernels.cpu.contraction.tile_loop import TileLoop, plan_rounds
from litekiln.kernels.cpu.contraction.weight_format import plain_format
from litekiln.kernels.cpu.contraction.winograd import Winograd
from litekiln.kernels.cpu.contraction.winograd_guard import PatchGuard
from litekiln.kernels.cpu.kernel import Kernel, Task
from litekiln.kernels.cpu.planning.layout import CACHE_LINE
from litekiln.kernels.cpu.targets.instructions import multiply_add
from litekiln.kernels.cpu.targets.microkernels import Microkernel, Round, Tile
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import F32, Value, literal, zero

_BLOCK_BYTES = 320 * 1024  # of transformed inputs and sums
_STREAMING_PATCHES = 48  # enough to hide the fetching of weights that no cache holds
_MOST_TILE_PATCHES = 16
_MOST_TILE_PLANES = 5


@dataclass(frozen=True)
class WinogradPlan:
    method: Winograd
    microkernel: Microkernel
    tile: Tile  # its pixels are patches, and its planes divide the layer's
    block: int  # patches that are transformed together
    patch_bytes: int  # of one point of a patch's transformed inputs


class _Patch(NamedTuple):
    """The last patches of a row or a column move back, to stay inside the image."""

    image: Index
    corner: tuple[Index, ...]
    unmoved: tuple[Index, ...]


def emit_winograd(convolution: Convolution, method: Winograd) -> list[Task]:
    return [_WinogradKernel(convolution, plan_winograd(convolution, method)).emit()]


def plan_winograd(convolution: Convolution, method: Winograd) -> WinogradPlan:
    microkernel = next(each for each in convolution.target.microkernels if each.dot is convolution.dot)
    patch_bytes = 4 * round_up(convolution.contract.input.shape[3], convolution.lanes)
    tile = _choose_tile(convolution, microkernel)
    return WinogradPlan(
        method, microkernel, tile, _choose_block(convolution, method, tile, patch_bytes), patch_bytes
    )


def _choose_tile(convolution: Convolution, microkernel: Microkernel) -> Tile:
    """The tile that multiplies most for each load. It sets the weights' layout, so no shape has a say."""
    apart = CACHE_LINE  # no two patches share a register of inputs
    tiles = [
        Tile(patches, planes)
        for planes in range(1, _MOST_TILE_PLANES + 1)
        for patches in range(1, _MOST_TILE_PATCHES + 1)
        if convolution.plane_count % planes == 0
        and microkernel.registers(Tile(patches, planes), apart) <= convolution.target.registers
    ]
    return max(tiles, key=lambda tile: tile.sum_count / (tile.pixels + tile.planes))


def _choose_block(convolution: Convolution, method: Winograd, tile: Tile, patch_bytes: int) -> int:
    points, vector_bytes = method.inputs**2, convolution.target.vector_bytes
    weight_bytes = points * convolution.contract.input.shape[3] * convolution.plane_count * vector_bytes
    wanted = _STREAMING_PATCHES
    if weight_bytes <= 2 * _BLOCK_BYTES:
        fitting = _BLOCK_BYTES // (points * (patch_bytes + tile.planes * vector_bytes))
        wanted = max(min(fitting, 2 * tile.pixels), tile.pixels)
    patches = method.patch_count(convolution.contract)
    if not is_fixed(patches):
        return round_up(wanted, tile.pixels)
    blocks = max(round(patches / wanted), 1)
    if blocks == 1 and not convolution.is_banded:
        return patches
    return round_up(ceil_divide(patches, blocks), tile.pixels)


def _packed_weights(convolution: Convolution, plan: WinogradPlan) -> Array:
    """[tiles of planes, points, depth, the tile's channels]"""
    weights, channels = convolution.contract.weights.value[0], plan.tile.planes * convolution.lanes

    def build() -> tuple[Array, None]:
        points = plan.method.transform_weights(weights)
        points = np.pad(points, [(0, 0), (0, -convolution.channels % convolution.lanes), (0, 0)])
        return points.reshape(len(points), -1, channels, weights.shape[3]).transpose(1, 0, 3, 2), None

    contents, _ = pack_once(weights, (plan.method, channels), build)
    return contents


class _WinogradKernel:
    def __init__(self, convolution: Convolution, plan: WinogradPlan) -> None:
        self._convolution, self._plan, self._method = convolution, plan, plan.method
        self._kernel = kernel = Kernel(convolution.context)
        self._code, self._vector = kernel.code, F32.vector(convolution.lanes)
        self._vector_bytes, self._points = convolution.target.vector_bytes, plan.method.inputs**2
        self._depth, self._planes = convolution.contract.input.shape[3], plan.tile.planes
        self._lay_out_scratch()
        planes = [range(plane, plane + 1) for plane in range(convolution.plane_count)]
        kinds, start = convolution.tile_kinds(planes, is_epilogue_negligible=True)
        self._finishers = [Finisher(convolution, kernel, kind) for kind in dict.fromkeys(kinds)]
        self._source = kernel.pointer(kernel.memory.storage(convolution.contract.input))
        self._start, self._weights = kernel.pointer(start), kernel.weights(_packed_weights(convolution, plan))
        tiles = [range(first, first + self._planes) for first in range(0, len(planes), self._planes)]
        self._direct_tile = Tile(plan.method.outputs, self._planes)
        direct_format = replace(plain_format(convolution.contract, convolution.target), panel=self._planes)
        rounds = plan_rounds(convolution, direct_format, self._direct_tile, tiles)
        self._direct = TileLoop(convolution, kernel, rounds, start)

    def _lay_out_scratch(self) -> None:
        """Odd numbers of cache lines keep the points of one patch in different sets."""
        convolution, plan = self._convolution, self._plan
        self._input_pitch = round_up(plan.block * plan.patch_bytes, CACHE_LINE) | CACHE_LINE
        self._sum_pitch = round_up(plan.block * self._planes * self._vector_bytes, CACHE_LINE) | CACHE_LINE
        used = self._points * (self._input_pitch + self._sum_pitch)
        self._inputs = self._kernel.scratch(
            used + PatchGuard.scratch_bytes(convolution, plan.method, plan.block)
        )
        self._sums = self._code.offset(self._inputs, self._points * self._input_pitch)
        self._guard = PatchGuard(
            convolution, self._kernel, plan.method, self._code.offset(self._inputs, used)
        )

    def emit(self) -> Task:
        """In a band, an item is a row of patches. Otherwise it is one tile of planes for one block."""
        kernel, code, convolution, size = self._kernel, self._code, self._convolution, self._method.outputs
        tiles, patches = (
            convolution.plane_count // self._planes,
            self._method.patch_count(convolution.contract),
        )
        if convolution.is_banded:
            across = ceil_divide(convolution.width, size)
            first, stop = (code.linear(0, (row, across)) for row in (kernel.begin, kernel.end))
            blocks = code.ceil_divide(code.linear(stop, (first, -1)), self._plan.block)
            self._compute(first, stop, 0, code.linear(0, (blocks, tiles)))
            return kernel.finish("winograd", ceil_divide(convolution.height, size), size)
        self._compute(0, patches, kernel.begin, kernel.end)
        return kernel.finish("winograd", ceil_divide(patches, self._plan.block) * tiles)

    def _compute(self, first_patch: Index, stop_patch: Index, begin: Index, end: Index) -> None:
        """Some of the pairs of a block and a tile of planes, among these patches."""
        code, tiles = self._code, self._convolution.plane_count // self._planes
        most_blocks = ceil_divide(self._method.patch_count(self._convolution.contract), self._plan.block)
        with code.loop(begin, end) as pair:
            block, tile = code.split(pair.index, tiles, most_blocks)
            first = code.linear(first_patch, (block, self._plan.block))
            count = code.minimum(code.linear(stop_patch, (first, -1)), self._plan.block)
            is_first = code.compare("eq", code.value(pair.index), code.value(begin))
            with code.when(code.binary("or", code.compare("eq", code.value(tile), 0), is_first)):
                self._prepare_block(first, count)
            with code.loop(0, self._points) as point:
                self._multiply(tile, point.index, count)
            with code.loop(0, count) as patch, code.when(self._guard.is_unsafe(patch.index)):
                self._sum_directly(first, patch.index, tile)
            with code.loop(0, self._planes) as plane, code.loop(0, count) as patch:
                self._write_outputs(first, patch.index, tile, plane.index)

    def _prepare_block(self, first: Index, count: Index) -> None:
        code, planes = self._code, ceil_divide(self._depth, self._convolution.lanes)
        with code.loop(0, count) as patch:
            self._guard.clear(patch.index)
        with code.loop(0, planes) as plane, code.loop(0, count) as patch:
            self._transform_inputs(first, patch.index, plane.index)
        with code.loop(0, count) as patch:
            self._guard.judge(patch.index)

    def _locate(self, first: Index, patch: Index) -> _Patch:
        code, convolution, size = self._code, self._convolution, self._method.outputs
        extents = convolution.height, convolution.width
        down, across = (ceil_divide(extent, size) for extent in extents)
        rest, column = code.split(code.linear(first, (patch, 1)), across, convolution.batch * down)
        image, row = code.split(rest, down, convolution.batch)
        unmoved = tuple(code.linear(0, (index, size)) for index in (row, column))
        corner = tuple(
            start if same(extent % size, 0) else code.minimum(start, extent - size)
            for start, extent in zip(unmoved, extents, strict=True)
        )
        return _Patch(image, corner, unmoved)

    def _weighted(self, terms: Sequence[tuple[float, Value]]) -> Value:
        """The sum of factor * value. A term whose factor is 1 starts it, which saves a multiply."""
        code, present = self._code, [(factor, value) for factor, value in terms if abs(factor) > 1e-9]
        (factor, total), *rest = sorted(present, key=lambda term: term[0] != 1)
        total = total if factor == 1 else code.binary("fmul", total, float(np.float32(factor)))
        for factor, value in rest:
            if abs(factor) == 1:
                total = code.binary("fadd" if factor > 0 else "fsub", total, value)
            else:
                rounded = literal(value.type, float(np.float32(factor)))
                total = multiply_add(code, self._convolution.target, value, rounded, total)
        return total

    def _transform_inputs(self, first: Index, patch: Index, plane: Index) -> None:
        code, convolution, source = self._code, self._convolution, self._convolution.source
        image, (y, x), _ = self._locate(first, patch)
        element = code.linear(
            convolution.origin,
            (image, source.image_pitch),
            (plane, convolution.vector_pitch),
            (y, source.row_pitch),
            (x, source.block),
        )
        corner, size = code.offset(self._source, element, 4), range(self._method.inputs)

        def load(row: int, column: int) -> Value:
            return code.load_fixed(self._vector, corner, 4 * (row * source.row_pitch + column * source.block))

        columns = []
        for column in size:
            columns.append(self._method.transform_inputs(self._weighted, [load(row, column) for row in size]))
            if column % 2:
                self._guard.add_columns(patch, plane, column // 2, load)
        offset = code.linear(0, (patch, self._plan.patch_bytes), (plane, self._vector_bytes))
        rows = (self._method.transform_inputs(self._weighted, row) for row in zip(*columns, strict=True))
        for point, value in enumerate(itertools.chain.from_iterable(rows)):
            code.store(value, code.offset(self._inputs, offset), point * self._input_pitch)

    def _multiply(self, tile: Index, point: Index, count: Index) -> None:
        """A short last block fills its last tile with stale patches, whose sums nobody reads."""
        code, plan = self._code, self._plan
        unit_bytes = self._planes * self._vector_bytes
        weights = code.offset(
            self._weights, code.linear(point, (tile, self._points)), self._depth * unit_bytes
        )
        is_only_block = same(plan.block, self._method.patch_count(self._convolution.contract))
        done = 0
        for patches, tiles in pieces(plan.block, plan.tile.pixels):
            is_known = is_only_block and not self._convolution.is_banded
            with code.loop(0, tiles if is_known else code.ceil_divide(count, patches)) as group:
                self._multiply_tile(weights, point, code.linear(done, (group.index, patches)), patches)
            done += patches * tiles

    def _multiply_tile(self, weights: Value, point: Index, patch: Index, patches: int) -> None:
        code, plan, tile = self._code, self._plan, Tile(patches, self._planes)
        span = plan.microkernel.span_for(plan.tile, 4 if self._depth % 4 == 0 else 1, shares_inputs=False)
        unit_bytes = self._planes * self._vector_bytes
        round_ = Round(tile, tuple(range(0, 4 * span, 4)), plan.patch_bytes, self._vector_bytes, self._planes)
        inputs = code.offset(
            self._inputs, code.linear(0, (point, self._input_pitch), (patch, plan.patch_bytes))
        )
        with (
            code.rereading(),
            code.loop(0, self._depth // span, [zero(self._vector)] * tile.sum_count) as loop,
        ):
            operands = (
                code.offset(inputs, loop.index, 4 * span),
                code.offset(weights, loop.index, span * unit_bytes),
            )
            plan.microkernel.emit(code, round_, loop.carried, *operands)
        sums = self._sums_at(point, patch)
        for cell, value in enumerate(loop.carried):
            code.store(value, sums, cell * self._vector_bytes)

    def _sums_at(self, point: Index, patch: Index, plane: Index = 0) -> Value:
        vector = self._code.linear(plane, (patch, self._planes))
        offset = self._code.linear(0, (point, self._sum_pitch), (vector, self._vector_bytes))
        return self._code.offset(self._sums, offset)

    def _sum_directly(self, first: Index, patch: Index, tile: Index) -> None:
        """Put a patch's finished sums, pixel by pixel, in place of its first points."""
        code, size = self._code, self._method.outputs
        image, (y, x), _ = self._locate(first, patch)
        with code.loop(0, size) as row:
            corner = Corner(image, code.linear(y, (row.index, 1)), x, code.linear(0, (tile, self._planes)))
            sums = self._direct.sums(tile, corner, self._direct_tile)
            start = self._sums_at(code.linear(0, (row.index, size)), patch)
            for value, (column, plane) in zip(sums, np.ndindex(size, self._planes), strict=True):
                code.store(value, start, column * self._sum_pitch + plane * self._vector_bytes)

    def _write_outputs(self, first: Index, patch: Index, tile: Index, own_plane: Index) -> None:
        code, method, plane = self._code, self._method, self._code.linear(own_plane, (tile, self._planes))
        sums = self._sums_at(0, patch, own_plane)

        def load(point: int) -> Value:
            return code.load(self._vector, sums, point * self._sum_pitch)

        def transformed() -> list[Value]:
            bias = code.load_fixed(self._vector, code.offset(self._start, plane, self._vector_bytes))
            columns = [
                method.transform_outputs(
                    self._weighted, list(map(load, range(x, self._points, method.inputs)))
                )
                for x in range(method.inputs)
            ]
            rows = (method.transform_outputs(self._weighted, row) for row in zip(*columns, strict=True))
            return [code.binary("fadd", value, bias) for row in rows for value in row]

        def direct() -> list[Value]:
            return list(map(load, range(method.outputs**2)))

        pixels = code.choose(self._guard.is_unsafe(patch), direct, transformed)
        place, last_plane = self._locate(first, patch), self._convolution.plane_count - 1
        for finisher, predicate in zip(self._finishers, ("ne", "eq"), strict=False):
            with ExitStack() as stack:
                if len(self._finishers) > 1:  # the second is for the last plane
                    stack.enter_context(code.when(code.compare(predicate, code.value(plane), last_plane)))
                self._finish(finisher, place, plane, pixels)

    def _finish(self, finisher: Finisher, patch: _Patch, plane: Index, pixels: list[Value]) -> None:
        """A patch that has moved back leaves what it overlaps to its neighbour, or threads would race."""
        code, size = self._code, self._method.outputs
        overlaps = [-extent % size for extent in (self._convolution.height, self._convolution.width)]
        if not is_fixed(*overlaps):
            self._finish_at_any_size(finisher, patch, plane, pixels)
            return
        parts = [[part for part in (range(overlap), range(overlap, size)) if part] for overlap in overlaps]
        for down, across in itertools.product(*parts):
            with ExitStack() as stack:
                for part, start, unmoved in zip((down, across), patch.corner, patch.unmoved, strict=True):
                    if part.stop < size:
                        stack.enter_context(
                            code.when(code.compare("eq", code.value(start), code.value(unmoved)))
                        )
                rows = [[Sum(pixels[y * size + x], y, x, 0) for x in across] for y in down]
                y, x = patch.corner
                finisher.finish(Corner(patch.image, y, x, plane), rows)

    def _finish_at_any_size(
        self, finisher: Finisher, patch: _Patch, plane: Index, pixels: list[Value]
    ) -> None:
        """The few patches that have moved are finished pixel by pixel."""
        code, size, (y, x) = self._code, self._method.outputs, patch.corner
        down, across = (
            code.linear(own, (start, -1)) for own, start in zip(patch.unmoved, patch.corner, strict=True)
        )
        has_moved = code.compare("ne", code.value(code.linear(down, (across, 1))), 0)
        with code.when(code.binary("xor", has_moved, True)):
            rows = [[Sum(pixels[row * size + at], row, at, 0) for at in range(size)] for row in range(size)]
            finisher.finish(Corner(patch.image, y, x, plane), rows)
        with code.when(has_moved):
            saved = code.stack(len(pixels) * self._vector_bytes)
            for number, value in enumerate(pixels):
                code.store(value, saved, number * self._vector_bytes)
            with code.loop(down, size) as row, code.loop(across, size) as column:
                place = code.linear(column.index, (row.index, size))
                value = code.load(self._vector, code.offset(saved, place, self._vector_bytes))
                corner = Corner(
                    patch.image, code.linear(y, (row.index, 1)), code.linear(x, (column.index, 1)), plane
                )
                finisher.finish(corner, [[Sum(value, 0, 0, 0)]])
