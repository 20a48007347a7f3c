"""The cost model, which picks each launch's grid and its stages' tilings.

A lone stage is spread over as many work-groups as it has tasks for. In a chain of stages, each work-group
owns a *slab* of every stage's units, and takes it through them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from litekiln.graph.integers import ceil_divide, round_up
from litekiln.opencl import costs
from litekiln.opencl.device import Device
from litekiln.opencl.stage import FOLD_RADIX, VECTOR_HEIGHT, Stage, Tiling, batch_count, task_count

SMALL_GROUP = 64  # work-items: one wavefront on AMD, two warps on NVIDIA


@dataclass(frozen=True)
class StageLoop:
    """Stages that run `count` times over. The last of them advances the counter."""

    count: int
    body: tuple[Stage | StageLoop, ...]


Statement = Stage | StageLoop


def stages_of(statements: Iterable[Statement], repeats: int = 1) -> Iterator[tuple[Stage, int]]:
    """Each stage of `statements`, and how many times it runs."""
    for statement in statements:
        if isinstance(statement, StageLoop):
            yield from stages_of(statement.body, repeats * statement.count)
        else:
            yield statement, repeats


@dataclass(frozen=True)
class Schedule:
    """How one launch runs, and the cycles that the cost model expects it to take."""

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
    """The local memory through which the parts of split tasks combine their totals."""
    return tiling.totals * stage.accumulator.size * group_size if tiling.split > 1 else 0


class _Choice(NamedTuple):
    tiling: Tiling
    cycles: float


class Scheduler:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._choices: dict[tuple[Stage, int, int], _Choice] = {}

    def schedule(self, statements: Sequence[Statement], rows: int) -> Schedule:
        """The quickest way to run `statements` as one launch, given that they may be cut into `rows` rows."""
        if len(statements) == 1 and isinstance(statements[0], Stage):
            sizes = {self.device.group_size, min(self.device.group_size, SMALL_GROUP)}
            options = [self._spread(statements[0], size) for size in sorted(sizes, reverse=True)]
        else:
            rows_per_group = {min(2**power, rows) for power in range(rows.bit_length() + 1)}
            options = [self._in_slabs(statements, rows, count) for count in sorted(rows_per_group)]
        return min(options, key=lambda option: option.cycles)

    def _spread(self, stage: Stage, group_size: int) -> Schedule:
        def groups(tiling: Tiling) -> int:
            return batch_count(tiling, stage.units, group_size)

        def cycles(tiling: Tiling) -> float:
            items = min(task_count(tiling, stage.units) * tiling.split, group_size)
            return self._cycles(tiling, groups(tiling), group_size, items)

        tiling = min(self._allowed(stage, stage.units, group_size), key=cycles)
        return Schedule(cycles(tiling), groups(tiling), group_size, {stage: tiling}, slabs=None)

    def _in_slabs(self, statements: Sequence[Statement], rows: int, rows_per_group: int) -> Schedule:
        groups = ceil_divide(rows, rows_per_group)
        cycles = 0.0
        tilings, slabs = {}, {}
        for stage, repeats in stages_of(statements):
            if rows in stage.row_counts:
                slabs[stage] = stage.units // rows * rows_per_group
            else:  # no other stage of the launch reads it, so any even cut will do
                slabs[stage] = _even_slab(stage.units, groups)
            choice = self._best_in_slab(stage, slabs[stage], groups)
            tilings[stage] = choice.tiling
            cycles += choice.cycles * repeats
        return Schedule(cycles, groups, self.device.group_size, tilings, slabs, rows)

    def _best_in_slab(self, stage: Stage, slab: int, groups: int) -> _Choice:
        group_size = self.device.group_size

        def cycles(tiling: Tiling) -> float:
            return self._cycles(tiling, groups, group_size, task_count(tiling, slab) * tiling.split)

        if (stage, slab, groups) not in self._choices:
            tiling = min(self._allowed(stage, slab, group_size), key=cycles)
            self._choices[stage, slab, groups] = _Choice(tiling, cycles(tiling))
        return self._choices[stage, slab, groups]

    def _allowed(self, stage: Stage, slab: int, group_size: int) -> Iterator[Tiling]:
        """The stage's tilings that fit the registers, the slab, the work-group and local memory."""
        device = self.device
        return (
            tiling
            for tiling in stage.tilings
            if tiling.height * tiling.width <= device.architecture.largest_tile
            and (slab % tiling.height == 0 or slab >= stage.units)
            and tiling.split <= group_size
            and _scratch_bytes(stage, tiling, group_size) <= device.local_bytes // costs.RESIDENT_GROUPS
        )

    def _cycles(self, tiling: Tiling, groups: int, group_size: int, items: int) -> float:
        """The time of `groups` work-groups that each have `items` work-items' worth to do.

        A core is held up by its issue rate when it is full, and by latency when it is not. The hypotenuse
        of the two is a smooth maximum.
        """
        core = self.device.architecture
        groups_per_core = ceil_divide(groups, self.device.cores)
        rounds = math.ceil(math.log(tiling.split, FOLD_RADIX))  # of combining a split task's totals
        combined_totals = rounds * tiling.totals * min(tiling.split, FOLD_RADIX)
        instructions = tiling.cost + costs.COMBINE * combined_totals
        issue_cycles = groups_per_core * items * instructions / core.lanes

        latency = costs.BATCH_CYCLES + costs.INSTRUCTION_CYCLES * instructions
        latency += costs.WAIT_CYCLES * tiling.waits
        latency += costs.BARRIER_CYCLES * rounds
        waves = ceil_divide(groups_per_core * group_size, max(core.resident_items, group_size))
        batches = ceil_divide(items, group_size)
        return math.hypot(issue_cycles, waves * batches * latency)


def _even_slab(units: int, groups: int) -> int:
    """The units of each work-group in an even cut, as whole vectors where a group gets several."""
    return round_up(ceil_divide(units, groups), VECTOR_HEIGHT) if units > groups else 1
