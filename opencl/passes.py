"""The passes that only a GPU wants: they expose parallel work, and leave nothing but plain arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, as_index, axes, equal, load, minimum, select
from litekiln.kernels.ir.expression import total as folded_total
from litekiln.kernels.ir.indexing import flatten, unflatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract, Primitive, Reduce, Scatter
from litekiln.kernels.ir.requantize import expand
from litekiln.kernels.ir.traversal import at_indices, rewrite, walk
from litekiln.kernels.passes.byte_tables import straighten_sums, tabulate
from litekiln.kernels.passes.pipeline import FUSE, SIMPLIFY, Pass
from litekiln.opencl import costs
from litekiln.opencl.elementwise import MaxScatter, ordered_rank

# When a step is worth a further launch. These are estimates, like those in `costs.py`.
LONGEST_FOLD = 16_384  # elements that one work-group folds alone
MANY_TOTALS = 1024  # enough to keep a device busy, however long each fold is
PARTIAL_FOLD = 2048  # elements in each chunk of a longer fold
LONGEST_ORDERED_SCATTER = 256  # points that one work-item writes in order


def _expose_parallelism(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step for primitive in primitives for step in _parallel_steps(primitive)]


def _parallel_steps(step: Primitive) -> Iterator[Primitive]:
    if isinstance(step, Contract) and not (step.input.size and step.weights.size):
        yield step.as_reduce()
    elif isinstance(step, Reduce) and _is_too_long(step):
        yield from _in_two_rounds(step)
    elif isinstance(step, Scatter) and _collides_for_long(step):
        yield from _by_last_writer(step)
    else:
        yield step


def _is_too_long(step: Reduce) -> bool:
    return not step.is_ordered and math.prod(step.extents) > LONGEST_FOLD and step.output.size < MANY_TOTALS


def _in_two_rounds(step: Reduce) -> Iterator[Reduce]:
    """A long fold as two: work-groups each fold a chunk, and then another launch folds the chunks."""
    shape, dtype = step.output.shape, step.value.dtype
    count = math.prod(step.extents)
    partial = Buffer((ceil_divide(count, PARTIAL_FOLD), *shape), dtype)
    chunk, *outer, within = axes((*partial.shape, PARTIAL_FOLD))
    position = chunk * PARTIAL_FOLD + within
    element = at_indices(step.value, (*outer, *unflatten(minimum(position, count - 1), step.extents)))
    padded = select(position < count, element, step.fold.identity(dtype))
    unchanged = folded_total(dtype, (0, 0) if dtype.is_float else dtype.limits)
    yield replace(step, output=partial, extents=(PARTIAL_FOLD,), value=padded, epilogue=unchanged)
    *outer, chunk = axes((*shape, partial.shape[0]))
    yield replace(step, extents=partial.shape[:1], value=load(partial, (chunk, *outer)))


def _collides_for_long(step: Scatter) -> bool:
    return not step.accumulates and math.prod(step.extents[: ordered_rank(step)]) > LONGEST_ORDERED_SCATTER


def _by_last_writer(step: Scatter) -> Iterator[Scatter]:
    """An ordered scatter as two unordered ones: find each position's last point, and let only that write."""
    last_points = Buffer((step.output.size,), DType.INT32)
    point = flatten(axes(step.extents), step.extents)
    yield MaxScatter(
        last_points, as_index(-1), step.extents, step.position, point, is_distinct=True, origin=step.origin
    )
    is_last = equal(load(last_points, [step.position]), point)
    yield replace(step, position=select(is_last, step.position, -1), is_distinct=True)


def _plain_arithmetic(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step.rewritten(_cheapest_form) for step in primitives]


def _cheapest_form(value: Expr) -> Expr:
    value = tabulate(straighten_sums(value), costs.TABLE_LOOKUP, costs.TABLE_LOOKUP)
    if all(part.op is not Op.REQUANTIZE for part in walk(value)):
        return value
    return rewrite(value, lambda part: expand(part) if part.op is Op.REQUANTIZE else part)


PASSES: tuple[Pass, ...] = (*SIMPLIFY, *FUSE, _plain_arithmetic, _expose_parallelism)
