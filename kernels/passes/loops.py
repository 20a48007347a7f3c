"""Scans as brackets around their bodies, so that every other pass sees one flat list."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import as_index, axes, load
from litekiln.kernels.ir.indexing import flatten
from litekiln.kernels.ir.primitives import Map, Primitive, Scan, Scatter


@dataclass(frozen=True, eq=False)
class Enter(Primitive):
    scan: Scan

    @property
    def whole_reads(self) -> list[Buffer]:
        return [carry.initial for carry in self.scan.carries]

    @property
    def writes(self) -> list[Buffer]:
        return [self.scan.counter, *(carry.current for carry in self.scan.carries)]

    def steps(self) -> list[Primitive]:
        starts = [copy(carry.initial, carry.current, self.origin) for carry in self.scan.carries]
        return [*starts, Map(self.scan.counter, as_index(0), origin=self.origin)]


@dataclass(frozen=True, eq=False)
class Leave(Primitive):
    scan: Scan

    @property
    def whole_reads(self) -> list[Buffer]:
        return [carry.update for carry in self.scan.carries]

    @property
    def writes(self) -> list[Buffer]:
        return self.scan.writes

    def steps(self, wanted: Container[Buffer], body_length: int) -> list[Primitive]:
        """Keep the histories that are `wanted`, pass the states on, go round, and hand the states out."""
        carries = self.scan.carries
        closing: list[Primitive] = [
            self._record(carry.update, carry.history) for carry in carries if carry.history in wanted
        ]
        closing += [copy(carry.update, carry.current, self.origin) for carry in carries]
        closing.append(
            Repeat(self.scan.counter, self.scan.steps, body_length + len(closing), origin=self.origin)
        )
        return closing + [
            copy(carry.current, carry.state, self.origin) for carry in carries if carry.state in wanted
        ]

    def _record(self, update: Buffer, history: Buffer) -> Scatter:
        indices = axes(update.shape)
        position = flatten((load(self.scan.counter, ()), *indices), history.shape)
        return Scatter(
            history, None, update.shape, position, load(update, indices), is_distinct=True, origin=self.origin
        )


@dataclass(frozen=True, eq=False)
class Repeat(Primitive):
    """Add one to `counter` and, unless it has reached `count`, go back over the last `length` steps."""

    counter: Buffer
    count: int
    length: int
    buffer_fields = ("counter",)

    @property
    def writes(self) -> list[Buffer]:
        return [self.counter]


@dataclass(frozen=True, eq=False)
class Loop:
    """A Repeat together with the steps that it goes back over."""

    counter: Buffer
    count: int
    body: list[Primitive | Loop]


def nest_loops(steps: Sequence[Primitive]) -> list[Primitive | Loop]:
    nested: list[Primitive | Loop] = []
    starts: list[int] = []  # the position of the first step of each
    for position, step in enumerate(steps):
        if isinstance(step, Repeat):
            first = bisect.bisect_left(starts, position - step.length)
            nested[first:] = [Loop(step.counter, step.count, nested[first:])]
            starts[first:] = [position - step.length]
        else:
            nested.append(step)
            starts.append(position)
    return nested


def copy(source: Buffer, target: Buffer, origin: tuple[int, ...] = ()) -> Map:
    return Map(target, load(source, axes(source.shape)), origin=origin)


def open_scans(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step for primitive in primitives for step in _opened(primitive)]


def _opened(primitive: Primitive) -> Iterator[Primitive]:
    if not isinstance(primitive, Scan):
        yield primitive
        return
    origin = primitive.origin
    if primitive.steps == 0:
        yield from (copy(carry.initial, carry.state, origin) for carry in primitive.carries)
        return
    # An update may be another state, or a view of one, which the closing copies would overwrite.
    fresh = [Buffer(carry.update.shape, carry.update.dtype) for carry in primitive.carries]
    pairs = list(zip(primitive.carries, fresh, strict=True))
    scan = replace(primitive, carries=tuple(replace(carry, update=update) for carry, update in pairs))
    yield Enter(scan, origin=origin)
    yield from open_scans(list(primitive.body), set())
    yield from (copy(carry.update, update, origin) for carry, update in pairs)
    yield Leave(scan, origin=origin)
