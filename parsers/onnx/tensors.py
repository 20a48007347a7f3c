"""ONNX's element types and stored tensors."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from litekiln.graph.errors import ParseError, UnsupportedError
from litekiln.graph.storage import unpack_int4
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.draft import check_size

TYPES: dict[int, DType] = {
    TensorProto.BOOL: DType.BOOL,
    TensorProto.DOUBLE: DType.FLOAT64,
    TensorProto.FLOAT: DType.FLOAT32,
    TensorProto.FLOAT16: DType.FLOAT16,
    TensorProto.INT8: DType.INT8,
    TensorProto.INT16: DType.INT16,
    TensorProto.INT32: DType.INT32,
    TensorProto.INT64: DType.INT64,
    TensorProto.UINT8: DType.UINT8,
    TensorProto.UINT16: DType.UINT16,
    TensorProto.UINT32: DType.UINT32,
}


def element_type(number: int) -> DType:
    if number not in TYPES:
        name = TensorProto.DataType.Name(number) if number in TensorProto.DataType.values() else number
        raise UnsupportedError(f"the element type {name} is not supported")
    return TYPES[number]


def read_tensor(tensor: TensorProto, model_path: Path | None) -> Array:
    dtype = element_type(tensor.data_type)
    check_size(tensor.dims)
    if tensor.data_location != TensorProto.EXTERNAL:
        return np.asarray(numpy_helper.to_array(tensor))
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, count = entries.get("location", ""), int(np.prod(tensor.dims))
    try:
        values = np.fromfile(
            _external_file(location, model_path), dtype.numpy, count, offset=int(entries.get("offset", 0))
        )
    except OSError as error:
        raise ParseError(f"its data file {location!r} cannot be read: {error.strerror}") from error
    if values.size != count or int(entries.get("length", values.nbytes)) != values.nbytes:
        raise ParseError(f"its data file {location!r} is truncated, or does not match its shape")
    return values.reshape(tensor.dims)


def read_narrow_integers(tensor: TensorProto, model_path: Path | None) -> Array:
    """The same for a tensor that is only dequantized, whose 4-bit integers can then be read as int8."""
    if tensor.data_type not in (TensorProto.INT4, TensorProto.UINT4):
        return read_tensor(tensor, model_path)
    check_size(tensor.dims)
    count, packed = math.prod(tensor.dims), TensorProto()
    packed.CopyFrom(tensor)
    packed.data_type, packed.dims[:] = TensorProto.UINT8, [(count + 1) // 2]
    values = unpack_int4(read_tensor(packed, model_path), count).reshape(tensor.dims)
    return values if tensor.data_type == TensorProto.INT4 else values & 15


def _external_file(location: str, model_path: Path | None) -> Path:
    """A model must not make us read other files of the user's, whether by `..`, by `/` or by a link."""
    if model_path is None:
        raise ParseError("its data is in another file, and a model in a string has no folder")
    path = (model_path.parent / location).resolve()
    # A download cache links the model and its data into one folder from another; both are the model's.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ParseError(f"its data file {location!r} is outside the model's folder")
    if not path.is_file():
        raise ParseError(f"its data file {location!r} is missing")
    return path
