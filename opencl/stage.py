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

from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    INT32,
    Expr,
    as_index,
    equal,
    load,
    minimum,
)
from litekiln.kernels.ir.indexing import Indices, flatten, unflatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Fold, Producer
from litekiln.kernels.ir.traversal import at_indices, substitute, walk
from litekiln.kernels.passes.regions import reads_own_part
from litekiln.opencl.code import Variable
from litekiln.opencl.kernel import Kernel

FOLD_RADIX = 8  # totals that one work-item combines between two barriers
MOST_SPLIT = 1024  # the largest work-group of any device
VECTOR_HEIGHT = 4  # elements in a tile of a map or a reduction, which make one vector load of floats


@dataclass(frozen=True)
class Tiling:
    """One way to cut a stage into tasks, and what a task then costs."""

    height: int
    cost: float  # instructions of one work-item
    waits: int = 0  # how many times in a row a work-item waits for memory
    split: int = 1
    totals: int = 0  # how many a work-item accumulates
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
    """One step of the plan, whose output is `unit_shape` units."""

    fold = Fold.SUM
    accumulator = INT32

    def __init__(self, step: Producer, unit_shape: Shape) -> None:
        self.step = step
        self.unit_shape = unit_shape
        self.units = math.prod(unit_shape)

    @property
    @abstractmethod
    def tilings(self) -> Sequence[Tiling]:
        """Every way to run the stage. One of them has a height and a split of 1."""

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
        return reads_own_part(self.step, buffer, rows)


def splits(count: int) -> Iterator[int]:
    """The numbers of work-items that might share a fold of `count` elements, each taking at least two."""
    yield 1
    split = 2
    while split <= min(count // 2, MOST_SPLIT):
        yield split
        split *= 2


def tile_points(task: Task, shape: Shape) -> list[Point]:
    """The units of a task's tile, as points of `shape`."""
    height, size = task.tiling.height, math.prod(shape)
    positions = [task.row * height + offset for offset in range(height)]
    if shape and shape[-1] % height == 0:  # the points share every other index, and so share loads
        *outer, inner = unflatten(task.row, (*shape[:-1], shape[-1] // height))
        return [Point((*outer, inner * height + offset), at < size) for offset, at in enumerate(positions)]
    return [Point(unflatten(minimum(at, size - 1), shape), at < size) for at in positions]


def epilogue_at(kernel: Kernel, epilogue: Expr, indices: Indices, total: Expr) -> Expr:
    """The value of `epilogue` for the output at `indices`, whose fold came to `total`."""
    totals = {part: kernel.let(total, part.bounds) for part in walk(epilogue) if part.op is Op.TOTAL}
    moved = {part: indices[part.detail] for part in walk(epilogue) if part.op is Op.AXIS}
    return substitute(epilogue, totals | moved)


def store_points(kernel: Kernel, output: Buffer, points: Sequence[Point], values: Sequence[Expr]) -> None:
    """Store a value at each point that exists. Points that exist together are stored together."""
    pairs = zip(points, kernel.computed(values), strict=True)
    for exists, group in itertools.groupby(pairs, lambda pair: pair[0].exists):
        run = list(group)
        positions = [flatten(point.indices, output.shape) for point, _ in run]
        with kernel.when(exists):
            kernel.store(output, positions, [value for _, value in run])


def values_at(value: Expr, points: Sequence[Point], *inner: Expr) -> list[Expr]:
    """`value` at each point, with `inner` for the axes that follow the output's."""
    return [at_indices(value, (*point.indices, *inner)) for point in points]


def task_count(tiling: Tiling, slab: int) -> int:
    """How many tiles cover `slab` units."""
    return ceil_divide(slab, tiling.height) * tiling.columns


def batch_count(tiling: Tiling, slab: int, group_size: int) -> int:
    """How many times a whole work-group is needed for `slab` units."""
    return ceil_divide(task_count(tiling, slab) * tiling.split, group_size)


class _Assignment(NamedTuple):
    """What one work-item does in a batch."""

    task: Task
    is_active: Expr  # false for the work-items that are left over
    part_stride: int  # how many work-items apart the parts of one task are


def _assign(kernel: Kernel, stage: Stage, tiling: Tiling, slab: int, owner: Expr, batch: Expr) -> _Assignment:
    tasks_per_batch = kernel.group_size // tiling.split
    if tiling.has_adjacent_parts:
        place, part = kernel.item // tiling.split, kernel.item % tiling.split
        part_stride = 1
    else:
        place, part = kernel.item % tasks_per_batch, kernel.item // tasks_per_batch
        part_stride = tasks_per_batch
    tasks = task_count(tiling, slab)
    rows = ceil_divide(stage.units, tiling.height)
    index = batch * tasks_per_batch + place
    active_index = kernel.let(index, (0, min(tasks - 1, index.bounds[1])))
    row = owner * (slab // tiling.height) + active_index // tiling.columns
    task = Task(
        tiling,
        row=kernel.let(row, (0, rows - 1)),
        column=kernel.let(active_index % tiling.columns, (0, tiling.columns - 1)),
        part=kernel.let(part, (0, tiling.split - 1)),
    )
    return _Assignment(task, (index < tasks) & (row < rows), part_stride)


def emit_batch(kernel: Kernel, stage: Stage, tiling: Tiling, slab: int, owner: Expr, batch: Expr) -> None:
    """Run one work-group's worth of the tasks in the slab whose number is `owner`."""
    task, is_active, part_stride = _assign(kernel, stage, tiling, slab, owner, batch)
    totals = [kernel.variable(stage.fold.identity(stage.accumulator)) for _ in range(tiling.totals)]
    if tiling.split > 1:
        with kernel.when(is_active):
            stage.accumulate(kernel, task, totals)
        _combine_parts(kernel, stage.fold, task, totals, part_stride)
    with kernel.when(is_active & equal(task.part, 0)):
        if tiling.split == 1:
            stage.accumulate(kernel, task, totals)
        stage.finish(kernel, task, list(map(kernel.read, totals)))


def _combine_parts(kernel: Kernel, fold: Fold, task: Task, totals: Sequence[Variable], stride: int) -> None:
    """Leave the whole task's totals with its first part. Its parts are `stride` work-items apart."""
    shared = kernel.scratch((len(totals), kernel.group_size), totals[0].dtype)
    parts = task.tiling.split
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
                others = [load(shared, (number, item + other * distance)) for other in range(1, radix)]
                kernel.assign([total], [reduce(fold.combine, others, kernel.read(total))])
    # Each round has read only places that the next leaves alone, but the next batch writes them all.
    kernel.barrier("local")
