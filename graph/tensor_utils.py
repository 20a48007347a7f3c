"""Small calculations on shapes, axes and quantization parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.tensor import Array, DType, Shape, TensorInfo


def get_tensor_shape(batches: int, channels: int, height: int, width: int, layout: str) -> Shape:
    """The shape of a batch of images in the layout "NCHW" or "NHWC"."""
    if layout == "NCHW":
        return (batches, channels, height, width)
    if layout == "NHWC":
        return (batches, height, width, channels)
    raise InvalidArgumentError(f"unknown layout {layout!r}; it must be NCHW or NHWC")


def get_tensor_info(
    batches: int, channels: int, height: int, width: int, layout: str, dtype: DType | str
) -> TensorInfo:
    return TensorInfo(get_tensor_shape(batches, channels, height, width, layout), DType(dtype))


def find_min_max(values: ArrayLike) -> tuple[float, float]:
    """The least and the greatest value. NaNs are skipped, unless there is nothing else."""
    array = np.asarray(values)
    if not array.size:
        raise InvalidArgumentError("an empty tensor has no least or greatest value")
    return float(np.fmin.reduce(array, axis=None)), float(np.fmax.reduce(array, axis=None))


def get_unsigned_axis(rank: int, axis: int) -> int:
    """An axis counted from the front; a negative one counts from the back."""
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def expand_dims(shape: Sequence[int], axis: int) -> Shape:
    """`shape` with a 1 inserted, which becomes axis `axis` of the result."""
    if not -len(shape) - 1 <= axis <= len(shape):
        raise InvalidArgumentError(f"axis {axis} cannot be inserted in a shape of rank {len(shape)}")
    axis %= len(shape) + 1
    return (*shape[:axis], 1, *shape[axis:])


def get_num_elements_between(shape: Sequence[int], first: int, last: int) -> int:
    """The product of the sizes from axis `first` up to, but without, axis `last`."""
    if not 0 <= first <= last <= len(shape):
        raise InvalidArgumentError(f"axes {first} to {last} are out of range for rank {len(shape)}")
    return math.prod(shape[first:last])


def get_num_elements_after(shape: Sequence[int], axis: int) -> int:
    """The product of the sizes after `axis`, without its own."""
    return get_num_elements_between(shape, get_unsigned_axis(len(shape), axis) + 1, len(shape))


def get_per_axis_params(info: TensorInfo) -> tuple[int, Array]:
    """How many consecutive elements share a scale, and the scales, of a tensor quantized per axis."""
    quantization = info.quantization
    if quantization is None or len(quantization.scales) not in info.shape[quantization.axis :][:1]:
        raise InvalidArgumentError(f"this {info.dtype} tensor is not quantized per axis")
    return get_num_elements_after(info.shape, quantization.axis), quantization.scales
