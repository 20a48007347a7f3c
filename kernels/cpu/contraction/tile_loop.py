"""The loop that sums one register tile, around a microkernel.

Each round reads its offset into the input from a table. So one loop serves any window, stride, dilation
and layout, and skips the rounds whose integer weights are all zero.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from litekiln.graph.extents import is_fixed
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.convolution import Convolution, Corner
from litekiln.kernels.cpu.contraction.packing import Packed, pack
from litekiln.kernels.cpu.contraction.units import TapOrder
from litekiln.kernels.cpu.contraction.weight_format import WeightFormat
from litekiln.kernels.cpu.kernel import Kernel, PitchedTable
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.cpu.targets.microkernels import Round, Tile
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import I32, I64, VOID, Value, literal

# Skipping costs a further load in each round, which fewer idle rounds than this would not repay.
_FEWEST_IDLE_ROUNDS = 0.03
_PREFETCH_HINTS = (0, 2, 1)  # to read, into the second level, as data
_PREFETCHED_LINE = 64


class _Field(IntEnum):
    """Of a tile's record. The table is int32: the records, and then the lists of rounds."""

    FIRST_PLANE = 0
    FIRST_PANEL = 1
    ROUND_COUNT = 2
    ROUNDS = 3  # where its list is: each round's offset into the input and, if sparse, into the weights


@dataclass(frozen=True)
class RoundTable:
    """Everything about a layer's tiles that the input's shape and layout have a part in."""

    weight_format: WeightFormat
    packed: Packed | None  # None if the weights are packed at run time
    table: Buffer | PitchedTable
    units: tuple[int, ...]  # the distances within a round, in bytes of input
    is_sparse: bool

    @property
    def panel_bytes(self) -> int:
        if self.packed is not None:
            return self.packed.panel_bytes
        return self.weight_format.microkernel.round_bytes(self.weight_format.unit_count)


def plan_rounds(
    convolution: Convolution, weight_format: WeightFormat, tile: Tile, tiles: Sequence[range]
) -> RoundTable:
    """`tiles` are the planes of each record in turn."""
    microkernel = weight_format.microkernel
    span = microkernel.span_for(tile, weight_format.span, weight_format.order is TapOrder.COLUMNS_LAST)
    packed = None if convolution.weights is None else pack(convolution.weights, weight_format)
    offsets = [
        _unit_offsets(convolution, weight_format, packed, group) for group in range(convolution.groups)
    ]
    lives = [_live_rounds(weight_format, packed, planes, span) for planes in tiles]
    is_sparse = sum(map(len, lives)) < (1 - _FEWEST_IDLE_ROUNDS) * len(tiles) * len(offsets[0]) / span
    lists = []
    for planes, live in zip(tiles, lives, strict=True):
        group = (planes.start - weight_format.planes.start) // weight_format.planes_per_group
        inputs = offsets[group][::span]
        weights = _plain_entries(live * weight_format.panel * microkernel.round_bytes(span))
        lists.append(np.stack([inputs[live], weights], axis=1) if is_sparse else inputs[:, None])
    source, size = convolution.source, convolution.element_bytes
    pitches = [1, source.plane_pitch * size, source.row_pitch * size]
    units = tuple(
        sum(map(operator.mul, place, pitches)) for place in (offsets[0][:span] - offsets[0][0]).tolist()
    )
    template = _template(weight_format, tiles, lists)
    table = (
        Buffer.constant((template @ pitches).astype(np.int32))
        if is_fixed(*pitches)
        else PitchedTable(template, *pitches[1:])
    )
    return RoundTable(weight_format, packed, table, units, is_sparse)


def _unit_offsets(
    convolution: Convolution, weight_format: WeightFormat, packed: Packed | None, group: int
) -> Array:
    """[stored units, 3]: where the inputs of each are, in bytes, planes and rows."""
    block = int(convolution.source.block)  # a table is for one number of channels, so this leaves a guard
    places = weight_format.groups[group].places(block) * [convolution.element_bytes, 1, 1]
    rounds = np.resize(places, (weight_format.unit_count // weight_format.span, weight_format.span, 3))
    return (rounds if packed is None else rounds[packed.index.sources]).reshape(-1, 3)


def _plain_entries(numbers: Array) -> Array:
    """Entries that count no planes and no rows."""
    return np.outer(numbers, [1, 0, 0])


def _live_rounds(weight_format: WeightFormat, packed: Packed | None, planes: range, span: int) -> Array:
    if packed is None:
        return np.arange(weight_format.unit_count // span)
    panels = packed.index.is_live[weight_format.panel_of(planes[0]) : weight_format.panel_of(planes[-1]) + 1]
    is_live = panels.reshape(len(panels), -1, span).any((0, 2))
    return np.flatnonzero(is_live) if is_live.any() else np.arange(1)  # the loop runs at least once


def _template(weight_format: WeightFormat, tiles: Sequence[range], lists: list[Array]) -> Array:
    """Tiles share equal lists. The last record is there twice, so that each has one after it."""
    records = np.zeros((len(tiles) + 1, len(_Field)), np.int32)
    starts: dict[bytes, int] = {}
    end = records.size
    for record, planes, rounds in zip(records, tiles, lists, strict=False):
        contents = rounds.astype(np.int32).tobytes()
        if contents not in starts:
            starts[contents], end = end, end + rounds.size // 3
        record[_Field.FIRST_PLANE], record[_Field.ROUND_COUNT] = planes.start, len(rounds)
        record[_Field.FIRST_PANEL], record[_Field.ROUNDS] = (
            weight_format.panel_of(planes.start),
            starts[contents],
        )
    records[-1] = records[-2]
    entries = _plain_entries(records.ravel()).astype(np.int32).tobytes() + b"".join(starts)
    return np.frombuffer(entries, np.int32).reshape(-1, 3)


class TileLoop:
    """Make it before the kernel's loops. `start` is what each channel's sum starts from."""

    def __init__(self, convolution: Convolution, kernel: Kernel, rounds: RoundTable, start: Buffer) -> None:
        self._convolution, self._code, self._rounds = convolution, kernel.code, rounds
        self._microkernel, contract = rounds.weight_format.microkernel, convolution.contract
        self._input = kernel.pointer(kernel.memory.storage(contract.input))
        self._table, self._start = kernel.table(rounds.table), kernel.pointer(start)
        if rounds.packed is None:
            self._weights = kernel.pointer(kernel.memory.storage(contract.weights))
        else:
            self._weights = kernel.weights(rounds.packed.contents)
        self._panel_bytes = kernel.number(rounds.panel_bytes)  # so that layers of any depth share code

    def first_plane(self, record: Index) -> Value:
        return self._field(record, _Field.FIRST_PLANE)

    def _field(self, record: Index, field: _Field) -> Value:
        return self._entry(self._table, self._code.linear(field, (record, len(_Field))))

    def _entry(self, table: Value, position: Index) -> Value:
        return self._code.resize(self._code.load_fixed(I32, self._code.offset(table, position, 4)), I64)

    def sums(
        self, record: Index, corner: Corner, tile: Tile, visit: tuple[Index, int] | None = None
    ) -> list[Value]:
        """The sums of each pixel's planes in turn, still in their registers.

        With `visit`, which says that this is one of so many tiles that read the same weights in a row, they
        fetch the next record's weights between them.
        """
        code, rounds, microkernel = self._code, self._rounds, self._microkernel
        round_ = Round(
            tile,
            rounds.units,
            self._convolution.pixel_bytes,
            microkernel.vector_bytes,
            rounds.weight_format.panel,
            rounds.panel_bytes,
        )
        inputs, weights = self._inputs_at(corner), self._weights_at(record, corner.batch)
        listed = code.offset(self._table, self._field(record, _Field.ROUNDS), 4)
        ahead = None if visit is None else self._prefetched(record, tile, *visit)
        first_sums = microkernel.enter(code, tile, self._first_sums(corner, tile))
        with code.loop(0, self._field(record, _Field.ROUND_COUNT), first_sums) as loop:
            if ahead is not None:
                hints = (literal(I32, hint) for hint in _PREFETCH_HINTS)
                code.call("llvm.prefetch.p0", VOID, code.offset(ahead[0], loop.index, ahead[1]), *hints)
            input_offset, weight_offset = self._offsets(listed, loop.index)
            operands = code.offset(inputs, input_offset), code.offset(weights, weight_offset)
            microkernel.emit(code, round_, loop.carried, *operands)
        return microkernel.leave(code, tile, loop.carried)

    def _offsets(self, listed: Value, number: Index) -> tuple[Index, Index]:
        """A round's offsets into the input and into the weights."""
        if not self._rounds.is_sparse:
            return self._entry(listed, number), self._code.linear(0, (number, self._round_bytes))
        pair = self._code.offset(listed, number, 8)
        return self._entry(pair, 0), self._entry(pair, 1)

    @property
    def _round_bytes(self) -> int:
        """Of one panel's weights."""
        return self._rounds.weight_format.panel * self._microkernel.round_bytes(len(self._rounds.units))

    def _inputs_at(self, corner: Corner) -> Value:
        convolution, source = self._convolution, self._convolution.source
        stride = convolution.contract.window.stride
        element = self._code.linear(
            convolution.origin,
            (corner.batch, source.image_pitch),
            (corner.y, stride[0] * source.row_pitch),
            (corner.x, stride[1] * source.block),
        )
        return self._code.offset(self._input, element, convolution.element_bytes)

    def _weights_at(self, record: Index, image: Index) -> Value:
        per_image = (
            self._rounds.weight_format.panels_per_group if self._convolution.has_batched_weights else 0
        )
        panel = self._code.linear(self._field(record, _Field.FIRST_PANEL), (image, per_image))
        return self._code.offset(self._weights, self._code.binary("mul", self._panel_bytes, panel))

    def _first_sums(self, corner: Corner, tile: Tile) -> list[Value]:
        convolution, vector_bytes = self._convolution, self._convolution.target.vector_bytes
        kind = stored_type(convolution.epilogue.sums.dtype).vector(convolution.lanes)
        start = self._code.offset(self._start, corner.plane, vector_bytes)
        one_pixel = [self._code.load_fixed(kind, start, plane * vector_bytes) for plane in range(tile.planes)]
        return one_pixel * tile.pixels

    def _prefetched(self, record: Index, tile: Tile, visit: Index, visits: int) -> tuple[Value, int]:
        """Where this visit's share of the next record's weights starts, and the bytes for each round."""
        code = self._code
        following = self._weights_at(code.linear(1, (record, 1)), 0)
        panels = ceil_divide(tile.planes, self._rounds.weight_format.panel)
        pace = min(_PREFETCHED_LINE, ceil_divide(panels * self._round_bytes, visits))
        rounds_before = code.binary("mul", self._field(record, _Field.ROUND_COUNT), code.value(visit))
        return code.offset(following, rounds_before, pace), pace
