"""The passes that only a GPU wants: they expose parallel work, and leave nothing but plain arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, as_index, axes, equal, load, minimum, select
from litekiln.kernels.ir.expression import total as folded_total
from litekiln.kernels.ir.indexing import flatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract, Primitive, Reduce, Scatter
from litekiln.kernels.ir.requantize import expand
from litekiln.kernels.ir.traversal import at_indices, rewrite, walk
from litekiln.kernels.passes.byte_tables import straighten_sums, tabulate
from litekiln.kernels.passes.pipeline import FUSE, SIMPLIFY, Pass
from litekiln.opencl.elementwise import Bid, ordered_rank
from litekiln.opencl.stage import LOAD_COST, unravel

LONGEST_FOLD = 16_384  # that one work-group does alone, unless there are totals enough for many groups
MANY_TOTALS = 1024
PARTIAL_FOLD = 2048
LONGEST_ORDERED_SCATTER = 256


def _reshape_work(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step for primitive in primitives for step in _parallel_steps(primitive)]


def _parallel_steps(step: Primitive) -> Iterator[Primitive]:
    if isinstance(step, Contract) and not (step.input.size and step.weights.size):
        yield step.as_reduce()
    elif isinstance(step, Reduce) and _is_too_long(step):
        yield from _in_two_rounds(step)
    elif isinstance(step, Scatter) and _collides_for_long(step):
        yield from _by_bidding(step)
    else:
        yield step


def _is_too_long(step: Reduce) -> bool:
    return not step.is_ordered and math.prod(step.extents) > LONGEST_FOLD and step.output.size < MANY_TOTALS


def _in_two_rounds(step: Reduce) -> Iterator[Reduce]:
    """Work-groups cannot wait for each other, so each folds a chunk and another launch folds the chunks."""
    shape, dtype, count = step.output.shape, step.value.dtype, math.prod(step.extents)
    partial = Buffer((-(-count // PARTIAL_FOLD), *shape), dtype)
    chunk, *outer, within = axes((*partial.shape, PARTIAL_FOLD))
    position = chunk * PARTIAL_FOLD + within
    element = at_indices(step.value, (*outer, *unravel(minimum(position, count - 1), step.extents)))
    padded = select(position < count, element, step.fold.identity(dtype))
    unchanged = folded_total(dtype, (0, 0) if dtype.is_float else dtype.limits)
    yield replace(step, output=partial, extents=(PARTIAL_FOLD,), value=padded, epilogue=unchanged)
    *outer, chunk = axes((*shape, partial.shape[0]))
    yield replace(step, extents=partial.shape[:1], value=load(partial, (chunk, *outer)))


def _collides_for_long(step: Scatter) -> bool:
    return not step.accumulates and math.prod(step.extents[: ordered_rank(step)]) > LONGEST_ORDERED_SCATTER


def _by_bidding(step: Scatter) -> Iterator[Scatter]:
    """The last write wins, so the points first bid for each position, and then only the winners write."""
    winners, point = Buffer((step.output.size,), DType.INT32), flatten(axes(step.extents), step.extents)
    yield Bid(winners, as_index(-1), step.extents, step.position, point, is_distinct=True, origin=step.origin)
    has_won = equal(load(winners, [step.position]), point)
    yield replace(step, position=select(has_won, step.position, -1), is_distinct=True)


def _plain_arithmetic(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step.rewritten(_cheapest_form) for step in primitives]


def _cheapest_form(value: Expr) -> Expr:
    value = tabulate(straighten_sums(value), 2 * LOAD_COST, 2 * LOAD_COST)
    if all(part.op is not Op.REQUANTIZE for part in walk(value)):
        return value
    return rewrite(value, lambda part: expand(part) if part.op is Op.REQUANTIZE else part)


PASSES: tuple[Pass, ...] = (*SIMPLIFY, *FUSE, _plain_arithmetic, _reshape_work)
