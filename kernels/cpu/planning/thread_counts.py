"""How many threads each piece of work is worth, and into how many regions they may cut it."""

from __future__ import annotations

import math

from litekiln.graph.extents import at_most, is_fixed, minimum, typical
from litekiln.kernels.cpu.planning.cycles import bytes_read, cycles
from litekiln.kernels.cpu.planning.memory import Memory
from litekiln.kernels.cpu.planning.schedule import Allocate, ForBands, ForImages, Node, Parallel, Run, runs_in
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Contract, Scatter

# Handing out less work than this costs more than it saves, where the cores share no cache.
_CYCLES_PER_THREAD = 10_000
# Fetching this much from another core's cache takes about as long as handing a region out.
_BYTES_PER_THREAD = 4096
# Regions beyond one for each thread only even the load out, so they must cost next to nothing.
_CYCLES_PER_REGION = 60_000
_PIXELS_PER_REGION = 96  # a Contract reads its weights again for each region of pixels
_WARM_UPS_PER_REGION = 4


class Sharer:
    """Puts nodes inside a Parallel. Give them in the order in which they run."""

    def __init__(self, memory: Memory, target: Target) -> None:
        self._memory, self._target = memory, target
        self._spread: dict[Buffer, int] = {}  # how many threads wrote each owner

    def shared(self, node: Run | Allocate) -> Node:
        """`node` is a step, or the Allocate around a loop over images or bands."""
        loop = node.body[0] if isinstance(node, Allocate) else node
        steps = [run.step for run in runs_in(node)]
        work = sum(cycles(step, self._target) for step in steps)
        size = steps[-1].writes[0].size
        if isinstance(loop, ForImages):
            threads = regions = loop.count
        elif isinstance(loop, ForBands):
            threads = minimum(_scaled(work / _CYCLES_PER_THREAD, size), loop.count // max(loop.warm_up, 1))
            regions = loop.count // max(_WARM_UPS_PER_REGION * loop.warm_up, loop.band)
        else:
            assert isinstance(loop, Run)
            threads, regions = (_scaled(share, size) for share in self._step_shares(loop, work))
        for step in steps:
            self._spread[self._memory.location(step.writes[0]).owner] = typical(threads)
        return node if at_most(threads, 1) else Parallel(threads, regions, [node])

    def _step_shares(self, run: Run, work: float) -> tuple[float, float]:
        """A small step between large ones is shared too, so that its data stays where it is."""
        step = run.step
        if isinstance(step, Scatter):  # its writes are in order
            return 0, 0
        threads, regions = work / _CYCLES_PER_THREAD, work / _CYCLES_PER_REGION
        for buffer in step.reads:
            writers = self._spread.get(self._memory.location(buffer).owner, 1)
            threads = max(threads, min(writers, bytes_read(step, buffer) // _BYTES_PER_THREAD))
        pixels = typical(math.prod(step.writes[0].shape[:3]))
        if isinstance(step, Contract) and pixels >= _PIXELS_PER_REGION:
            regions = min(regions, pixels / _PIXELS_PER_REGION)
        return threads, regions


def _scaled(count: float, size: int) -> int:
    """A count that suits the typical value of `size`, in proportion to its value at run time."""
    if is_fixed(size) or not count:
        return int(count)
    return size // math.ceil(max(typical(size), 1) / count)
