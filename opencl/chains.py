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
from litekiln.opencl.schedule import Loop, Node, Schedule, Scheduler, stages_of
from litekiln.opencl.stage import Stage

MOST_STAGES = 16  # bounds a kernel's size and its registers; a loop may be longer


@dataclass(frozen=True, eq=False)
class Chain:
    """What one launch runs."""

    nodes: tuple[Node, ...]
    row_counts: set[int] | None  # the ways to cut it that keep each dependence within a row; None for any
    schedule: Schedule

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage, _ in stages_of(self.nodes)]


def finest_rows(nodes: Sequence[Node], row_counts: set[int] | None) -> int:
    return max(row_counts or (max(stage.row_counts) for stage, _ in stages_of(nodes)))


class Chainer:
    def __init__(self, plan: Plan, scheduler: Scheduler, launch_cycles: float) -> None:
        self._plan, self._scheduler, self._launch_cycles = plan, scheduler, launch_cycles

    def launches(self, nodes: Sequence[Node]) -> list[Chain]:
        """In the order in which they run. A loop that is too big for one launch repeats its chains."""
        chains: list[Chain] = []
        is_open = False
        for node in nodes:
            alone = self._chain((node,), {1} if isinstance(node, Loop) else None)
            if isinstance(node, Loop):
                body = self.launches(node.body)
                if self._cycles(body) * node.count < self._cycles([alone]):
                    chains += body * node.count
                    is_open = False
                    continue
            joined = self._joined(chains[-1], node) if is_open else None
            if joined and self._cycles([joined]) <= self._cycles([chains[-1], alone]):
                chains[-1] = joined
            else:
                chains.append(alone)
            is_open = True
        return chains

    def _cycles(self, chains: Sequence[Chain]) -> float:
        return sum(chain.schedule.cycles + self._launch_cycles for chain in chains)

    def _chain(self, nodes: tuple[Node, ...], row_counts: set[int] | None) -> Chain:
        return Chain(nodes, row_counts, self._scheduler.schedule(nodes, finest_rows(nodes, row_counts)))

    def _joined(self, chain: Chain, node: Node) -> Chain | None:
        if len(chain.stages) >= MOST_STAGES:
            return None
        limits = [{1}] if isinstance(node, Loop) else list(self._limits(chain, node))
        limits += [chain.row_counts] if chain.row_counts else []
        return self._chain((*chain.nodes, node), set.intersection(*limits) if limits else None)

    def _limits(self, chain: Chain, stage: Stage) -> Iterator[set[int]]:
        """For each dependence on the chain, the row counts that keep it within a row."""
        home, output = self._plan.home, self._plan.home(stage.step.output)
        for earlier in chain.stages:
            if output in map(home, earlier.step.reads + earlier.step.writes):
                yield {1}
            for buffer in stage.step.reads:
                if home(buffer) is home(earlier.step.output):
                    shared = earlier.row_counts & stage.row_counts
                    yield {rows for rows in shared if rows == 1 or stage.reads_own_rows(buffer, rows)}
