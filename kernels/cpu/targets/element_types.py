"""The LLVM types that hold a tensor's elements."""

from __future__ import annotations

from litekiln.graph.tensor import DType
from litekiln.kernels.llvm.values import F16, F32, F64, I1, Type, integer

_FLOATS = {DType.FLOAT16: F16, DType.FLOAT32: F32, DType.FLOAT64: F64}


def stored_type(dtype: DType) -> Type:
    return _FLOATS.get(dtype) or integer(8 * dtype.size)


def register_type(dtype: DType) -> Type:
    return I1 if dtype is DType.BOOL else stored_type(dtype)
