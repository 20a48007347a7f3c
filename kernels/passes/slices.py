"""Primitives that move nothing, because one buffer lies inside another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from litekiln.graph.extents import same
from litekiln.graph.tensor import Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Producer


class Part(NamedTuple):
    """Where a buffer lies inside another: from `start` along `axis`, and along all of the other axes."""

    whole: Buffer
    axis: int
    start: int


@dataclass(frozen=True, eq=False)
class Slice(Producer):
    """A run of the source along one axis, which is read where it lies."""

    source: Buffer
    axis: int
    start: int
    buffer_fields = ("source",)


@dataclass(frozen=True, eq=False)
class Concatenate(Producer):
    """The parts side by side along one axis. Their producers write them straight into the output."""

    parts: tuple[Buffer, ...]
    axis: int

    @property
    def whole_reads(self) -> list[Buffer]:
        return list(self.parts)


def is_contiguous(shape: Shape, axis: int) -> bool:
    """Whether a run along this axis is one run of a row-major buffer."""
    return same(math.prod(shape[:axis]), 1)
