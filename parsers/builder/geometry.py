"""Where the windows of a convolution or a pool lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from litekiln.graph.shapes.operands import check
from litekiln.parsers.builder.extents import Extent, Extents, Size, ceiling_quotient, fixed, maximum


class Sweep(NamedTuple):
    """The windows along one spatial axis, with the padding before and after it."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Extent = 0
    after: Extent = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def window_count(self, extent: Extent) -> Extent:
        """How many windows fit."""
        if self == self.same(extent):
            return ceiling_quotient(extent, self.stride)
        padded = self.before + extent + self.after
        fits = isinstance(padded, Size) or padded >= self.span
        check(fits, f"a window that spans {self.span} does not fit in {padded}")
        return (padded - self.span) // self.stride + 1

    def same(self, extent: Extent, lower: bool = False) -> Sweep:
        """These windows with SAME padding, whose odd element goes after the axis, or before it if `lower`."""
        last_start = (ceiling_quotient(extent, self.stride) - 1) * self.stride
        total = maximum(last_start + self.span - extent, 0)
        before = total - total // 2 if lower else total // 2
        return self._replace(before=before, after=total - before)

    def is_same(self, extent: Extent) -> bool:
        """Whether SAME padding gives these very windows, at every size if the axis is free."""
        same = self.same(extent)
        return (self.before, self.window_count(extent)) == (same.before, same.window_count(extent))


def sweeps(
    window: Sequence[Extent],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> list[Sweep]:
    """A sweep for each spatial axis. `pads` has all the amounts before, and then all those after."""
    sizes, rank = fixed(window), len(window)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    described = (
        f"window {list(sizes)}, strides {list(strides)}, dilations {list(dilations)}, pads {list(pads)}"
    )
    check(len(strides) == len(dilations) == len(pads) / 2 == rank > 0, f"lengths disagree: {described}")
    check(min(*sizes, *strides, *dilations) > 0 and min(pads) >= 0, f"out of range: {described}")
    check(max(*sizes, *strides, *dilations) < 2**15, f"too large for TfLite: {described}")
    return [Sweep(*row) for row in zip(sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)]


def with_same_padding(axes: Sequence[Sweep], extents: Extents, lower: bool = False) -> list[Sweep]:
    check(
        len(axes) == len(extents), f"a window of {len(axes)} axes does not suit {len(extents)} spatial axes"
    )
    return [axis.same(extent, lower) for axis, extent in zip(axes, extents, strict=True)]


def margins(axes: Sequence[Sweep]) -> list[tuple[Extent, Extent]]:
    """The padding of every axis of an image with its channels last."""
    return [(0, 0), *[(axis.before, axis.after) for axis in axes], (0, 0)]


def swept_shape(image: Extents, axes: Sequence[Sweep], channels: Extent) -> Extents:
    """The shape of a convolved or pooled image with its channels last. Raises if a window does not fit."""
    return (
        image[0],
        *[axis.window_count(extent) for axis, extent in zip(axes, image[1:-1], strict=True)],
        channels,
    )


def stride_options(axes: Sequence[Sweep]) -> dict[str, int]:
    return {f"stride_{name}": axis.stride for name, axis in zip("dhw"[-len(axes) :], axes, strict=True)}
