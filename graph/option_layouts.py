"""How each operator's options are stored: in TfLite's C structs, in a .tflite file, or in a FlexBuffer."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from litekiln.graph.errors import InvalidArgumentError, UnsupportedError
from litekiln.graph.fields import Choice, ElementType, Field, Flag, Integers, Real, Text
from litekiln.graph.tensor import DType

Options = dict[str, Any]

RAW = "raw"  # the one option of an operator whose fields are not listed: what the file held


class OptionLayout:
    """The name of the schema's table, and the fields in the order of the C struct."""

    def __init__(self, table: str, *fields: Field, spare_bytes: int = 0) -> None:
        self.table = table
        self.fields = fields
        self._spare_bytes = spare_bytes  # at the end of the struct, for the kernel's own use

    @cached_property
    def c_struct(self) -> struct.Struct:
        return struct.Struct("".join(field.c_format for field in self.fields))

    def defaults(self) -> Options:
        return {field.name: field.default for field in self.fields}

    def complete(self, code: str, given: Mapping[str, Any]) -> Options:
        """Every option of the operator `code`: those given, checked, and the defaults of the rest."""
        names = [field.name for field in self.fields]
        for name in given.keys() - names:
            raise InvalidArgumentError(f"{code} has no option {name!r}; it has {', '.join(names) or 'none'}")
        return {field.name: field.checked(given.get(field.name, field.default)) for field in self.fields}

    def decode(self, data: bytes, version: int = 1) -> Options:
        """The options in a C struct, for an operator of this version."""
        values = self.c_struct.unpack_from(data.ljust(self.c_struct.size, b"\0"))
        options = {}
        for field, stored in zip(self.fields, values, strict=True):
            if version >= field.since:
                options[field.name] = field.from_c(stored)
            elif stored and not isinstance(field, ElementType):
                # Either junk past the end of an old runtime's struct, or a file that understates its
                # version. Only TfLite can tell. A bias type is exempt: new runtimes always fill it in.
                raise UnsupportedError(
                    f"option {field.name} is set, but needs operator version {field.since}"
                )
            else:
                options[field.name] = field.default
        return options

    def encode(self, options: Mapping[str, Any]) -> bytes:
        """The bytes from which `decode` gives these options."""
        stored = [field.to_c(options[field.name]) for field in self.fields]
        return self.c_struct.pack(*stored) + bytes(self._spare_bytes)


class FlexBufferLayout(OptionLayout):
    """Any options, as a FlexBuffer map. They stay as bytes, so that rewriting a file changes none of them."""

    def complete(self, code: str, given: Mapping[str, Any]) -> Options:
        from flatbuffers import flexbuffers

        return {RAW: bytes(flexbuffers.Dumps(dict(given))) if given else b""}

    def decode(self, data: bytes, version: int = 1) -> Options:
        return {RAW: data}


def read_flexbuffer(data: bytes) -> Options:
    """The entries of a FlexBuffer map."""
    from flatbuffers import flexbuffers  # slow to import, and few models need it

    try:
        entries = flexbuffers.Loads(data)
    except (ValueError, LookupError, TypeError, RecursionError, struct.error) as error:
        raise UnsupportedError(f"the options are not a FlexBuffer map: {error!r}") from error
    if not isinstance(entries, dict):
        raise UnsupportedError("the options are not a FlexBuffer map")
    return entries


_STRIDES_3D = ("stride_d", "stride_h", "stride_w")
_FILTER_3D = ("filter_depth", "filter_height", "filter_width")


class _Pool3DLayout(OptionLayout):
    """TensorFlow's 3-D pools keep its attributes in a FlexBuffer, with an entry for each of five axes."""

    def decode(self, data: bytes, version: int = 1) -> Options:
        stored = read_flexbuffer(data)
        try:
            data_format = stored["data_format"]
            options = {"padding": _PADDING.checked(stored["padding"])}
            strides = [int(size) for size in stored["strides"]]
            window = [int(size) for size in stored["ksize"]]
        except (ValueError, LookupError, TypeError) as error:
            raise UnsupportedError(f"the options of a 3-D pool cannot be read: {error!r}") from error
        is_spatial = all(len(sizes) == 5 and sizes[0] == sizes[-1] == 1 for sizes in (strides, window))
        if data_format != "NDHWC" or not is_spatial:
            raise UnsupportedError("a 3-D pool must be NDHWC, and pool over neither batches nor channels")
        sizes = zip(_STRIDES_3D + _FILTER_3D, strides[1:-1] + window[1:-1], strict=True)
        return {**options, **dict(sizes)}

    def encode(self, options: Mapping[str, Any]) -> bytes:
        from flatbuffers import flexbuffers

        builder = flexbuffers.Builder()
        with builder.Map():
            builder.String("data_format", "NDHWC")
            builder.String("padding", options["padding"])
            for key, names in (("ksize", _FILTER_3D), ("strides", _STRIDES_3D)):
                builder.TypedVectorFromElements(key, [1, *[options[name] for name in names], 1])
        return bytes(builder.Finish())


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

NO_OPTIONS = OptionLayout("")

ADD = OptionLayout("AddOptions", *_SCALED_SUM)
ARG_MAX = OptionLayout("ArgMaxOptions", _INDEX_TYPE)
ARG_MIN = OptionLayout("ArgMinOptions", _INDEX_TYPE)
BATCH_MATMUL = OptionLayout("BatchMatMulOptions", Flag("adj_x"), Flag("adj_y"), _ASYMMETRIC)
CALL_ONCE = OptionLayout("CallOnceOptions", Field("init_subgraph_index"))
COMPOSITE = OptionLayout("StableHLOCompositeOptions", Text("name", ""), Field("decomposition_subgraph_index"))
CONCATENATION = OptionLayout("ConcatenationOptions", Field("axis"), _ACTIVATION)
CONV_2D = OptionLayout("Conv2DOptions", *_STEPPING, _ACTIVATION, *_DILATION, _bias_type(since=8))
CONV_3D = OptionLayout(
    "Conv3DOptions", *_STEPPING, Field("stride_d", 1), *_DILATION, Field("dilation_d_factor", 1), _ACTIVATION
)
CUMSUM = OptionLayout("CumsumOptions", Flag("exclusive"), Flag("reverse"))
DEPTHWISE = OptionLayout(
    "DepthwiseConv2DOptions", *_STEPPING, Field("depth_multiplier", 1), _ACTIVATION, *_DILATION
)
DEPTH_TO_SPACE = OptionLayout("DepthToSpaceOptions", Field("block_size", 1))
DIV = OptionLayout("DivOptions", _ACTIVATION)
FULLY_CONNECTED = OptionLayout(
    "FullyConnectedOptions",
    _ACTIVATION,
    Choice("weights_format", ("DEFAULT", "SHUFFLED4x16INT8")),
    Flag("keep_num_dims"),
    _ASYMMETRIC,
    _bias_type(since=11),
)
GATHER = OptionLayout("GatherOptions", Field("axis"), Field("batch_dims"))
GELU = OptionLayout("GeluOptions", Flag("approximate"))
IF = OptionLayout("IfOptions", Field("then_subgraph_index"), Field("else_subgraph_index"))
L2_NORM = OptionLayout("L2NormOptions", _ACTIVATION)
LEAKY_RELU = OptionLayout("LeakyReluOptions", Real("alpha", 0.0))
LOCAL_RESPONSE = OptionLayout(
    "LocalResponseNormalizationOptions",
    Field("radius"),
    Real("bias", 1.0),
    Real("alpha", 1.0),
    Real("beta", 0.5),
)
LSTM = OptionLayout("LSTMOptions", *_CELL, Choice("kernel_type", ("FULL", "BASIC")), _ASYMMETRIC)
MIRROR_PAD = OptionLayout("MirrorPadOptions", Choice("mode", ("REFLECT", "SYMMETRIC"), c_first=1))
MUL = OptionLayout("MulOptions", _ACTIVATION)
ONE_HOT = OptionLayout("OneHotOptions", Field("axis", -1))
PACK = OptionLayout("PackOptions", Field("values_count"), Field("axis"))
POOL = OptionLayout("Pool2DOptions", *_STEPPING, *_ones("filter_width", "filter_height"), _ACTIVATION)
REDUCER = OptionLayout("ReducerOptions", Flag("keep_dims"))
RESHAPE = OptionLayout("ReshapeOptions", Integers("new_shape"))
RESIZE_BILINEAR = OptionLayout("ResizeBilinearOptions", *_SAMPLING)
RESIZE_NEAREST_NEIGHBOR = OptionLayout("ResizeNearestNeighborOptions", *_SAMPLING)
SEQUENCE_LSTM = OptionLayout(
    "UnidirectionalSequenceLSTMOptions",
    *_CELL,
    Flag("time_major"),
    _ASYMMETRIC,
    Flag("diagonal_recurrent_tensors"),
)
SHAPE = OptionLayout("ShapeOptions", ElementType("out_type", DType.INT32))
SOFTMAX = OptionLayout("SoftmaxOptions", Real("beta", 1.0))
SPACE_TO_DEPTH = OptionLayout("SpaceToDepthOptions", Field("block_size", 1))
SPLIT = OptionLayout("SplitOptions", Field("num_splits", 1))
SPLIT_V = OptionLayout("SplitVOptions", Field("num_splits", 1))
SQUEEZE = OptionLayout("SqueezeOptions", Integers("squeeze_dims"))
STRIDED_SLICE = OptionLayout(
    "StridedSliceOptions",
    *[Field(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")],
    Flag("offset", since=8),
)
SUB = OptionLayout("SubOptions", *_SCALED_SUM)
TRANSPOSE_CONV = OptionLayout(
    "TransposeConvOptions", *_STEPPING, Choice(_ACTIVATION.name, _ACTIVATIONS, since=4), _bias_type(since=5)
)
UNPACK = OptionLayout("UnpackOptions", Field("num", 1), Field("axis"))
RANDOM = OptionLayout("RandomOptions", Field("seed"), Field("seed2"))
VAR_HANDLE = OptionLayout("VarHandleOptions", Text("container", ""), Text("shared_name", ""))
WHILE = OptionLayout("WhileOptions", Field("cond_subgraph_index"), Field("body_subgraph_index"))

# Those of custom operators. MediaPipe's keep a C struct, which for a pool ends in the computed padding.
FLEXBUFFER = FlexBufferLayout("")
MEDIAPIPE_POOL = OptionLayout("", *POOL.fields, spare_bytes=16)
MEDIAPIPE_TRANSPOSE_CONV = OptionLayout("", *_STEPPING)
POOL_3D = _Pool3DLayout("", _PADDING, *_ones(*_STRIDES_3D, *_FILTER_3D))
