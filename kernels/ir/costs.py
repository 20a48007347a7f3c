"""How much work a primitive is."""

from __future__ import annotations

from litekiln.graph.extents import typical
from litekiln.kernels.backend import Workload
from litekiln.kernels.ir.control import blocks_of
from litekiln.kernels.ir.primitives import Contract, Primitive, Scan, View


def multiplies(primitive: Primitive) -> int:
    if isinstance(primitive, Contract):
        return typical(primitive.output.size * primitive.depth)
    if isinstance(primitive, Scan):
        return typical(primitive.steps) * sum(map(multiplies, primitive.body))
    # The data decides how often a block runs, so the costliest counts once.
    return max((sum(map(multiplies, block.primitives)) for block in blocks_of(primitive)), default=0)


def bytes_moved(primitive: Primitive) -> int:
    if isinstance(primitive, View):
        return 0
    return sum(typical(buffer.byte_count) for buffer in primitive.reads + primitive.writes)


def describe(primitive: Primitive) -> Workload:
    name = f"{type(primitive).__name__} {', '.join(map(repr, primitive.writes))}"
    return Workload(name, primitive.origin, multiplies(primitive), bytes_moved(primitive))
