"""The version that an operator is written with: one in which TfLite has its options and its usual types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from litekiln.graph.specs import spec_of
from litekiln.graph.tensor import DType, TensorInfo

_I4 = DType.INT4
_I8 = DType.INT8
_I16 = DType.INT16
_I32 = DType.INT32
_I64 = DType.INT64

# By the type of the main input. A runtime only checks that it knows the version, and its kernel then goes by
# the types, so a type that is missing here still runs wherever the kernel has it.
_BY_TYPE: dict[str, dict[DType, int]] = {
    code: versions
    for codes, versions in [
        ("ABS AVERAGE_POOL_2D MAX_POOL_2D CONCATENATION MEAN REDUCE_MAX REDUCE_MIN", {_I8: 2, _I16: 3}),
        ("LOGISTIC TANH SOFTMAX RELU RELU6 RSQRT PAD PADV2 MIRROR_PAD BATCH_MATMUL", {_I8: 2, _I16: 3}),
        ("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND MAXIMUM MINIMUM RESIZE_NEAREST_NEIGHBOR", {_I8: 2, _I16: 4}),
        ("ARG_MAX ARG_MIN EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL SELECT", {_I8: 2}),
        ("L2_NORMALIZATION LOG_SOFTMAX RESIZE_BILINEAR SPACE_TO_DEPTH SQUARED_DIFFERENCE", {_I8: 2}),
        ("SUM STRIDED_SLICE SPLIT_V", {_I8: 2}),
        ("EXP LOG SQRT REDUCE_PROD", {_I8: 2, _I16: 2}),
        ("GELU", {_I8: 2, DType.UINT8: 2}),
        ("LEAKY_RELU FLOOR_MOD", {_I16: 2}),
        ("ADD", {_I8: 2, _I16: 3, _I64: 4}),
        ("SUB", {_I8: 2, _I16: 5, _I64: 4}),
        ("MUL", {_I8: 2, _I16: 4, _I64: 5}),
        ("FLOOR_DIV", {DType.FLOAT32: 2, _I8: 3, _I16: 3}),
        ("SIGN", {_I32: 2}),
        ("DEQUANTIZE", {_I8: 2, _I16: 3, DType.FLOAT16: 3, _I4: 6}),
        ("CONV_2D", {_I8: 3, _I16: 4}),
        ("DEPTHWISE_CONV_2D", {_I8: 3, _I16: 5}),
        ("FULLY_CONNECTED", {_I8: 4, _I16: 7}),
        ("TRANSPOSE_CONV", {_I8: 2, _I16: 3}),
        ("GATHER", {_I8: 2, DType.BOOL: 3, _I16: 4, _I4: 7}),
        ("GATHER_ND", {_I16: 3, DType.BOOL: 5}),
        ("PACK SLICE", {_I8: 2, _I16: 4}),
        ("UNPACK", {_I8: 2, DType.UINT8: 2, DType.BOOL: 3, _I16: 4}),
        ("SPLIT", {_I8: 2, _I32: 3, _I16: 4}),
        ("TRANSPOSE", {_I8: 2, DType.BOOL: 3, _I16: 5}),
        ("REVERSE_V2", {DType.BOOL: 2, _I8: 3}),
        ("BROADCAST_TO", {_I8: 3, _I16: 3}),
        ("EMBEDDING_LOOKUP", {_I4: 4}),
    ]
    for code in codes.split()
}

# By the types of the input and of the weights.
_BY_WEIGHTS = {
    ("CONV_2D", DType.FLOAT32, _I8): 5,
    ("CONV_2D", _I8, _I4): 7,
    ("DEPTHWISE_CONV_2D", DType.FLOAT32, _I8): 6,
    ("FULLY_CONNECTED", DType.FLOAT32, _I8): 3,
    ("FULLY_CONNECTED", _I8, _I4): 10,
    ("FULLY_CONNECTED", _I16, _I4): 13,
}

# By the options that differ from their defaults. Fields that old runtimes lack carry their own `since`.
_BY_OPTION = {
    "DEPTHWISE_CONV_2D": {"dilation_w_factor": 2, "dilation_h_factor": 2},
    "FULLY_CONNECTED": {"weights_format": 2, "keep_num_dims": 5, "asymmetric_quantize_inputs": 9},
    "BATCH_MATMUL": {"asymmetric_quantize_inputs": 4},
    "GATHER": {"batch_dims": 5},
    "LSTM": {"kernel_type": 2, "asymmetric_quantize_inputs": 4},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"asymmetric_quantize_inputs": 3},
    "RESIZE_BILINEAR": {"half_pixel_centers": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"align_corners": 3, "half_pixel_centers": 3},
}


def needed_version(code: str, options: Mapping[str, Any], inputs: Sequence[TensorInfo | None]) -> int:
    spec = spec_of(code)
    types = {position: info.dtype for position, info in enumerate(inputs) if info}
    main = types.get(spec.main_input, DType.OTHER)
    weights = types.get(1, DType.OTHER)
    changed = [field for field in spec.options.fields if options.get(field.name) not in (None, field.default)]
    return max(
        _BY_TYPE.get(code, {}).get(main, 1),
        _BY_WEIGHTS.get((code, main, weights), 1),
        _version_by_operands(code, inputs),
        *[_BY_OPTION.get(code, {}).get(field.name, field.since) for field in changed],
    )


def _version_by_operands(code: str, inputs: Sequence[TensorInfo | None]) -> int:
    match code, inputs:
        case "BROADCAST_TO", _:
            return 2  # no runtime registers a first version
        case "CONV_2D", [TensorInfo(image), TensorInfo(weights), *_] if image[-1:] != weights[-1:]:
            return 6
        case "FULLY_CONNECTED", [_, _]:
            return 6
        case "TRANSPOSE_CONV", [_, _, _, TensorInfo()]:
            return 3
    return 1
