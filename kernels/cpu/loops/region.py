"""The part of a nest that one call of its kernel computes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from litekiln.graph.extents import minimum, typical
from litekiln.graph.integers import ceil_divide
from litekiln.kernels.cpu.kernel import Kernel, Task
from litekiln.kernels.cpu.loops.covering import cover
from litekiln.kernels.cpu.loops.lanes import Lanes, Positions, nested_loops
from litekiln.kernels.cpu.loops.nest import Loop, Nest
from litekiln.kernels.cpu.vectors.evaluator import Point, Position
from litekiln.kernels.llvm.function import Index

ROW_AXIS = 1
_ENOUGH_ITEMS = 32  # for the threads to share


class Region:
    """In a band, the kernel's items are the box's rows. Otherwise they are the rounds of its first few loops.

    Call one of `over`, `part_of` and `groups` with loops over `axes`, and then `finish`.
    """

    def __init__(self, kernel: Kernel, box: Nest) -> None:
        self.kernel, self.code = kernel, kernel.code
        self._rows = None if box.untiled is None else box.span(ROW_AXIS)
        self._row_axis = None if box.untiled is None else box.axis_at(ROW_AXIS)
        self.axes = [index for index in box.outer if index is not self._row_axis]
        self._item_count = 1

    def finish(self, name: str, condition: int = 1) -> Task:
        """The task has no items at sizes where its box is empty, or where `condition` is 0 rather than 1."""
        first_row, total = (0, self._item_count) if self._rows is None else self._rows
        task = self.kernel.finish(name, total, first_row=first_row)
        has_elements = math.prod(minimum(index.extent, 1) for index in self.axes)
        return replace(task, end=total * has_elements * condition)

    @contextmanager
    def _over_rows(self) -> Iterator[Positions]:
        with self.code.loop(self.kernel.begin, self.kernel.end) as row:
            yield {} if self._row_axis is None else {self._row_axis: Position(row.index)}

    @contextmanager
    def _over_items(self, loops: Sequence[Loop]) -> Iterator[Positions]:
        """The items are the rounds of these loops together."""
        self._item_count = math.prod(loop.extent for loop in loops)
        if not loops:
            yield {}
            return
        with self.code.loop(self.kernel.begin, self.kernel.end) as item:
            positions, rest = {}, item.index
            for loop in reversed(loops[1:]):
                rest, own = self.code.split(rest, loop.extent, self._item_count)
                positions[loop.axis] = Position(own)
            yield {**positions, loops[0].axis: Position(rest)}

    @contextmanager
    def over(self, loops: Sequence[Loop]) -> Iterator[Positions]:
        """Run the region's share of these loops."""
        shared = _shared_loops(loops) if self._rows is None else []
        with (
            self._over_items(shared) if self._rows is None else self._over_rows() as outer,
            nested_loops(self.code, loops[len(shared) :], outer, []) as positions,
        ):
            yield positions

    @contextmanager
    def part_of(self, extent: int, outer: Sequence[Loop] = ()) -> Iterator[tuple[Positions, Index, Index]]:
        """Inside all of the `outer` loops, the start and the stop of the region's share of one more."""
        if self._rows is None:
            self._item_count = extent
            with nested_loops(self.code, outer, {}, []) as positions:
                yield positions, self.kernel.begin, self.kernel.end
        else:
            with self.over(outer) as positions:
                yield positions, 0, extent

    def groups(self, lanes: Lanes, unroll: int) -> Iterator[list[Point]]:
        """The groups of `unroll` vectors, each yielded inside the loops that reach it."""
        rounds = unroll * lanes.pace
        count = ceil_divide(lanes.extent, rounds)
        outer_items = typical(math.prod(loop.extent for loop in _shared_loops(lanes.outer)))
        with ExitStack() as stack:
            groups = None
            if outer_items < min(_ENOUGH_ITEMS // 2, typical(count)):
                positions, first, stop = stack.enter_context(self.part_of(count, lanes.outer))
                groups = first, stop
            else:
                positions = stack.enter_context(self.over(lanes.outer))
            for start, length in cover(self.code, lanes.extent, rounds, lanes.pace, groups):
                yield lanes.points(positions, start, length)


def _shared_loops(loops: Sequence[Loop]) -> Sequence[Loop]:
    """The fewest outer loops that have enough rounds between them."""
    sizes = itertools.accumulate((typical(loop.extent) for loop in loops), operator.mul)
    return loops[: next((count for count, size in enumerate(sizes, 1) if size >= _ENOUGH_ITEMS), len(loops))]
