"""Rough costs, by which the scheduler compares its choices. Free sizes count at their typical values."""

from __future__ import annotations

import math

from litekiln.graph.extents import typical
from litekiln.kernels.cpu.planning.operands import dot_for
from litekiln.kernels.cpu.targets.microkernels import DOTS_PER_CYCLE
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.costs import multiplies
from litekiln.kernels.ir.primitives import Contract, Primitive, Reduce, Scatter
from litekiln.kernels.ir.traversal import walk

# Estimates, chosen on a Zen 5. Most nodes of an expression are address arithmetic.
_CYCLES_PER_VECTOR = 2
_CYCLES_PER_NODE = 1 / 8


def visits(step: Primitive) -> int:
    """How many times the step evaluates its expressions."""
    if isinstance(step, Scatter):
        return typical(math.prod(step.extents))
    return typical(step.writes[0].size * (math.prod(step.extents) if isinstance(step, Reduce) else 1))


def cycles(step: Primitive, target: Target) -> float:
    """With every operand in the cache."""
    per_vector = _CYCLES_PER_VECTOR + _CYCLES_PER_NODE * len(walk(*step.expressions))
    total = visits(step) / target.lanes * per_vector
    if isinstance(step, Contract):
        products_per_cycle = DOTS_PER_CYCLE * target.lanes * dot_for(step, target).depth
        total += (
            multiplies(step) / products_per_cycle + typical(step.weights.byte_count) / target.vector_bytes
        )
    return total


def bytes_read(step: Primitive, buffer: Buffer) -> int:
    size = typical(buffer.size)
    elements = size if buffer in step.whole_reads else min(size, visits(step))
    return elements * buffer.dtype.size


def activation_bytes(step: Primitive) -> int:
    """What the step writes, and what it reads but for constants."""
    read = sum(bytes_read(step, buffer) for buffer in step.reads if not buffer.is_constant)
    return read + typical(step.writes[0].byte_count)


def weight_bytes(step: Primitive, target: Target) -> int:
    """Of the constant weights of a Contract, once they are packed."""
    if not isinstance(step, Contract) or not step.weights.is_constant:
        return 0
    return step.weights.size * dot_for(step, target).weights.size
