"""Where an operator has no exact answer, stock TfLite sets the standard and not the reference kernels."""

from dataclasses import replace

import numpy as np

from litekiln.graph.tensor import DType, TensorInfo
from litekiln.kernels.ir.primitives import Reduce
from litekiln.lowering.graph_lowering import lower_graph
from tests.delegate.operators.layers import FLOAT32, Layers
from tests.support import assert_conforms, delegated, model_bytes, oracle, run_steps, seeded_inputs, stock
from tests.support.host import STRICT


def dynamic_range_layers(scheme):
    layers, image = Layers(scheme), (2, 6, 6, 32)
    layers.layer("FULLY_CONNECTED", (8, 64), (32, 64))
    layers.layer("CONV_2D", image, (16, 1, 1, 32))
    layers.layer("CONV_2D", image, (16, 3, 3, 32))
    layers.layer("CONV_2D", image, (16, 3, 3, 16))
    layers.layer("TRANSPOSE_CONV", image, (8, 3, 3, 32), output=(2, 12, 12, 8), stride_h=2, stride_w=2)
    layers.add("BATCH_MATMUL", [layers.input((2, 8, 64)), layers.weights((64, 32), 1)])
    return layers.graph()


def with_float_weights(graph):
    def dequantized(tensor):
        quantization = tensor.info.quantization
        if quantization is None:
            return tensor
        others = [axis for axis in range(tensor.info.rank) if axis != quantization.axis]
        values = tensor.data * np.expand_dims(quantization.scales, others)
        return replace(tensor, info=TensorInfo(values.shape, FLOAT32), data=values)

    return replace(graph, tensors=[dequantized(tensor) for tensor in graph.tensors])


def lopsided(shape, generator):
    """Like a GELU's outputs: hardly below zero, and of another size in each row."""
    sizes = 2 ** generator.uniform(-3, 3, (*shape[:-1], 1))
    return (np.maximum(generator.normal(size=shape), -0.1) * sizes).astype(np.float32)


def test_dynamic_range_layers_are_as_accurate_as_stock(backend):
    graph, generator = dynamic_range_layers("dynamic-one-scale"), np.random.default_rng(0)
    steps = [[lopsided(graph.tensors[index].info.shape, generator) for index in graph.inputs]]
    [exact] = run_steps(oracle(model_bytes(with_float_weights(graph))), steps)

    def errors(interpreter):
        [outputs] = run_steps(interpreter, steps)
        return np.array([np.linalg.norm(got - want) for got, want in zip(outputs, exact, strict=True)])

    model = model_bytes(graph)
    np.testing.assert_array_less(errors(delegated(model, backend, STRICT)), 1.02 * errors(stock(model)))


def test_layers_that_read_one_tensor_quantise_it_once(backend):
    layers = Layers("dynamic")
    rows = layers.input((5, 24))
    for shape in [(8, 24), (17, 24), (8, 12)]:  # the last cuts the tensor into other rows
        layers.add("FULLY_CONNECTED", [rows, layers.weights(shape, 0)])
    primitives = lower_graph(layers.graph()).primitives
    assert sum(isinstance(primitive, Reduce) for primitive in primitives) == 2
    assert_conforms(backend, layers.graph())


def test_infinity_stays_infinite(backend):
    layers, image = Layers("float32"), (1, 4, 4, 3)
    for code in ("ADD", "SUB", "MUL", "DIV"):
        layers.add(code, [layers.input(image), np.array([1, 2, 3], np.float32)])
    layers.add("MUL", [layers.input(image, DType.FLOAT16), np.float16([1, 2, 6e4])])
    for code in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        layers.add(code, [layers.input(image)], filter_height=1, filter_width=2)
    layers.add("REDUCE_MAX", [layers.input(image), np.array([2], np.int32)])
    layers.layer("CONV_2D", image, (8, 1, 3, 3)).layer("DEPTHWISE_CONV_2D", image, (1, 1, 3, 3))
    graph = layers.layer("FULLY_CONNECTED", image, (8, 3)).graph()
    steps = seeded_inputs(graph, count=1)
    for values in steps[0]:
        values[0, 0, 1, 0] = np.inf
        values[0, 2, :, 1] = -np.inf
    assert_conforms(backend, graph, steps, expected=run_steps(stock(model_bytes(graph)), steps))


def test_an_empty_output_can_be_read(backend):
    layers = Layers("float32")
    layers.add("SLICE", [layers.input((4, 5)), np.int32([0, 5]), np.int32([4, 0])])
    interpreter = delegated(model_bytes(layers.graph()), backend, STRICT)
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert interpreter.get_tensor(layers.outputs[0]).shape == (4, 0)
