"""Spreads the innermost loops of a nest over the lanes of a vector, and runs the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from litekiln.graph.extents import is_fixed
from litekiln.graph.integers import ceil_divide
from litekiln.kernels.cpu.loops.nest import Loop, Strides
from litekiln.kernels.cpu.vectors.access import is_compact
from litekiln.kernels.cpu.vectors.evaluator import Point, Position
from litekiln.kernels.ir.expression import Expr, Terms
from litekiln.kernels.llvm.function import Function, Index
from litekiln.kernels.llvm.values import Value

Positions = Mapping[Expr, Position]


@dataclass(frozen=True)
class Lanes:
    """A vector holds all of the `inner` loops, for `pace` rounds of the `stepping` one."""

    outer: list[Loop]
    stepping: Loop | None
    inner: list[Loop]
    pace: int

    @staticmethod
    def plan(loops: Sequence[Loop], strides: Strides, leader: Terms, lanes: int) -> Lanes:
        """`leader` is the address that should be contiguous."""
        outer, inner = list(loops), list[Loop]()
        while outer:
            stepping = outer.pop()
            width = math.prod(loop.extent for loop in inner)
            if not is_fixed(leader.get(stepping.axis, 0)):
                return Lanes(outer, stepping, inner, 1)
            is_free = not is_fixed(stepping.extent)
            whole = Lanes(
                outer, stepping, inner, lanes // width if is_free else min(lanes // width, stepping.extent)
            )
            if inner and not whole._is_cheap(strides, leader, lanes):
                return Lanes(outer, stepping, inner, 1)
            if is_free or width * stepping.extent > lanes or not outer:
                return whole
            inner = [stepping, *inner]
        return Lanes([], None, [], 1)

    def _is_cheap(self, strides: Strides, leader: Terms, lanes: int) -> bool:
        assert self.stepping is not None
        patterns = self._patterns(self.pace)
        if not all(map(strides.are_fixed, patterns)):
            return False

        def distances(terms: Terms) -> tuple[int, ...]:
            return tuple(
                sum(terms.get(axis, 0) * pattern[lane] for axis, pattern in patterns.items())
                for lane in range(self.count(self.pace))
            )

        if distances(leader) != tuple(range(self.count(self.pace))) or not strides.are_regular(
            self.stepping.axis
        ):
            return False
        return self.count(1) <= 4 or all(is_compact(distances(terms), lanes) for terms in strides.addresses)

    @property
    def extent(self) -> int:
        return self.stepping.extent if self.stepping else 1

    @property
    def vector_count(self) -> int:
        return ceil_divide(self.extent, self.pace)

    def count(self, rounds: int) -> int:
        return rounds * math.prod(loop.extent for loop in self.inner)

    def _patterns(self, rounds: int) -> dict[Expr, tuple[int, ...]]:
        if self.stepping is None:
            return {}
        points = itertools.product(range(rounds), *(range(loop.extent) for loop in self.inner))
        return dict(
            zip((loop.axis for loop in [self.stepping, *self.inner]), zip(*points, strict=True), strict=True)
        )

    def points(self, positions: Positions, base: Index, rounds: int) -> list[Point]:
        """The vectors that cover `rounds` of the stepping loop, from `base`."""
        result = []
        for offset in range(0, rounds, self.pace):
            taken = min(self.pace, rounds - offset)
            own = {
                axis: Position(0, 0, pattern if any(pattern) else ())
                for axis, pattern in self._patterns(taken).items()
            }
            if self.stepping is not None:
                own[self.stepping.axis] = own[self.stepping.axis]._replace(base=base, offset=offset)
            result.append(Point({**positions, **own}, self.count(taken)))
        return result


@contextmanager
def nested_loops(
    code: Function, loops: Sequence[Loop], positions: Positions, carried: list[Value]
) -> Iterator[Positions]:
    """`carried` is a list that the body updates in place."""
    if not loops:
        yield positions
        return
    with code.loop(0, loops[0].extent, carried) as loop:
        carried[:] = loop.carried
        with nested_loops(
            code, loops[1:], {**positions, loops[0].axis: Position(loop.index)}, carried
        ) as inside:
            yield inside
        loop.carried = list(carried)
