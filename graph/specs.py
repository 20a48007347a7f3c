"""What each operator is to a model: its versions, its options, and its outputs' shapes and type.

This is the half of an operator's definition that files and parsers need. The delegate's registry joins
it, by name, to a lowering. An operator that has a spec and no lowering stays with TfLite.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from litekiln.graph import option_layouts as layouts
from litekiln.graph.builtins import builtin_number
from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import Operator
from litekiln.graph.shapes import elementwise, products, rearranging, slicing, sliding, spectral
from litekiln.graph.shapes.operands import Operands, ShapeRule
from litekiln.graph.tensor import Array, DType, Shape, TensorInfo

_MAX_SIZE = 2**31 - 1  # TfLite keeps sizes in ints


class OperatorSpec(NamedTuple):
    name: str  # a builtin's name in the schema, or a custom operator's own
    max_version: int  # the newest whose options and meaning are known; custom operators take any
    shapes: ShapeRule | None
    options: layouts.OptionLayout = layouts.NO_OPTIONS
    main_input: int = 0  # the one whose type decides the kernel and the version, and the output's type
    output_type: DType | None = None  # where that is fixed

    @property
    def is_custom(self) -> bool:
        return builtin_number(self.name) is None


_BUILT_IN = (
    OperatorSpec("ABS", 5, elementwise.unary),
    OperatorSpec("ADD", 6, elementwise.binary, layouts.ADD),
    OperatorSpec("ADD_N", 1, elementwise.all_alike),
    OperatorSpec("ARG_MAX", 3, elementwise.arg_extreme, layouts.ARG_MAX),
    OperatorSpec("ARG_MIN", 3, elementwise.arg_extreme, layouts.ARG_MIN),
    OperatorSpec("ATAN2", 1, elementwise.two_alike),
    OperatorSpec("AVERAGE_POOL_2D", 3, sliding.pool, layouts.POOL),
    OperatorSpec("BATCH_MATMUL", 4, products.batch_matmul, layouts.BATCH_MATMUL),
    OperatorSpec("BATCH_TO_SPACE_ND", 4, rearranging.batch_to_space),
    OperatorSpec("BROADCAST_ARGS", 1, rearranging.broadcast_args),
    OperatorSpec("BROADCAST_TO", 5, rearranging.broadcast_to),
    OperatorSpec("CAST", 10, elementwise.unary),  # its kernel ignores the options
    OperatorSpec("CEIL", 1, elementwise.unary),
    OperatorSpec("COMPLEX_ABS", 1, elementwise.unary),
    OperatorSpec("CONCATENATION", 7, rearranging.concatenation, layouts.CONCATENATION),
    OperatorSpec("CONV_2D", 8, sliding.conv_2d, layouts.CONV_2D),
    OperatorSpec("CONV_3D", 1, sliding.conv_3d, layouts.CONV_3D),
    OperatorSpec("COS", 2, elementwise.unary),
    OperatorSpec("CUMSUM", 1, elementwise.cumulative, layouts.CUMSUM),
    OperatorSpec("DENSIFY", 1, elementwise.unary),
    OperatorSpec("DEPTHWISE_CONV_2D", 7, sliding.depthwise_conv_2d, layouts.DEPTHWISE),
    OperatorSpec("DEPTH_TO_SPACE", 2, rearranging.depth_to_space, layouts.DEPTH_TO_SPACE),
    OperatorSpec("DEQUANTIZE", 9, elementwise.unary, output_type=DType.FLOAT32),
    OperatorSpec("DIV", 2, elementwise.binary, layouts.DIV),
    OperatorSpec("DYNAMIC_UPDATE_SLICE", 6, slicing.dynamic_update_slice),
    OperatorSpec("ELU", 1, elementwise.unary),
    OperatorSpec("EMBEDDING_LOOKUP", 5, slicing.embedding_lookup, main_input=1),
    OperatorSpec("EQUAL", 5, elementwise.binary, output_type=DType.BOOL),
    OperatorSpec("EXP", 2, elementwise.unary),
    OperatorSpec("EXPAND_DIMS", 1, rearranging.expand_dims),
    OperatorSpec("FILL", 5, rearranging.fill, main_input=1),
    OperatorSpec("FLOOR", 1, elementwise.unary),
    OperatorSpec("FLOOR_DIV", 3, elementwise.binary),
    OperatorSpec("FLOOR_MOD", 2, elementwise.binary),
    OperatorSpec("FULLY_CONNECTED", 14, products.fully_connected, layouts.FULLY_CONNECTED),
    OperatorSpec("GATHER", 8, slicing.gather, layouts.GATHER),
    OperatorSpec("GATHER_ND", 6, slicing.gather_nd),
    OperatorSpec("GELU", 3, elementwise.unary, layouts.GELU),
    OperatorSpec("GREATER", 3, elementwise.binary, output_type=DType.BOOL),
    OperatorSpec("GREATER_EQUAL", 3, elementwise.binary, output_type=DType.BOOL),
    OperatorSpec("HARD_SWISH", 1, elementwise.unary),
    OperatorSpec("IMAG", 1, elementwise.unary),
    OperatorSpec("L2_NORMALIZATION", 2, elementwise.along_last_axis, layouts.L2_NORM),
    OperatorSpec("L2_POOL_2D", 1, sliding.pool, layouts.POOL),
    OperatorSpec("LEAKY_RELU", 2, elementwise.unary, layouts.LEAKY_RELU),
    OperatorSpec("LESS", 3, elementwise.binary, output_type=DType.BOOL),
    OperatorSpec("LESS_EQUAL", 2, elementwise.binary, output_type=DType.BOOL),
    OperatorSpec("LOCAL_RESPONSE_NORMALIZATION", 1, elementwise.local_response, layouts.LOCAL_RESPONSE),
    OperatorSpec("LOG", 2, elementwise.unary),
    OperatorSpec("LOGICAL_AND", 1, elementwise.binary),
    OperatorSpec("LOGICAL_NOT", 1, elementwise.unary),
    OperatorSpec("LOGICAL_OR", 1, elementwise.binary),
    OperatorSpec("LOGISTIC", 3, elementwise.unary),
    OperatorSpec("LOG_SOFTMAX", 2, elementwise.along_last_axis),
    OperatorSpec("LSTM", 4, products.lstm, layouts.LSTM),
    OperatorSpec("MAXIMUM", 4, elementwise.binary),
    OperatorSpec("MAX_POOL_2D", 3, sliding.pool, layouts.POOL),
    OperatorSpec("MEAN", 3, elementwise.reduce, layouts.REDUCER),
    OperatorSpec("MINIMUM", 4, elementwise.binary),
    OperatorSpec("MIRROR_PAD", 3, rearranging.mirror_pad, layouts.MIRROR_PAD),
    OperatorSpec("MUL", 8, elementwise.binary, layouts.MUL),
    OperatorSpec("NEG", 1, elementwise.unary),
    OperatorSpec("NOT_EQUAL", 4, elementwise.binary, output_type=DType.BOOL),
    OperatorSpec("ONE_HOT", 1, slicing.one_hot, layouts.ONE_HOT, main_input=2),
    OperatorSpec("PACK", 5, rearranging.pack, layouts.PACK),
    OperatorSpec("PAD", 6, rearranging.pad),
    OperatorSpec("PADV2", 6, rearranging.pad),
    OperatorSpec("POW", 1, elementwise.binary),
    OperatorSpec("PRELU", 1, elementwise.binary),
    OperatorSpec("QUANTIZE", 6, elementwise.unary),
    OperatorSpec("RANGE", 2, rearranging.number_range),
    OperatorSpec("RANK", 1, rearranging.rank_of, output_type=DType.INT32),
    OperatorSpec("REAL", 1, elementwise.unary),
    OperatorSpec("REDUCE_ALL", 1, elementwise.reduce, layouts.REDUCER),
    OperatorSpec("REDUCE_ANY", 1, elementwise.reduce, layouts.REDUCER),
    OperatorSpec("REDUCE_MAX", 3, elementwise.reduce, layouts.REDUCER),
    OperatorSpec("REDUCE_MIN", 3, elementwise.reduce, layouts.REDUCER),
    OperatorSpec("REDUCE_PROD", 2, elementwise.reduce, layouts.REDUCER),
    OperatorSpec("RELU", 3, elementwise.unary),
    OperatorSpec("RELU6", 3, elementwise.unary),
    OperatorSpec("RELU_0_TO_1", 1, elementwise.unary),
    OperatorSpec("RELU_N1_TO_1", 1, elementwise.unary),
    OperatorSpec("RESHAPE", 1, rearranging.reshape, layouts.RESHAPE),
    OperatorSpec("RESIZE_BILINEAR", 4, sliding.resize_bilinear, layouts.RESIZE_BILINEAR),
    OperatorSpec("RESIZE_NEAREST_NEIGHBOR", 4, sliding.resize, layouts.RESIZE_NEAREST_NEIGHBOR),
    OperatorSpec("REVERSE_V2", 4, elementwise.along_given_axes),
    OperatorSpec("RFFT2D", 1, spectral.real_transform),
    OperatorSpec("ROUND", 1, elementwise.unary),
    OperatorSpec("RSQRT", 3, elementwise.unary),
    OperatorSpec("SCATTER_ND", 1, slicing.scatter_nd, main_input=1),
    OperatorSpec("SELECT", 4, elementwise.select, main_input=1),
    OperatorSpec("SELECT_V2", 2, elementwise.select_v2, main_input=1),
    OperatorSpec("SHAPE", 1, rearranging.shape_of, layouts.SHAPE),
    OperatorSpec("SIGN", 2, elementwise.unary),
    OperatorSpec("SIN", 2, elementwise.unary),
    OperatorSpec("SLICE", 8, slicing.slice_with_sizes),
    OperatorSpec("SOFTMAX", 4, elementwise.along_last_axis, layouts.SOFTMAX),
    OperatorSpec("SPACE_TO_BATCH_ND", 4, rearranging.space_to_batch),
    OperatorSpec("SPACE_TO_DEPTH", 2, rearranging.space_to_depth, layouts.SPACE_TO_DEPTH),
    OperatorSpec("SPLIT", 5, slicing.split, layouts.SPLIT, main_input=1),
    OperatorSpec("SPLIT_V", 3, slicing.split_v, layouts.SPLIT_V),
    OperatorSpec("SQRT", 2, elementwise.unary),
    OperatorSpec("SQUARE", 1, elementwise.unary),
    OperatorSpec("SQUARED_DIFFERENCE", 2, elementwise.binary),
    OperatorSpec("SQUEEZE", 2, rearranging.squeeze, layouts.SQUEEZE),
    OperatorSpec("STRIDED_SLICE", 8, slicing.slice_with_strides, layouts.STRIDED_SLICE),
    OperatorSpec("SUB", 5, elementwise.binary, layouts.SUB),
    OperatorSpec("SUM", 3, elementwise.reduce, layouts.REDUCER),
    OperatorSpec("TANH", 3, elementwise.unary),
    OperatorSpec("TILE", 3, rearranging.tile),
    OperatorSpec("TRANSPOSE", 9, rearranging.transpose),
    OperatorSpec("TRANSPOSE_CONV", 5, sliding.transpose_conv, layouts.TRANSPOSE_CONV, main_input=2),
    OperatorSpec("UNIDIRECTIONAL_SEQUENCE_LSTM", 4, products.sequence_lstm, layouts.SEQUENCE_LSTM),
    OperatorSpec("UNPACK", 6, slicing.unpack, layouts.UNPACK),
    OperatorSpec("ZEROS_LIKE", 1, elementwise.unary),
    # These have options or a lowering, but no shape rule. One with none of the three needs no row.
    OperatorSpec("ASSIGN_VARIABLE", 1, None),
    OperatorSpec("CALL_ONCE", 1, None, layouts.CALL_ONCE),
    OperatorSpec("IF", 1, None, layouts.IF),
    OperatorSpec("RANDOM_STANDARD_NORMAL", 1, None, layouts.RANDOM, output_type=DType.FLOAT32),
    OperatorSpec("RANDOM_UNIFORM", 1, None, layouts.RANDOM, output_type=DType.FLOAT32),
    OperatorSpec("READ_VARIABLE", 1, None),
    OperatorSpec("STABLEHLO_COMPOSITE", 1, None, layouts.COMPOSITE),
    OperatorSpec("VAR_HANDLE", 1, None, layouts.VAR_HANDLE),
    OperatorSpec("WHILE", 1, None, layouts.WHILE),
    # TensorFlow's and MediaPipe's custom operators.
    OperatorSpec("AveragePool3D", 1, sliding.pool_3d, layouts.POOL_3D),
    OperatorSpec(
        "Convolution2DTransposeBias", 1, sliding.transpose_conv_with_bias, layouts.MEDIAPIPE_TRANSPOSE_CONV
    ),
    OperatorSpec("MaxPool3D", 1, sliding.pool_3d, layouts.POOL_3D),
    OperatorSpec("MaxPoolingWithArgmax2D", 1, sliding.pool_with_indices, layouts.MEDIAPIPE_POOL),
    OperatorSpec("MaxUnpooling2D", 1, sliding.unpool, layouts.MEDIAPIPE_POOL),
)

SPECS = {spec.name: spec for spec in _BUILT_IN}  # the registry adds those of users' operators


def spec_of(code: str) -> OperatorSpec:
    """The operator's spec. One outside the table has no options and no shape rule."""
    return SPECS.get(code) or OperatorSpec(code, 0, None)


def is_known_custom(code: str) -> bool:
    return code in SPECS and SPECS[code].is_custom


def infer_shapes(
    operator: Operator, inputs: Sequence[TensorInfo | None], constant: Callable[[int], Array]
) -> list[Shape]:
    """The shape of each output, or a LayerValidationError where TfLite would reject the operands.

    `inputs` has None for an input that is left out. `constant(position)` gives an input's value, and is
    called only for inputs that decide a shape. The options must be complete. An operator that names no
    outputs yet gets as many as it needs.
    """
    spec = spec_of(operator.code)
    if spec.shapes is None or (operator.is_custom and not spec.is_custom):
        raise UnsupportedError(f"the output shapes of {operator.code} are not known")
    inferred = spec.shapes(Operands(operator, inputs, constant))
    shapes = inferred if isinstance(inferred, list) else [inferred]
    if operator.outputs and len(operator.outputs) != len(shapes):
        raise LayerValidationError(f"expected {len(shapes)} outputs, got {len(operator.outputs)}")
    for shape in shapes:
        if not all(0 <= size <= _MAX_SIZE for size in shape):
            raise LayerValidationError(f"the output would have the impossible shape {shape}")
    return shapes
