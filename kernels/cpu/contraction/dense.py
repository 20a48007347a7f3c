"""The register tile for dense convolutions and matrix products, on every instruction set."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from litekiln.kernels.cpu.contraction import packing
from litekiln.kernels.cpu.contraction.choose_tile import Tile, choose_tile, pieces
from litekiln.kernels.cpu.contraction.choose_unroll import StepPlan, plan_steps
from litekiln.kernels.cpu.contraction.convolution import Convolution, Corner, Finisher, Sum, Variant
from litekiln.kernels.cpu.contraction.few_channels import gather_pixels, has_thin_tail
from litekiln.kernels.cpu.kernel import Kernel, Task, stored_type
from litekiln.kernels.cpu.loops.nest import Loop, Strides
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import Index, as_value
from litekiln.kernels.llvm.values import I32, I64, VOID, Value, literal

_NEGLIGIBLE_EPILOGUE_UNITS = 24
_PREFETCHED_BYTES = 8192  # smaller weights stay in the cache between inferences


@dataclass(frozen=True)
class Schedule:
    """The output is `rows` runs of `width` pixels. If `is_flat`, they are its pixels end to end."""

    planes: range
    rows: int
    width: int
    is_flat: bool
    rows_outside: bool  # the loop over rows encloses the one over tiles
    tile: Tile
    step: StepPlan
    packed: packing.Packed
    start: Buffer


def schedule_dense(convolution: Convolution, is_rarely_run: bool = False) -> list[Task]:
    units, last = packing.find_units(convolution), convolution.plane_count - 1
    parts = [range(last + 1)]
    if not is_rarely_run and has_thin_tail(convolution, units):
        parts = [range(last), range(last, last + 1)]
    return [task for planes in parts for task in _schedule_planes(convolution, planes, units, is_rarely_run)]


def _schedule_planes(
    convolution: Convolution, planes: range, units: packing.Units, is_rarely_run: bool
) -> list[Task]:
    is_flat = _is_flat(convolution)
    rows, width = _rows(convolution, is_flat)
    tile = (
        Tile(min(width, 4), 1)
        if is_rarely_run
        else choose_tile(convolution, planes, width, len(units.offsets))
    )
    step = plan_steps(convolution, planes, tile, units)
    per_group = len(planes) // len(step.groups)
    tiles = [
        range(first, min(first + tile.planes, start + per_group))
        for start in planes[::per_group]
        for first in range(start, start + per_group, tile.planes)
    ]
    variants, start = convolution.variants(tiles, len(units.offsets) >= _NEGLIGIBLE_EPILOGUE_UNITS)
    order = sorted(range(len(tiles)), key=variants.__getitem__, reverse=True)
    packed = packing.pack(
        convolution, [tiles[number] for number in order], step.groups, len(step.pattern), step.arranged
    )
    rows_outside = rows * convolution.batch > 1 and (
        convolution.has_small_weights or len(tiles) == 1 or packed.batch_bytes > 0
    )
    convolution.workshop.weights.add(packed.weights)
    schedule = Schedule(planes, rows, width, is_flat, rows_outside, tile, step, packed, start)
    tasks, first = [], 0
    for variant, count in Counter(variants[number] for number in order).items():
        tasks.append(
            _DenseKernel(convolution, schedule, variant).emit(range(first, first + count), len(tiles))
        )
        first += count
    return tasks


def _is_flat(convolution: Convolution) -> bool:
    """Whether each row of every operand follows straight on from the one before."""
    source, stride = convolution.source, convolution.contract.window.stride
    if convolution.height == 1:
        return True
    if convolution.width == 1 or source.row_pitch * stride[0] != convolution.width * source.block * stride[1]:
        return False
    address, value = convolution.roots(convolution.epilogue.likeliest_form)
    return Strides(address, [value]).can_merge(
        convolution.axes[1], Loop(convolution.axes[2], convolution.width)
    )


def _rows(convolution: Convolution, is_flat: bool) -> tuple[int, int]:
    pixels = convolution.height * convolution.width
    if not is_flat:
        return convolution.height, convolution.width
    if not convolution.has_small_weights:
        return 1, pixels
    widths = (
        width
        for multiple in (24, 8, 1)
        for width in range(48, min(pixels // 2, 512) + 1)
        if width % multiple == 0 == pixels % width
    )
    width = next(widths, pixels)
    return pixels // width, width


class _DenseKernel:
    def __init__(self, convolution: Convolution, schedule: Schedule, variant: Variant) -> None:
        self._convolution, self._schedule, self._variant = convolution, schedule, variant
        self._kernel = kernel = Kernel(convolution.workshop)
        self._code = kernel.code
        self._input = kernel.pointer(kernel.memory.storage(convolution.contract.input))
        self._table, self._weights, self._start = map(
            kernel.pointer, (schedule.packed.table, schedule.packed.weights, schedule.start)
        )
        self._finisher = Finisher(convolution, kernel, variant)
        packed, units = (
            schedule.packed,
            tuple(distance * convolution.element_bytes for distance in schedule.step.pattern),
        )
        unit_bytes = packed.unit_bytes or variant.planes * packed.plane_bytes
        self._step = schedule.step.kind(
            kernel.target,
            convolution.dot,
            variant.planes,
            units,
            convolution.pixel_bytes,
            unit_bytes,
            packed.plane_bytes,
            schedule.step.ways,
        )

    def emit(self, tiles: range, tile_count: int) -> Task:
        kernel, code, rows = self._kernel, self._code, self._schedule.rows * self._convolution.batch
        own = kernel.begin, kernel.end
        if not (self._schedule.rows_outside or self._convolution.shares_pixels):
            with code.loop(*own) as tile, code.loop(0, rows) as row:
                self._row(tile.index, row.index)
            return replace(kernel.finish("dense", tile_count), items=tiles)
        every = kernel.number(tiles.start), kernel.number(tiles.stop)
        if self._schedule.rows_outside:
            with code.loop(*own) as row, code.loop(*every) as tile:
                self._row(tile.index, row.index)
        elif rows > 1:
            with code.loop(*every) as tile, code.loop(*own) as row:
                self._row(tile.index, row.index)
        else:
            with code.loop(*every) as tile:
                self._part_of_row(tile.index)
            return kernel.finish("dense", self._turns)
        return kernel.finish("dense", rows)

    @property
    def _turns(self) -> int:
        """How many register tiles make a row."""
        return -(-self._schedule.width // self._schedule.tile.pixels)

    def _row(self, tile: Index, row: Index) -> None:
        first = 0
        for pixels, count in pieces(self._schedule.width, self._schedule.tile.pixels):
            with self._code.loop(first, first + count) as turn:
                self._tile(tile, row, turn.index, pixels)
            first += count

    def _part_of_row(self, tile: Index) -> None:
        """The only row is shared out by register tiles."""
        code, kernel, first = self._code, self._kernel, 0
        for pixels, count in pieces(self._schedule.width, self._schedule.tile.pixels):
            start = code.generic("smax", kernel.begin, literal(I64, first))
            with code.each(start, code.generic("smin", kernel.end, literal(I64, first + count))) as turn:
                self._tile(tile, 0, turn, pixels)
            first += count

    def _tile(self, tile: Index, row: Index, turn: Index, pixels: int) -> None:
        code, schedule = self._code, self._schedule
        batch, y = code.split(row, schedule.rows, self._convolution.batch)
        record = code.offset(self._table, tile, schedule.packed.record_bytes)
        x = code.linear(0, (turn, schedule.tile.pixels), (y, schedule.width * schedule.is_flat))
        corner = Corner(batch, 0 if schedule.is_flat else y, x, self._field(record, packing.FIRST_PLANE))
        sums = self._sum_tile(record, corner, pixels, code.linear(turn, (row, self._turns)))
        self._finisher.finish(corner, self._in_memory_order(sums, pixels))

    def _field(self, record: Value, field: Index) -> Value:
        return self._code.resize(self._code.load_fixed(I32, self._code.offset(record, field, 4)), I64)

    def _sum_tile(self, record: Value, corner: Corner, pixels: int, turn: Index) -> list[Value]:
        """Sums for pixels x planes, still in their registers."""
        code, convolution, packed, planes = (
            self._code,
            self._convolution,
            self._schedule.packed,
            self._variant.planes,
        )
        source, size, vector_bytes = (
            convolution.source,
            convolution.element_bytes,
            convolution.target.vector_bytes,
        )
        row_bytes = convolution.contract.window.stride[0] * source.row_pitch * size
        inputs = code.offset(
            self._input,
            code.linear(
                convolution.origin * size,
                (corner.batch, source.image_pitch * size),
                (corner.y, row_bytes),
                (corner.x, convolution.pixel_bytes),
            ),
        )
        weights = code.offset(
            self._weights,
            code.linear(self._field(record, packing.WEIGHTS_OFFSET), (corner.batch, packed.batch_bytes)),
        )
        kind, start = (
            stored_type(convolution.epilogue.sums.dtype).vector(convolution.lanes),
            code.offset(self._start, corner.plane, vector_bytes),
        )
        sums = [code.load_fixed(kind, start, plane * vector_bytes) for plane in range(planes)] * pixels
        step_bytes, steps = (
            self._step.weight_bytes,
            self._field(record, packing.STEP_COUNT),
        )
        offsets = code.offset(record, 4 * packing.HEADER_FIELDS)
        with (
            self._prefetching(code.offset(weights, steps, step_bytes), steps, step_bytes, turn) as prefetch,
            code.loop(0, steps, self._step.entering(code, sums)) as step,
        ):
            prefetch(step.index)
            here = code.offset(inputs, self._field(offsets, step.index))
            self._step.emit(code, step.carried, here, code.offset(weights, step.index, step_bytes))
        return self._step.leaving(code, step.carried)[: pixels * planes]

    @contextmanager
    def _prefetching(
        self, following: Value, steps: Value, step_bytes: int, turn: Index
    ) -> Iterator[Callable[[Index], object]]:
        """Fetch the next tile's weights evenly over this tile's run."""
        code, schedule = self._code, self._schedule
        turns = schedule.rows * self._convolution.batch * self._turns
        if (
            schedule.rows_outside
            or turns < 2
            or schedule.packed.weights.byte_count <= _PREFETCHED_BYTES
            or not self._convolution.target.has_masks
        ):
            yield lambda step: None
            return
        pace = min(64, -(-step_bytes // turns))
        ahead = code.offset(following, code.binary("mul", steps, as_value(turn)), pace)
        hints = [literal(I32, hint) for hint in (0, 2, 1)]  # to read, into the second level, as data
        yield lambda step: code.call("llvm.prefetch.p0", VOID, code.offset(ahead, step, pace), *hints)

    def _in_memory_order(self, sums: list[Value], pixels: int) -> list[list[Sum]]:
        planes, convolution = self._variant.planes, self._convolution
        if convolution.is_thin(self._schedule.planes):
            channels = convolution.channels_in(self._schedule.planes)
            return [gather_pixels(self._code, sums, self._step.ways, pixels, channels)]
        cells = [
            Sum(value, 0, *cell)
            for value, cell in zip(sums, itertools.product(range(pixels), range(planes)), strict=True)
        ]
        if self._kernel.memory.is_blocked(self._convolution.contract.output) and pixels > 2:
            return [cells[plane::planes] for plane in range(planes)]
        return [cells]
