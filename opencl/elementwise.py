"""The stages of maps, reductions and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from litekiln.kernels.ir.expression import Expr, axes, linear_form, load
from litekiln.kernels.ir.indexing import flatten
from litekiln.kernels.ir.primitives import Map, Reduce, Scatter
from litekiln.kernels.ir.traversal import at_indices, loads
from litekiln.opencl.code import Variable
from litekiln.opencl.kernel import Kernel
from litekiln.opencl.stage import (
    INDEX_COST,
    LOAD_COST,
    Stage,
    Task,
    Tiling,
    epilogue_at,
    expression_cost,
    splits,
    store_points,
    tile_points,
    unravel,
    values_at,
)

COSTLIEST_REPEATED = 150  # a longer expression gains nothing from vectors but compile time
WIDEST_COALESCED_SPLIT = 32  # past this, too few of a work-group's items read neighbouring elements


def _heights(units: int, value: Expr) -> tuple[int, ...]:
    return (1, 4) if units % 4 == 0 and expression_cost(value) <= COSTLIEST_REPEATED else (1,)


class MapStage(Stage):
    step: Map

    def __init__(self, step: Map) -> None:
        super().__init__(step, step.output.shape)

    @cached_property
    def tilings(self) -> list[Tiling]:
        return [
            Tiling(height, INDEX_COST + LOAD_COST + expression_cost(self.step.value, height))
            for height in _heights(self.units, self.step.value)
        ]

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        points = tile_points(task, self.unit_shape)
        store_points(kernel, self.step.output, points, values_at(self.step.value, points))


class ReduceStage(Stage):
    step: Reduce

    def __init__(self, step: Reduce) -> None:
        super().__init__(step, step.output.shape)
        self.fold, self.accumulator = step.fold, step.value.dtype
        self._count = math.prod(step.extents)

    @cached_property
    def tilings(self) -> list[Tiling]:
        step, folds_rows = self.step, self._folds_rows()
        tilings = []
        for height in (1,) if folds_rows else _heights(self.units, step.value):
            each, ending = 2 + expression_cost(step.value, height), expression_cost(step.epilogue, height)
            for split in splits(1 if step.is_ordered else self._count):
                trips = -(-self._count // split)
                scattering = 1 if folds_rows else max(split / WIDEST_COALESCED_SPLIT, 1)
                cost = INDEX_COST + trips * each * scattering + ending
                tilings.append(Tiling(height, cost, trips, split, height, has_adjacent_parts=folds_rows))
        return tilings

    def _folds_rows(self) -> bool:
        """Whether neighbours in memory belong to one total, as in a softmax, and not to neighbouring ones."""
        last = [index for index in axes(self.unit_shape) if not index.is_constant][-1:]
        reads = [part for part in loads(self.step.value) if part.detail.size > self.units]
        strides = [linear_form(flatten(part.args, part.detail.shape))[0] for part in reads]
        return not any(terms.get(index) == 1 for terms in strides for index in last)

    def accumulate(self, kernel: Kernel, task: Task, totals: Sequence[Variable]) -> None:
        if self._count:
            points = tile_points(task, self.unit_shape)
            with kernel.loop(self._count, task.part, task.tiling.split) as position:
                values = values_at(self.step.value, points, *unravel(position, self.step.extents))
                kernel.assign(totals, list(map(self.fold.combine, map(kernel.read, totals), values)))

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        points = tile_points(task, self.unit_shape)
        values = [
            epilogue_at(kernel, self.step.epilogue, point.indices, total)
            for point, total in zip(points, totals, strict=True)
        ]
        store_points(kernel, self.step.output, points, values)


@dataclass(frozen=True, eq=False)
class Bid(Scatter):
    """Each element keeps the greatest of the int32 values sent to it, so the points may run in any order."""


def ordered_rank(scatter: Scatter) -> int:
    """How many leading axes must be taken in order. Along the others, no two points share a position."""
    if scatter.is_distinct or 0 in scatter.extents:
        return 0
    _, position = scatter.guarded_position()
    terms, _ = linear_form(position)
    extents, indices = scatter.extents, axes(scatter.extents)
    for first in range(len(extents)):
        inner, _ = linear_form(flatten(indices[first:], extents[first:]))
        span = math.prod(extents[first:])
        if inner.items() <= terms.items() and all(
            factor % span == 0 for term, factor in terms.items() if term not in inner
        ):
            return first
    return len(extents)


class ScatterStage(Stage):
    """Its output has been filled already. A work-item takes, in order, all the points that might collide."""

    step: Scatter

    def __init__(self, step: Scatter) -> None:
        rank = ordered_rank(step)
        super().__init__(step, step.extents[rank:])
        self._ordered = step.extents[:rank]
        self.row_counts = {1}

    @cached_property
    def tilings(self) -> list[Tiling]:
        trips, each = math.prod(self._ordered), sum(map(expression_cost, self.step.expressions)) + LOAD_COST
        return [Tiling(1, INDEX_COST + trips * each, trips)]

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        step, size = self.step, self.step.output.size
        with kernel.loop(math.prod(self._ordered)) as turn:
            indices = unravel(turn, self._ordered) + unravel(task.row, self.unit_shape)
            position, value = kernel.computed([at_indices(part, indices) for part in step.expressions])
            with kernel.when((position >= 0) & (position < size)):
                position = kernel.let(position, (0, size - 1))
                if isinstance(step, Bid):
                    kernel.raise_to(step.output, position, value)
                else:
                    flat = kernel.alias(step.output, (size,), step.output.dtype)
                    kernel.store(
                        flat, [position], [load(flat, [position]) + value if step.accumulates else value]
                    )
