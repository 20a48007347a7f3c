"""Caffe's layers. Images have their channels first, and a layer's weights are its `blobs`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from litekiln.graph import get_unsigned_axis
from litekiln.graph.errors import ParseError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import arithmetic, channels_first, movement, slicing
from litekiln.parsers.builder.channels_first import to_first, to_last
from litekiln.parsers.builder.extents import Extents, fixed, product
from litekiln.parsers.builder.geometry import Sweep, sweeps
from litekiln.parsers.builder.layers import matmul, swap_last_axes
from litekiln.parsers.builder.movement import along_axis, merge_axes, reshape
from litekiln.parsers.builder.pooling import local_response, pool
from litekiln.parsers.builder.resampling import NativeMode, resize_natively
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator, elementwise, unary


def _blobs(node: Node, *wanted: Extents) -> list[Value]:
    """The layer's weights, which must have these shapes. Old files pad every shape to four axes."""
    blobs, shapes = node.get("blobs", []), list(map(fixed, wanted))
    if len(blobs) != len(shapes):
        hint = "" if blobs else "; is the .caffemodel missing, or of another network?"
        raise ParseError(f"it needs {len(shapes)} blobs of weights, but has {len(blobs)}{hint}")
    for blob, shape in zip(blobs, shapes, strict=True):
        same = [size for size in blob.shape if size != 1] == [size for size in shape if size != 1]
        check(same, f"it needs weights of shape {shape}, but has {blob.shape}")
    return [node.constant(blob.reshape(shape)) for blob, shape in zip(blobs, shapes, strict=True)]


def _weights_and_bias(node: Node, shape: Extents) -> tuple[Value, Value | None]:
    if not node.get("bias_term", True):
        return _blobs(node, shape)[0], None
    weights, bias = _blobs(node, shape, (node.get("num_output"),))
    return weights, bias


def _axis(node: Node, old_name: str = "") -> int:
    return get_unsigned_axis(node.input().rank, node.get(old_name if node.has(old_name) else "axis", 1))


def _per_axis(node: Node, name: str, stem: str, default: int | None) -> list[int]:
    """A size given once for all spatial axes, once for each, or as `stem`_h and `stem`_w."""
    if node.has(f"{stem}_h") or node.has(f"{stem}_w"):
        return [node.get(f"{stem}_{side}", default or 0) for side in "hw"]
    sizes = np.atleast_1d(node.get(name) if default is None else node.get(name, default)).tolist()
    return list(sizes * (node.input().rank - 2) if len(sizes) == 1 else sizes)


def _sweeps(node: Node) -> list[Sweep]:
    sizes, strides = _per_axis(node, "kernel_size", "kernel", None), _per_axis(node, "stride", "stride", 1)
    return sweeps(
        sizes, strides, _per_axis(node, "dilation", "dilation", 1), _per_axis(node, "pad", "pad", 0) * 2
    )


def _convolution(transposed: bool, node: Node) -> list[Value]:
    node.require("axis", 1)
    axes, groups = _sweeps(node), node.get("group", 1)
    inputs, outputs = node.input().shape[1], node.get("num_output")
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    weights, bias = _weights_and_bias(node, (*channels, *[axis.size for axis in axes]))
    return [
        channels_first.convolve(image, weights, bias, axes, groups, transposed) for image in node.inputs()
    ]


def _inner_product(node: Node) -> Value:
    rows, transposed = merge_axes(node.input(), _axis(node), node.input().rank), node.get("transpose", False)
    shape = (node.get("num_output"), rows.shape[-1])
    weights, bias = _weights_and_bias(node, shape[::-1] if transposed else shape)
    product = matmul(rows, swap_last_axes(weights, not transposed))
    return product + bias if bias else product


def _pooling(node: Node) -> Value:
    average = node.choose("pool", {"MAX": False, "AVE": True}, "MAX")
    round_up = node.get("round_mode", "CEIL") == "CEIL"
    if node.get("global_pooling", False):
        node.require("stride", 1)
        node.require("pad", 0)
        axes = sweeps(node.input().shape[2:])
    else:
        axes = _sweeps(node)
    return to_first(pool(to_last(node.input()), axes, average=average, round_up=round_up, count_padding=True))


def _local_response(node: Node) -> Value:
    image, size = to_last(node.input()), node.get("local_size", 5)
    bias, alpha, beta = node.get("k", 1.0), node.get("alpha", 1.0), node.get("beta", 0.75)
    check(size % 2, f"local_size {size} is not odd")
    if node.get("norm_region", "ACROSS_CHANNELS") == "ACROSS_CHANNELS":
        return to_first(local_response(image, size, bias, alpha / size, beta))
    power = pool(image * image, sweeps([size] * 2, pads=[size // 2] * 4), average=True, count_padding=True)
    return to_first(image * apply("POW", power * alpha + 1, -beta))  # Caffe does not use k here


def _normalize(node: Node) -> Value:
    value, shares_scale = node.input(), node.get("channel_shared", True)
    axes = range(1, value.rank) if node.get("across_spatial", True) else [1]
    power = arithmetic.reduce("SUM", apply("SQUARE", value), axes)
    (scale,) = _blobs(node, () if shares_scale else value.shape[1:2])
    return value * apply("RSQRT", power + node.get("eps", 1e-10)) * along_axis(scale, value.rank, 1)


def _upsample(node: Node) -> Value:
    """The layer that ports of YOLO add, which repeats each pixel."""
    image, scale = node.input(), node.get("scale")
    check(scale >= 1 and scale.is_integer(), f"the scale {scale} is not a positive whole number")
    check(image.rank == 4, f"an image of shape {image.shape} does not have 4 axes")
    sizes = {axis: image.shape[axis] * int(scale) for axis in (2, 3)}
    # Read from the pixels' centres, so that no rounding error picks a neighbour.
    result = resize_natively(image, sizes, False, NativeMode(half_pixel_centers=True))
    assert result
    return result


def _batch_norm(node: Node) -> Value:
    image, epsilon = to_last(node.input()), node.get("eps", 1e-5)
    channels = fixed(image.shape[-1:])
    mean, variance, count = _blobs(node, channels, channels, ())
    if not node.get("use_global_stats", True):
        return to_first(arithmetic.standardize(image, range(image.rank - 1), epsilon))
    share = arithmetic.reciprocal(count) if count.data else 0  # the blobs hold sums
    ones, zeros = image.like(np.ones(channels)), image.like(np.zeros(channels))
    return to_first(arithmetic.batch_norm(image, ones, zeros, mean * share, variance * share, epsilon))


def _aligned_operands(node: Node, biased: bool) -> list[Value]:
    """The operand of Scale or Bias, a second input or else a blob, and Scale's bias, ready to broadcast."""
    value, second, count = node.input(), node.optional(1), node.get("num_axes", 1)
    axis = _axis(node)
    shape = second.shape if second else value.shape[axis:][: None if count == -1 else count]
    operands = ([second] if second else []) + _blobs(node, *[shape] * (biased + (second is None)))
    return [along_axis(operand, value.rank, axis) for operand in operands]


def _scale(node: Node) -> Value:
    scale, *bias = _aligned_operands(node, node.get("bias_term", False))
    return sum(bias, node.input() * scale)


def _prelu(node: Node) -> Value:
    value = node.input()
    (slope,) = _blobs(node, () if node.get("channel_shared", False) else value.shape[1:2])
    return apply("PRELU", value, along_axis(slope, value.rank, 1))


def _relu(node: Node) -> Value:
    slope = node.get("negative_slope", 0.0)
    return apply("LEAKY_RELU", node.input(), alpha=slope) if slope else apply("RELU", node.input())


def _power(node: Node) -> Value:
    return apply(
        "POW", node.input() * node.get("scale", 1.0) + node.get("shift", 0.0), node.get("power", 1.0)
    )


def _eltwise(node: Node) -> Value:
    values, code = (
        node.inputs(),
        node.choose("operation", {"PROD": "MUL", "SUM": "ADD", "MAX": "MAXIMUM"}, "SUM"),
    )
    check(len({value.shape for value in values}) == 1, f"shapes {[value.shape for value in values]} differ")
    if code == "ADD" and node.has("coeff"):
        check(len(node.get("coeff")) == len(values), "there must be one coeff for each input")
        values = list(map(Value.__mul__, values, node.get("coeff")))
    return functools.reduce(partial(apply, code), values)


def _slice(node: Node) -> list[Value]:
    axis, points = _axis(node, "slice_dim"), node.get("slice_point", None)
    extent = node.input().shape[axis]
    sizes = (
        [end - start for start, end in itertools.pairwise([0, *points, extent])]
        if points
        else node.output_count
    )
    return slicing.split(node.input(), axis, sizes)


def _flatten(node: Node) -> Value:
    return merge_axes(
        node.input(), _axis(node), get_unsigned_axis(node.input().rank, node.get("end_axis", -1)) + 1
    )


def _reshape(node: Node) -> Value:
    shape, count = node.input().shape, node.get("num_axes", -1)
    first = get_unsigned_axis(len(shape) + 1, node.get("axis", 0))
    sizes = [size or shape[axis] for axis, size in enumerate(node.get("shape"), first)]
    return reshape(node.input(), (*shape[:first], *sizes, *(() if count == -1 else shape[first + count :])))


def _crop(node: Node) -> Value:
    value, wanted = node.input(0), node.input(1).shape
    first, offsets = get_unsigned_axis(value.rank, node.get("axis", 2)), node.get("offset", [0])
    starts = [0] * first + offsets * (value.rank - first if len(offsets) == 1 else 1)
    return slicing.crop(value, starts, value.shape[:first] + wanted[first:])


def _permute(node: Node) -> Value:
    order: Sequence[int] = node.get("order", [])
    return movement.transpose(
        node.input(), [*order, *[a for a in range(node.input().rank) if a not in order]]
    )


def _greatest(value: Value, count: int, axis: int) -> tuple[Value, Value]:
    """The greatest values and their positions, as floats. Of equal values Caffe takes the last."""
    if count == 1:
        greatest = arithmetic.reduce("REDUCE_MAX", value, [axis])
        positions = reshape(
            arithmetic.arg_extreme("ARG_MAX", value, axis, DType.INT32, last=True), greatest.shape
        )
    else:
        greatest, from_end = arithmetic.top_k(slicing.reverse(value, axis), count, axis)
        positions = from_end.like(value.shape[axis] - 1) - from_end
    return greatest, cast(positions, DType.FLOAT32)


def _arg_max(node: Node) -> Value:
    value, count, with_values = node.input(), node.get("top_k", 1), node.get("out_max_val", False)
    if node.has("axis"):
        return _greatest(value, count, _axis(node))[0 if with_values else 1]
    rows = reshape(value, (value.shape[0], 1, product(value.shape[1:])))
    greatest, positions = _greatest(rows, count, 2)
    result = movement.concatenate([positions, greatest], 1) if with_values else positions
    return reshape(result, result.shape + (1,) * (value.rank - 3))


TRANSLATORS: dict[str, Translator] = {
    "AbsVal": elementwise("ABS", 1),
    "ArgMax": _arg_max,
    "BatchNorm": _batch_norm,
    "Bias": lambda node: node.input() + _aligned_operands(node, biased=False)[0],
    "BNLL": unary(arithmetic.softplus),
    "Concat": lambda node: movement.concatenate(node.inputs(), _axis(node, "concat_dim")),
    "Convolution": partial(_convolution, False),
    "Crop": _crop,
    "Deconvolution": partial(_convolution, True),
    "Dropout": Node.input,
    "Eltwise": _eltwise,
    "ELU": lambda node: arithmetic.elu(node.input(), node.get("alpha", 1.0)),
    "Flatten": _flatten,
    "InnerProduct": _inner_product,
    "LRN": _local_response,
    "Normalize": _normalize,
    "Permute": _permute,
    "Pooling": _pooling,
    "Power": _power,
    "PReLU": _prelu,
    "ReLU": _relu,
    "Reshape": _reshape,
    "Scale": _scale,
    "Sigmoid": elementwise("LOGISTIC", 1),
    "Slice": _slice,
    "Softmax": lambda node: arithmetic.softmax("SOFTMAX", node.input(), _axis(node)),
    "Split": lambda node: [node.input()] * node.output_count,
    "TanH": elementwise("TANH", 1),
    "Upsample": _upsample,
}
