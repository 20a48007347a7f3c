"""ONNX's convolutions, pools, matrix products and normalizations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from litekiln.graph import get_unsigned_axis
from litekiln.graph.errors import UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import arithmetic, channels_first
from litekiln.parsers.builder.channels_first import to_first, to_last
from litekiln.parsers.builder.einsum import einsum
from litekiln.parsers.builder.extents import Extent, maximum
from litekiln.parsers.builder.geometry import Sweep, sweeps, with_same_padding
from litekiln.parsers.builder.layers import matmul, swap_last_axes
from litekiln.parsers.builder.movement import along_axis, merge_axes, reshape
from litekiln.parsers.builder.pooling import local_response, pool
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator

_AUTO_PADS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def _stated_sweeps(node: Node, sizes: Sequence[Extent]) -> tuple[list[Sweep], str]:
    auto_pad, pads = node.choose("auto_pad", _AUTO_PADS, "NOTSET"), node.get("pads", ())
    check(auto_pad == "NOTSET" or not any(pads), f"pads cannot be given with auto_pad {auto_pad}")
    return sweeps(
        node.get("kernel_shape", sizes), node.get("strides", ()), node.get("dilations", ()), pads
    ), auto_pad


def _sweeps(node: Node, sizes: Sequence[Extent]) -> list[Sweep]:
    axes, auto_pad = _stated_sweeps(node, sizes)
    if auto_pad.startswith("SAME"):
        return with_same_padding(axes, node.input().shape[2:], lower=auto_pad == "SAME_LOWER")
    return axes


def _transposed_sweeps(node: Node, sizes: Sequence[Extent]) -> list[Sweep]:
    """The sweeps, with as their padding what is cut off the full output."""
    axes, auto_pad = _stated_sweeps(node, sizes)
    extents = node.input().shape[2:]
    extras = node.get("output_padding", [0] * len(axes))
    same = [extent * axis.stride for extent, axis in zip(extents, axes, strict=True)]
    wanted = node.get("output_shape", same if auto_pad.startswith("SAME") else [])[-len(axes) :]
    placed = []
    for place, (axis, extent, extra) in enumerate(zip(axes, extents, extras, strict=True)):
        before, after = axis.before, axis.after
        if wanted:
            excess = (extent - 1) * axis.stride + axis.span + extra - wanted[place]
            before = maximum(0, excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2)
            after = excess - before
        placed.append(axis._replace(before=before, after=after - extra))
    return placed


def convolve(node: Node, image: Value, weights: Value, bias: Value | None, transposed: bool = False) -> Value:
    """A convolution with the node's attributes."""
    axes = (_transposed_sweeps if transposed else _sweeps)(node, weights.shape[2:])
    return channels_first.convolve(image, weights, bias, axes, node.get("group", 1), transposed)


def _convolution(transposed: bool, node: Node) -> Value:
    return convolve(node, node.input(0), node.input(1), node.optional(2), transposed)


def _pool(average: bool, node: Node) -> Value:
    node.ignore("storage_order")  # it concerns only the indices, which are refused if they are used
    axes = _sweeps(node, node.get("kernel_shape"))
    round_up = node.get("ceil_mode", 0) and node.get("auto_pad", "NOTSET") == "NOTSET"
    count_padding = average and node.get("count_include_pad", 0)
    if round_up and count_padding and any(axis.dilation > 1 for axis in axes):
        # ONNX's reference implementation and ONNX Runtime divide the last window by different counts.
        raise UnsupportedError("dilations with both ceil_mode and count_include_pad have no agreed meaning")
    image = node.input()
    reals = to_last(image if image.dtype.is_float else cast(image, DType.FLOAT32))  # 8-bit integers fit
    return cast(
        to_first(pool(reals, axes, average=average, round_up=round_up, count_padding=count_padding)),
        image.dtype,
    )


def _global_pool(code: str, node: Node) -> Value:
    return arithmetic.reduce(code, node.input(), range(2, node.input().rank))


def gemm(node: Node, left: Value, right: Value, addend: Value | None) -> Value:
    """A matrix product with the node's attributes."""
    node.ignore("broadcast")
    check(left.rank == right.rank == 2, f"shapes {left.shape} and {right.shape} are not both matrices")
    product = matmul(
        swap_last_axes(left, node.get("transA", 0)), swap_last_axes(right, node.get("transB", 0))
    )
    alpha, beta = float(node.get("alpha", 1)), float(node.get("beta", 1))
    return product * alpha + addend * beta if addend and beta else product * alpha


def _batch_norm(node: Node) -> Value:
    node.ignore("momentum", "is_test")
    node.require("spatial", 1)
    node.require("training_mode", 0)
    if node.output_count > 1:
        raise UnsupportedError("training mode, which the extra outputs ask for, is not supported")
    scale, shift, mean, variance = map(node.input, range(1, 5))
    epsilon = node.get("epsilon", 1e-5)
    return to_first(arithmetic.batch_norm(to_last(node.input()), scale, shift, mean, variance, epsilon))


def _scale_channels(value: Value, node: Node) -> Value:
    scale, shift = (along_axis(node.input(position), value.rank, 1) for position in (1, 2))
    return value * scale + shift


def _instance_norm(node: Node) -> Value:
    value = node.input()
    return _scale_channels(
        arithmetic.standardize(value, range(2, value.rank), node.get("epsilon", 1e-5)), node
    )


def _group_norm(node: Node) -> Value:
    node.ignore("stash_type")
    value = node.input()
    groups = reshape(merge_axes(value, 2, value.rank), (value.shape[0], node.get("num_groups"), -1))
    result = arithmetic.standardize(groups, [2], node.get("epsilon", 1e-5))
    if node.input(1).shape == value.shape[1:2]:
        return _scale_channels(reshape(result, value.shape), node)
    return reshape(_scale_channels(result, node), value.shape)  # opset 18 has one scale for each group


def _trailing_axes(node: Node) -> range:
    node.ignore("stash_type")  # the statistics are always computed in float32
    return range(get_unsigned_axis(node.input().rank, node.get("axis", -1)), node.input().rank)


def _layer_norm(node: Node) -> list[Value]:
    value, shift = node.input(), node.optional(2)
    centred, mean, gain = arithmetic.moments(value, _trailing_axes(node), node.get("epsilon", 1e-5))
    result = centred * gain * node.input(1)
    return [result + shift if shift else result, mean, gain]


def _lp_norm(node: Node) -> Value:
    value, is_euclidean = node.input(), node.choose("p", {1: False, 2: True}, 2)
    total = arithmetic.reduce(
        "SUM", apply("SQUARE" if is_euclidean else "ABS", value), [node.get("axis", -1)]
    )
    norm = apply("SQRT", total) if is_euclidean else total
    return value / apply("SELECT_V2", apply("EQUAL", norm, 0), norm.like(1), norm)


def _rms_norm(node: Node) -> Value:
    power = arithmetic.reduce("MEAN", apply("SQUARE", node.input()), _trailing_axes(node))
    return node.input() * apply("RSQRT", power + node.get("epsilon", 1e-5)) * node.input(1)


def _local_response(node: Node) -> Value:
    size = node.get("size")
    bias, alpha, beta = node.get("bias", 1.0), node.get("alpha", 1e-4), node.get("beta", 0.75)
    return to_first(local_response(to_last(node.input()), size, bias, alpha / size, beta))


def _softmax(code: str, node: Node) -> Value:
    value = node.input()
    if node.version >= 13:
        return arithmetic.softmax(code, value, node.get("axis", -1))
    # Until then it ran over all the axes from `axis` on.
    rows = merge_axes(value, get_unsigned_axis(value.rank, node.get("axis", 1)), value.rank)
    return reshape(arithmetic.softmax(code, rows, -1), value.shape)


TRANSLATORS: dict[str, Translator] = {
    "AveragePool": partial(_pool, True),
    "BatchNormalization": _batch_norm,
    "Conv": partial(_convolution, False),
    "ConvTranspose": partial(_convolution, True),
    "Einsum": lambda node: einsum(node.get("equation"), node.inputs()),
    "Gemm": lambda node: gemm(node, node.input(0), node.input(1), node.optional(2)),
    "GlobalAveragePool": partial(_global_pool, "MEAN"),
    "GlobalMaxPool": partial(_global_pool, "REDUCE_MAX"),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": partial(_softmax, "LOG_SOFTMAX"),
    "LpNormalization": _lp_norm,
    "LRN": _local_response,
    "MatMul": lambda node: matmul(node.input(0), node.input(1)),
    "MaxPool": partial(_pool, False),
    "RMSNormalization": _rms_norm,
    "Softmax": partial(_softmax, "SOFTMAX"),
}
