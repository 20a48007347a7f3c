"""A stage is one step as a kernel runs it: its output is cut into tiles, and each tile is one task.

A *unit* is what work-groups divide among themselves: an element, or a pixel with all its channels.
A tile is `height` units, and for a pixel `width` channels. `split` work-items may share a task: each
folds a part of it, and they combine their totals through local memory.
"""

from __future__ import annotations

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    INT32,
    Expr,
    as_index,
    axes,
    equal,
    linear_form,
    linear_sum,
    load,
    minimum,
)
from litekiln.kernels.ir.indexing import Indices, flatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Fold, Producer
from litekiln.kernels.ir.traversal import at_indices, loads, substitute, walk
from litekiln.opencl.code import Variable
from litekiln.opencl.kernel import Kernel

FOLD_RADIX = 8  # totals that one work-item combines between two barriers
LOAD_COST = 8  # in instructions, for a load that its neighbours' loads coalesce with
INDEX_COST = 12  # of working out where a tile is


@dataclass(frozen=True)
class Tiling:
    height: int
    cost: float  # instructions of one work-item
    waits: int = 0  # how many times in a row it waits for memory
    split: int = 1
    totals: int = 0  # that it accumulates
    width: int = 1
    columns: int = 1  # tiles across a pixel's channels
    has_adjacent_parts: bool = False  # neighbouring work-items share a task, rather than take the next


class Task(NamedTuple):
    tiling: Tiling
    row: Expr  # the tile's first unit, over `height`
    column: Expr
    part: Expr  # which of the `split` work-items this is


class Point(NamedTuple):
    indices: Indices
    exists: Expr  # if not, the tile is ragged and `indices` repeat its last point


class Stage(ABC):
    fold, accumulator = Fold.SUM, INT32

    def __init__(self, step: Producer, unit_shape: Shape) -> None:
        self.step, self.unit_shape = step, unit_shape
        self.units = math.prod(unit_shape)

    @property
    @abstractmethod
    def tilings(self) -> Sequence[Tiling]:
        """Every way to run it. One of them has a height and a split of 1."""

    def accumulate(self, kernel: Kernel, task: Task, totals: Sequence[Variable]) -> None:  # noqa: B027
        """Fold this work-item's part into `totals`."""

    @abstractmethod
    def finish(self, kernel: Kernel, task: Task, totals: Sequence[Expr]) -> None:
        """Store the tile."""

    @cached_property
    def row_counts(self) -> set[int]:
        """The ways to see the output as equal rows of whole units."""
        return {1, *itertools.accumulate(self.unit_shape, operator.mul)}

    def reads_own_rows(self, buffer: Buffer, rows: int) -> bool:
        """Whether each of `rows` rows of the output needs only the same row of `buffer`."""
        shape = self.step.output.shape
        leading = next(shape[:rank] for rank in range(len(shape) + 1) if math.prod(shape[:rank]) == rows)
        length = buffer.size // rows
        start = flatten(axes(leading), leading) * length
        reads = [part for part in loads(*self.step.expressions) if part.detail is buffer]
        offsets = [linear_sum(*linear_form(flatten(part.args, buffer.shape) - start)) for part in reads]
        return all(offset.bounds[0] >= 0 and offset.bounds[1] < length for offset in offsets)


def expression_cost(value: Expr, height: int = 1) -> float:
    """Of evaluating it for `height` neighbours, whose loads merge."""
    parts = [part.op for part in walk(value) if part.args]
    return (len(parts) - parts.count(Op.LOAD)) * height + LOAD_COST * parts.count(Op.LOAD) * math.sqrt(height)


def splits(count: int) -> Iterator[int]:
    """How many work-items might share `count` steps."""
    return (1 << power for power in range(11) if power == 0 or 2 << power <= count)


def unravel(position: Expr, shape: Shape) -> list[Expr]:
    """Dividing one axis at a time is the form that `flatten` undoes, so dense loads need no division."""
    indices = []
    for extent in reversed(shape):
        indices.append(position % extent)
        position = position // extent
    return indices[::-1]


def tile_points(task: Task, shape: Shape) -> list[Point]:
    height, size = task.tiling.height, math.prod(shape)
    positions = [task.row * height + step for step in range(height)]
    if shape and shape[-1] % height == 0:  # the points share every other index, and so share loads
        *outer, inner = unravel(task.row, (*shape[:-1], shape[-1] // height))
        return [Point((*outer, inner * height + step), at < size) for step, at in enumerate(positions)]
    return [Point(unravel(minimum(at, size - 1), shape), at < size) for at in positions]


def epilogue_at(kernel: Kernel, epilogue: Expr, indices: Indices, total: Expr) -> Expr:
    totals = {part: kernel.let(total, part.bounds) for part in walk(epilogue) if part.op is Op.TOTAL}
    moved = {part: indices[part.detail] for part in walk(epilogue) if part.op is Op.AXIS}
    return substitute(epilogue, totals | moved)


def store_points(kernel: Kernel, output: Buffer, points: Sequence[Point], values: Sequence[Expr]) -> None:
    pairs = zip(points, kernel.computed(values), strict=True)
    for exists, run in itertools.groupby(pairs, lambda pair: pair[0].exists):
        positions, results = zip(
            *((flatten(at.indices, output.shape), value) for at, value in run), strict=True
        )
        with kernel.when(exists):
            kernel.store(output, positions, results)


def values_at(value: Expr, points: Sequence[Point], *inner: Expr) -> list[Expr]:
    return [at_indices(value, (*point.indices, *inner)) for point in points]


def task_count(tiling: Tiling, slab: int) -> int:
    return -(-slab // tiling.height) * tiling.columns


def batch_count(tiling: Tiling, slab: int, group_size: int) -> int:
    """How many times a whole work-group is needed for `slab` units."""
    return -(-task_count(tiling, slab) * tiling.split // group_size)


def emit_batch(kernel: Kernel, stage: Stage, tiling: Tiling, slab: int, owner: Expr, batch: Expr) -> None:
    """Run one work-group's worth of the tasks in the slab whose number is `owner`."""
    tasks, across = task_count(tiling, slab), kernel.group_size // tiling.split
    if tiling.has_adjacent_parts:
        place, part, stride = kernel.item // tiling.split, kernel.item % tiling.split, 1
    else:
        place, part, stride = kernel.item % across, kernel.item // across, across
    index, rows = batch * across + place, -(-stage.units // tiling.height)
    within = kernel.let(index, (0, min(tasks - 1, index.bounds[1])))
    row = owner * (slab // tiling.height) + within // tiling.columns
    is_active = (index < tasks) & (row < rows)
    task = Task(
        tiling,
        kernel.let(row, (0, rows - 1)),
        kernel.let(within % tiling.columns, (0, tiling.columns - 1)),
        kernel.let(part, (0, tiling.split - 1)),
    )
    totals = [kernel.variable(stage.fold.identity(stage.accumulator)) for _ in range(tiling.totals)]
    if tiling.split > 1:
        with kernel.when(is_active):
            stage.accumulate(kernel, task, totals)
        _combine_parts(kernel, stage.fold, task, totals, stride)
    with kernel.when(is_active & equal(task.part, 0)):
        if tiling.split == 1:
            stage.accumulate(kernel, task, totals)
        stage.finish(kernel, task, list(map(kernel.read, totals)))


def _combine_parts(kernel: Kernel, fold: Fold, task: Task, totals: Sequence[Variable], stride: int) -> None:
    """Leave the whole task's totals with its first part. Its parts are `stride` work-items apart."""
    dtype: DType = totals[0].dtype
    shared, parts = kernel.scratch((len(totals), kernel.group_size), dtype), task.tiling.split
    places = [flatten((as_index(number), kernel.item), shared.shape) for number in range(len(totals))]
    while parts > 1:
        with kernel.when(task.part < parts):
            kernel.store(shared, places, list(map(kernel.read, totals)))
        kernel.barrier("local")
        radix = min(parts, FOLD_RADIX)
        parts //= radix
        distance = parts * stride
        with kernel.when(task.part < parts):
            item = kernel.let(kernel.item, (0, kernel.group_size - 1 - (radix - 1) * distance))
            for number, total in enumerate(totals):
                others = [load(shared, (number, item + step * distance)) for step in range(1, radix)]
                kernel.assign([total], [reduce(fold.combine, others, kernel.read(total))])
    # Each round has read only places that the next leaves alone, but the next batch writes them all.
    kernel.barrier("local")
