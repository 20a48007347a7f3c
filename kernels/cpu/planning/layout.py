"""Where each element of a buffer is in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from litekiln.graph.extents import is_fixed, same
from litekiln.graph.integers import ceil_divide, round_up
from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.indexing import flatten

CACHE_LINE = 64
_SMALL_PLANE_BYTES = 4 * CACHE_LINE
_LOAD_OFFSET_BYTES = 16  # NEON's loads take offsets in these units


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

    def __bool__(self) -> bool:
        return any(self.sides)

    def joined(self, other: Halo) -> Halo:
        top, bottom, left, right = map(max, self.sides, other.sides)
        return Halo(top, bottom, left, right, self.fill if self else other.fill)


@dataclass(frozen=True)
class RowMajor:
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        return self.size

    @property
    def image_pitch(self) -> int:
        return math.prod(self.shape[1:])

    def position(self, indices: Sequence[Expr]) -> Expr:
        return flatten(indices, self.shape)

    def __str__(self) -> str:
        return "row-major"


@dataclass(frozen=True)
class Planes:
    """An image as [batch][plane][y][x][`block` channels]. With one plane it is NHWC.

    When a block is as many channels as a vector has lanes, a vector of bytes is four neighbouring
    pixels, whatever the channel count. A row's right halo is also the next row's left one.
    Distances are in elements.
    """

    shape: Shape
    block: int
    halo: Halo
    start: int  # where a plane's first pixel is
    row_pitch: int
    plane_pitch: int
    image_pitch: int

    @staticmethod
    def of(shape: Shape, dtype: DType, block: int, halo: Halo, rows_held: int | None = None) -> Planes:
        """With `rows_held`, each plane has room for only so many rows, those of the halo included."""
        line, planes = CACHE_LINE // dtype.size, _plane_count(shape, block)
        gap = max(halo.left, halo.right)
        row_pitch = (shape[2] + gap) * block
        if gap and CACHE_LINE % block == 0:
            row_pitch = round_up(row_pitch, line)
        rows_above, rows = (halo.top, shape[1] + halo.bottom) if rows_held is None else (0, rows_held)
        start = round_up(rows_above * row_pitch + halo.left * block, line)
        plane_pitch = start + rows * row_pitch
        if planes > 1 and is_fixed(plane_pitch) and plane_pitch * dtype.size < _SMALL_PLANE_BYTES:
            plane_pitch = round_up(plane_pitch, _LOAD_OFFSET_BYTES // dtype.size)
        elif planes > 1:  # an odd number of lines spreads the planes over the cache's sets
            plane_pitch = (ceil_divide(plane_pitch, line) // 2 * 2 + 1) * line
        return Planes(shape, block, halo, start, row_pitch, plane_pitch, planes * plane_pitch)

    @property
    def plane_count(self) -> int:
        return _plane_count(self.shape, self.block)

    @property
    def size(self) -> int:
        """The elements to set aside."""
        return self.shape[0] * self.image_pitch

    @property
    def reach(self) -> int:
        """One more than the greatest position. In a band, the base moves so that those in use are held."""
        last_plane = (self.shape[0] - 1) * self.image_pitch + (self.plane_count - 1) * self.plane_pitch
        return last_plane + self.start + (self.shape[1] + self.halo.bottom) * self.row_pitch

    def position(self, indices: Sequence[Expr]) -> Expr:
        batch, y, x, channel = indices
        if self.plane_count == 1:
            return self.position_in_plane(batch, 0, y, x) + channel
        return self.position_in_plane(batch, channel // self.block, y, x) + channel % self.block

    def position_in_plane(self, batch: Expr, plane: Expr | int, y: Expr, x: Expr) -> Expr:
        first_row = batch * self.image_pitch + plane * self.plane_pitch
        return first_row + y * self.row_pitch + x * self.block + self.start

    def __str__(self) -> str:
        planes = f"planes of {self.block}" if not same(self.block, self.shape[3]) else "row-major"
        return f"{planes}, halo {self.halo.sides}" if self.halo else planes


def _plane_count(shape: Shape, block: int) -> int:
    return 1 if same(block, shape[3]) else ceil_divide(shape[3], block)


Layout = RowMajor | Planes
