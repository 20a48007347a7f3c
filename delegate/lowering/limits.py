"""What every claimed node must satisfy, so that no lowering has to check it."""

from __future__ import annotations

from dataclasses import replace

from litekiln.graph.model import Operator, Tensor
from litekiln.graph.tensor import DType, Quantization, Shape, TensorInfo
from litekiln.lowering.node import require

MAX_NODES = 20_000  # in one subgraph
MAX_CALL_DEPTH = 8  # of subgraphs that call subgraphs
MAX_RANK = 8
MAX_TENSOR_BYTES = 2**31 - 1  # generated code indexes with 32 bits
MAX_WINDOW_OPTION = 2**15 - 1  # TfLite's convolutions keep these in 16 bits

UNSTEADY_SHAPE = "a shape changes"  # how a reason starts that may hold at some sizes only

_OPAQUE_TYPES = (DType.RESOURCE, DType.STRING, DType.OTHER)


def check_options(operator: Operator) -> None:
    for name, value in operator.options.items():
        if name.startswith(("stride_", "dilation_", "filter_")):
            require(value <= MAX_WINDOW_OPTION, f"{name} is over the limit of {MAX_WINDOW_OPTION}")


def checked_info(tensor: Tensor, shape: Shape) -> TensorInfo:
    """The tensor at this shape, without quantization that means nothing; or an UnsupportedError."""
    info = TensorInfo(shape, tensor.info.dtype, tensor.info.quantization)
    require(
        info.dtype not in _OPAQUE_TYPES, f"tensors of type {tensor.type_name or info.dtype} are not supported"
    )
    require(info.rank <= MAX_RANK, f"rank {info.rank} is over the limit of {MAX_RANK}")
    require(all(size >= 0 for size in shape), f"the shape {shape} has a negative size")
    require(info.size * info.dtype.size <= MAX_TENSOR_BYTES, f"the shape {shape} is over the limit of 2 GiB")
    require(info.dtype is not DType.INT4 or tensor.data is not None, "an int4 tensor must be constant")
    require(tensor.sparsity is None or tensor.data is not None, "a sparse tensor must be constant")
    if tensor.data is not None and tensor.sparsity is None:
        require(tensor.data.size == info.size, f"a constant of shape {shape} has {tensor.data.size} values")
    if info.quantization is None:
        return info
    if not info.dtype.is_integer or _is_blank(info.quantization):
        return replace(info, quantization=None)
    _check_quantization(info, info.quantization, is_constant=tensor.data is not None)
    return info


def _is_blank(quantization: Quantization) -> bool:
    return not (quantization.is_per_axis or quantization.scales[0] or quantization.zero_points[0])


def _check_quantization(info: TensorInfo, quantization: Quantization, is_constant: bool) -> None:
    scales = quantization.scales
    zero_points = quantization.zero_points.tolist()
    least, greatest = float(scales.min()), float(scales.max())
    # Converters give a scale of 0 to a channel whose weights are all zero.
    is_positive = least > 0 or (least == 0 and is_constant)
    require(is_positive and greatest < float("inf"), "a scale is not a positive, finite number")
    low, high = info.dtype.limits
    require(low <= min(zero_points) <= max(zero_points) <= high, f"a zero point is outside {info.dtype}")
    if quantization.is_per_axis:
        fits = 0 <= quantization.axis < info.rank and info.shape[quantization.axis] == len(scales)
        require(fits, f"{len(scales)} scales do not fit axis {quantization.axis} of the shape {info.shape}")
