"""Models as TfLite describes them: tensors, operators, options, shape rules, and .tflite files.

The names here are imported on first use, because this module runs whenever the delegate starts.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litekiln.graph.tensor import DType, Quantization, TensorInfo
    from litekiln.graph.tensor_utils import (
        expand_dims,
        find_min_max,
        get_num_elements_after,
        get_num_elements_between,
        get_per_axis_params,
        get_tensor_info,
        get_tensor_shape,
        get_unsigned_axis,
    )

__all__ = [
    "DType",
    "Quantization",
    "TensorInfo",
    "expand_dims",
    "find_min_max",
    "get_num_elements_after",
    "get_num_elements_between",
    "get_per_axis_params",
    "get_tensor_info",
    "get_tensor_shape",
    "get_unsigned_axis",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "tensor" if name[0].isupper() else "tensor_utils"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
