"""The part of a nest that one call of its kernel computes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from litekiln.kernels.cpu.kernel import Kernel, Task
from litekiln.kernels.cpu.loops.lanes import Lanes, Positions, nested_loops
from litekiln.kernels.cpu.loops.nest import Loop, Nest
from litekiln.kernels.cpu.vectors.evaluator import Point, Position
from litekiln.kernels.llvm.function import Index, as_value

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

    def finish(self, name: str) -> Task:
        if self._rows is None:
            return self.kernel.finish(name, self._item_count)
        return self.kernel.finish(name, len(self._rows), first_row=self._rows.start)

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
            positions, rest = {}, as_value(item.index)
            for loop in reversed(loops[1:]):
                positions[loop.axis] = Position(self.code.binary("urem", rest, loop.extent))
                rest = self.code.binary("udiv", rest, loop.extent)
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
        whole, outer_items = (
            lanes.extent // rounds,
            math.prod(loop.extent for loop in _shared_loops(lanes.outer)),
        )
        if outer_items < min(_ENOUGH_ITEMS // 2, whole):
            with self.part_of(whole, lanes.outer) as (positions, start, stop):
                yield from self._along(lanes, rounds, positions, start, stop)
        else:
            with self.over(lanes.outer) as positions:
                yield from self._along(lanes, rounds, positions, 0, whole)

    def _along(
        self, lanes: Lanes, rounds: int, positions: Positions, start: Index, stop: Index
    ) -> Iterator[list[Point]]:
        """Some whole groups of the stepping loop. Whoever has the last of them does what is left over too."""
        code, (whole, rest) = self.code, divmod(lanes.extent, rounds)
        if whole:
            with code.loop(start, stop) as loop:
                yield lanes.points(positions, code.linear(0, (loop.index, rounds)), rounds)
        if rest:
            with ExitStack() as stack:
                if not isinstance(stop, int):
                    stack.enter_context(code.when(code.compare("eq", stop, whole)))
                yield lanes.points(positions, whole * rounds, rest)


def _shared_loops(loops: Sequence[Loop]) -> Sequence[Loop]:
    """The fewest outer loops that have enough rounds between them."""
    sizes = itertools.accumulate((loop.extent for loop in loops), operator.mul)
    return loops[: next((count for count, size in enumerate(sizes, 1) if size >= _ENOUGH_ITEMS), len(loops))]
