"""While and If as brackets around their bodies, so that every other pass sees one flat list."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.control import Block, If, While
from litekiln.kernels.ir.expression import INT32, cast, load
from litekiln.kernels.ir.primitives import Map, Primitive, Scan
from litekiln.kernels.passes.loops import Closing, Opening, Test, copy, separate_updates


@dataclass(frozen=True, eq=False)
class EnterWhile(Opening):
    loop: While
    flag: Buffer

    @property
    def whole_reads(self) -> list[Buffer]:
        return [self.loop.enters, *(carry.initial for carry in self.loop.carries)]

    @property
    def writes(self) -> list[Buffer]:
        return [carry.current for carry in self.loop.carries]

    def steps(self) -> list[Primitive]:
        starts = [copy(carry.initial, carry.current, self.origin) for carry in self.loop.carries]
        return [*starts, _set_flag(self.flag, self.loop.enters, self.origin)]


@dataclass(frozen=True, eq=False)
class LeaveWhile(Closing):
    loop: While
    flag: Buffer

    @property
    def whole_reads(self) -> list[Buffer]:
        return list(self.loop.block.results)

    @property
    def writes(self) -> list[Buffer]:
        return self.loop.writes

    def steps(self, wanted: Container[Buffer], body_length: int) -> list[Primitive]:
        carries, origin = self.loop.carries, self.origin
        closing = [_set_flag(self.flag, self.loop.repeats, origin)]
        closing += [copy(carry.update, carry.current, origin) for carry in carries]
        test = Test(self.flag, body_length + len(closing), repeats=True, origin=origin)
        results = [copy(carry.current, carry.state, origin) for carry in carries if carry.state in wanted]
        return [*closing, test, *results]


@dataclass(frozen=True, eq=False)
class EnterBranch(Opening):
    condition: Buffer
    flag: Buffer
    is_else: bool
    buffer_fields = ("condition",)

    @property
    def writes(self) -> list[Buffer]:
        return []

    def steps(self) -> list[Primitive]:
        return [_set_flag(self.flag, self.condition, self.origin, is_negated=self.is_else)]


@dataclass(frozen=True, eq=False)
class LeaveBranch(Closing):
    """Both branches fill `outputs`, but they count as written only once the second has ended."""

    flag: Buffer
    results: tuple[Buffer, ...]  # nothing else reads these
    outputs: tuple[Buffer, ...]
    is_else: bool

    @property
    def whole_reads(self) -> list[Buffer]:
        return list(self.results)

    @property
    def writes(self) -> list[Buffer]:
        return list(self.outputs) if self.is_else else []

    def steps(self, wanted: Container[Buffer], body_length: int) -> list[Primitive]:
        pairs = zip(self.results, self.outputs, strict=True)
        copies = [copy(result, output, self.origin) for result, output in pairs if output in wanted]
        return [*copies, Test(self.flag, body_length + len(copies), repeats=False, origin=self.origin)]


def _set_flag(flag: Buffer, condition: Buffer, origin: tuple[int, ...], is_negated: bool = False) -> Map:
    value = load(condition, [0] * condition.rank)
    return Map(flag, cast(~value if is_negated else value, INT32), origin=origin)


def open_control_flow(primitives: Sequence[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step for primitive in primitives for step in _opened(primitive)]


def _opened(primitive: Primitive) -> Iterator[Primitive]:
    if isinstance(primitive, While):
        yield from _opened_while(primitive)
    elif isinstance(primitive, If):
        yield from _opened_branch(primitive, primitive.then, is_else=False)
        yield from _opened_branch(primitive, primitive.otherwise, is_else=True)
    elif isinstance(primitive, Scan):
        yield replace(primitive, body=tuple(open_control_flow(primitive.body, set())))
    else:
        yield primitive


def _opened_while(loop: While) -> Iterator[Primitive]:
    flag, origin = Buffer((), INT32), loop.origin
    carries, copies = separate_updates(loop.carries, loop.body, origin)
    loop = replace(loop, carries=carries)
    yield EnterWhile(loop, flag, origin=origin)
    yield from open_control_flow(loop.body, set())
    yield from copies
    yield LeaveWhile(loop, flag, origin=origin)


def _opened_branch(choice: If, block: Block, is_else: bool) -> Iterator[Primitive]:
    flag, origin = Buffer((), INT32), choice.origin
    results = tuple(replace(output) for output in choice.outputs)
    yield EnterBranch(choice.condition, flag, is_else, origin=origin)
    yield from open_control_flow(block.primitives, set())
    yield from (copy(given, own, origin) for given, own in zip(block.results, results, strict=True))
    yield LeaveBranch(flag, results, choice.outputs, is_else, origin=origin)
