"""Lays a dense convolution's weights out in the order in which a register tile reads them.

A *unit* is the `depth` neighbouring inputs that one dot product takes. A *step* is one round of the
tile's loop: a few units at fixed distances from an offset that the step reads from a table. So one
loop serves any window on any layout, and skips the steps whose weights are all zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.convolution import Convolution, split_weights
from litekiln.kernels.ir.buffer import Buffer

# A tile's record in the table: these int32 fields, then each step's offset into the input, in bytes.
STEP_COUNT, WEIGHTS_OFFSET, FIRST_PLANE, HEADER_FIELDS = range(4)


@dataclass(frozen=True)
class Units:
    offsets: Array  # [units]: elements from the window's origin
    taps: Array  # [units, depth]: columns of the weight matrix, or -1 for none

    def pattern(self, span: int) -> tuple[int, ...] | None:
        """The distances within every step of `span` units, if they are always the same."""
        if len(self.offsets) % span:
            return None
        steps = self.offsets.reshape(-1, span)
        distances = steps - steps[:, :1]
        return tuple(distances[0].tolist()) if (distances == distances[0]).all() else None


def find_units(convolution: Convolution, group: int = 0, columns_last: bool = False) -> Units:
    """`columns_last` puts a kernel row's taps in one step, where neighbouring outputs share their inputs."""
    contract, source, depth = convolution.contract, convolution.source, convolution.dot.depth
    channels = contract.input.shape[3] // contract.groups
    row, column, channel = np.indices((*contract.taps, channels)).reshape(3, -1)
    plane, lane = np.divmod(channel + group * channels, source.block)
    dilation = contract.window.dilation
    offsets = (
        plane * source.plane_pitch
        + row * dilation[0] * source.row_pitch
        + column * dilation[1] * source.block
        + lane
    )
    if convolution.weights is None:  # packed at run time, by pixel and then by channel
        order, is_first = np.arange(len(offsets)), channel % depth == 0
    else:
        keys = (lane, column, lane // depth, row, plane) if columns_last else (lane, column, row, plane)
        order = np.lexsort(keys)
        is_first = (np.diff(offsets[order], prepend=-2) != 1) | (
            np.diff((plane * contract.taps[0] + row)[order], prepend=-1) != 0
        )
    positions = np.arange(len(order))
    slot = (positions - np.maximum.accumulate(positions * is_first)) % depth
    taps = np.full((int((slot == 0).sum()), depth), -1)
    taps[np.cumsum(slot == 0) - 1, slot] = order
    return Units(offsets[order][slot == 0], taps)


@dataclass(frozen=True)
class Packed:
    table: Buffer  # a record for each tile, in the order given
    record_bytes: int
    weights: Buffer
    unit_bytes: int | None  # between a plane's units; None if that is a vector for each of the tile's planes
    plane_bytes: int
    batch_bytes: int = 0


def pack(
    convolution: Convolution,
    tiles: Sequence[range],
    units: Sequence[Units],
    span: int,
    arranged: Callable[[Array], Array],
) -> Packed:
    """`units` has an entry for each group."""
    vector_bytes = convolution.lanes * convolution.dot.depth * convolution.dot.weights.size
    if convolution.weights is None:
        plane_bytes, offsets = (
            len(units[0].offsets) * vector_bytes,
            units[0].offsets[::span] * convolution.element_bytes,
        )
        records = [[len(offsets), tile.start * plane_bytes, tile.start, *offsets] for tile in tiles]
        weights = convolution.contract.weights
        batch_bytes = plane_bytes * convolution.plane_count * (weights.shape[0] > 1)
        return Packed(
            *_table(records),
            convolution.workshop.memory.storage(weights),
            vector_bytes,
            plane_bytes,
            batch_bytes,
        )
    matrix = np.pad(
        split_weights(convolution.weights, convolution),
        [(0, 0), (0, -convolution.channels % convolution.lanes), (0, 1)],
    )
    records, blocks, position = [], [], 0
    for tile in tiles:
        own = units[tile.start * len(units) // convolution.plane_count]
        block, offsets = _pack_tile(
            matrix[:, tile.start * convolution.lanes : tile.stop * convolution.lanes], own, span
        )
        records.append([len(offsets), position, tile.start, *(offsets * convolution.element_bytes).tolist()])
        blocks.append(arranged(block).view(np.uint8).ravel())
        position += blocks[-1].nbytes
    return Packed(*_table(records), Buffer.constant(np.concatenate(blocks)), None, vector_bytes)


def _pack_tile(matrix: Array, units: Units, span: int) -> tuple[Array, Array]:
    """From [parts, channels, taps], whole units as [steps, span, channels], and each step's offset."""
    parts, channels, depth = *matrix.shape[:2], units.taps.shape[1]
    ordered = matrix.take(units.taps.ravel(), axis=2)
    as_units = ordered.view(f"u{ordered.itemsize * depth}")  # moving whole units is several times as fast
    steps = np.ascontiguousarray(as_units.swapaxes(1, 2)).reshape(-1, span, channels)
    offsets = np.tile(units.offsets[::span], parts)
    if matrix.dtype.kind == "f":  # zero times infinity is NaN, so no step is idle
        return steps, offsets
    is_needed = steps.any((1, 2)) | (np.arange(len(steps)) == 0)  # the loop runs at least once
    return steps[is_needed], offsets[is_needed]


def _table(records: list[list[int]]) -> tuple[Buffer, int]:
    table = np.zeros((len(records), max(map(len, records))), np.int32)
    for row, record in zip(table, records, strict=True):
        row[: len(record)] = record
    return Buffer.constant(table.ravel()), table[0].nbytes
