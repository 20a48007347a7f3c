"""Dense convolutions and matrix products: the loops around a register tile, on every instruction set."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from litekiln.graph.extents import is_fixed, same, typical
from litekiln.graph.integers import ceil_divide
from litekiln.kernels.cpu.contraction.choose_tile import TYPICAL_WIDTH, RowOfTiles, choose_tile
from litekiln.kernels.cpu.contraction.convolution import Convolution, Corner, Finisher, Sum, TileKind
from litekiln.kernels.cpu.contraction.thin_planes import gather_pixels
from litekiln.kernels.cpu.contraction.tile_loop import RoundTable, TileLoop, plan_rounds
from litekiln.kernels.cpu.contraction.weight_format import WeightFormat, choose_formats
from litekiln.kernels.cpu.kernel import Kernel, Task
from litekiln.kernels.cpu.loops.covering import cover
from litekiln.kernels.cpu.loops.nest import Loop, Strides
from litekiln.kernels.cpu.targets.microkernels import Tile
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import Value

_NEGLIGIBLE_EPILOGUE_UNITS = 24
_PREFETCHED_BYTES = 8192  # smaller weights stay in the cache between inferences
# All channels of about this many pixels are done together, so that their inputs stay in the first level.
_SEGMENT_PIXELS = 48
_LONGEST_UNCUT_ROW = 128
_FEWEST_SHARED_ROWS = 8


class Split(Enum):
    """What a task's items are."""

    ROWS = auto()
    COLUMNS = auto()  # of register tiles, along every row
    CHANNELS = auto()  # tiles of planes


class Span(NamedTuple):
    start: Index
    stop: Index


class Region(NamedTuple):
    """The part of the output that one call computes."""

    rows: Span  # of all the images, end to end
    columns: Span
    records: Span  # tiles of planes, in the order of the table


@dataclass(frozen=True)
class DensePlan:
    """Every choice for some planes of a layer. Each image is `height` rows of `width` pixels."""

    height: int
    width: int
    tile: Tile
    split: Split
    has_pixels_outside: bool  # the loops over pixels enclose the one over channels
    rounds: RoundTable
    kinds: list[TileKind]  # of each record
    start: Buffer  # what each channel's sum starts from

    @property
    def columns(self) -> int:
        """How many register tiles make a row."""
        return ceil_divide(self.width, self.tile.pixels)


def emit_dense(convolution: Convolution) -> list[Task]:
    tasks = []
    for weight_format in choose_formats(convolution.contract, convolution.target):
        plan, first = plan_dense(convolution, weight_format), 0
        for kind, count in Counter(plan.kinds).items():
            tasks.append(_DenseKernel(convolution, plan, kind).emit(range(first, first + count)))
            first += count
    return tasks


def plan_dense(convolution: Convolution, weight_format: WeightFormat) -> DensePlan:
    height, width = convolution.height, convolution.width
    if _is_flat(convolution):
        height, width = 1, height * width
    tile = choose_tile(_row_of_tiles(convolution, weight_format, width), weight_format.panel)
    planes, per_group = weight_format.planes, weight_format.planes_per_group
    tiles = [
        range(first, min(first + tile.planes, start + per_group))
        for start in planes[::per_group]
        for first in range(start, start + per_group, tile.planes)
    ]
    kinds, start = convolution.tile_kinds(tiles, weight_format.unit_count >= _NEGLIGIBLE_EPILOGUE_UNITS)
    order = sorted(range(len(tiles)), key=kinds.__getitem__, reverse=True)
    rounds = plan_rounds(convolution, weight_format, tile, [tiles[number] for number in order])
    rows = typical(convolution.batch * height)
    prefers_pixels = convolution.has_small_weights or len(tiles) == 1 or convolution.has_batched_weights
    has_pixels_outside = prefers_pixels and (rows > 1 or typical(width) >= 2 * _SEGMENT_PIXELS)
    if not (has_pixels_outside or convolution.shares_pixels):
        split = Split.CHANNELS
    elif convolution.is_banded or rows >= min(_FEWEST_SHARED_ROWS, ceil_divide(typical(width), tile.pixels)):
        split = Split.ROWS
    else:
        split = Split.COLUMNS
    sorted_kinds = [kinds[number] for number in order]
    return DensePlan(height, width, tile, split, has_pixels_outside, rounds, sorted_kinds, start)


def _row_of_tiles(convolution: Convolution, weight_format: WeightFormat, width: int) -> RowOfTiles:
    output, fitting = (
        convolution.contract.output,
        convolution.lanes // convolution.channels_in(weight_format.planes),
    )
    return RowOfTiles(
        weight_format.microkernel,
        weight_format.planes_per_group,
        weight_format.unit_count,
        width if is_fixed(width) else TYPICAL_WIDTH,
        convolution.pixel_bytes,
        pixels_per_store=4 // min(output.dtype.size, 4) if convolution.memory.is_blocked(output) else 1,
        pixels_per_vector=2 ** (max(fitting, 1).bit_length() - 1),
        is_free=not is_fixed(width),
    )


def _is_flat(convolution: Convolution) -> bool:
    """Whether each row of every operand follows straight on from the one before, so that they can be one."""
    source, stride = convolution.source, convolution.contract.window.stride
    if convolution.is_banded or same(convolution.height, 1) or same(convolution.width, 1):
        return False
    if not same(source.row_pitch * stride[0], convolution.width * source.block * stride[1]):
        return False
    address, value = convolution.roots(convolution.epilogue.likeliest_form)
    _, y, x, *_ = convolution.axes
    return Strides(address, [value]).can_merge(y, Loop(x, convolution.width))


class _DenseKernel:
    def __init__(self, convolution: Convolution, plan: DensePlan, kind: TileKind) -> None:
        self._convolution, self._plan, self._kind = convolution, plan, kind
        self._kernel = Kernel(convolution.context)
        self._code, self._rows = self._kernel.code, convolution.batch * plan.height
        self._loop = TileLoop(convolution, self._kernel, plan.rounds, plan.start)
        self._finisher = Finisher(convolution, self._kernel, kind)

    def emit(self, records: range) -> Task:
        kernel, every = self._kernel, None
        if self._plan.split is not Split.CHANNELS:
            every = Span(kernel.number(records.start), kernel.number(records.stop))
        roots = self._convolution.roots(self._kind.form)
        return kernel.write_once(roots, self._choices(records), lambda: self._write(records, every))

    def _choices(self, records: range) -> Hashable:
        """All that the code depends on, besides the epilogue."""
        plan, rounds, convolution = self._plan, self._plan.rounds, self._convolution
        contract = convolution.contract
        layer = contract.output.shape, contract.weights.shape, contract.window, convolution.epilogue.sums
        layouts = convolution.source, convolution.memory.layout(contract.output)
        loops = plan.height, plan.width, plan.tile, plan.split, plan.has_pixels_outside, len(plan.kinds)
        weights = rounds.weight_format, rounds.units, rounds.is_sparse, rounds.panel_bytes, self._prefetches
        return layer, layouts, loops, weights, self._kind, records

    def _write(self, records: range, every: Span | None) -> Task:
        """`every` is the records as arguments, unless they are the task's items."""
        kernel, plan = self._kernel, self._plan
        own, rows, columns = Span(kernel.begin, kernel.end), Span(0, self._rows), Span(0, plan.columns)
        if every is None:
            self._compute(Region(rows, columns, own))
            return replace(kernel.finish("dense", len(plan.kinds)), begin=records.start, end=records.stop)
        if plan.split is Split.ROWS:
            self._compute(Region(own, columns, every))
            return kernel.finish("dense", self._rows)
        self._compute(Region(rows, own, every))
        return kernel.finish("dense", plan.columns)

    def _compute(self, region: Region) -> None:
        code = self._code
        if not self._plan.has_pixels_outside:
            with code.loop(*region.records) as record, code.loop(*region.rows) as row:
                self._columns(record.index, row.index, region.columns)
            return
        with code.loop(*region.rows) as row:
            if is_fixed(self._plan.width) and self._plan.width <= _LONGEST_UNCUT_ROW:
                self._all_channels(region, row.index, region.columns)
                return
            length = ceil_divide(_SEGMENT_PIXELS, self._plan.tile.pixels)
            with code.chunks(*region.columns, length) as segment:
                self._all_channels(region, row.index, Span(*segment))

    def _all_channels(self, region: Region, row: Index, columns: Span) -> None:
        with self._code.loop(*region.records) as record:
            self._columns(record.index, row, columns)

    def _columns(self, record: Index, row: Index, columns: Span) -> None:
        code, plan = self._code, self._plan
        image, y = code.split(row, plan.height, self._convolution.batch)
        for x, pixels in cover(code, plan.width, plan.tile.pixels, ceil_divide(plan.tile.pixels, 2), columns):
            self._tile(record, row, Corner(image, y, x, self._loop.first_plane(record)), pixels)

    def _tile(self, record: Index, row: Index, corner: Corner, pixels: int) -> None:
        code, plan, visit = self._code, self._plan, None
        if self._prefetches:
            column, _ = code.split(corner.x, plan.tile.pixels, plan.columns)
            visit = code.linear(column, (row, plan.columns)), typical(self._rows * plan.columns)
        sums = self._loop.sums(record, corner, Tile(pixels, self._kind.planes), visit)
        self._finisher.finish_row(corner, self._in_memory_order(sums, pixels), pixels)

    @property
    def _prefetches(self) -> bool:
        plan, packed = self._plan, self._plan.rounds.packed
        is_large = packed is not None and packed.contents.nbytes > _PREFETCHED_BYTES
        has_time = not plan.has_pixels_outside and typical(self._rows * plan.columns) > 1
        return is_large and has_time and self._convolution.target.prefetches_weights

    def _in_memory_order(self, sums: list[Value], pixels: int) -> list[list[Sum]]:
        planes, convolution = self._kind.planes, self._convolution
        weight_format = self._plan.rounds.weight_format
        channels = convolution.channels_in(weight_format.planes)
        if convolution.target.is_thin(channels):
            each = weight_format.microkernel.pixels_per_vector
            return [gather_pixels(self._code, sums, each, pixels, channels)]
        places = itertools.product(range(pixels), range(planes))
        cells = [Sum(value, 0, x, plane) for value, (x, plane) in zip(sums, places, strict=True)]
        if convolution.memory.is_blocked(convolution.contract.output) and pixels > 2:
            return [cells[plane::planes] for plane in range(planes)]
        return [cells]
