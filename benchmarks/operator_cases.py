"""A typical use of each operator, on an image of any size. A name is a code and then a variant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.zoo.network import Network, integers
from litekiln.graph.builder import Input
from litekiln.graph.model import Graph, Tensor
from litekiln.graph.tensor import DType, Quantization, Shape, TensorInfo


class Operands(Network):
    """Each method that gives a tensor makes a new input of the graph."""

    def __init__(self, side: int, depth: int) -> None:
        super().__init__()
        self.side, self.depth = side, depth
        self.image_shape = (1, side, side, depth)

    def image(self) -> int:
        return self.source("", *self.image_shape)

    def matrix(self) -> int:
        return self.source("", self.side**2, self.depth)

    def volume(self) -> int:
        return self.source("", 1, 4, self.side // 2, self.side // 2, self.depth)

    def flags(self) -> int:
        return self.input("", TensorInfo(self.image_shape, DType.BOOL))

    def indices(self, *shape: int) -> int:
        return self.input("", TensorInfo(shape, DType.INT32))

    def kernel(self, *shape: int, axis: int = 0) -> Sequence[Input]:
        return self.parameters(shape, axis, gain=1.0)

    def cell(self, batches: int) -> list[Input]:
        """The operands of a plain LSTM, after its input."""
        weights, biases = zip(*(self.kernel(self.depth, self.depth) for _ in range(8)), strict=True)
        state = Tensor("", TensorInfo((batches, self.depth), DType.FLOAT32), is_variable=True)
        return [*weights, None, None, None, *biases[:4], None, None, self.tensor(state), self.tensor(state)]


Inputs = Callable[[Operands], Sequence[Input]]
CASES: dict[str, tuple[Inputs, dict[str, Any]]] = {}


def _cases(codes: str, inputs: Inputs, variant: str = "", **options: Any) -> None:
    CASES.update({f"{code} {variant}".strip(): (inputs, options) for code in codes.split()})


def _image_and(*constants: Any) -> Inputs:
    return lambda make: [make.image(), *map(integers, constants)]


def _resized(factor: float, depth: int | None = None) -> Inputs:
    def inputs(make: Operands) -> Sequence[Input]:
        shape: Shape = (1, make.side // 2, make.side // 2, depth or make.depth)
        return [make.source("", *shape), integers([int(shape[1] * factor)] * 2)]

    return inputs


def _scalar(value: float) -> Input:
    return np.array(value, np.float32)


_ARITHMETIC = "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE"
_REDUCTIONS = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD"
_RESIZES = "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"
_STORED = Quantization.per_tensor(1 / 64, -3)
_BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]
_HALVING: dict[str, Any] = {"stride_h": 2, "stride_w": 2}

_cases("ABS NEG CEIL FLOOR ROUND SIGN SQUARE SQRT RSQRT EXP LOG SIN COS ZEROS_LIKE", _image_and())
_cases("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ELU GELU HARD_SWISH LOGISTIC TANH", _image_and())
_cases("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION SQUEEZE", _image_and())
_cases("LEAKY_RELU", _image_and(), alpha=0.1)
_cases("LOCAL_RESPONSE_NORMALIZATION", _image_and(), radius=2, alpha=1e-4, beta=0.75)
_cases("QUANTIZE", _image_and(), dtype=DType.INT8, quantization=_STORED)
_cases("DEQUANTIZE", lambda make: [make.input("", TensorInfo(make.image_shape, DType.INT8, _STORED))])
_cases("CAST", lambda make: [make.indices(*make.image_shape)], dtype=DType.FLOAT32)
_cases(f"{_ARITHMETIC} FLOOR_DIV FLOOR_MOD POW ATAN2 ADD_N", lambda make: [make.image(), make.image()])
_cases("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", lambda make: [make.image(), make.image()])
_cases("ADD MUL PRELU", lambda make: [make.image(), abs(make.normal((make.depth,), 0.3))], "by channel")
_cases("LOGICAL_AND LOGICAL_OR", lambda make: [make.flags(), make.flags()])
_cases("LOGICAL_NOT", lambda make: [make.flags()])
_cases("SELECT SELECT_V2", lambda make: [make.flags(), make.image(), make.image()])

_cases(_REDUCTIONS, _image_and([1, 2]), "of pixels")
_cases(f"{_REDUCTIONS} ARG_MAX ARG_MIN CUMSUM", _image_and(3), "of channels")
_cases("REDUCE_ANY REDUCE_ALL", lambda make: [make.flags(), integers([3])])
_cases("MAX_POOL_2D AVERAGE_POOL_2D L2_POOL_2D", _image_and(), filter_height=3, filter_width=3, **_HALVING)

_cases("CONV_2D", lambda make: [make.image(), *make.kernel(make.depth, 1, 1, make.depth)], "1x1")
_cases("CONV_2D", lambda make: [make.image(), *make.kernel(make.depth, 3, 3, make.depth)], "3x3")
_cases("DEPTHWISE_CONV_2D", lambda make: [make.image(), *make.kernel(1, 3, 3, make.depth, axis=3)], "3x3")
_cases(
    "DEPTHWISE_CONV_2D",
    lambda make: [make.image(), *make.kernel(1, 5, 5, make.depth, axis=3)],
    "5x5",
    **_HALVING,
)
_cases("CONV_3D", lambda make: [make.volume(), *make.kernel(3, 3, 3, make.depth, 16, axis=4)])
_cases("FULLY_CONNECTED", lambda make: [make.matrix(), *make.kernel(make.depth, make.depth)], "of a batch")
_cases(
    "FULLY_CONNECTED",
    lambda make: [make.source("", 1, 16 * make.depth), *make.kernel(8 * make.side, 16 * make.depth)],
    "of a vector",
)
_cases("BATCH_MATMUL", lambda make: [make.source("", 8, make.side, make.depth) for _ in range(2)], adj_y=True)
_cases(
    "LSTM",
    lambda make: [make.source("", make.side, make.depth), *make.cell(make.side)],
    fused_activation_function="TANH",
)
_cases(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    lambda make: [make.source("", 1, make.side, make.depth), *make.cell(1)],
    fused_activation_function="TANH",
)


def _transposed_convolution(make: Operands) -> Sequence[Input]:
    weights, bias = make.kernel(make.depth, 4, 4, make.depth)
    source = make.source("", 1, make.side // 2, make.side // 2, make.depth)
    return [integers(make.image_shape), weights, source, bias]


_cases("TRANSPOSE_CONV", _transposed_convolution, **_HALVING)

_cases("RESHAPE", _image_and([-1]))
_cases("EXPAND_DIMS", _image_and(1))
_cases("TRANSPOSE", _image_and([0, 3, 1, 2]), "to planes")
_cases("TRANSPOSE", _image_and([0, 2, 1, 3]), "of pixels")
_cases("REVERSE_V2", _image_and([2]))
_cases("DEPTH_TO_SPACE SPACE_TO_DEPTH", _image_and(), block_size=2)
_cases("SPACE_TO_BATCH_ND", _image_and([2, 2], [[2, 2], [2, 2]]))
_cases(
    "BATCH_TO_SPACE_ND",
    lambda make: [
        make.source("", 4, make.side // 2, make.side // 2, make.depth),
        integers([2, 2]),
        integers([[0, 0]] * 2),
    ],
)
_cases("PAD MIRROR_PAD", _image_and(_BORDER))
_cases("PADV2", lambda make: [make.image(), integers(_BORDER), _scalar(1)])
_cases("CONCATENATION PACK", lambda make: [make.image(), make.image()], axis=3)
_cases("UNPACK", lambda make: [make.source("", make.side**2, 2, make.depth)], axis=1)
_cases("SPLIT", lambda make: [integers(3), make.image()], num_splits=2)
_cases("SPLIT_V", _image_and([4, -1], 3))
_cases("SLICE", _image_and([0, 1, 1, 0], [-1] * 4))
_cases("STRIDED_SLICE", _image_and([0] * 4, [0] * 4, [1, 2, 2, 1]), end_mask=0b1111)
_cases("TILE", _image_and([1, 2, 1, 2]))
_cases("BROADCAST_TO", lambda make: [make.source("", make.depth), integers(make.image_shape)])
_cases("FILL", lambda make: [integers(make.image_shape), make.source("")])
_cases(_RESIZES, _resized(2), half_pixel_centers=True)
_cases(_RESIZES, _resized(7.7, depth=2), "of a mask", align_corners=True)
_cases("ONE_HOT", lambda make: [make.indices(make.side**2), integers(make.depth), _scalar(1), _scalar(0)])
_cases("GATHER", lambda make: [make.matrix(), make.indices(make.side**2)])
_cases("GATHER_ND", lambda make: [make.source("", *make.image_shape[1:]), make.indices(make.side**2, 2)])
_cases("EMBEDDING_LOOKUP", lambda make: [make.indices(make.side**2), make.matrix()])
_cases(
    "SCATTER_ND", lambda make: [make.indices(make.side**2, 2), make.matrix(), integers(make.image_shape[1:])]
)
_cases(
    "DYNAMIC_UPDATE_SLICE",
    lambda make: [make.image(), make.source("", 1, 1, make.side, make.depth), make.indices(4)],
)


def float_graph(name: str, side: int, depth: int) -> Graph:
    make, (inputs, options) = Operands(side, depth), CASES[name]
    return make.finish(make.add_many(name.split()[0], inputs(make), **options))
