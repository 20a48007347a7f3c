"""Small models for the tests of the plugin itself."""

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from tests.support import random_array


def integers(*values):
    return np.array(values, np.int32)


def start(shape, signature=None, dtype=DType.FLOAT32, quantization=None):
    """A builder, and its one input."""
    builder = GraphBuilder()
    return builder, builder.input("x", TensorInfo(shape, dtype, quantization), signature)


def convolve(builder, source, channels=8, size=3, weights=None, **options):
    shape = (channels, size, size, builder.info(source).shape[3])
    weights = random_array(shape, np.float32, limits=(-1, 1)) if weights is None else weights
    return builder.add("CONV_2D", [source, weights, random_array((channels,), np.float32)], **options)


def left_to_tflite(builder, source):
    """A copy of a float tensor, through an operator that litekiln does not take."""
    shape = builder.info(source).shape
    bits = builder.add("BITCAST", [source], dtype=DType.INT32, shapes=[shape])
    return builder.add("BITCAST", [bits], dtype=DType.FLOAT32, shapes=[shape])


def quantized_network(size=8, channels=16, seed=0):
    """Convolution, addition and pooling in int8, which takes any batch, height and width."""
    activations = Quantization.per_tensor(0.05, -3)
    builder, x = start((1, size, size, channels), (-1, -1, -1, channels), DType.INT8, activations)
    weights = random_array((channels, 3, 3, channels), np.int8, seed, (-127, 127))
    operands = [
        builder.constant(weights, Quantization.per_tensor(0.001)),
        builder.constant(random_array((channels,), np.int32, seed), Quantization.per_tensor(0.05 * 0.001)),
    ]
    convolved = builder.add("CONV_2D", [x, *operands], name="embedding")
    added = builder.add("ADD", [convolved, x], quantization=Quantization.per_tensor(0.1, 2))
    return builder.finish([builder.add("MAX_POOL_2D", [added], filter_width=2, filter_height=2)])


def split_network():
    """Two partitions that share float16 weights, and a shape that the first works out for the second."""
    builder, x = start((1, 6, 6, 8), (-1, -1, -1, 8))
    weights = builder.add("DEQUANTIZE", [random_array((8, 3, 3, 8), np.float16, limits=(-1, 1))])
    rows = builder.add("SLICE", [builder.add("SHAPE", [x]), integers(1), integers(1)])
    shape = builder.add("CONCATENATION", [rows, integers(-1)])
    middle = left_to_tflite(builder, convolve(builder, x, weights=weights))
    flat = builder.add("RESHAPE", [convolve(builder, middle, weights=weights), shape], shapes=[(6, 48)])
    return builder.finish([flat])
