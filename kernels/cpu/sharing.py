"""How many threads each step is worth."""

from __future__ import annotations

import math

from litekiln.kernels.buffer import Buffer
from litekiln.kernels.costs import multiplies
from litekiln.kernels.cpu.operands import dot_for
from litekiln.kernels.cpu.targets import Target
from litekiln.kernels.passes.plan import Plan
from litekiln.kernels.primitives import Contract, Primitive, Reduce
from litekiln.kernels.traversal import walk

# Handing out less work than this costs more than it saves, where the cores share no cache.
_CYCLES_PER_THREAD = 10_000
# Fetching this much from another core's cache takes about as long as handing a part out.
_BYTES_PER_THREAD = 4096


def threads_worth(plan: Plan, target: Target) -> list[int]:
    """A small step between large ones is shared too, so that its data stays with the threads that have it."""
    counts: list[int] = []
    spread: dict[Buffer, int] = {}
    for step in plan.steps:
        homes = map(plan.home, step.reads)
        inherited = (min(spread.get(home, 1), home.byte_count // _BYTES_PER_THREAD) for home in homes)
        counts.append(max(int(_cycles(step, target) / _CYCLES_PER_THREAD), *inherited, 1))
        spread.update(dict.fromkeys(map(plan.home, step.writes), counts[-1]))
    return counts


def _cycles(step: Primitive, target: Target) -> float:
    visits = step.writes[0].size * (math.prod(step.extents) if isinstance(step, Reduce) else 1)
    cycles = visits * (2 + len(walk(*step.expressions)) / 8) / target.lanes
    if isinstance(step, Contract):
        products_a_cycle = 2 * target.lanes * dot_for(step, target).depth
        cycles += multiplies(step) / products_a_cycle + step.weights.byte_count / target.vector_bytes
    return cycles
