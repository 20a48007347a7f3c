"""The primitives whose bodies run as often as the data says. A body may read any earlier buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Primitive


@dataclass(frozen=True)
class Block:
    """Primitives, and the buffers that they hand to the While or the If around them."""

    primitives: tuple[Primitive, ...]
    results: tuple[Buffer, ...]

    def captured(self, given: Iterable[Buffer] = ()) -> list[Buffer]:
        """What it reads from outside, apart from the `given` buffers."""
        inner = {*given, *(buffer for step in self.primitives for buffer in step.writes)}
        wanted = [buffer for step in self.primitives for buffer in step.reads]
        return [buffer for buffer in dict.fromkeys([*wanted, *self.results]) if buffer not in inner]


@dataclass(frozen=True)
class Carried:
    """One state of a While. All four have the same shape and type."""

    initial: Buffer
    current: Buffer  # what the body reads
    update: Buffer  # what the body computes for the next round
    state: Buffer  # the value after the last round


@dataclass(frozen=True, eq=False)
class While(Primitive):
    """Runs `body` if the bool `enters` is true, and again for as long as it makes `repeats` true."""

    enters: Buffer
    carries: tuple[Carried, ...]
    body: tuple[Primitive, ...]
    repeats: Buffer

    @property
    def block(self) -> Block:
        return Block(self.body, (self.repeats, *(carry.update for carry in self.carries)))

    @property
    def whole_reads(self) -> list[Buffer]:
        captured = self.block.captured(carry.current for carry in self.carries)
        return [self.enters, *(carry.initial for carry in self.carries), *captured]

    @property
    def writes(self) -> list[Buffer]:
        return [carry.state for carry in self.carries]


@dataclass(frozen=True, eq=False)
class If(Primitive):
    """Runs one of two blocks, by the bool `condition`. The outputs are that block's results."""

    condition: Buffer
    then: Block
    otherwise: Block
    outputs: tuple[Buffer, ...]

    @property
    def whole_reads(self) -> list[Buffer]:
        return [self.condition, *self.then.captured(), *self.otherwise.captured()]

    @property
    def writes(self) -> list[Buffer]:
        return list(self.outputs)


def blocks_of(primitive: Primitive) -> Sequence[Block]:
    """Those of a While or an If. Any other primitive has none."""
    if isinstance(primitive, While):
        return [primitive.block]
    return [primitive.then, primitive.otherwise] if isinstance(primitive, If) else []
