"""Restates dynamic-range layers so that the reference kernels quantise their inputs as litekiln does."""

from dataclasses import replace

import numpy as np

from litekiln.graph.model import Model, Operator
from litekiln.graph.options import with_defaults
from litekiln.graph.tensor import DType, Quantization


def with_asymmetric_inputs(model):
    """A copy of the Graph or Model, for the oracle."""
    if isinstance(model, Model):
        return replace(model, subgraphs=[with_asymmetric_inputs(graph) for graph in model.subgraphs])
    graph = replace(model, tensors=list(model.tensors))
    graph.operators = [_restated(operator, graph.tensors) for operator in model.operators]
    return graph


def _restated(operator, tensors):
    options = with_defaults(operator.code, operator.options)
    if "asymmetric_quantize_inputs" in options:  # only dynamic-range kernels read it
        return replace(operator, options=options | {"asymmetric_quantize_inputs": True})
    if operator.code != "CONV_2D":
        return operator
    source, weights = (tensors[index].info for index in operator.inputs[:2])
    if not source.dtype.is_float or weights.quantization is None:
        return operator
    is_pointwise = weights.shape[1:] == (1, 1, source.shape[3])
    if is_pointwise and options["stride_h"] == options["stride_w"] == 1:
        return _as_fully_connected(operator, options["fused_activation_function"], tensors)
    return _with_unequal_scales(operator, tensors)


def _change_weights(operator, tensors, **fields):
    weights = tensors[operator.inputs[1]]
    info = replace(weights.info, **fields)
    data = None if weights.data is None else weights.data.view(info.dtype.numpy).reshape(info.shape)
    tensors[operator.inputs[1]] = replace(weights, info=info, data=data)


def _as_fully_connected(operator, activation, tensors):
    outputs, _, _, depth = tensors[operator.inputs[1]].info.shape
    _change_weights(operator, tensors, shape=(outputs, depth))
    options = {
        "fused_activation_function": activation,
        "keep_num_dims": True,
        "asymmetric_quantize_inputs": True,
    }
    return Operator("FULLY_CONNECTED", operator.inputs, operator.outputs, options)


def _with_unequal_scales(operator, tensors):
    """The reference CONV_2D has no flag: it uses a zero point if any two of the weights' scales differ."""
    weights = tensors[operator.inputs[1]].info
    scales = np.resize(weights.quantization.scales, weights.shape[0])
    scales[0] = np.nextafter(scales[0], np.float32(0))
    quantization = Quantization(scales, np.zeros(len(scales), np.int64))
    dtype = DType.INT8 if weights.dtype is DType.UINT8 else weights.dtype
    _change_weights(operator, tensors, quantization=quantization, dtype=dtype)
    return operator
