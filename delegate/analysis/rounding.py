"""Which of a model's tensors have no exact answer, and a copy of the model that shows by how much.

The copy adds random noise, somewhat larger than rounding, around each operator that may be computed in more
than one way. How far an output element then moves is how far two right answers can lie apart. It is large for
a sum that nearly cancels, and does not depend on values that the element is not computed from.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.model import ABSENT, Graph, Model, Operator, Tensor
from litekiln.graph.tensor import DType, Shape, TensorInfo


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONVOLUTIONS = _names("CONV_2D CONV_3D CONV_3D_TRANSPOSE DEPTHWISE_CONV_2D TRANSPOSE_CONV")
_RECURRENT = _names("""
    BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN SVDF UNIDIRECTIONAL_SEQUENCE_LSTM
    UNIDIRECTIONAL_SEQUENCE_RNN
""")
_PRODUCTS = _CONVOLUTIONS | _RECURRENT | {"BATCH_MATMUL", "FULLY_CONNECTED"}
# These subtract numbers near 1, so their error does not shrink with the result.
_ABSOLUTELY_ROUNDED = _RECURRENT | _names("COS ELU GELU LOG LOGISTIC LOG_SOFTMAX SIN TANH")
_RELATIVELY_ROUNDED = _names("""
    ADD_N ATAN2 AVERAGE_POOL_2D COMPLEX_ABS CUMSUM EXP HARD_SWISH L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION MEAN POW REDUCE_PROD RESIZE_BILINEAR RFFT2D RSQRT SEGMENT_SUM SOFTMAX SUM
    UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM
""")
_INEXACT = _PRODUCTS | _ABSOLUTELY_ROUNDED | _RELATIVELY_ROUNDED
_REACH_OTHER_SUBGRAPHS = _names("IF READ_VARIABLE STABLEHLO_CASE STABLEHLO_COMPOSITE STABLEHLO_WHILE WHILE")
_QUANTIZED_WEIGHTS = (DType.INT4, DType.INT8, DType.UINT8, DType.OTHER)

NOISE_PER_TOLERANCE = 0.1
_FUNCTION_NOISE_PER_TOLERANCE = 0.002  # two float32 steps near 1, at the default tolerance
_QUANTIZATION_STEP = 1 / 127  # of the largest value that shares the scale


def inexact_tensors(model: Model, subgraph: int) -> set[int]:
    """The tensors of a subgraph that depend on a float sum or a transcendental function."""
    graph = model.subgraphs[subgraph]
    others = (each for each in model.subgraphs if each is not graph)
    are_others_inexact = any(_is_inexact(operator, other) for other in others for operator in other.operators)
    inexact: set[int] = set()
    for operator in graph.operators:
        reaches_inexact = are_others_inexact and operator.code in _REACH_OTHER_SUBGRAPHS
        if reaches_inexact or _is_inexact(operator, graph) or inexact.intersection(operator.inputs):
            inexact.update(set(operator.outputs) - {ABSENT})
            inexact.update(_state_of(operator, graph))
    return inexact


def with_noise(model: Model, shape_of: Callable[[int, int], Shape], tolerance: float, seed: int) -> Model:
    """`shape_of(subgraph, tensor)` gives the shapes at which the copy will run."""
    generator = np.random.default_rng(seed)
    subgraphs = [
        _NoisyCopy(graph, partial(shape_of, number), tolerance, generator).build()
        for number, graph in enumerate(model.subgraphs)
    ]
    return replace(model, subgraphs=subgraphs)


def _state_of(operator: Operator, graph: Graph) -> list[int]:
    """The inputs that a recurrent operator also writes."""
    return [index for index in operator.inputs if index != ABSENT and graph.tensors[index].is_variable]


def _input_types(operator: Operator, graph: Graph) -> set[DType]:
    return {graph.tensors[index].info.dtype for index in operator.inputs if index != ABSENT}


def _is_inexact(operator: Operator, graph: Graph) -> bool:
    has_floats = any(dtype.is_float for dtype in _input_types(operator, graph))
    return has_floats and (operator.is_custom or operator.code in _INEXACT)


def _is_dynamic_range(operator: Operator, graph: Graph) -> bool:
    types = _input_types(operator, graph)
    return operator.code in _PRODUCTS and DType.FLOAT32 in types and not types.isdisjoint(_QUANTIZED_WEIGHTS)


class _NoisyCopy:
    """Every tensor keeps its index, so inputs, outputs and signatures stay as they are."""

    def __init__(
        self, graph: Graph, shape_of: Callable[[int], Shape], tolerance: float, generator: np.random.Generator
    ) -> None:
        self._graph = graph
        self._shape_of = shape_of
        self._tolerance = tolerance
        self._generator = generator
        self._builder = GraphBuilder()
        self._builder.graph = replace(graph, tensors=list(graph.tensors), operators=[])
        self._varying = set(graph.inputs)  # weights get no noise, since kernels need them constant
        self._noises: dict[tuple[Shape, float, float], int] = {}

    def build(self) -> Graph:
        for operator in self._graph.operators:
            is_varying = operator.code in _REACH_OTHER_SUBGRAPHS or self._varying.intersection(
                operator.inputs
            )
            if is_varying:
                self._varying.update(set(operator.outputs) - {ABSENT})
            if is_varying and _is_inexact(operator, self._graph):
                self._add_with_noise(operator)
            else:
                self._builder.graph.operators.append(operator)
        return self._builder.graph

    def _takes_noise(self, index: int) -> bool:
        if index not in self._varying:
            return False
        return self._graph.tensors[index].info.dtype is DType.FLOAT32 and 0 not in self._shape_of(index)

    def _add_with_noise(self, operator: Operator) -> None:
        inputs = [
            self._noisy_input(operator, index) if self._takes_noise(index) else index
            for index in operator.inputs
        ]
        clean = {
            index: self._new_tensor(self._shape_of(index))
            for index in operator.outputs
            if self._takes_noise(index)
        }
        outputs = [clean.get(index, index) for index in operator.outputs]
        self._builder.graph.operators.append(replace(operator, inputs=tuple(inputs), outputs=tuple(outputs)))
        for index, source in clean.items():
            self._write_noisy_output(operator, source, index)

    def _noisy_input(self, operator: Operator, index: int) -> int:
        shape = self._shape_of(index)
        if _is_dynamic_range(operator, self._graph):
            return self._as_if_quantized(index, shape, is_image=operator.code in _CONVOLUTIONS)
        return self._apply("MUL", index, self._factors(shape), shape)

    def _write_noisy_output(self, operator: Operator, source: int, output: int) -> None:
        shape = self._shape_of(output)
        if operator.code in _RECURRENT and _is_dynamic_range(operator, self._graph):
            source = self._as_if_quantized(source, shape, is_image=False)  # as its state is, at every step
        if operator.code in _ABSOLUTELY_ROUNDED:
            offsets = self._noise(shape, 0, self._tolerance * _FUNCTION_NOISE_PER_TOLERANCE)
            source = self._apply("ADD", source, offsets, shape)
        self._builder.graph.operators.append(Operator("MUL", (source, self._factors(shape)), (output,)))

    def _as_if_quantized(self, index: int, shape: Shape, is_image: bool) -> int:
        """Moves each value by up to one 8-bit step. An image has one scale, and otherwise each row has."""
        first_shared = 1 if is_image else len(shape) - 1
        axes = self._builder.constant(np.arange(first_shared, len(shape), dtype=np.int32))
        sizes = self._builder.add("ABS", [index], shapes=[shape])
        reduced = shape[:first_shared] + (1,) * (len(shape) - first_shared)
        largest = self._builder.add("REDUCE_MAX", [sizes, axes], shapes=[reduced], keep_dims=True)
        offsets = self._apply("MUL", largest, self._noise(shape, 0, _QUANTIZATION_STEP), shape)
        return self._apply("ADD", index, offsets, shape)

    def _factors(self, shape: Shape) -> int:
        return self._noise(shape, 1, self._tolerance * NOISE_PER_TOLERANCE)

    def _noise(self, shape: Shape, middle: float, reach: float) -> int:
        """A constant of uniform noise. Tensors of one shape share it, which keeps the copy small."""
        key = (shape, middle, reach)
        if key not in self._noises:
            values = self._generator.uniform(middle - reach, middle + reach, shape)
            self._noises[key] = self._builder.constant(np.asarray(values, np.float32))
        return self._noises[key]

    def _apply(self, code: str, left: int, right: int, shape: Shape) -> int:
        return self._builder.add(code, [left, right], shapes=[shape])

    def _new_tensor(self, shape: Shape) -> int:
        return self._builder.tensor(Tensor("", TensorInfo(shape, DType.FLOAT32)))
