"""Chooses what one round of a dense tile's loop does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.choose_tile import Tile, registers_for
from litekiln.kernels.cpu.contraction.convolution import Convolution
from litekiln.kernels.cpu.contraction.few_channels import SpreadStep, choose_spread
from litekiln.kernels.cpu.contraction.packing import Units, find_units
from litekiln.kernels.cpu.targets.microkernels import HalfStep, MatrixStep, TileStep, WordStep

_FEW_PIXELS = 2  # up to which a layer waits for its weights, and not for its multiplies


class StepPlan(NamedTuple):
    kind: type[TileStep]
    groups: list[Units]  # of each group of channels
    pattern: tuple[int, ...]  # where the units of a step are, in elements
    ways: int = 1

    def arranged(self, weights: Array) -> Array:
        return self.kind.arranged(weights, self.ways)


def plan_steps(convolution: Convolution, planes: range, tile: Tile, units: Units) -> StepPlan:
    """A step has several units, where one is too little work."""
    contract, target, dot = convolution.contract, convolution.target, convolution.dot
    if spread := choose_spread(convolution, units, convolution.channels_in(planes)):
        ways, span = spread
        return StepPlan(SpreadStep, [units], tuple(range(0, span * dot.depth, dot.depth)), ways)
    by_pixel = [units, *(find_units(convolution, group) for group in range(1, contract.groups))]
    for span, columns_last in _spans(convolution, tile):
        if registers_for(convolution, tile, span if columns_last else 1) <= target.registers:
            groups = (
                [find_units(convolution, group, True) for group in range(contract.groups)]
                if columns_last
                else by_pixel
            )
            patterns = {own.pattern(span) for own in groups}
            if len(patterns) == 1 and (pattern := patterns.pop()):
                return StepPlan(_kind(convolution, tile, span), groups, pattern)
    return StepPlan(_kind(convolution, tile, 1), by_pixel, (0,))


def _spans(convolution: Convolution, tile: Tile) -> list[tuple[int, bool]]:
    """(units in a step, whether they are the taps of a kernel row), best first."""
    target, dot, columns = convolution.target, convolution.dot, convolution.contract.taps[1]
    if target.is_neon:
        spans = (2, 3) if dot.adds_in_words else (4, 2, 3) if target.multiplies_matrices else (4, 3, 2)
        return [(span, False) for span in spans]
    shares_inputs = tile.planes == 1 and columns > 1 and convolution.source.block % dot.depth == 0
    is_small = tile.pixels * tile.planes <= 12 and registers_for(convolution, tile) < target.registers
    return [(columns, True)] * shares_inputs + [(span, False) for span in (4, 3, 2)] * is_small


def _kind(convolution: Convolution, tile: Tile, span: int) -> type[TileStep]:
    if convolution.has_matrices and tile.pixels > 1 and span % 2 == 0:
        return MatrixStep
    if convolution.dot.adds_in_words:
        return WordStep
    return HalfStep if _gains_by_halves(convolution) else TileStep


def _gains_by_halves(convolution: Convolution) -> bool:
    """Weights that the model stored as float16 lose nothing by staying so."""
    weights, pixels = convolution.weights, convolution.batch * convolution.height * convolution.width
    if weights is None or weights.dtype.kind != "f" or pixels > _FEW_PIXELS:
        return False
    with np.errstate(over="ignore"):
        samples = (weights[:1], weights)  # the first nearly always settles it
        return convolution.target.converts_halves and all(
            (part.astype(np.float16) == part).all() for part in samples
        )
