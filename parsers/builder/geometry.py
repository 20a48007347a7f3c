"""Where the windows of a convolution or a pool lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from litekiln.graph.shapes import window
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import Shape


class Sweep(NamedTuple):
    """The windows along one spatial axis, with the padding before and after it."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: int) -> int:
        """How many windows fit."""
        padded = self.before + extent + self.after
        check(padded >= self.span, f"a window that spans {self.span} does not fit in {padded}")
        return (padded - self.span) // self.stride + 1

    def same(self, extent: int, lower: bool = False) -> Sweep:
        """These windows with SAME padding, whose odd element goes after the axis, or before it if `lower`."""
        placed = window(extent, self.size, self.stride, self.dilation, "SAME")
        before, after = (placed.after, placed.before) if lower else (placed.before, placed.after)
        return self._replace(before=before, after=after)

    def is_same(self, extent: int) -> bool:
        """Whether SAME padding gives these very windows."""
        same = self.same(extent)
        return (self.before, self.count(extent)) == (same.before, same.count(extent))


def sweeps(
    sizes: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = (), pads: Sequence[int] = ()
) -> list[Sweep]:
    """A sweep for each spatial axis. `pads` has all the amounts before, and then all those after."""
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    described = (
        f"window {list(sizes)}, strides {list(strides)}, dilations {list(dilations)}, pads {list(pads)}"
    )
    check(len(strides) == len(dilations) == len(pads) / 2 == rank > 0, f"lengths disagree: {described}")
    check(min(*sizes, *strides, *dilations) > 0 and min(pads) >= 0, f"out of range: {described}")
    check(max(*sizes, *strides, *dilations) < 2**15, f"too large for TfLite: {described}")
    return [Sweep(*row) for row in zip(sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)]


def with_same_padding(axes: Sequence[Sweep], extents: Shape, lower: bool = False) -> list[Sweep]:
    check(
        len(axes) == len(extents), f"a window of {len(axes)} axes does not suit {len(extents)} spatial axes"
    )
    return [axis.same(extent, lower) for axis, extent in zip(axes, extents, strict=True)]


def margins(axes: Sequence[Sweep]) -> list[tuple[int, int]]:
    """The padding of every axis of an image with its channels last."""
    return [(0, 0), *[(axis.before, axis.after) for axis in axes], (0, 0)]


def stride_options(axes: Sequence[Sweep]) -> dict[str, int]:
    return {f"stride_{name}": axis.stride for name, axis in zip("dhw"[-len(axes) :], axes, strict=True)}
