"""The cost model, which picks each launch's grid and its stages' tilings.

A lone stage is spread over as many work-groups as it has tasks for. In a chain of stages, each work-group
owns a *slab* of every stage's units, and takes it through them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from litekiln.opencl.device import Device
from litekiln.opencl.stage import FOLD_RADIX, Stage, Tiling, batch_count, task_count

# What one work-item takes, in cycles, when nothing else hides its latency.
INSTRUCTION_CYCLES = 2
WAIT_CYCLES = 120  # for a load in a loop, which unrolling partly overlaps
BATCH_CYCLES = 500  # for the first load, and the store
BARRIER_CYCLES = 60


@dataclass(frozen=True)
class Loop:
    """Stages that run `count` times over. The last of them advances the counter."""

    count: int
    body: tuple[Stage | Loop, ...]


Node = Stage | Loop


def stages_of(nodes: Iterable[Node], repeats: int = 1) -> Iterator[tuple[Stage, int]]:
    """Each stage, and how many times it runs."""
    for node in nodes:
        if isinstance(node, Loop):
            yield from stages_of(node.body, repeats * node.count)
        else:
            yield node, repeats


@dataclass(frozen=True)
class Schedule:
    cycles: float
    groups: int
    group_size: int
    tilings: dict[Stage, Tiling]
    slabs: dict[Stage, int] | None  # units of a work-group; None if the stage is spread
    rows: int = 1  # stages that have this many are cut at the same rows

    @property
    def scratch_bytes(self) -> int:
        return max(_scratch_bytes(stage, tiling, self.group_size) for stage, tiling in self.tilings.items())


def _scratch_bytes(stage: Stage, tiling: Tiling, group_size: int) -> int:
    return tiling.totals * stage.accumulator.size * group_size if tiling.split > 1 else 0


class Scheduler:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._best: dict[tuple[Stage, int, int], tuple[float, Tiling]] = {}

    def schedule(self, nodes: Sequence[Node], rows: int) -> Schedule:
        """The quickest way to run `nodes` as one launch, given that they may be cut between `rows` rows."""
        if len(nodes) == 1 and isinstance(nodes[0], Stage):
            sizes = {self.device.group_size, min(self.device.group_size, 64)}
            options = [self._spread(nodes[0], size) for size in sorted(sizes, reverse=True)]
        else:
            shares = {min(1 << power, rows) for power in range(rows.bit_length() + 1)}
            options = [self._in_slabs(nodes, rows, share) for share in sorted(shares)]
        return min(options, key=lambda option: option.cycles)

    def _spread(self, stage: Stage, size: int) -> Schedule:
        def cycles(tiling: Tiling) -> float:
            items = min(task_count(tiling, stage.units) * tiling.split, size)
            return self._cycles(tiling, batch_count(tiling, stage.units, size), size, items)

        tiling = min(self._allowed(stage, stage.units, size), key=cycles)
        return Schedule(cycles(tiling), batch_count(tiling, stage.units, size), size, {stage: tiling}, None)

    def _in_slabs(self, nodes: Sequence[Node], rows: int, share: int) -> Schedule:
        groups, cycles, tilings, slabs = -(-rows // share), 0.0, {}, {}
        for stage, repeats in stages_of(nodes):
            if rows in stage.row_counts:
                slabs[stage] = stage.units // rows * share
            else:  # no other stage of the launch reads it, so any even cut will do
                slabs[stage] = -(-stage.units // (4 * groups)) * 4 if stage.units > groups else 1
            once, tilings[stage] = self._best_in_slab(stage, slabs[stage], groups)
            cycles += once * repeats
        return Schedule(cycles, groups, self.device.group_size, tilings, slabs, rows)

    def _best_in_slab(self, stage: Stage, slab: int, groups: int) -> tuple[float, Tiling]:
        size = self.device.group_size

        def cycles(tiling: Tiling) -> float:
            return self._cycles(tiling, groups, size, task_count(tiling, slab) * tiling.split)

        if (stage, slab, groups) not in self._best:
            tiling = min(self._allowed(stage, slab, size), key=cycles)
            self._best[stage, slab, groups] = cycles(tiling), tiling
        return self._best[stage, slab, groups]

    def _allowed(self, stage: Stage, slab: int, size: int) -> Iterator[Tiling]:
        device = self.device
        return (
            tiling
            for tiling in stage.tilings
            if tiling.height * tiling.width <= device.architecture.largest_tile
            and (slab % tiling.height == 0 or slab >= stage.units)
            and tiling.split <= size
            and _scratch_bytes(stage, tiling, size) <= device.local_bytes // 2
        )

    def _cycles(self, tiling: Tiling, groups: int, size: int, items: int) -> float:
        """For `groups` work-groups that each have `items` work-items' worth to do.

        A core is held up by its issue rate when it is full, and by latency when it is not.
        """
        core, each_core = self.device.architecture, -(-groups // self.device.cores)
        rounds = math.ceil(math.log(tiling.split, FOLD_RADIX))
        cost = tiling.cost + rounds * tiling.totals * 2 * min(tiling.split, FOLD_RADIX)
        latency = BATCH_CYCLES + INSTRUCTION_CYCLES * cost + WAIT_CYCLES * tiling.waits
        latency += BARRIER_CYCLES * rounds
        waves = -(-each_core * size // max(core.resident_items, size)) * -(-items // size)
        return math.hypot(each_core * items * cost / core.lanes, waves * latency)
