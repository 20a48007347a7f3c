"""Quantizing and dequantizing.

A quantized model is translated in floats, with a QUANTIZE and a DEQUANTIZE wherever it rounds to 8 bits.
`integer_form` then turns what lies between a DEQUANTIZE and the next QUANTIZE into integer operators.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litekiln.graph.model import ABSENT, Blockwise, Tensor
from litekiln.graph.tensor import Array, DType, Quantization, TensorInfo
from litekiln.parsers.builder.arithmetic import clip, reduce
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.layers import dense, matmul
from litekiln.parsers.builder.movement import reshape
from litekiln.parsers.builder.value import Dequantized, Value, apply, cast

_SIGNED_OFFSETS = {DType.INT8: 0, DType.UINT8: -128}  # TfLite's per-channel kernels take only int8
_BLOCK_MULTIPLE = 32  # of the block sizes that TfLite's int4 kernels take


def _grid(scale: Value, zero_point: Value) -> tuple[float, int] | None:
    """The one scale and int8 zero point of a tensor that TfLite can hold quantized."""
    if scale.data is None or zero_point.data is None or zero_point.dtype not in _SIGNED_OFFSETS:
        return None
    if scale.size != 1 or zero_point.size != 1 or not 0 < scale.data.item() < np.inf:
        return None
    return scale.data.item(), zero_point.data.item() + _SIGNED_OFFSETS[zero_point.dtype]


def rounded(reals: Value, scale: float, zero_point: int) -> Value:
    """The nearest values that int8 holds with this scale and zero point."""
    draft, shape = reals.draft, reals.draft.shape(reals.index)
    grid = Quantization.per_tensor(scale, zero_point)
    integers = draft.emit_once("QUANTIZE", [reals.index], shape=shape, dtype=DType.INT8, quantization=grid)
    index = draft.emit_once("DEQUANTIZE", [integers], shape=shape)
    return Value(draft, reals.shape, DType.FLOAT32, reals.order, index)


def quantize(reals: Value, scale: Value, zero_point: Value) -> Value:
    """Integers of the zero point's type, with halves rounded to even. The parameters must broadcast."""
    steps = apply("ROUND", reals / scale) + cast(zero_point, DType.FLOAT32)
    integers = cast(clip(steps, *zero_point.dtype.limits), zero_point.dtype)
    grid = _grid(scale, zero_point)
    if not grid or reals.data is not None:
        return integers
    return replace(integers, dequantized=Dequantized(rounded(reals, *grid), *grid))


def requantize(reals: Value, scale: Value, zero_point: Value) -> Value:
    """Quantize an operator's result so that the operator runs in integers even if this is an output."""
    grid = _grid(scale, zero_point)
    return quantize(rounded(reals, *grid) if grid and reals.data is None else reals, scale, zero_point)


def on_grid(reals: Value, example: Value) -> Value:
    """The integers behind values that have the scale and the zero point of `example`."""
    assert example.dequantized
    _, scale, zero_point = example.dequantized
    reals = reals if reals.data is not None else rounded(reals, scale, zero_point)
    steps = apply("ROUND", reals / scale) + (zero_point - _SIGNED_OFFSETS[example.dtype])
    return replace(cast(steps, example.dtype), dequantized=Dequantized(reals, scale, zero_point))


def dequantize(integers: Value, scale: Value, zero_point: Value) -> Value:
    grid = _grid(scale, zero_point)
    if integers.dequantized and integers.dequantized[1:] == grid:
        return integers.dequantized.reals
    reals = (cast(integers, DType.FLOAT32) - cast(zero_point, DType.FLOAT32)) * scale
    if reals.data is None:
        return rounded(reals, *grid) if grid else reals
    is_per_channel = len(scale.long_axes()) <= 1 and zero_point.size in (1, scale.size)
    if (
        scale.data is not None
        and zero_point.data is not None
        and is_per_channel
        and integers.dtype in _SIGNED_OFFSETS
    ):
        zero_points = zero_point.data.astype(np.int64) + _SIGNED_OFFSETS[integers.dtype]
        reals.draft.family.weights.add(reals.data, scale.data, zero_points)
    return reals


def dynamic_weights(draft: Draft, integers: Array, scales: Array, zero_points: Array, axis: int) -> Value:
    """Weights whose layer is to quantize its input as it arrives. Their channels lie along `axis`.

    TfLite's kernels take weights from -127 to 127 with no zero point. A channel that reaches further from its
    zero point is rounded to a slightly larger scale; the others keep their exact values.
    """
    channels = np.moveaxis(integers, axis, -1).astype(np.float32) - zero_points.astype(np.float32).reshape(-1)
    reach = np.abs(channels).max(axis=tuple(range(channels.ndim - 1)), initial=0)
    stretch = np.maximum(reach / np.float32(127), np.float32(1))
    steps = scales.astype(np.float32).reshape(-1) * stretch
    steps = np.where(steps == 0, np.float32(1), steps)
    reals = np.moveaxis(np.rint(channels / stretch) * steps * (scales.reshape(-1) != 0), -1, axis)
    draft.family.weights.add(reals, steps, np.zeros(1), is_dynamic=True)
    return Value.constant(draft, reals)


def blockwise_product(rows: Value, steps: Array, scales: Array, zero_points: Array) -> Value:
    """Rows times 4-bit weights of [units, blocks, block size], with a scale and a zero point a block."""
    (units, blocks, block_size), builder = steps.shape, rows.draft.builder
    depth, halves = int(rows.shape[-1]), scales.astype(np.float16)
    fits_halves = np.allclose(halves, scales, rtol=2**-10, atol=np.abs(scales).max() * 2**-12)
    if block_size % _BLOCK_MULTIPLE or depth != blocks * block_size or steps.max() > 15 or not fits_halves:
        reals = (steps.astype(np.float32) - zero_points[..., None]) * scales[..., None]
        return matmul(rows, rows.like(reals.reshape(units, -1)[:, :depth].T))
    blockwise = Blockwise(builder.constant(halves), ABSENT, block_size)
    centred = steps.astype(np.int8).reshape(units, depth) - 8
    weights = builder.tensor(Tensor("", TensorInfo(centred.shape, DType.INT4), centred, blockwise=blockwise))
    result = dense(rows, weights, units, asymmetric_quantize_inputs=True)
    if (zero_points == 8).all():
        return result
    # TfLite's blocks have no zero point. What one adds depends only on the sum of each block of a row.
    sums = reduce("SUM", reshape(rows, (*rows.shape[:-1], blocks, block_size)), [-1], keep_dims=False)
    return result + matmul(sums, rows.like(((8 - zero_points) * scales).T))
