"""Converts between real values and those that a tensor stores."""

from __future__ import annotations

import numpy as np

from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.tensor import Array, TensorInfo


def is_quantized(info: TensorInfo) -> bool:
    return info.dtype.is_integer and info.quantization is not None and bool(info.quantization.scales.all())


def _parameters(info: TensorInfo, rank: int) -> tuple[Array, Array]:
    """The scales and zero points, shaped to broadcast."""
    assert info.quantization is not None
    shape = []
    if info.quantization.is_per_axis:
        shape = [-1 if axis == info.quantization.axis else 1 for axis in range(rank)]
    return info.quantization.scales.reshape(shape), info.quantization.zero_points.reshape(shape)


def quantized(values: Array, info: TensorInfo) -> Array:
    """Rounds halves away from zero, and saturates, as TfLite's QUANTIZE does."""
    if np.isnan(values).any():
        raise InvalidArgumentError("NaN cannot be quantized")
    scales, zero_points = _parameters(info, values.ndim)
    steps = (values.astype(np.float32) / scales).astype(np.float64)
    rounded = np.trunc(steps + np.copysign(0.5, steps))
    return np.array(np.clip(rounded + zero_points, *info.dtype.limits), info.dtype.numpy, order="C")


def dequantized(values: Array, info: TensorInfo) -> Array:
    if not is_quantized(info):
        return values
    scales, zero_points = _parameters(info, values.ndim)
    return np.array((values - zero_points) * scales, np.float32)


def cast(values: Array, info: TensorInfo) -> Array:
    """Only a float input may round."""
    with np.errstate(invalid="ignore", over="ignore"):
        stored = np.array(values, info.dtype.numpy, order="C")
    lost = np.isinf(stored) & ~np.isinf(values) if info.dtype.is_float else stored != values
    if lost.any():
        hint = "; if the values are real ones, add --quantize-input" if is_quantized(info) else ""
        raise InvalidArgumentError(f"{info.dtype} cannot hold {values[lost][0]}{hint}")
    return stored
