"""Builds the schedule tree from a plan's flat list of steps."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from litekiln.kernels.cpu.planning.bands import find_chains, make_band_loop
from litekiln.kernels.cpu.planning.image_loops import find_image_loops, make_image_loop
from litekiln.kernels.cpu.planning.memory import Memory, Scope
from litekiln.kernels.cpu.planning.methods import choose_method
from litekiln.kernels.cpu.planning.schedule import Allocate, For, ForImages, If, Node, Run, While, runs_in
from litekiln.kernels.cpu.planning.thread_counts import Sharer
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.costs import describe
from litekiln.kernels.ir.primitives import Contract, Map, Primitive, Producer, Reduce
from litekiln.kernels.passes.loops import Loop, Statement, Tested, nest_loops
from litekiln.kernels.passes.plan import Plan


def make_schedule(plan: Plan, memory: Memory, target: Target) -> Allocate:
    """It moves the buffers of its loops in `memory`."""
    body = list(_Scheduler(plan, memory, target).nodes(nest_loops(plan.steps)))
    used = (buffer for node in body for run in runs_in(node) for buffer in _buffers(run.step))
    locations = [memory.location(buffer) for buffer in used if memory.is_in_arena(buffer)]
    owners = dict.fromkeys(location.owner for location in locations if location.scope is Scope.PROGRAM)
    return Allocate(Scope.PROGRAM, list(owners), body)


def _buffers(step: Primitive) -> list[Buffer]:
    return list(dict.fromkeys(step.reads + step.writes))


class _Scheduler:
    def __init__(self, plan: Plan, memory: Memory, target: Target) -> None:
        self._plan, self._memory, self._target = plan, memory, target
        self._sharer = Sharer(memory, target)
        self._writer_counts = Counter(plan.home(buffer) for step in plan.steps for buffer in step.writes)
        self._use_counts = self._count_uses(plan.steps)

    def _count_uses(self, steps: Iterable[Primitive]) -> Counter[Buffer]:
        """Of each owner. A step counts once for each name by which it uses the owner's memory."""
        return Counter(self._memory.location(buffer).owner for step in steps for buffer in _buffers(step))

    def nodes(self, statements: Sequence[Statement]) -> Iterator[Node]:
        for is_free, group in itertools.groupby(statements, self._is_free):
            if is_free:
                yield from self._by_images([step for step in group if isinstance(step, Producer)])
            else:
                yield from map(self._as_it_stands, group)

    def _is_free(self, step: Statement) -> bool:
        """Whether it may be cut into regions that run between other steps': it overwrites nothing."""
        if not isinstance(step, Map | Reduce | Contract) or step.output in self._plan.views:
            return False
        return self._writer_counts[step.output] == 1

    def _as_it_stands(self, step: Statement) -> Node:
        if isinstance(step, Loop):
            return For(step.counter, step.count, list(self.nodes(step.body)))
        if isinstance(step, Tested):
            return (While if step.repeats else If)(step.flag, list(self.nodes(step.body)))
        return self._sharer.shared(self._run(step, step))

    def _run(self, step: Primitive, whole: Primitive) -> Run:
        """`whole` is the step for all of the batch."""
        return Run(step, choose_method(step, self._target), describe(whole))

    def _by_images(self, steps: Sequence[Producer]) -> Iterator[Node]:
        done = 0
        for positions in find_image_loops(steps, self._memory, self._target):
            yield from self._by_bands([self._run(step, step) for step in steps[done : positions.start]])
            yield self._image_loop(steps[positions.start : positions.stop])
            done = positions.stop
        yield from self._by_bands([self._run(step, step) for step in steps[done:]])

    def _image_loop(self, steps: Sequence[Producer]) -> Node:
        used_outside = self._use_counts - self._count_uses(steps)
        loop = make_image_loop(steps, used_outside, self._memory, self._target)
        uses = self._count_uses(loop.steps)
        self._use_counts.update({owner: uses[owner] for owner in loop.buffers})
        body = list(self._by_bands(list(map(self._run, loop.steps, steps))))
        buffers = [owner for owner in loop.buffers if self._memory.location(owner).scope is Scope.IMAGE]
        return self._sharer.shared(Allocate(Scope.IMAGE, buffers, [ForImages(loop.count, body)]))

    def _by_bands(self, runs: Sequence[Run]) -> Iterator[Node]:
        done = 0
        for chain in find_chains(runs, self._use_counts, self._memory, self._target):
            yield from map(self._sharer.shared, runs[done : chain.positions.start])
            loop, buffers = make_band_loop(chain, self._memory)
            yield self._sharer.shared(Allocate(Scope.BAND, buffers, [loop]))
            done = chain.positions.stop
        yield from map(self._sharer.shared, runs[done:])
