"""Where each element of a buffer is in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.indexing import flatten

CACHE_LINE = 64
# Memory that litekiln owns may be read this far before its start and past its end.
SLACK_BYTES = 2048


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Halo:
    """Pixels of `fill` stored round an image, so that windows need no bounds tests."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0
    fill: int = 0

    @property
    def sides(self) -> tuple[int, int, int, int]:
        return self.top, self.bottom, self.left, self.right

    def joined(self, other: Halo) -> Halo:
        top, bottom, left, right = map(max, self.sides, other.sides)
        return Halo(top, bottom, left, right, self.fill if any(self.sides) else other.fill)


@dataclass(frozen=True)
class RowMajor:
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def position(self, indices: Sequence[Expr]) -> Expr:
        return flatten(indices, self.shape)


@dataclass(frozen=True)
class Planes:
    """An image as [batch][plane][y][x][`block` channels]. With one plane it is NHWC.

    When a block is as many channels as a vector has lanes, a vector of bytes is four neighbouring
    pixels, whatever the channel count. A row's right halo is also the next row's left one.
    """

    shape: Shape
    dtype: DType
    block: int
    halo: Halo = Halo()

    @property
    def plane_count(self) -> int:
        return -(-self.shape[3] // self.block)

    @property
    def has_halo(self) -> bool:
        return any(self.halo.sides)

    @cached_property
    def row_pitch(self) -> int:
        gap = max(self.halo.left, self.halo.right)
        pitch = (self.shape[2] + gap) * self.block
        return self._aligned(pitch) if gap and CACHE_LINE % self.block == 0 else pitch

    @cached_property
    def start(self) -> int:
        """Where a plane's first pixel is."""
        return self._aligned(self.halo.top * self.row_pitch + self.halo.left * self.block)

    @cached_property
    def plane_pitch(self) -> int:
        pitch = self.start + (self.shape[1] + self.halo.bottom) * self.row_pitch
        if self.plane_count == 1:
            return pitch
        if pitch * self.dtype.size < 4 * CACHE_LINE:
            return round_up(pitch, 16 // self.dtype.size)  # NEON's loads take offsets in these units
        return self._aligned(pitch) | CACHE_LINE // self.dtype.size  # odd lines spread planes over the sets

    @property
    def image_pitch(self) -> int:
        return self.plane_count * self.plane_pitch

    @property
    def size(self) -> int:
        return self.shape[0] * self.image_pitch

    def _aligned(self, elements: int) -> int:
        return round_up(elements, CACHE_LINE // self.dtype.size)

    def position(self, indices: Sequence[Expr]) -> Expr:
        batch, y, x, channel = indices
        plane, lane = (
            (channel // self.block, channel % self.block) if self.plane_count > 1 else (channel * 0, channel)
        )
        return self.position_in_plane(batch, plane, y, x) + lane

    def is_last_channel(self, position: int) -> bool:
        plane, rest = divmod(position % self.image_pitch, self.plane_pitch)
        return plane * self.block + (rest - self.start) % self.block == self.shape[3] - 1

    def position_in_plane(self, batch: Expr, plane: Expr, y: Expr, x: Expr) -> Expr:
        return (
            batch * self.image_pitch
            + plane * self.plane_pitch
            + y * self.row_pitch
            + x * self.block
            + self.start
        )


Layout = RowMajor | Planes
