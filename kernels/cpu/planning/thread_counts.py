"""How many threads each step is worth."""

from __future__ import annotations

import math

from litekiln.kernels.cpu.planning.operands import dot_for
from litekiln.kernels.cpu.targets.catalogue import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.costs import multiplies
from litekiln.kernels.ir.primitives import Contract, Primitive, Reduce, Scatter
from litekiln.kernels.ir.traversal import walk
from litekiln.kernels.passes.plan import Plan

# Handing out less work than this costs more than it saves, where the cores share no cache.
_CYCLES_PER_THREAD = 10_000
# Fetching this much from another core's cache takes about as long as handing a part out.
_BYTES_PER_THREAD = 4096


def threads_worth(plan: Plan, target: Target) -> list[int]:
    """A small step between large ones is shared too, so that its data stays with the threads that have it."""
    counts: list[int] = []
    spread: dict[Buffer, int] = {}
    for step in plan.steps:
        inherited = (
            min(spread.get(plan.home(buffer), 1), _bytes_read(step, buffer) // _BYTES_PER_THREAD)
            for buffer in step.reads
        )
        counts.append(max(int(_cycles(step, target) / _CYCLES_PER_THREAD), *inherited, 1))
        spread.update(dict.fromkeys(map(plan.home, step.writes), counts[-1]))
    return counts


def _visits(step: Primitive) -> int:
    if isinstance(step, Scatter):
        return math.prod(step.extents)
    return step.writes[0].size * (math.prod(step.extents) if isinstance(step, Reduce) else 1)


def _bytes_read(step: Primitive, buffer: Buffer) -> int:
    return buffer.dtype.size * (
        buffer.size if buffer in step.whole_reads else min(buffer.size, _visits(step))
    )


def _cycles(step: Primitive, target: Target) -> float:
    cycles = _visits(step) * (2 + len(walk(*step.expressions)) / 8) / target.lanes
    if isinstance(step, Contract):
        products_a_cycle = 2 * target.lanes * dot_for(step, target).depth
        cycles += multiplies(step) / products_a_cycle + step.weights.byte_count / target.vector_bytes
    return cycles
