"""The stages of maps, reductions and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from litekiln.graph.integers import ceil_divide
from litekiln.kernels.ir.expression import Expr, axes, linear_form, load
from litekiln.kernels.ir.indexing import flatten, unflatten
from litekiln.kernels.ir.primitives import Map, Reduce, Scatter
from litekiln.kernels.ir.traversal import at_indices, loads
from litekiln.opencl import costs
from litekiln.opencl.code import Variable
from litekiln.opencl.costs import expression_cost
from litekiln.opencl.kernel import Kernel
from litekiln.opencl.stage import (
    VECTOR_HEIGHT,
    Stage,
    Task,
    Tiling,
    epilogue_at,
    splits,
    store_points,
    tile_points,
    values_at,
)

# Estimates, like those in `costs.py`.
COSTLIEST_REPEATED = 150  # instructions; a longer expression gains nothing from vectors but compile time
WIDEST_COALESCED_SPLIT = 32  # a warp; past this, too few of a work-group's items read neighbouring elements


def _heights(units: int, value: Expr) -> tuple[int, ...]:
    """The tile heights that are worth trying for `units` evaluations of `value`."""
    if units % VECTOR_HEIGHT == 0 and expression_cost(value) <= COSTLIEST_REPEATED:
        return 1, VECTOR_HEIGHT
    return (1,)


class MapStage(Stage):
    step: Map

    def __init__(self, step: Map) -> None:
        super().__init__(step, step.output.shape)

    @cached_property
    def tilings(self) -> list[Tiling]:
        return [
            Tiling(height, costs.TILE_INDEX + costs.LOAD + expression_cost(self.step.value, height))
            for height in _heights(self.units, self.step.value)
        ]

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        points = tile_points(task, self.unit_shape)
        store_points(kernel, self.step.output, points, values_at(self.step.value, points))


class ReduceStage(Stage):
    step: Reduce

    def __init__(self, step: Reduce) -> None:
        super().__init__(step, step.output.shape)
        self.fold = step.fold
        self.accumulator = step.value.dtype
        self._count = math.prod(step.extents)

    @cached_property
    def tilings(self) -> list[Tiling]:
        step = self.step
        folds_rows = self._folds_rows()
        heights = (1,) if folds_rows else _heights(self.units, step.value)
        tilings = []
        for height in heights:
            trip_cost = costs.FOLD + expression_cost(step.value, height)
            epilogue_cost = expression_cost(step.epilogue, height)
            for split in splits(1 if step.is_ordered else self._count):
                trips = ceil_divide(self._count, split)
                scattering = 1 if folds_rows else max(split / WIDEST_COALESCED_SPLIT, 1)
                cost = costs.TILE_INDEX + trips * trip_cost * scattering + epilogue_cost
                tilings.append(
                    Tiling(
                        height, cost, waits=trips, split=split, totals=height, has_adjacent_parts=folds_rows
                    )
                )
        return tilings

    def _folds_rows(self) -> bool:
        """Whether neighbours in memory belong to one total, as in a softmax, and not to neighbouring ones."""
        varying = [index for index in axes(self.unit_shape) if not index.is_constant]
        if not varying:
            return True
        for part in loads(self.step.value):
            strides, _ = linear_form(flatten(part.args, part.detail.shape))
            if part.detail.size > self.units and strides.get(varying[-1]) == 1:
                return False
        return True

    def accumulate(self, kernel: Kernel, task: Task, totals: Sequence[Variable]) -> None:
        if self._count:
            points = tile_points(task, self.unit_shape)
            with kernel.loop(self._count, task.part, task.tiling.split) as position:
                values = values_at(self.step.value, points, *unflatten(position, self.step.extents))
                kernel.assign(totals, list(map(self.fold.combine, map(kernel.read, totals), values)))

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        points = tile_points(task, self.unit_shape)
        values = [
            epilogue_at(kernel, self.step.epilogue, point.indices, total)
            for point, total in zip(points, totals, strict=True)
        ]
        store_points(kernel, self.step.output, points, values)


@dataclass(frozen=True, eq=False)
class MaxScatter(Scatter):
    """A scatter by atomic maximum: each element keeps the greatest int32 sent to it, in whatever order."""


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
        is_dense = inner.items() <= terms.items()
        outer_factors = [factor for term, factor in terms.items() if term not in inner]
        if is_dense and all(factor % span == 0 for factor in outer_factors):
            return first
    return len(extents)


class ScatterStage(Stage):
    """A scatter into a filled output. One work-item takes, in order, all the points that might collide."""

    step: Scatter

    def __init__(self, step: Scatter) -> None:
        rank = ordered_rank(step)
        super().__init__(step, step.extents[rank:])
        self._ordered = step.extents[:rank]
        self.row_counts = {1}

    @cached_property
    def tilings(self) -> list[Tiling]:
        trips = math.prod(self._ordered)
        trip_cost = sum(map(expression_cost, self.step.expressions)) + costs.LOAD
        return [Tiling(height=1, cost=costs.TILE_INDEX + trips * trip_cost, waits=trips)]

    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        step, size = self.step, self.step.output.size
        with kernel.loop(math.prod(self._ordered)) as turn:
            indices = unflatten(turn, self._ordered) + unflatten(task.row, self.unit_shape)
            position, value = kernel.computed([at_indices(part, indices) for part in step.expressions])
            with kernel.when((position >= 0) & (position < size)):
                self._write(kernel, kernel.let(position, (0, size - 1)), value)

    def _write(self, kernel: Kernel, position: Expr, value: Expr) -> None:
        output = self.step.output
        if isinstance(self.step, MaxScatter):
            kernel.atomic_max(output, position, value)
            return
        flat = kernel.alias(output, (output.size,), output.dtype)
        if self.step.accumulates:
            value = load(flat, [position]) + value
        kernel.store(flat, [position], [value])
