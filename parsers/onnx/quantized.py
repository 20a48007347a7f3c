"""ONNX's quantized operators, and those that ONNX Runtime's quantizers add."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from litekiln.graph import get_unsigned_axis
from litekiln.graph.errors import UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder import arithmetic, quantized
from litekiln.parsers.builder.channels_first import to_first, to_last
from litekiln.parsers.builder.indexing import counting, gather
from litekiln.parsers.builder.layers import matmul
from litekiln.parsers.builder.movement import along_axis, concatenate, reshape
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.onnx.dynamic_quantization import DYNAMIC_CONVOLUTION, DYNAMIC_PRODUCT
from litekiln.parsers.onnx.layers import convolve, gemm
from litekiln.parsers.onnx.tensors import element_type
from litekiln.parsers.source import Node, Translator

_RUNTIME = "com.microsoft."
# These only move the elements of their first input, or choose or interpolate between them.
_MOVING = """
DepthToSpace Flatten Gather Identity MaxPool Reshape Resize Slice SpaceToDepth Split Squeeze Transpose
Unsqueeze
"""
# ONNX Runtime has each of these as QLinear..., with a scale and a zero point for its input and its output.
_UNARY = "AveragePool GlobalAveragePool LeakyRelu Sigmoid Softmax"
_EXACT_FLOATS = 2**24  # float32 holds every integer up to this


def _aligned(parameter: Value, value: Value, axis: int, block_size: int = 0) -> Value:
    """Scales or zero points, ready to broadcast against the value."""
    if parameter.size == 1:
        return reshape(parameter, ())
    if not block_size:
        return along_axis(parameter, value.rank, axis) if parameter.rank == 1 else parameter
    extent = value.shape[get_unsigned_axis(value.rank, axis)]
    return gather(parameter, apply("FLOOR_DIV", counting(value.draft, extent), block_size), axis)


def _parameters(node: Node, position: int, value: Value, dtype: DType, axis: int) -> tuple[Value, Value]:
    """The scale at an input position, and the zero point after it, which is otherwise a zero of `dtype`."""
    scale, zero_point = node.input(position), node.optional(position + 1) or node.constant(0, dtype)
    block_size = node.get("block_size", 0)
    return _aligned(scale, value, axis, block_size), _aligned(zero_point, value, axis, block_size)


def _reals(node: Node, position: int, axis: int = 1) -> Value:
    """The input at a position, dequantized by the two inputs after it."""
    integers = node.input(position)
    return quantized.dequantize(integers, *_parameters(node, position + 1, integers, integers.dtype, axis))


def _integers(node: Node, position: int, reals: Value, dtype: DType) -> Value:
    return quantized.requantize(reals, *_parameters(node, position, reals, dtype, 1))


def _quantize(node: Node) -> Value:
    node.ignore("saturate", "precision")  # they concern only floats of under 32 bits
    reals = cast(node.input(), DType.FLOAT32)
    dtype = element_type(node.get("output_dtype", 0) or TensorProto.UINT8)
    return quantized.quantize(reals, *_parameters(node, 1, reals, dtype, node.get("axis", 1)))


def _dequantize(node: Node) -> Value:
    node.ignore("output_dtype")  # float16 is computed in float32 anyway
    return _reals(node, 0, node.get("axis", 1))


def _quantize_dynamically(node: Node) -> list[Value]:
    reals = node.input()
    least = arithmetic.clip(arithmetic.reduce("REDUCE_MIN", reals, range(reals.rank), False), None, 0)
    greatest = arithmetic.clip(arithmetic.reduce("REDUCE_MAX", reals, range(reals.rank), False), 0, None)
    scale = apply("SELECT_V2", apply("EQUAL", least, greatest), least.like(1), (greatest - least) / 255)
    zero_point = cast(apply("ROUND", arithmetic.clip(apply("NEG", least) / scale, 0, 255)), DType.UINT8)
    return [quantized.quantize(reals, scale, zero_point), scale, zero_point]


def _linear_convolution(node: Node) -> Value:
    bias = node.optional(8)
    bias = bias and cast(bias, DType.FLOAT32) * (reshape(node.input(1), ()) * node.input(4))
    return _integers(node, 6, convolve(node, _reals(node, 0), _reals(node, 3, 0), bias), node.input().dtype)


def _linear_product(node: Node) -> Value:
    if node.input().dtype is DType.INT8 and node.input(6).data is None:
        # ONNX 1.17's own cases of this kind wrap around where later ones saturate.
        raise UnsupportedError("ONNX's versions disagree on int8 with an output scale that is not a constant")
    return _integers(node, 6, matmul(_reals(node, 0, -2), _reals(node, 3, -1)), node.input().dtype)


def _linear_gemm(node: Node) -> Value:
    left, right = _reals(node, 0), _reals(node, 3, 0 if node.get("transB", 0) else 1)
    bias, alpha = node.optional(6), node.get("alpha", 1.0)
    result = gemm(
        node, left, right, bias and cast(bias, DType.FLOAT32) * (node.input(1) * node.input(4) * alpha)
    )
    return _integers(node, 7, result, node.input().dtype) if node.optional(7) else result


def _linear_binary(code: str, node: Node) -> Value:
    return _integers(node, 6, apply(code, _reals(node, 0), _reals(node, 3)), node.input().dtype)


def _linear_concatenation(node: Node) -> Value:
    parts = [_reals(node, position) for position in range(2, len(node.source.inputs), 3)]
    return _integers(node, 0, concatenate(parts, node.get("axis")), node.input(2).dtype)


def _linear_unary(translator: Translator, node: Node) -> Value:
    dtype, reals, channels_last = node.input().dtype, _reals(node, 0), node.get("channels_last", 0)
    node.version = node.get("opset", node.version)  # which a softmax's meaning depends on
    node.replace_input(0, to_first(reals) if channels_last else reals)
    result = translator(node)
    assert isinstance(result, Value)
    return _integers(node, 3, to_last(result) if channels_last else result, dtype)


def _exact_product(multiply: Callable[[Value, Value], Value], node: Node, axes: Sequence[int]) -> Value:
    """An integer product in floats, in two parts where one sum could pass what float32 holds exactly."""
    operands = []
    for position, axis in enumerate(axes):
        integers = node.input(position)
        zero_point = _aligned(node.optional(position + 2) or integers.like(0), integers, axis)
        operands.append(cast(integers, DType.FLOAT32) - cast(zero_point, DType.FLOAT32))
    left, right = operands
    if isinstance(right.size, int) and right.size // int(right.shape[axes[1]]) * 255**2 <= _EXACT_FLOATS:
        return cast(multiply(left, right), DType.INT32)
    high = apply("FLOOR", left / 16)
    return cast(multiply(high, right), DType.INT32) * 16 + cast(
        multiply(left - high * 16, right), DType.INT32
    )


def _integer_convolution(node: Node) -> Value:
    return _exact_product(lambda image, weights: convolve(node, image, weights, None), node, (1, 0))


def _dynamic_weights(node: Node, axis: int) -> Value:
    zero_points = node.data(3) if node.optional(3) else np.zeros(1)
    return quantized.dynamic_weights(node.draft, node.data(1), node.data(2), zero_points, axis)


def _dynamic_product(node: Node) -> Value:
    result, bias = matmul(node.input(), _dynamic_weights(node, -1)), node.optional(4)
    return result + bias if bias else result


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis, with the earlier ones in the low bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray((packed[..., None] >> shifts) & np.uint8(2**bits - 1)).reshape(*packed.shape[:-1], -1)


def _blockwise_product(node: Node) -> Value:
    node.ignore("accuracy_level")  # the least precision that a runtime may use
    rows, units, block_size = node.input(), node.get("N"), node.get("block_size")
    bits = node.choose("bits", {2: 2, 4: 4, 8: 8}, 4)
    check(
        node.draft.may_be_equal(rows.shape[-1:], [node.get("K")]), f"rows of shape {rows.shape} do not suit K"
    )
    steps = _unpacked(node.data(1).reshape(units, -1), bits).reshape(units, -1, block_size)
    scales = node.data(2).reshape(steps.shape[:2])
    zero_points = np.full(scales.shape, 2 ** (bits - 1))
    if node.optional(3):
        given = node.data(3).reshape(units, -1)
        zero_points = (_unpacked(given, bits) if given.dtype == np.uint8 else given)[:, : scales.shape[1]]
    if node.optional(4):
        raise UnsupportedError("group indices are not supported")
    result = quantized.blockwise_product(rows, steps, scales, zero_points.astype(np.float32))
    return result + bias if (bias := node.optional(5)) else result


def _keeping_grid(translator: Translator, node: Node) -> Value | Sequence[Value]:
    """Move the reals behind quantized integers, so that a quantized operator can follow."""
    integers = node.input()
    if not integers.dequantized:
        return translator(node)
    node.replace_input(0, integers.dequantized.reals)
    result = translator(node)
    return [
        quantized.on_grid(reals, integers) for reals in ([result] if isinstance(result, Value) else result)
    ]


def with_quantized_forms(translators: Mapping[str, Translator]) -> dict[str, Translator]:
    """The translators, with those that are built on the float ones."""
    return {
        **translators,
        **{name: partial(_keeping_grid, translators[name]) for name in _MOVING.split()},
        **{f"{_RUNTIME}QLinear{name}": partial(_linear_unary, translators[name]) for name in _UNARY.split()},
    }


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["DequantizeLinear", f"{_RUNTIME}DequantizeLinear"], _dequantize),
    **dict.fromkeys(["QuantizeLinear", f"{_RUNTIME}QuantizeLinear"], _quantize),
    "ConvInteger": _integer_convolution,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": lambda node: _exact_product(matmul, node, (-2, -1)),
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
    DYNAMIC_CONVOLUTION: lambda node: convolve(
        node, node.input(), _dynamic_weights(node, 0), node.optional(4)
    ),
    DYNAMIC_PRODUCT: _dynamic_product,
    f"{_RUNTIME}MatMulNBits": _blockwise_product,
    f"{_RUNTIME}QGemm": _linear_gemm,
    f"{_RUNTIME}QLinearAdd": partial(_linear_binary, "ADD"),
    f"{_RUNTIME}QLinearConcat": _linear_concatenation,
    f"{_RUNTIME}QLinearMul": partial(_linear_binary, "MUL"),
}
