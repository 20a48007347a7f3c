"""Runs chains of layers in bands of rows, wherever that keeps their activations in the cache.

A chain's inner buffers hold only a band. The rows that the next band needs too are moved, not computed again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from litekiln.graph.extents import greatest, same, typical
from litekiln.graph.integers import ceil_divide, round_up
from litekiln.kernels.cpu.planning.cycles import activation_bytes, bytes_read, cycles, weight_bytes
from litekiln.kernels.cpu.planning.layout import Planes
from litekiln.kernels.cpu.planning.memory import Location, Memory, Scope
from litekiln.kernels.cpu.planning.schedule import ForBands, Pace, Run, Slide
from litekiln.kernels.cpu.targets.target import Caches, Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.passes.regions import RowWindow, rows_needed

_LONGEST_CHAIN = 16
_FEWEST_BANDS = 3
# Estimates in cycles, checked against the timings of vision models at several sizes on a Zen 3.
_FAR_CYCLES_PER_BYTE = 0.02  # what prefetching leaves unhidden, from the last level of cache
_MEMORY_CYCLES_PER_BYTE = 0.12
_SLIDE_CYCLES_PER_BYTE = 0.04
_WEIGHT_CYCLES_PER_BYTE = 0.04  # each band loads every weight into the first level again
_CYCLES_PER_CALL = 300
_EXPECTED_WARM_UPS = 2  # one for each thread after the first
_LEAST_GAIN = 0.02  # as a share of the chain's time; less is within the model's error


class _Stage(NamedTuple):
    """A step of a chain, whose items are for now single rows of the last step."""

    run: Run
    pace: Pace
    first_kept: int  # at item n, its readers still need the rows from rate * n + this

    @property
    def output(self) -> Buffer:
        return self.run.step.writes[0]

    @property
    def height(self) -> int:
        return max(typical(self.output.shape[1]), 1)

    @property
    def row_bytes(self) -> int:
        return typical(self.output.byte_count) // self.height

    @property
    def kept_rows(self) -> int:
        return self.pace.lead - self.first_kept


@dataclass(frozen=True)
class Chain:
    positions: range
    stages: list[_Stage]
    item_rows: int  # of the last step; every step's share of an item is then whole tiles
    band: int


def find_chains(
    runs: Sequence[Run], use_counts: Mapping[Buffer, int], memory: Memory, target: Target
) -> list[Chain]:
    """The chains among these consecutive steps that save the most time, in order.

    `use_counts` says how many steps of the whole program read or write each owner.
    """
    finder = _ChainFinder(runs, use_counts, memory, target)
    best: list[tuple[float, list[Chain]]] = [(0.0, [])]  # of the first so many steps
    for last in range(len(runs)):
        options = [best[-1]]
        for gain, chain in finder.chains_ending_at(last):
            before, chains = best[chain.positions.start]
            options.append((before + gain, [*chains, chain]))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


class _ChainFinder:
    def __init__(
        self, runs: Sequence[Run], use_counts: Mapping[Buffer, int], memory: Memory, target: Target
    ) -> None:
        self._runs, self._use_counts, self._memory, self._target = runs, use_counts, memory, target
        self._cycles: dict[Run, float] = {}
        self._windows: dict[tuple[Run, Buffer], RowWindow | None] = {}

    def chains_ending_at(self, last: int) -> Iterator[tuple[float, Chain]]:
        """Each with the cycles that it would save."""
        nearby = self._runs[max(last + 1 - _LONGEST_CHAIN, 0) : last + 1]
        is_large = any(activation_bytes(run.step) > self._target.caches.near_bytes for run in nearby)
        if not is_large or not _is_one_image(self._runs[last].step.writes[0]):
            return
        stages = [_Stage(self._runs[last], Pace(1), 0)]
        for run in reversed(nearby[:-1]):
            stage = self._stage_before(run, stages)
            if stage is None:
                return
            stages = [stage, *stages]
            yield from self._best_band(range(last + 1 - len(stages), last + 1), stages)

    def _stage_before(self, run: Run, later: list[_Stage]) -> _Stage | None:
        """None unless those stages are the only readers of its output, and read it at one rate."""
        output = run.step.writes[0]
        readers = [stage for stage in later if output in stage.run.step.reads]
        is_alone = self._memory.location(output).owner is output and self._memory.is_in_arena(output)
        if not (is_alone and _is_one_image(output) and self._use_counts[output] == len(readers) + 1):
            return None
        needs = []
        for reader in readers:
            if (window := self._window(reader.run, output)) is None:
                return None
            needs.append(_pace_for(reader.pace, window))
        if len({pace.rate for pace, _ in needs}) != 1:
            return None
        lead = round_up(max(pace.lead for pace, _ in needs), run.method.rows)
        lag = min(pace.lag for pace, _ in needs) // run.method.rows * run.method.rows
        return _Stage(run, Pace(needs[0][0].rate, lead, lag), min(lead, *(first for _, first in needs)))

    def _window(self, reader: Run, image: Buffer) -> RowWindow | None:
        if (reader, image) not in self._windows:
            window = rows_needed(reader.step, image)
            if window is not None and reader.method.winograd:  # its last patches move back
                overlap = min(
                    greatest(-reader.step.writes[0].shape[1] % reader.method.rows), reader.method.rows - 1
                )
                window = window._replace(first=window.first - overlap)
            self._windows[reader, image] = window
        return self._windows[reader, image]

    def _best_band(self, positions: range, stages: list[_Stage]) -> Iterator[tuple[float, Chain]]:
        item_rows = math.lcm(
            *(stage.run.method.rows // math.gcd(stage.run.method.rows, stage.pace.rate) for stage in stages)
        )
        items = ceil_divide(stages[-1].height, item_rows)
        bands = [band for band in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if band * _FEWEST_BANDS <= items]
        chains = [Chain(positions, stages, item_rows, band) for band in bands]
        if chains:
            costs = self._costs(stages, [band * item_rows for band in bands])
            unbanded = sum(
                _traffic(activation_bytes(stage.run.step), self._target.caches) for stage in stages
            )
            gain = unbanded - min(costs) - _LEAST_GAIN * sum(self._work(stage.run) for stage in stages)
            if gain > 0:
                yield gain, chains[costs.index(min(costs))]

    def _work(self, run: Run) -> float:
        if run not in self._cycles:
            self._cycles[run] = cycles(run.step, self._target)
        return self._cycles[run]

    def _costs(self, stages: list[_Stage], band_heights: list[int]) -> list[float]:
        """For each height of a band, the cycles that a chain spends on moving data, calls and warming up."""
        caches, inner = self._target.caches, stages[:-1]
        weights = sum(weight_bytes(stage.run.step, self._target) for stage in stages)
        outer = _outer_bytes(stages)
        held_per_row = sum(stage.pace.rate * stage.row_bytes for stage in inner)
        kept = sum(stage.kept_rows * stage.row_bytes for stage in inner)
        passed = sum(activation_bytes(stage.run.step) for stage in stages) - outer
        warm_up = sum(
            self._work(stage.run) / stage.height * max(stage.pace.lead - stage.pace.lag, 0) for stage in inner
        )

        def cost(rows: int) -> float:
            bands = stages[-1].height / rows
            per_byte = _cycles_per_byte(rows * held_per_row + kept + weights + outer / bands, caches)
            slid = bands * kept
            return (
                _traffic(outer, caches)
                + (passed + slid + bands * weights) * per_byte
                + slid * _SLIDE_CYCLES_PER_BYTE
                + bands * (weights * _WEIGHT_CYCLES_PER_BYTE + len(stages) * _CYCLES_PER_CALL)
                + warm_up * _EXPECTED_WARM_UPS
            )

        return list(map(cost, band_heights))


def _is_one_image(buffer: Buffer) -> bool:
    return buffer.rank == 4 and same(buffer.shape[0], 1) and typical(buffer.shape[1]) > 1


def _pace_for(reader: Pace, window: RowWindow) -> tuple[Pace, int]:
    """What one reader needs of a producer: its pace, and the first row that must be kept."""
    lead = (reader.lead - 1) * window.stride + window.last + 1
    lag = reader.lag * window.stride + window.first
    return Pace(reader.rate * window.stride, lead, lag), reader.lead * window.stride + window.first


def _outer_bytes(stages: list[_Stage]) -> int:
    """What a chain reads from the steps before it, and writes for those after."""
    own = {stage.output for stage in stages}
    reads = {
        buffer: bytes_read(stage.run.step, buffer)
        for stage in stages
        for buffer in stage.run.step.reads
        if not buffer.is_constant and buffer not in own
    }
    return sum(reads.values()) + typical(stages[-1].output.byte_count)


def _cycles_per_byte(working_set: float, caches: Caches) -> float:
    """A cache starts to miss at half its size, and misses everything at twice its size."""

    def misses(cache_bytes: int) -> float:
        return min(max(math.log2(2 * working_set / cache_bytes) / 2, 0), 1)

    beyond_far = _MEMORY_CYCLES_PER_BYTE - _FAR_CYCLES_PER_BYTE
    return misses(caches.near_bytes) * _FAR_CYCLES_PER_BYTE + misses(caches.far_bytes) * beyond_far


def _traffic(byte_count: int, caches: Caches) -> float:
    return byte_count * _cycles_per_byte(byte_count, caches)


def make_band_loop(chain: Chain, memory: Memory) -> tuple[ForBands, list[Buffer]]:
    """The loop and its inner buffers, which from now on hold only a band."""
    stages = [
        stage._replace(pace=stage.pace._replace(rate=stage.pace.rate * chain.item_rows))
        for stage in chain.stages
    ]
    runs = [replace(stage.run, pace=stage.pace) for stage in stages]
    for stage in stages[:-1]:
        _hold_one_band(stage, chain.band, memory)
        if stage.kept_rows:
            reader = max(at for at, run in enumerate(runs) if stage.output in run.step.reads)
            slide = Slide(stage.output, stage.pace.rate, range(stage.first_kept, stage.pace.lead))
            runs[reader] = replace(runs[reader], slides=(*runs[reader].slides, slide))
    paces = [*(stage.pace for stage in stages), halo_pace(runs[-1], memory)]
    warm_up = max(ceil_divide(pace.lead - pace.lag, pace.rate) for pace in paces)
    count = ceil_divide(stages[-1].output.shape[1], chain.item_rows)
    return ForBands(count, chain.band, warm_up, runs), [stage.output for stage in stages[:-1]]


def _hold_one_band(stage: _Stage, band: int, memory: Memory) -> None:
    output, whole = stage.output, memory.image_layout(stage.output)
    layout = Planes.of(
        output.shape, output.dtype, whole.block, whole.halo, band * stage.pace.rate + stage.kept_rows
    )
    offset, band_step = -stage.first_kept * layout.row_pitch, -stage.pace.rate * layout.row_pitch
    memory.move(output, Location(output, layout, offset, Scope.BAND, band_step=band_step))


def halo_pace(run: Run, memory: Memory) -> Pace:
    """An inner buffer's halo keeps pace with its rows. The last step's must reach past both ends."""
    assert run.pace is not None
    output = run.step.writes[0]
    if memory.location(output).scope is Scope.BAND:
        return run.pace
    halo = memory.image_layout(output).halo
    return Pace(run.pace.rate, halo.bottom, -halo.top)
