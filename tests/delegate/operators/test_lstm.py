from dataclasses import replace

import numpy as np
import pytest

from litekiln.graph.model import Tensor
from litekiln.graph.sparsity import sparsify
from litekiln.graph.tensor import Quantization, TensorInfo
from tests.delegate.operators.layers import FLOAT32, INT8, INT16, INT32, UINT8, Layers, with_operand
from tests.support import RESET, assert_conforms, assert_refused, seeded_inputs

SEQUENCE = "UNIDIRECTIONAL_SEQUENCE_LSTM"
SCHEMES = {"float32": "float32", "dynamic": "dynamic-one-scale", "uint8": "dynamic-uint8", "int8": "int8"}


class Lstm(Layers):
    """`features` is a string that may name cifg, peephole, projection and norm."""

    def __init__(self, scheme, shape, cells, features="", *, outputs=None, state_bits=4, **options):
        super().__init__(SCHEMES[scheme])
        self.scheme = replace(self.scheme, is_per_channel=False)
        self.is_integer, outputs = scheme == "int8", outputs or cells
        batch = shape[1 if options.get("time_major") else 0]
        hidden = self.activation(2.5)
        output = self.activation(3.0) if "projection" in features else hidden
        source = self.input(shape)
        inputs = [
            source,
            *self.operands(source, cells, outputs, features),
            self.variable((batch, outputs), self.scheme.activations, output),
            self.variable((batch, cells), *self.fixed(2.0 ** (state_bits - 15))),
            *[
                self.vector(cells, 1.5) if "norm" in features and used else None
                for used in self.used(features)
            ],
        ]
        if self.is_integer:
            infos = [TensorInfo((0,), *self.fixed(self.scale(2**-12)[0])) for _ in range(4)]
            tensors = [Tensor("", info) for info in [*infos, TensorInfo((0,), INT8, hidden)]]
            options["intermediates"] = list(map(self.builder.tensor, tensors))
        options.setdefault("fused_activation_function", "TANH")
        self.add(SEQUENCE if len(shape) == 3 else "LSTM", inputs, quantization=output, **options)
        # The cell state shows errors that the rounding of the output would hide.
        self.outputs.append(self.builder.add("RESHAPE", [inputs[19], np.array([-1], np.int32)]))

    @staticmethod
    def used(features):
        return ["cifg" not in features, True, True, True]

    def fixed(self, scale):
        return (INT16, Quantization.per_tensor(scale)) if self.is_integer else (FLOAT32, None)

    def variable(self, shape, dtype, quantization):
        return self.builder.tensor(Tensor("", TensorInfo(shape, dtype, quantization), is_variable=True))

    def matrix(self, *shape):
        index = self.weights(shape, 0)
        values = self.builder.graph.tensors[index].data
        self.random.shuffle(values.reshape(-1))
        if values.dtype.kind == "f":
            values /= np.sqrt(shape[-1])
        return index

    def vector(self, size, reach):
        dtype, quantization = self.fixed(self.scale(reach / 2**15, octaves=0.3)[0])
        values = self.random.uniform(-1, 1, size) * (32767 if self.is_integer else reach)
        return self.builder.constant(values, quantization, dtype=dtype)

    def peephole(self, cells):
        return self.vector(cells, 0.5) if self.is_integer else self.matrix(cells)

    def operands(self, source, cells, outputs, features):
        """Inputs 1 to 17."""
        used, depth = self.used(features), self.builder.info(source).shape[-1]
        weights = [self.matrix(cells, width) if use else None for width in (depth, outputs) for use in used]
        peepholes = [self.peephole(cells) if "peephole" in features and use else None for use in used[:3]]
        biases = [None if item is None else self.bias(source, item, cells) for item in weights[:4]]
        projection = self.matrix(outputs, cells) if "projection" in features else None
        has_bias = projection and "cifg" not in features
        return [
            *weights,
            *peepholes,
            *biases,
            projection,
            self.bias(source, projection, outputs) if has_bias else None,
        ]


def assert_keeps_state(backend, graph):
    first, second, third = seeded_inputs(graph)
    assert_conforms(backend, graph, [first, second, RESET, third, first])


CELLS = {  # input, cells, features, other arguments
    "plain": ((2, 5, 17), 33, "", {}),
    "time-major": ((4, 3, 3), 17, "cifg peephole", {"time_major": True, "cell_clip": 0.6, "state_bits": 0}),
    "projection": ((1, 3, 8), 17, "projection", {"outputs": 3, "proj_clip": 0.3, "state_bits": 6}),
    "everything": ((3, 2, 1), 35, "peephole projection norm", {"asymmetric_quantize_inputs": True}),
    "one-step": ((2, 33), 8, "cifg norm projection", {"outputs": 17, "state_bits": 2}),
}


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("scheme", ["float32", "dynamic", "int8"])
def test_lstm(backend, scheme, cell):
    shape, cells, features, arguments = CELLS[cell]
    assert_keeps_state(backend, Lstm(scheme, shape, cells, features, **arguments).graph())


@pytest.mark.parametrize(("scheme", "activation"), [("float32", "RELU6"), ("uint8", "RELU_N1_TO_1")])
def test_other_activations(backend, scheme, activation):
    lstm = Lstm(scheme, (1, 3, 5), 4, "peephole", fused_activation_function=activation)
    assert_keeps_state(backend, lstm.graph())


@pytest.mark.parametrize("scheme", ["float32", "int8"])
def test_the_length_can_change(backend, scheme):
    graph = Lstm(scheme, (2, 3, 4), 1).graph()
    steps = [seeded_inputs(graph, shapes=[(2, length, 4)], count=1)[0] for length in (3, 1, 9)]
    assert_conforms(backend, graph, steps)


def basic(is_variable=True):
    layers = Layers("float32")
    source, weights = layers.input((3, 9)), layers.weights((4 * 17, 9 + 17), 0)
    state = Tensor("", TensorInfo((3, 17), FLOAT32), is_variable=is_variable)
    last_output, last_state = (layers.builder.tensor(state) for _ in range(2))
    inputs = [source, last_output, weights, layers.bias(source, weights, 4 * 17), last_state]
    options = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    return layers.builder.finish(layers.builder.add_many("LSTM", inputs, **options))


def test_basic_kernel(backend):
    assert_keeps_state(backend, basic())


def small(scheme, features="", **arguments):
    return Lstm(scheme, (1, 2, 3), 4, features, **arguments).graph()


def with_sparse_weights():
    graph = small("dynamic")
    values, sparsity = sparsify(graph.tensors[1].data)
    graph.tensors[1] = replace(graph.tensors[1], data=values, sparsity=sparsity)
    return graph


def with_intermediates(positions):
    graph = small("int8")
    operator = graph.operators[0]
    chosen = (*operator.intermediates, operator.inputs[12])
    graph.tensors[chosen[-1]] = replace(graph.tensors[chosen[-1]], info=TensorInfo((4,), INT32))
    graph.operators[0] = replace(operator, intermediates=tuple(chosen[item] for item in positions))
    return graph


REFUSALS = [
    (with_operand(small("int8"), 0, dtype=INT16), "int16 operands are not supported"),
    (with_operand(small("int8"), -1, dtype=INT16), "operand types differ"),
    (with_operand(small("float32"), 1, dtype=INT16), "float32 input cannot have int16 weights"),
    (with_operand(small("float32"), 6, dtype=INT8), "the weights must be float32"),
    (with_operand(small("int8"), 13, dtype=FLOAT32), "the biases must be int32"),
    (with_operand(small("int8"), 19, dtype=INT8), "the cell state must be int16"),
    (with_sparse_weights(), "the weights must not be sparse"),
    (small("float32", fused_activation_function="NONE"), "the cell needs an activation"),
    (small("float32", outputs=2), "needs a projection"),
    (small("int8", "peephole projection", outputs=2), "as many outputs as cells"),
    (small("int8", state_bits=7), "must be a power of two"),
    (small("int8", state_bits=3.5), "must be a power of two"),
    (with_intermediates([0] * 12), "must have 16-bit gates"),
    (with_intermediates([0, 1, 2, 3, 5]), "an intermediate has no scale"),
    (with_operand(basic(), 0, dtype=UINT8), "a basic LSTM must be all float32"),
    (basic(is_variable=False), "must be a variable"),
]


@pytest.mark.parametrize(("graph", "reason"), REFUSALS, ids=[reason for _, reason in REFUSALS])
def test_refusals(graph, reason):
    assert_refused(graph, reason)
