"""Post-training quantization of an image classifier: int8 activations, and int8 weights scaled per channel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litekiln.graph import DType, Quantization, TensorInfo, find_min_max, get_per_axis_params
from litekiln.graph.model import Graph, Operator, Tensor
from litekiln.graph.tensor import Array
from litekiln.graph.writer import write_model

_CHANNEL_AXIS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}  # of the weights
_PIXELS = Quantization.per_tensor(1 / 128)  # a byte less 128, as a number from -1 to 1
_PROBABILITIES = Quantization.per_tensor(1 / 256, -128)  # the one form that SOFTMAX writes
_SCORE_HEADROOM = 2  # another photo may be classified with far more confidence than the samples


def quantize(graph: Graph, samples: Iterable[Array]) -> Graph:
    """The int8 form of a float graph, with each activation scaled to its range over the sample inputs."""
    ranges = _observe_ranges(graph, samples)
    tensors = list(graph.tensors)

    def quantize_activation(index: int, quantization: Quantization | None) -> None:
        tensors[index] = replace(
            tensors[index], info=TensorInfo(tensors[index].info.shape, DType.INT8, quantization)
        )

    quantize_activation(graph.inputs[0], _PIXELS)
    for operator in graph.operators:
        (output,), source = operator.outputs, tensors[operator.inputs[0]].info.quantization
        fixed = {"PAD": source, "SOFTMAX": _PROBABILITIES}
        headroom = _SCORE_HEADROOM if operator.code == "FULLY_CONNECTED" else 1
        quantize_activation(output, fixed.get(operator.code) or _covering(*ranges[output] * headroom))
        if operator.code in _CHANNEL_AXIS:
            _quantize_parameters(operator, tensors)
    return replace(graph, tensors=tensors)


def _observe_ranges(graph: Graph, samples: Iterable[Array]) -> dict[int, Array]:
    """The least and the greatest value of each activation. Every range includes zero."""
    ranges = {operator.outputs[0]: np.zeros(2) for operator in graph.operators}
    interpreter = Interpreter(
        model_content=write_model(replace(graph, outputs=list(ranges))),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    for sample in samples:
        interpreter.set_tensor(graph.inputs[0], sample)
        interpreter.invoke()
        for index, seen in ranges.items():
            seen[:] = find_min_max([*seen, *find_min_max(interpreter.get_tensor(index))])
    return ranges


def _covering(least: float, greatest: float) -> Quantization:
    scale = (greatest - least) / 255 or 1.0
    return Quantization.per_tensor(scale, round(-128 - least / scale))


def _quantize_parameters(operator: Operator, tensors: list[Tensor]) -> None:
    source, weights, bias = (tensors[index] for index in operator.inputs)
    assert source.info.quantization and weights.data is not None and bias.data is not None
    axis, source_scale = _CHANNEL_AXIS[operator.code], source.info.quantization.scales[0]
    largest = np.abs(np.moveaxis(weights.data, axis, 0)).reshape(bias.info.size, -1).max(axis=1)
    # The bias is stored in units of both scales, so a channel with next to no weights would overflow it.
    scales = np.maximum(largest / 127, (np.abs(bias.data) + 1) / source_scale / 2**24).astype(np.float32)
    tensors[operator.inputs[1]] = _per_channel(weights, DType.INT8, scales, axis)
    tensors[operator.inputs[2]] = _per_channel(bias, DType.INT32, scales * source_scale, 0)


def _per_channel(tensor: Tensor, dtype: DType, scales: Array, axis: int) -> Tensor:
    assert tensor.data is not None
    info = TensorInfo(tensor.info.shape, dtype, Quantization(scales, np.zeros(len(scales), np.int64), axis))
    run, _ = get_per_axis_params(info)
    steps = tensor.data.reshape(-1, len(scales), run) / scales[:, None]
    return replace(tensor, info=info, data=np.rint(steps).astype(dtype.numpy).reshape(info.shape))
