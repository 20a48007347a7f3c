"""Post-training quantization: int8 activations, and int8 weights with a scale for each channel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litekiln.graph import DType, Quantization, TensorInfo, find_min_max, get_per_axis_params
from litekiln.graph.model import Graph, Operator, Tensor
from litekiln.graph.tensor import Array
from litekiln.graph.writer import write_model

Ranges = dict[int, Array]  # the least and the greatest value of each float tensor, by its index

# The axis of the weights that runs over the output channels.
_CHANNEL_AXIS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
_PROBABILITIES = Quantization.per_tensor(1 / 256, -128)
_FIXED_OUTPUTS = {
    "L2_NORMALIZATION": Quantization.per_tensor(1 / 128),
    "LOG_SOFTMAX": Quantization.per_tensor(1 / 16, 127),
    "LOGISTIC": _PROBABILITIES,
    "SOFTMAX": _PROBABILITIES,
    "TANH": Quantization.per_tensor(1 / 128),
}
_KEEP_THE_SCALE = {
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "PAD", "MIRROR_PAD"),
    *("RESHAPE", "TRANSPOSE", "GATHER", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V"),
}


def observe_ranges(graph: Graph, samples: Iterable[Sequence[Array]]) -> Ranges:
    """The ranges over the samples, each of which has an array for every input. They all include zero."""
    floats = {index: tensor for index, tensor in enumerate(graph.tensors) if tensor.info.dtype.is_float}
    ranges = {index: np.zeros(2) for index in floats}
    interpreter = Interpreter(
        model_content=write_model(replace(graph, outputs=[i for i in floats if floats[i].data is None])),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    for sample in samples:
        for index, array in zip(graph.inputs, sample, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        for index, seen in ranges.items():
            seen[:] = find_min_max([*seen, *find_min_max(interpreter.get_tensor(index))])
    return ranges


def quantize(graph: Graph, ranges: Ranges) -> Graph:
    """The int8 form of a float graph in which no two operators share a constant."""
    tensors, operators = list(graph.tensors), []
    for index, (least, greatest) in _joined(graph, ranges).items():
        tensors[index] = _quantized(tensors[index], DType.INT8, _covering(least, greatest))
    for operator in graph.operators:
        data = [index for index in operator.inputs if index in ranges]
        if operator.code in _CHANNEL_AXIS:
            _quantize_parameters(operator, data, graph, tensors)
        elif operator.code == "CONCATENATION":
            operator, rescalings = _with_one_scale(operator, tensors)
            operators += rescalings
        elif operator.code in _FIXED_OUTPUTS or (operator.code in _KEEP_THE_SCALE and data):
            quantization = _FIXED_OUTPUTS.get(operator.code, tensors[data[0]].info.quantization)
            for index in operator.outputs:
                tensors[index] = _quantized(tensors[index], DType.INT8, quantization)
        operators.append(operator)
    return replace(graph, tensors=tensors, operators=operators)


def _joined(graph: Graph, ranges: Ranges) -> Ranges:
    """A tensor that only a concatenation reads takes on the range of the result."""
    readers = Counter(index for operator in graph.operators for index in operator.inputs)
    joined = dict(ranges)
    for operator in reversed(graph.operators):
        if operator.code == "CONCATENATION":
            joined |= {index: joined[operator.outputs[0]] for index in operator.inputs if readers[index] == 1}
    return joined


def _with_one_scale(concatenation: Operator, tensors: list[Tensor]) -> tuple[Operator, list[Operator]]:
    """The concatenation, and the operators that first bring its inputs to the scale of its output."""
    wanted = tensors[concatenation.outputs[0]].info.quantization
    inputs, rescalings = list(concatenation.inputs), []
    for position, index in enumerate(concatenation.inputs):
        if tensors[index].info.quantization != wanted:
            inputs[position] = len(tensors)
            tensors.append(
                Tensor(f"rescaled_{len(tensors)}", replace(tensors[index].info, quantization=wanted))
            )
            rescalings.append(Operator("QUANTIZE", (index,), (inputs[position],)))
    return replace(concatenation, inputs=tuple(inputs)), rescalings


def _covering(least: float, greatest: float) -> Quantization:
    scale = (greatest - least) / 255 or 1.0
    return Quantization.per_tensor(scale, round(-128 - least / scale))


def _quantize_parameters(operator: Operator, data: list[int], graph: Graph, tensors: list[Tensor]) -> None:
    source, weights, bias = (data[1], data[0], data[2]) if operator.code == "TRANSPOSE_CONV" else data
    kernel, offsets, scaling = (
        graph.tensors[weights].data,
        graph.tensors[bias].data,
        tensors[source].info.quantization,
    )
    assert scaling and kernel is not None and offsets is not None
    axis, source_scale = _CHANNEL_AXIS[operator.code], scaling.scales[0]
    largest = np.abs(np.moveaxis(kernel, axis, 0)).reshape(len(offsets), -1).max(axis=1)
    # The bias is stored in units of both scales, so a channel with next to no weights would overflow it.
    scales = np.maximum(largest / 127, (np.abs(offsets) + 1) / source_scale / 2**24).astype(np.float32)
    zeros = np.zeros(len(scales), np.int64)
    tensors[weights] = _quantized(graph.tensors[weights], DType.INT8, Quantization(scales, zeros, axis))
    tensors[bias] = _quantized(graph.tensors[bias], DType.INT32, Quantization(scales * source_scale, zeros))


def _quantized(tensor: Tensor, dtype: DType, quantization: Quantization | None) -> Tensor:
    info = TensorInfo(tensor.info.shape, dtype, quantization)
    if tensor.data is None or quantization is None:
        return replace(tensor, info=info)
    run = get_per_axis_params(info)[0] if quantization.is_per_axis else 1
    steps = np.rint(tensor.data.reshape(-1, len(quantization.scales), run) / quantization.scales[:, None])
    stored = (steps + quantization.zero_points[:, None]).clip(*dtype.limits)
    return replace(tensor, info=info, data=stored.astype(dtype.numpy).reshape(info.shape))
