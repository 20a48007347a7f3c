"""The table of operators and their options, which every reader and writer of options goes by.

`Operator.options` maps the schema's snake_case field names to values: enums are upper-case strings,
element types are `DType`s and vectors are tuples.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from litekiln.graph.builtins import builtin_name
from litekiln.graph.errors import InvalidArgumentError, UnsupportedError
from litekiln.graph.fields import Choice, ElementType, Field, Flag, Integers, Real, Text
from litekiln.graph.tensor import DType

__all__ = [
    "CUSTOM_OPERATORS",
    "OPERATORS",
    "RAW",
    "builtin_name",
    "decode_builtin_options",
    "decode_custom_options",
    "encode_custom_options",
    "with_defaults",
]

Options = dict[str, Any]

RAW = "raw"  # the one option of an operator outside the table: what the file held, kept for the writer


class Layout:
    """An operator's options: the name of the schema's table, and the fields in the order of the C struct."""

    def __init__(self, table: str, *fields: Field) -> None:
        self.table, self.fields = table, fields

    @cached_property
    def c_struct(self) -> struct.Struct:
        return struct.Struct("".join(field.c_format for field in self.fields))

    def defaults(self) -> Options:
        return {field.name: field.default for field in self.fields}


class Builtin:
    """A row of the table. A `max_version` of 0 marks an operator that is only met in files."""

    def __init__(self, max_version: int, layout: Layout | None = None) -> None:
        self.max_version, self.layout = max_version, layout or _NO_OPTIONS


def _ones(*names: str) -> list[Field]:
    return [Field(name, 1) for name in names]


def _bias_type(since: int) -> Field:
    return ElementType("quantized_bias_type", DType.FLOAT32, since)  # float32 stands for "not said"


_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT", "SIGMOID")
_ACTIVATION = Choice("fused_activation_function", _ACTIVATIONS)
_PADDING = Choice("padding", ("SAME", "VALID"), c_first=1)
_STEPPING = [_PADDING, *_ones("stride_w", "stride_h")]
_DILATION = _ones("dilation_w_factor", "dilation_h_factor")
_ASYMMETRIC = Flag("asymmetric_quantize_inputs")
_CELL = [_ACTIVATION, Real("cell_clip", 0.0), Real("proj_clip", 0.0)]
_SAMPLING = [Flag("align_corners"), Flag("half_pixel_centers")]
_SCALED_SUM = [_ACTIVATION, Flag("pot_scale_int16", True)]
_INDEX_TYPE = ElementType("output_type", DType.INT32)

_NO_OPTIONS = Layout("")
_REDUCER = Layout("ReducerOptions", Flag("keep_dims"))
_POOL = Layout("Pool2DOptions", *_STEPPING, *_ones("filter_width", "filter_height"), _ACTIVATION)
_CONV_2D = Layout("Conv2DOptions", *_STEPPING, _ACTIVATION, *_DILATION, _bias_type(since=8))
_CONV_3D = Layout(
    "Conv3DOptions", *_STEPPING, Field("stride_d", 1), *_DILATION, Field("dilation_d_factor", 1), _ACTIVATION
)
_DEPTHWISE = Layout(
    "DepthwiseConv2DOptions", *_STEPPING, Field("depth_multiplier", 1), _ACTIVATION, *_DILATION
)
_TRANSPOSE_CONV = Layout(
    "TransposeConvOptions", *_STEPPING, Choice(_ACTIVATION.name, _ACTIVATIONS, since=4), _bias_type(since=5)
)
_FULLY_CONNECTED = Layout(
    "FullyConnectedOptions",
    _ACTIVATION,
    Choice("weights_format", ("DEFAULT", "SHUFFLED4x16INT8")),
    Flag("keep_num_dims"),
    _ASYMMETRIC,
    _bias_type(since=11),
)
_STRIDED_SLICE = Layout(
    "StridedSliceOptions",
    *[Field(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")],
    Flag("offset", since=8),
)
_LOCAL_RESPONSE = Layout(
    "LocalResponseNormalizationOptions",
    Field("radius"),
    Real("bias", 1.0),
    Real("alpha", 1.0),
    Real("beta", 0.5),
)
_LSTM = Layout("LSTMOptions", *_CELL, Choice("kernel_type", ("FULL", "BASIC")), _ASYMMETRIC)
_SEQUENCE_LSTM = Layout(
    "UnidirectionalSequenceLSTMOptions",
    *_CELL,
    Flag("time_major"),
    _ASYMMETRIC,
    Flag("diagonal_recurrent_tensors"),
)
_MIRROR_PAD = Layout("MirrorPadOptions", Choice("mode", ("REFLECT", "SYMMETRIC"), c_first=1))

OPERATORS: dict[str, Builtin] = {
    "ABS": Builtin(5),
    "ADD": Builtin(6, Layout("AddOptions", *_SCALED_SUM)),
    "ADD_N": Builtin(1),
    "ARG_MAX": Builtin(3, Layout("ArgMaxOptions", _INDEX_TYPE)),
    "ARG_MIN": Builtin(3, Layout("ArgMinOptions", _INDEX_TYPE)),
    "ATAN2": Builtin(1),
    "AVERAGE_POOL_2D": Builtin(3, _POOL),
    "BATCH_MATMUL": Builtin(4, Layout("BatchMatMulOptions", Flag("adj_x"), Flag("adj_y"), _ASYMMETRIC)),
    "BATCH_TO_SPACE_ND": Builtin(4),
    "BROADCAST_ARGS": Builtin(1),
    "BROADCAST_TO": Builtin(5),
    "CAST": Builtin(10),  # the kernel goes by the tensors' types, and ignores its options
    "CEIL": Builtin(1),
    "CONCATENATION": Builtin(7, Layout("ConcatenationOptions", Field("axis"), _ACTIVATION)),
    "CONV_2D": Builtin(8, _CONV_2D),
    "CONV_3D": Builtin(1, _CONV_3D),
    "COS": Builtin(2),
    "CUMSUM": Builtin(1, Layout("CumsumOptions", Flag("exclusive"), Flag("reverse"))),
    "DENSIFY": Builtin(1),
    "DEPTH_TO_SPACE": Builtin(2, Layout("DepthToSpaceOptions", Field("block_size", 1))),
    "DEPTHWISE_CONV_2D": Builtin(7, _DEPTHWISE),
    "DEQUANTIZE": Builtin(9),
    "DIV": Builtin(2, Layout("DivOptions", _ACTIVATION)),
    "DYNAMIC_UPDATE_SLICE": Builtin(6),
    "ELU": Builtin(1),
    "EMBEDDING_LOOKUP": Builtin(5),
    "EQUAL": Builtin(5),
    "EXP": Builtin(2),
    "EXPAND_DIMS": Builtin(1),
    "FILL": Builtin(5),
    "FLOOR": Builtin(1),
    "FLOOR_DIV": Builtin(3),
    "FLOOR_MOD": Builtin(2),
    "FULLY_CONNECTED": Builtin(14, _FULLY_CONNECTED),
    "GATHER": Builtin(8, Layout("GatherOptions", Field("axis"), Field("batch_dims"))),
    "GATHER_ND": Builtin(6),
    "GELU": Builtin(3, Layout("GeluOptions", Flag("approximate"))),
    "GREATER": Builtin(3),
    "GREATER_EQUAL": Builtin(3),
    "HARD_SWISH": Builtin(1),
    "L2_NORMALIZATION": Builtin(2, Layout("L2NormOptions", _ACTIVATION)),
    "L2_POOL_2D": Builtin(1, _POOL),
    "LEAKY_RELU": Builtin(2, Layout("LeakyReluOptions", Real("alpha", 0.0))),
    "LESS": Builtin(3),
    "LESS_EQUAL": Builtin(2),
    "LOCAL_RESPONSE_NORMALIZATION": Builtin(1, _LOCAL_RESPONSE),
    "LOG": Builtin(2),
    "LOG_SOFTMAX": Builtin(2),
    "LOGICAL_AND": Builtin(1),
    "LOGICAL_NOT": Builtin(1),
    "LOGICAL_OR": Builtin(1),
    "LOGISTIC": Builtin(3),
    "LSTM": Builtin(4, _LSTM),
    "MAX_POOL_2D": Builtin(3, _POOL),
    "MAXIMUM": Builtin(4),
    "MEAN": Builtin(3, _REDUCER),
    "MINIMUM": Builtin(4),
    "MIRROR_PAD": Builtin(3, _MIRROR_PAD),
    "MUL": Builtin(8, Layout("MulOptions", _ACTIVATION)),
    "NEG": Builtin(1),
    "NOT_EQUAL": Builtin(4),
    "ONE_HOT": Builtin(1, Layout("OneHotOptions", Field("axis", -1))),
    "PACK": Builtin(5, Layout("PackOptions", Field("values_count"), Field("axis"))),
    "PAD": Builtin(6),
    "PADV2": Builtin(6),
    "POW": Builtin(1),
    "PRELU": Builtin(1),
    "QUANTIZE": Builtin(6),
    "RANGE": Builtin(2),
    "RANK": Builtin(1),
    "REDUCE_ALL": Builtin(1, _REDUCER),
    "REDUCE_ANY": Builtin(1, _REDUCER),
    "REDUCE_MAX": Builtin(3, _REDUCER),
    "REDUCE_MIN": Builtin(3, _REDUCER),
    "REDUCE_PROD": Builtin(2, _REDUCER),
    "RELU": Builtin(3),
    "RELU6": Builtin(3),
    "RELU_0_TO_1": Builtin(1),
    "RELU_N1_TO_1": Builtin(1),
    "RESHAPE": Builtin(1, Layout("ReshapeOptions", Integers("new_shape"))),
    "RESIZE_BILINEAR": Builtin(4, Layout("ResizeBilinearOptions", *_SAMPLING)),
    "RESIZE_NEAREST_NEIGHBOR": Builtin(4, Layout("ResizeNearestNeighborOptions", *_SAMPLING)),
    "REVERSE_V2": Builtin(4),
    "ROUND": Builtin(1),
    "RSQRT": Builtin(3),
    "SCATTER_ND": Builtin(1),
    "SELECT": Builtin(4),
    "SELECT_V2": Builtin(2),
    "SHAPE": Builtin(1, Layout("ShapeOptions", ElementType("out_type", DType.INT32))),
    "SIGN": Builtin(2),
    "SIN": Builtin(2),
    "SLICE": Builtin(8),
    "SOFTMAX": Builtin(4, Layout("SoftmaxOptions", Real("beta", 1.0))),
    "SPACE_TO_BATCH_ND": Builtin(4),
    "SPACE_TO_DEPTH": Builtin(2, Layout("SpaceToDepthOptions", Field("block_size", 1))),
    "SPLIT": Builtin(5, Layout("SplitOptions", Field("num_splits", 1))),
    "SPLIT_V": Builtin(3, Layout("SplitVOptions", Field("num_splits", 1))),
    "SQRT": Builtin(2),
    "SQUARE": Builtin(1),
    "SQUARED_DIFFERENCE": Builtin(2),
    "SQUEEZE": Builtin(2, Layout("SqueezeOptions", Integers("squeeze_dims"))),
    "STRIDED_SLICE": Builtin(8, _STRIDED_SLICE),
    "SUB": Builtin(5, Layout("SubOptions", *_SCALED_SUM)),
    "SUM": Builtin(3, _REDUCER),
    "TANH": Builtin(3),
    "TILE": Builtin(3),
    "TRANSPOSE": Builtin(9),
    "TRANSPOSE_CONV": Builtin(5, _TRANSPOSE_CONV),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Builtin(4, _SEQUENCE_LSTM),
    "UNPACK": Builtin(6, Layout("UnpackOptions", Field("num", 1), Field("axis"))),
    "ZEROS_LIKE": Builtin(1),
    # Only in files. A builtin without options, such as TOPK_V2, is read and written with no row.
    "CALL_ONCE": Builtin(0, Layout("CallOnceOptions", Field("init_subgraph_index"))),
    "IF": Builtin(0, Layout("IfOptions", Field("then_subgraph_index"), Field("else_subgraph_index"))),
    "VAR_HANDLE": Builtin(0, Layout("VarHandleOptions", Text("container", ""), Text("shared_name", ""))),
    "WHILE": Builtin(0, Layout("WhileOptions", Field("cond_subgraph_index"), Field("body_subgraph_index"))),
}

# TensorFlow's 3-D pools keep their options in a FlexBuffer; MediaPipe's operators keep a C struct.
_STRIDES_3D = ("stride_d", "stride_h", "stride_w")
_FILTER_3D = ("filter_depth", "filter_height", "filter_width")
_POOL_3D = Layout("", _PADDING, *_ones(*_STRIDES_3D, *_FILTER_3D))

CUSTOM_OPERATORS: dict[str, Layout] = {
    "AveragePool3D": _POOL_3D,
    "MaxPool3D": _POOL_3D,
    "Convolution2DTransposeBias": Layout("", *_STEPPING),
    "MaxPoolingWithArgmax2D": _POOL,
    "MaxUnpooling2D": _POOL,
}


def layout_of(code: str) -> Layout:
    """The options of a builtin or custom operator; empty if the table does not have it."""
    return OPERATORS[code].layout if code in OPERATORS else CUSTOM_OPERATORS.get(code, _NO_OPTIONS)


def with_defaults(code: str, options: Mapping[str, Any]) -> Options:
    """Every option of the operator: those given, checked, and the defaults of the rest."""
    if RAW in options:
        return dict(options)
    fields = {field.name: field for field in layout_of(code).fields}
    for name in options.keys() - fields.keys():
        raise InvalidArgumentError(f"{code} has no option {name!r}; it has {', '.join(fields) or 'none'}")
    return {name: field.checked(options.get(name, field.default)) for name, field in fields.items()}


def decode_builtin_options(code: str, version: int, read: Callable[[int], bytes] | None) -> Options:
    """Decode a node's `builtin_data`, whose first n bytes `read(n)` gives; `read` is None if it is NULL."""
    row = OPERATORS.get(code)
    if row is None or not row.max_version:
        raise UnsupportedError(f"{code} is not an operator that litekiln runs")
    if version > row.max_version:
        raise UnsupportedError(f"version {version} of {code} is newer than {row.max_version}, the last known")
    if read is None or not row.layout.fields:
        return row.layout.defaults()
    return _decode_struct(row.layout, version, read(row.layout.c_struct.size))


def _decode_struct(layout: Layout, version: int, data: bytes) -> Options:
    options = {}
    for field, stored in zip(layout.fields, layout.c_struct.unpack_from(data), strict=True):
        if version >= field.since:
            options[field.name] = field.from_c(stored)
        elif stored and not isinstance(field, ElementType):
            # Either junk past the end of an old runtime's struct, or a file that understates its
            # version. Only TfLite can tell. A bias type is exempt: new runtimes always fill it in.
            raise UnsupportedError(f"option {field.name} is set, but needs operator version {field.since}")
        else:
            options[field.name] = field.default
    return options


def decode_custom_options(name: str, data: bytes) -> Options:
    layout = CUSTOM_OPERATORS.get(name)
    if layout is None:
        raise UnsupportedError(f"{name!r} is not a custom operator that litekiln runs")
    if layout is _POOL_3D:
        return _decode_pool_3d(data)
    return _decode_struct(layout, 1, data.ljust(layout.c_struct.size, b"\0"))


def _decode_pool_3d(data: bytes) -> Options:
    from flatbuffers import flexbuffers

    try:
        stored = flexbuffers.Loads(data)
        data_format, padding = stored["data_format"], _PADDING.checked(stored["padding"])
        strides, window = ([int(size) for size in stored[key]] for key in ("strides", "ksize"))
    except (ValueError, LookupError, TypeError, struct.error) as error:
        raise UnsupportedError(f"the options of a 3-D pool cannot be read: {error!r}") from error
    if data_format != "NDHWC" or any(len(sizes) != 5 or sizes[::4] != [1, 1] for sizes in (strides, window)):
        raise UnsupportedError("a 3-D pool must be NDHWC, and pool over neither batches nor channels")
    sizes = zip(_STRIDES_3D + _FILTER_3D, strides[1:4] + window[1:4], strict=True)
    return {"padding": padding, **dict(sizes)}


def encode_custom_options(name: str, options: Mapping[str, Any]) -> bytes:
    """The inverse of `decode_custom_options`."""
    options, layout = with_defaults(name, options), layout_of(name)
    if RAW in options:
        return bytes(options[RAW])
    if layout is _POOL_3D:
        return _encode_pool_3d(options)
    data = layout.c_struct.pack(*[field.to_c(options[field.name]) for field in layout.fields])
    return data + bytes(16 if layout is _POOL else 0)  # the C struct ends in room for the computed padding


def _encode_pool_3d(options: Options) -> bytes:
    from flatbuffers import flexbuffers

    builder = flexbuffers.Builder()
    with builder.Map():
        builder.String("data_format", "NDHWC")
        builder.String("padding", options["padding"])
        for key, names in (("ksize", _FILTER_3D), ("strides", _STRIDES_3D)):
            builder.TypedVectorFromElements(key, [1, *[options[name] for name in names], 1])
    return bytes(builder.Finish())
