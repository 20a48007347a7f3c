"""Sliding windows, and the shape rules of convolutions and pools."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from litekiln.graph.extents import maximum
from litekiln.graph.integers import ceil_divide
from litekiln.graph.shapes.operands import Operands, check
from litekiln.graph.tensor import Shape

_AXIS_NAMES = ("depth", "height", "width")


class Window(NamedTuple):
    """A window on one axis: tap t of output o reads input `o * stride + t * dilation - before`."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int
    output: int


def window(extent: int, size: int, stride: int, dilation: int, padding: str) -> Window:
    """Slide a window of `size` taps over `extent` elements, with "SAME" or "VALID" padding."""
    check(
        size > 0 and min(stride, dilation) > 0,
        f"window size {size}, stride {stride} and dilation {dilation} must all be positive",
    )
    span = (size - 1) * dilation + 1
    starts = extent if padding == "SAME" else extent - span + 1
    check(starts > 1 - 2 * stride, f"a window that spans {span} does not fit in {extent}")
    output = max(0, ceil_divide(starts, stride))
    total = maximum(0, (output - 1) * stride + span - extent)
    return Window(size, stride, dilation, total // 2, total - total // 2, output)


def windows(options: Mapping[str, Any], extents: Shape, sizes: Sequence[int] | None = None) -> list[Window]:
    """The window on each spatial axis, in the tensor's order. A pool has its `sizes` in its options.

    For a transposed convolution, `extents` are those of its output, and `Window.output` is its input's.
    """
    names = _AXIS_NAMES[-len(extents) :]
    sizes = sizes or [options[f"filter_{name}"] for name in names]
    return [
        window(
            extent,
            size,
            options[f"stride_{name[0]}"],
            options.get(f"dilation_{name[0]}_factor", 1),
            options["padding"],
        )
        for extent, size, name in zip(extents, sizes, names, strict=True)
    ]


def _slid(operands: Operands, image: Shape, channels: int, sizes: Shape | None = None) -> Shape:
    return (image[0], *[axis.output for axis in windows(operands.options, image[1:-1], sizes)], channels)


def _spread(operands: Operands, image: Shape, channels: int, sizes: Shape | None = None) -> Shape:
    """The image that these windows would reduce to `image`, with nothing left over."""
    same = operands.options["padding"] == "SAME"
    axes = windows({**operands.options, "padding": "SAME"}, image[1:-1], sizes)  # these always fit
    extents = [
        extent * axis.stride if same else (extent - 1) * axis.stride + axis.size
        for extent, axis in zip(image[1:-1], axes, strict=True)
    ]
    return (image[0], *extents, channels)


def check_bias(operands: Operands, position: int, channels: int) -> None:
    if operands.has(position):
        operands.require_size(position, channels)


def _image_and_filter(operands: Operands, rank: int, image_position: int = 0) -> tuple[Shape, Shape]:
    image = operands.shape(image_position, rank)
    weights = operands.shape(1, rank)
    check(0 not in image[1:] + weights, f"the image {image} or the filter {weights} is empty")
    return image, weights


def _check_channels(agree: bool, image: Shape, weights: Shape) -> None:
    check(agree, f"the channels of the image {image} do not suit the filter {weights}")


def conv_2d(operands: Operands) -> Shape:
    operands.expect(2, 3)
    image, weights = _image_and_filter(operands, 4)
    groups, remainder = divmod(int(image[3]), weights[3])  # the groups are never free
    _check_channels(remainder == 0 and weights[0] % groups == 0, image, weights)
    check_bias(operands, 2, weights[0])
    return _slid(operands, image, weights[0], weights[1:3])


def depthwise_conv_2d(operands: Operands) -> Shape:
    operands.expect(2, 3)
    image, weights = _image_and_filter(operands, 4)
    _check_channels(weights[0] == 1 and weights[3] % int(image[3]) == 0, image, weights)
    check_bias(operands, 2, weights[3])
    return _slid(operands, image, weights[3], weights[1:3])


def conv_3d(operands: Operands) -> Shape:
    operands.expect(2, 3)
    image, weights = _image_and_filter(operands, 5)
    _check_channels(image[4] == weights[3], image, weights)
    check_bias(operands, 2, weights[4])
    return _slid(operands, image, weights[4], weights[:3])


def transpose_conv(operands: Operands) -> Shape:
    operands.expect(3, 4)
    image, weights = _image_and_filter(operands, 4, image_position=2)
    _check_channels(image[3] == weights[3], image, weights)
    check_bias(operands, 3, weights[0])
    output = tuple(operands.integers(0, (4,)))
    fits = output[3] == weights[0] and _slid(operands, output, image[3], weights[1:3]) == image
    check(fits, f"the image {image} and the filter {weights} cannot give an output of shape {output}")
    return output


def transpose_conv_with_bias(operands: Operands) -> Shape:
    operands.expect(3)
    image, weights = _image_and_filter(operands, 4)
    _check_channels(image[3] == weights[3], image, weights)
    check_bias(operands, 2, weights[0])
    return _spread(operands, image, weights[0], weights[1:3])


def pool(operands: Operands, rank: int = 4) -> Shape:
    operands.expect(1)
    image = operands.shape(0, rank)
    return _slid(operands, image, image[-1])


def pool_3d(operands: Operands) -> Shape:
    return pool(operands, rank=5)


def pool_with_indices(operands: Operands) -> list[Shape]:
    return [pool(operands)] * 2


def unpool(operands: Operands) -> Shape:
    operands.expect(2)
    image = operands.shape(0, 4)
    operands.require_shape(1, image)
    return _spread(operands, image, image[3])


def resize(operands: Operands) -> Shape:
    operands.expect(2)
    image = operands.shape(0, 4)
    size = operands.integers(1, (2,))
    check(all(side > 0 for side in size), f"the new size {size} must be positive")
    check(0 not in image[1:3], f"the image {image} is empty")
    return (image[0], *size, image[3])


def resize_bilinear(operands: Operands) -> Shape:
    both = operands.options["align_corners"] and operands.options["half_pixel_centers"]
    check(not both, "align_corners and half_pixel_centers cannot both be set")
    return resize(operands)
