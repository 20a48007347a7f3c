"""Chooses a dense convolution's register tile, by a model of the cycles that each would take."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from litekiln.graph.integers import pieces, round_up
from litekiln.kernels.cpu.targets.microkernels import Microkernel, Tile

_MOST_PLANES = 12
_MOST_PIXELS = 24
_MOST_FREE_PIXELS = 8
TYPICAL_WIDTH = 120  # pixels; nearly every tile divides it
# Estimates for finishing a tile. They were chosen on a Zen 5.
_CYCLES_PER_SUM = 0.5
_CYCLES_PER_STORE = 0.7
_CYCLES_PER_TILE = 12
# These two only settle near ties.
_CODE_PENALTY = 0.0006  # for each sum in the code, which costs compile time and instruction cache
_RAGGED_PENALTY = 1.05  # for a thin tile whose pixels do not fill its vectors


@dataclass(frozen=True)
class RowOfTiles:
    """The work that a tile is chosen for."""

    microkernel: Microkernel
    planes: int
    unit_count: int
    width: int
    pixel_bytes: int  # between the inputs of neighbouring outputs
    pixels_per_store: int = 1  # narrow pixels are packed together, whether they all exist or not
    pixels_per_vector: int = 1
    is_free: bool = False  # the width arrives at run time, and may be small


def choose_panel(microkernel: Microkernel, planes: int, unit_count: int) -> int:
    """How many planes of weights lie together: those of the best tile for a typical image."""
    size, lanes = microkernel.dot.inputs.size, microkernel.target.lanes
    row = RowOfTiles(microkernel, planes, unit_count, TYPICAL_WIDTH, lanes * size, 4 // size)
    return choose_tile(row, panel=1).planes


@lru_cache(maxsize=256)
def choose_tile(row: RowOfTiles, panel: int) -> Tile:
    """A tile has whole panels."""
    most = min(row.planes, _MOST_PLANES)
    return min(_fitting(row, range(panel, most + 1, panel)), key=lambda tile: _row_cost(row, tile))


def _fitting(row: RowOfTiles, plane_counts: Iterable[int]) -> list[Tile]:
    tiles = [
        Tile(pixels, planes)
        for planes in plane_counts
        for pixels in range(1, min(row.width, _MOST_FREE_PIXELS if row.is_free else _MOST_PIXELS) + 1)
    ]
    registers = row.microkernel.target.registers
    return [tile for tile in tiles if row.microkernel.registers(tile, row.pixel_bytes) <= registers]


def _row_cost(row: RowOfTiles, tile: Tile) -> float:
    cycles, sums_in_code = 0.0, 0
    shapes = itertools.product(pieces(row.width, tile.pixels), pieces(row.planes, tile.planes))
    for (pixels, across), (planes, deep) in shapes:
        cycles += across * deep * _tile_cycles(row, Tile(pixels, planes))
        sums_in_code += pixels * planes
    ragged = _RAGGED_PENALTY if tile.pixels % row.pixels_per_vector else 1
    return cycles * (1 + _CODE_PENALTY * sums_in_code) * ragged


def _tile_cycles(row: RowOfTiles, tile: Tile) -> float:
    stores = tile.planes * round_up(tile.pixels, row.pixels_per_store)
    finishing = _CYCLES_PER_SUM * tile.sum_count + _CYCLES_PER_STORE * stores + _CYCLES_PER_TILE
    return row.unit_count * row.microkernel.cycles(tile) + finishing
