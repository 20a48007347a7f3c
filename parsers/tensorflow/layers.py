"""TensorFlow's convolutions, pools, matrix products, normalizations and resizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import arithmetic, channels_first
from litekiln.parsers.builder.channels_first import to_first, to_last
from litekiln.parsers.builder.extents import Extent, Extents
from litekiln.parsers.builder.geometry import Sweep, sweeps, with_same_padding
from litekiln.parsers.builder.layers import convolve, convolve_transposed, matmul, swap_last_axes
from litekiln.parsers.builder.movement import move_axis, reshape
from litekiln.parsers.builder.pooling import local_response, pool
from litekiln.parsers.builder.resampling import NativeMode, resample, resize_natively, taps
from litekiln.parsers.builder.value import Value, cast
from litekiln.parsers.source import Node, Translator

_CHANNELS_FIRST = {"NHWC": False, "NDHWC": False, "NCHW": True, "NCDHW": True}


def _has_channels_first(node: Node) -> bool:
    return node.choose("data_format", _CHANNELS_FIRST, "NHWC")


def _in_either_layout(layer: Callable[[Node, Value], Value], position: int = 0) -> Translator:
    """A translator from a function of an image with its channels last."""

    def translate(node: Node) -> Value:
        image = node.input(position)
        return to_first(layer(node, to_last(image))) if _has_channels_first(node) else layer(node, image)

    return translate


def _spatial(node: Node, items: Sequence[Any], neutral: Any = None) -> list[Any]:
    """Of something given for every axis, the spatial part. That of batches and channels must be `neutral`."""
    batches, *spatial = items
    channels = spatial.pop(0 if _has_channels_first(node) else -1)
    check(
        neutral is None or batches == channels == neutral, f"{list(items)} reaches over batches or channels"
    )
    return spatial


def _sweeps(node: Node, sizes: Sequence[Extent], extents: Extents) -> list[Sweep]:
    node.ignore("use_cudnn_on_gpu")
    padding = node.choose("padding", {name: name for name in ("SAME", "VALID", "EXPLICIT")})
    strides, dilations = node.get("strides"), node.get("dilations", None)
    explicit, pads = node.get("explicit_paddings", []), []
    if padding == "EXPLICIT":
        pads = _spatial(node, explicit[::2], 0) + _spatial(node, explicit[1::2], 0)
    axes = sweeps(sizes, _spatial(node, strides, 1), _spatial(node, dilations, 1) if dilations else (), pads)
    return with_same_padding(axes, extents) if padding == "SAME" else axes


def _convolution(node: Node, image: Value) -> Value:
    weights = node.input(1)
    if node.operator == "DepthwiseConv2dNative":
        weights = reshape(weights, (*weights.shape[:2], 1, -1))
    axes = _sweeps(node, weights.shape[:-2], image.shape[1:-1])
    return convolve(image, move_axis(weights, -1, 0), axes, int(image.shape[-1] // weights.shape[-2]))


def _transposed_convolution(node: Node, image: Value) -> Value:
    weights, shape = node.input(1), node.extents(0)
    extents = tuple(shape if len(shape) == 2 else _spatial(node, shape))
    axes = []
    for axis, extent, count in zip(
        _sweeps(node, weights.shape[:2], extents), extents, image.shape[1:3], strict=True
    ):
        check(
            node.draft.may_be_equal([axis.window_count(extent)], [count]),
            f"an input of {count} cannot give an output of {extent}",
        )
        axes.append(axis._replace(after=(count - 1) * axis.stride + axis.span - axis.before - extent))
    return convolve_transposed(image, move_axis(weights, 2, 0), axes)


def _pool(average: bool, node: Node, image: Value) -> Value:
    return pool(
        image, _sweeps(node, _spatial(node, node.get("ksize"), 1), image.shape[1:-1]), average=average
    )


def _batch_norm(node: Node, image: Value) -> Value:
    node.ignore("exponential_avg_factor")
    scale, shift, mean, variance = map(node.input, range(1, 5))
    epsilon = node.get("epsilon", 1e-4)
    if node.get("is_training", True):  # frozen instance norms are written so
        return arithmetic.standardize(image, range(image.rank - 1), epsilon) * scale + shift
    return arithmetic.batch_norm(image, scale, shift, mean, variance, epsilon)


def _matmul(flags: tuple[str, str], node: Node) -> Value:
    node.ignore("grad_a", "grad_b", "grad_x", "grad_y")
    return matmul(
        *[swap_last_axes(node.input(place), node.get(flag, False)) for place, flag in enumerate(flags)]
    )


def _local_response(node: Node) -> Value:
    size = 2 * node.get("depth_radius", 5) + 1
    return local_response(
        node.input(), size, node.get("bias", 1.0), node.get("alpha", 1.0), node.get("beta", 0.5)
    )


def _resize(linear: bool, node: Node) -> Value:
    image = cast(node.input(), DType.FLOAT32) if linear else node.input()
    check(image.rank == 4, f"an image of shape {image.shape} does not have 4 axes")
    mode = NativeMode(node.get("align_corners", False), node.get("half_pixel_centers", False))
    sizes = dict(zip((1, 2), node.extents(1), strict=True))
    if all(image.shape[axis] == size for axis, size in sizes.items()):
        return image
    if native := resize_natively(image, sizes, linear, mode):
        return native
    for axis, size in sizes.items():  # an image of integers, whose nearest pixels are taken
        coordinates = mode.coordinates(int(image.shape[axis]), int(size), linear)
        image = resample(image, axis, taps(node.constant(coordinates), None))
    return image


def _blocks(move: Callable[[Value, int], Value], node: Node, image: Value) -> Value:
    return to_last(move(to_first(image), node.get("block_size")))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["Conv2D", "Conv3D", "DepthwiseConv2dNative"], _in_either_layout(_convolution)),
    **dict.fromkeys(["AvgPool", "AvgPool3D"], _in_either_layout(partial(_pool, True))),
    **dict.fromkeys(["MaxPool", "MaxPool3D"], _in_either_layout(partial(_pool, False))),
    **dict.fromkeys(
        ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], _in_either_layout(_batch_norm)
    ),
    **dict.fromkeys(["BatchMatMul", "BatchMatMulV2"], partial(_matmul, ("adj_x", "adj_y"))),
    "BiasAdd": _in_either_layout(lambda node, image: image + reshape(node.input(1), image.shape[-1:])),
    "Conv2DBackpropInput": _in_either_layout(_transposed_convolution, position=2),
    "DepthToSpace": _in_either_layout(partial(_blocks, channels_first.depth_to_space)),
    "LRN": _local_response,
    "MatMul": partial(_matmul, ("transpose_a", "transpose_b")),
    "ResizeBilinear": partial(_resize, True),
    "ResizeNearestNeighbor": partial(_resize, False),
    "SpaceToDepth": _in_either_layout(partial(_blocks, channels_first.space_to_depth)),
}
