"""Cuts a filter into units: the runs of neighbouring inputs that one dot product takes.

No unit crosses a boundary that some layout of the input has, so the same units serve every layout.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.ir.primitives import Contract, Pair


class TapOrder(Enum):
    BY_PLANE = auto()  # each plane of input channels in turn: its rows, columns and channels
    COLUMNS_LAST = auto()  # the same, but each unit's columns come together
    CHANNELS_LAST = auto()  # the tensor's own order, in which a map packs run-time weights


@dataclass(frozen=True)
class Filter:
    """What a layer's units depend on."""

    taps: Pair
    dilation: Pair
    channels: int  # of the input, in each group
    groups: int

    @staticmethod
    def of(contract: Contract) -> Filter:
        channels = contract.input.shape[3] // contract.groups
        return Filter(contract.taps, contract.window.dilation, channels, contract.groups)


@dataclass(frozen=True, eq=False)
class Units:
    """The first three arrays say where each unit starts, from the corner of the window."""

    rows: Array
    columns: Array
    channels: Array
    taps: Array  # [units, depth]: columns of the weight matrix, or -1 for none
    spacing: Array  # each unit's place in a layout that leaves every gap that any layout may

    def __len__(self) -> int:
        return len(self.taps)

    def places(self, block: int) -> Array:
        """[units, 3]: how many elements, planes and rows on each starts, if a plane has `block` channels."""
        plane, lane = np.divmod(self.channels, block)
        return np.stack([self.columns * block + lane, plane, self.rows], axis=1)

    def pattern(self, span: int) -> tuple[int, ...] | None:
        """The spacing within every round of `span` units, if that is always the same."""
        if len(self) % span:
            return None
        rounds = self.spacing.reshape(-1, span)
        distances = rounds - rounds[:, :1]
        return tuple(distances[0].tolist()) if (distances == distances[0]).all() else None


@lru_cache(maxsize=64)
def find_units(filter_: Filter, lanes: int, depth: int, order: TapOrder, group: int = 0) -> Units:
    row, column, own_channel = np.indices((*filter_.taps, filter_.channels), np.int64).reshape(3, -1)
    row, column = row * filter_.dilation[0], column * filter_.dilation[1]
    channel, all_channels = own_channel + group * filter_.channels, filter_.channels * filter_.groups
    plane, lane = np.divmod(channel, lanes)
    # Thin images are always row-major, so there a unit may run on into the next pixel.
    pixel_pitch = all_channels if 2 * all_channels <= lanes else 4 * lanes
    row_pitch = 4 * (int(column[-1]) + 1) * pixel_pitch
    spacing = (plane * 4 * (int(row[-1]) + 1) + row) * row_pitch + column * pixel_pitch + lane
    if order is TapOrder.CHANNELS_LAST:
        sequence, starts_run = np.arange(len(channel)), own_channel == 0
    else:
        keys = (lane, column, lane // depth) if order is TapOrder.COLUMNS_LAST else (lane, column)
        sequence = np.lexsort((*keys, row, plane))
        starts_run = np.diff(spacing[sequence], prepend=-2) != 1
    positions = np.arange(len(sequence))
    slot = (positions - np.maximum.accumulate(positions * starts_run)) % depth
    firsts = sequence[slot == 0]
    taps = np.full((len(firsts), depth), -1)
    taps[np.cumsum(slot == 0) - 1, slot] = sequence
    return Units(row[firsts], column[firsts], channel[firsts], taps, spacing[firsts])
