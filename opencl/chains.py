"""Joins consecutive steps into as few launches as pay.

Work-groups cannot wait for each other, but a barrier orders the work-items of one. So steps can share a
launch if each row of a result needs only the same row of the results before it: a depthwise convolution
and the 1x1 convolutions after it, or the parts of a softmax. Steps that are independent always can. So can
any steps at all, and loops, if they are small enough for a single work-group.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from litekiln.kernels.passes.plan import Plan
from litekiln.opencl.schedule import Schedule, Scheduler, StageLoop, Statement, stages_of
from litekiln.opencl.stage import Stage

MOST_STAGES = 16  # bounds a kernel's size and its registers; a loop may be longer


@dataclass(frozen=True, eq=False)
class Chain:
    """What one launch runs."""

    statements: tuple[Statement, ...]
    row_counts: set[int] | None  # the ways to cut it that keep each dependence within a row; None for any
    schedule: Schedule

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage, _ in stages_of(self.statements)]


def finest_rows(statements: Sequence[Statement], row_counts: set[int] | None) -> int:
    """The most rows into which a chain with these `row_counts` may be cut."""
    if row_counts:
        return max(row_counts)
    return max(max(stage.row_counts) for stage, _ in stages_of(statements))


class Chainer:
    """Adds each statement to the chain before it, if the cost model says that this beats a new launch."""

    def __init__(self, plan: Plan, scheduler: Scheduler, launch_cycles: float) -> None:
        self._plan = plan
        self._scheduler = scheduler
        self._launch_cycles = launch_cycles

    def launches(self, statements: Sequence[Statement]) -> list[Chain]:
        """The chains, in the order in which they run. A loop too big for one launch repeats its own."""
        chains: list[Chain] = []
        can_extend = False  # the last chain, which must not be one that a loop repeats
        for statement in statements:
            alone = self._chain((statement,), {1} if isinstance(statement, StageLoop) else None)
            if isinstance(statement, StageLoop):
                body = self.launches(statement.body)
                if self._cycles(body) * statement.count < self._cycles([alone]):
                    chains += body * statement.count
                    can_extend = False
                    continue
            joined = self._joined(chains[-1], statement) if can_extend else None
            if joined and self._cycles([joined]) <= self._cycles([chains[-1], alone]):
                chains[-1] = joined
            else:
                chains.append(alone)
            can_extend = True
        return chains

    def _cycles(self, chains: Sequence[Chain]) -> float:
        return sum(chain.schedule.cycles + self._launch_cycles for chain in chains)

    def _chain(self, statements: tuple[Statement, ...], row_counts: set[int] | None) -> Chain:
        schedule = self._scheduler.schedule(statements, finest_rows(statements, row_counts))
        return Chain(statements, row_counts, schedule)

    def _joined(self, chain: Chain, statement: Statement) -> Chain | None:
        """`chain` with `statement` at its end, or None if it is full."""
        if len(chain.stages) >= MOST_STAGES:
            return None
        limits = [{1}] if isinstance(statement, StageLoop) else list(self._limits(chain, statement))
        if chain.row_counts:
            limits.append(chain.row_counts)
        return self._chain((*chain.statements, statement), set.intersection(*limits) if limits else None)

    def _limits(self, chain: Chain, stage: Stage) -> Iterator[set[int]]:
        """For each dependence of `stage` on `chain`, the row counts that keep it within a row."""
        home = self._plan.home
        output = home(stage.step.output)
        for earlier in chain.stages:
            overwrites = output in map(home, earlier.step.reads + earlier.step.writes)
            if overwrites:
                yield {1}
            for buffer in stage.step.reads:
                if home(buffer) is home(earlier.step.output):
                    shared = earlier.row_counts & stage.row_counts
                    yield {rows for rows in shared if rows == 1 or stage.reads_own_rows(buffer, rows)}
