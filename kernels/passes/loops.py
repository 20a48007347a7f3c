"""Scans as brackets around their bodies, so that every other pass sees one flat list."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from litekiln.graph.extents import same
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.control import Carried
from litekiln.kernels.ir.expression import Expr, as_index, axes, load
from litekiln.kernels.ir.indexing import flatten, is_same_position
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Carry, Map, Primitive, Scan, Scatter, View

State = TypeVar("State", Carry, Carried)


@dataclass(frozen=True, eq=False)
class Opening(Primitive):
    """The bracket before a body. It writes the states that the body reads."""

    def steps(self) -> list[Primitive]:
        """What a plan runs before the body."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Closing(Primitive):
    """The bracket after a body. What the body wrote cannot be read past it."""

    def steps(self, wanted: Container[Buffer], body_length: int) -> list[Primitive]:
        """What a plan runs after the body's own steps."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Hold(Primitive):
    """Keeps buffers in memory before a loop. Fused into their readers, they would be computed each round."""

    buffers: tuple[Buffer, ...]

    @property
    def whole_reads(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if not buffer.is_constant]

    @property
    def writes(self) -> list[Buffer]:
        return []


@dataclass(frozen=True, eq=False)
class Enter(Opening):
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
class Leave(Closing):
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
    body: list[Statement]


@dataclass(frozen=True, eq=False)
class Test(Primitive):
    """The last `length` steps run only if `flag` is set before them; if it `repeats`, until it is not."""

    flag: Buffer
    length: int
    repeats: bool
    buffer_fields = ("flag",)

    @property
    def writes(self) -> list[Buffer]:
        return []


@dataclass(frozen=True, eq=False)
class Tested:
    """A Test together with the steps that it decides on."""

    flag: Buffer
    repeats: bool
    body: list[Statement]


Statement = Primitive | Loop | Tested


def nest_loops(steps: Sequence[Primitive]) -> list[Statement]:
    nested: list[Statement] = []
    starts: list[int] = []  # the position of the first step of each
    for position, step in enumerate(steps):
        if isinstance(step, Repeat | Test):
            first = bisect.bisect_left(starts, position - step.length)
            if isinstance(step, Repeat):
                nested[first:] = [Loop(step.counter, step.count, nested[first:])]
            else:
                nested[first:] = [Tested(step.flag, step.repeats, nested[first:])]
            starts[first:] = [position - step.length]
        else:
            nested.append(step)
            starts.append(position)
    return nested


def copy(source: Buffer, target: Buffer, origin: tuple[int, ...] = ()) -> Map:
    return Map(target, load(source, axes(source.shape)), origin=origin)


def copied_buffer(value: Expr, output: Buffer) -> Buffer | None:
    """The buffer whose bytes `output` gets, if `value` does no more than copy them."""
    if (
        value.op is not Op.LOAD
        or value.detail.dtype is not output.dtype
        or not same(value.detail.size, output.size)
    ):
        return None
    read, written = flatten(value.args, value.detail.shape), flatten(axes(output.shape), output.shape)
    return value.detail if is_same_position(read, written) else None


def separate_updates(
    carries: Sequence[State], body: Sequence[Primitive], origin: tuple[int, ...]
) -> tuple[tuple[State, ...], list[Map]]:
    """The carries with updates that are safe to pass on, and the copies that fill the new ones.

    An update may lie in another state, which the closing copies would overwrite: it may be that state, a view
    of it, or a Scatter that a plan runs in place.
    """
    bases: dict[Buffer, Buffer] = {}
    for step in body:
        if isinstance(step, View):
            bases[step.output] = bases.get(step.source, step.source)
        elif isinstance(step, Scatter) and step.initial is not None:
            source = copied_buffer(step.initial, step.output) or step.output
            bases[step.output] = bases.get(source, source)
    unsafe = {carry.current for carry in carries}
    unsafe.update(step.output for step in body if isinstance(step, Scatter))
    separated, copies = [], []
    for carry in carries:
        base = bases.get(carry.update, carry.update)
        if base in unsafe and base is not carry.current:
            copies.append(copy(carry.update, Buffer(carry.update.shape, carry.update.dtype), origin))
            carry = replace(carry, update=copies[-1].output)
        separated.append(carry)
    return tuple(separated), copies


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
    carries, copies = separate_updates(primitive.carries, primitive.body, origin)
    scan = replace(primitive, carries=carries)
    yield Enter(scan, origin=origin)
    yield from open_scans(list(primitive.body), set())
    yield from copies
    yield Leave(scan, origin=origin)
