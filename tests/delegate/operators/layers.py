"""Builds weighted layers in each number scheme, with scales at which the outputs fill their range."""

import math
from dataclasses import dataclass, replace

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from tests.support import random_array

FLOAT32, INT4, INT8, UINT8, INT16 = DType.FLOAT32, DType.INT4, DType.INT8, DType.UINT8, DType.INT16
INT32, INT64 = DType.INT32, DType.INT64
ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")
CHANNEL_AXES = {"DEPTHWISE_CONV_2D": 3, "CONV_3D": 4}


@dataclass(frozen=True)
class Scheme:
    activations: DType
    weights: DType
    bias: DType
    is_per_channel: bool = False
    has_ties: bool = False  # every scale is a power of two, so many sums fall halfway between two steps
    weight_zero: int = 0


SCHEMES = {
    "float32": Scheme(FLOAT32, FLOAT32, FLOAT32),
    "int8": Scheme(INT8, INT8, INT32, is_per_channel=True),
    "int8-ties": Scheme(INT8, INT8, INT32, has_ties=True),
    "uint8": Scheme(UINT8, UINT8, INT32, weight_zero=117),
    "int16": Scheme(INT16, INT8, INT64, is_per_channel=True),
    "int16-int32": Scheme(INT16, INT8, INT32, has_ties=True),
    "int8-int4": Scheme(INT8, INT4, INT32, is_per_channel=True, has_ties=True),
    "int16-int4": Scheme(INT16, INT4, INT64),
    "dynamic": Scheme(FLOAT32, INT8, FLOAT32, is_per_channel=True),
    "dynamic-one-scale": Scheme(FLOAT32, INT8, FLOAT32),
    "dynamic-int4": Scheme(FLOAT32, INT4, FLOAT32, is_per_channel=True),
    "dynamic-uint8": Scheme(FLOAT32, UINT8, FLOAT32),
}


def _span(dtype):
    return dtype.limits[1] - dtype.limits[0] + 1


class Layers:
    """A graph of independent layers, so that one compilation checks them all."""

    def __init__(self, scheme):
        self.scheme = SCHEMES.get(scheme, scheme)
        self.builder, self.outputs = GraphBuilder(), []
        self.random = np.random.default_rng(0)

    def graph(self):
        return self.builder.finish(self.outputs)

    def scale(self, typical, count=1, octaves=0.5):
        exponents = math.log2(typical) + self.random.uniform(-octaves, octaves, count)
        return np.exp2(exponents.round() if self.scheme.has_ties else exponents).astype(np.float32)

    def activation(self, reach=8.0):
        """The quantization of values that span `reach`."""
        dtype = self.scheme.activations
        if dtype.is_float:
            return None
        zero = 0 if dtype is INT16 else dtype.limits[0] + 128 + int(self.random.integers(-40, 40))
        return Quantization.per_tensor(self.scale(reach / _span(dtype))[0], zero)

    def input(self, shape, dtype=None, quantization=None):
        info = TensorInfo(shape, dtype or self.scheme.activations, quantization or self.activation())
        return self.builder.input(f"input_{len(self.builder.graph.inputs)}", info)

    def operand(self, values, dtype, quantization, is_constant):
        if is_constant:
            return self.builder.constant(values, quantization, dtype=dtype)
        return self.input(values.shape, dtype, quantization)

    def weights(self, shape, axis, is_constant=True):
        dtype, seed, channels = self.scheme.weights, len(self.outputs), shape[axis]
        depth = max(math.prod(shape) // max(channels, 1), 1)
        if dtype.is_float:
            return self.operand(random_array(shape, dtype, seed, (-1, 1)), dtype, None, is_constant)
        typical = 4 / _span(dtype) / math.sqrt(depth)
        scales = self.scale(typical, channels, 5) if self.scheme.is_per_channel else self.scale(typical)
        values = random_array(shape, dtype, seed, dtype.limits)
        if self.scheme.activations.is_float:  # TfLite's dot product cannot negate -128
            values = np.where(values.view(np.int8) == -128, 0, values)
        quantization = Quantization(scales, np.full(len(scales), self.scheme.weight_zero), axis)
        return self.operand(values, dtype, quantization, is_constant)

    def bias(self, source, weights, channels, is_constant=True):
        values, dtype = self.random.uniform(-1, 1, channels), self.scheme.bias
        if dtype.is_float:
            return self.operand(values.astype(np.float32), dtype, None, is_constant)
        scales = math.prod(self.builder.info(index).quantization.scales for index in (source, weights))
        quantization = Quantization(scales, np.zeros(len(scales), np.int64))
        return self.operand((values / scales).astype(dtype.numpy), dtype, quantization, is_constant)

    def add(self, code, inputs, **options):
        options.setdefault("quantization", self.activation())
        self.outputs.append(self.builder.add(code, inputs, **options))
        return self

    def layer(self, code, shape, weight_shape, *, has_bias=True, is_constant=True, output=None, **options):
        """`output` is the shape that a transposed convolution is given."""
        axis, source = CHANNEL_AXES.get(code, 0), self.input(shape)
        weights = self.weights(weight_shape, axis, is_constant)
        inputs = [source, weights] if output is None else [np.array(output, np.int32), weights, source]
        if has_bias:
            inputs.append(self.bias(source, weights, weight_shape[axis], is_constant))
        if (self.scheme.activations, self.scheme.bias) == (INT16, INT32):
            options.setdefault("quantized_bias_type", INT32)
        return self.add(code, inputs, **options)


def with_operand(graph, position, **fields):
    """The graph, with fields of one TensorInfo of its first node replaced. Position -1 is the output."""
    operator = graph.operators[0]
    index = (*operator.inputs, operator.outputs[0])[position]
    tensor = graph.tensors[index]
    info = replace(tensor.info, **fields)
    data = None if tensor.data is None else tensor.data.astype(info.dtype.numpy).reshape(info.shape)
    graph.tensors[index] = replace(tensor, info=info, data=data)
    return graph


def per_axis(count, axis=0):
    return Quantization(np.linspace(0.01, 0.02, count, dtype=np.float32), np.zeros(count, np.int64), axis)
