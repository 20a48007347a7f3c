from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from litekiln.graph.sparsity import sparsify
from litekiln.graph.tensor import Quantization
from tests.delegate.operators.layers import (
    ACTIVATIONS,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    SCHEMES,
    Layers,
    Scheme,
    per_axis,
    with_operand,
)
from tests.support import assert_conforms, assert_refused, model_bytes, oracle, run_steps, seeded_inputs
from tests.support.dynamic_range import with_asymmetric_inputs

MATRICES = [  # input, weights, options
    ((1, 70), (33, 70), {}),
    ((17, 3), (70, 3), {"has_bias": False}),
    ((2, 5, 33), (8, 33), {"keep_num_dims": True}),
    ((3, 2, 4), (17, 8), {}),
    ((9, 600), (3, 600), {}),
]


def fully_connected(scheme, cases=MATRICES, activations=ACTIVATIONS, **shared):
    layers = Layers(scheme)
    for (shape, weights, options), activation in zip(cases, cycle(activations), strict=False):
        layers.layer(
            "FULLY_CONNECTED", shape, weights, fused_activation_function=activation, **options, **shared
        )
    return layers.graph()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fully_connected(backend, scheme):
    assert_conforms(backend, fully_connected(scheme))


@pytest.mark.parametrize("scheme", ["dynamic", "dynamic-one-scale"])
def test_asymmetric_inputs_and_every_activation(backend, scheme):
    activations = ("TANH", "NONE", "SIGN_BIT", "RELU6")
    graph = fully_connected(scheme, activations=activations, asymmetric_quantize_inputs=True)
    assert_conforms(backend, graph)


def test_dynamic_range_rows_round_as_tflite_does(backend):
    graph = fully_connected("dynamic", [((5, 8), (8, 8), {})], ["NONE"])
    halves = [0.49999997, -0.49999997, 2.5, -2.5, 3.5, -3.5]
    rows = [[*halves, 127, -127], [*halves, 155, -100], [*halves, 127.5, -127.5], [0] * 8, range(1, 9)]
    assert_conforms(backend, graph, [[np.array(rows, np.float32)]])


@pytest.mark.parametrize("scheme", ["float32", "int8", "uint8", "int16", "dynamic"])
def test_weights_at_run_time_one_unit_and_no_rows(backend, scheme):
    cases = [((5, 17), (9, 17), {"is_constant": False}), ((3, 33), (1, 33), {}), ((0, 8), (3, 8), {})]
    graph = fully_connected(scheme, cases)
    # The oracle keeps the first step's sums of dynamic-range weights, so each step needs an interpreter.
    steps = seeded_inputs(graph, {1: (-127, 127)} if scheme == "dynamic" else None)
    model = model_bytes(with_asymmetric_inputs(graph))
    assert_conforms(backend, graph, steps, expected=[run_steps(oracle(model), [step])[0] for step in steps])


@pytest.mark.parametrize("scheme", ["int8-ties", "int16-int32"])
def test_signed_weights_with_a_zero_point(backend, scheme):
    assert_conforms(backend, fully_connected(replace(SCHEMES[scheme], weight_zero=-9), MATRICES[:2]))


@pytest.mark.parametrize(("bias", "stated"), [(INT32, FLOAT32), (INT64, INT64)], ids=str)
def test_int16_weights(backend, bias, stated):
    scheme = Scheme(INT16, INT16, bias, is_per_channel=bias is INT64)
    assert_conforms(backend, fully_connected(scheme, MATRICES[:4], quantized_bias_type=stated))


def test_uint8_to_int16(backend):
    options = {"dtype": INT16, "quantization": Quantization.per_tensor(2**-12, 5)}
    assert_conforms(backend, fully_connected("uint8", MATRICES[::2], **options))


def sparse(scheme, block):
    graph = fully_connected(scheme, [((9, 48), (17, 48), {})])
    tensor = graph.tensors[1]
    kept = np.random.default_rng(0).random((17, 48 // block)) < 0.4
    values, sparsity = sparsify(tensor.data * kept.repeat(block, 1), (1, block))
    graph.tensors[1] = replace(tensor, data=values, sparsity=sparsity)
    return graph


@pytest.mark.parametrize(
    ("scheme", "block"), [("float32", 1), ("float32", 4), ("int8", 16), ("int8-ties", 16), ("dynamic", 16)]
)
def test_sparse_weights(backend, scheme, block):
    assert_conforms(backend, sparse(scheme, block))


PRODUCTS = [  # left, right, adj_x, adj_y, whether the right is constant
    ((5, 17), (17, 33), False, False, True),
    ((3, 9, 8), (3, 17, 8), False, True, False),
    ((2, 70, 3), (70, 8), True, False, True),
    ((1, 33, 4), (3, 5, 33), True, True, True),
]
BROADCASTS = [
    ((2, 3, 5, 8), (2, 1, 8, 3), False, False, False),
    ((2, 1, 3, 1, 7), (4, 1, 7, 1), False, False, False),
    ((2, 3, 4, 9), (3, 9, 17), False, False, True),
]


def batch_matmul(scheme, cases, **options):
    layers = Layers(scheme)
    for left, right, adj_x, adj_y, is_constant in cases:
        inputs = [layers.input(left), layers.weights(right, len(right) - 1 - adj_y, is_constant)]
        layers.add("BATCH_MATMUL", inputs, adj_x=adj_x, adj_y=adj_y, **options)
    return layers.graph()


MATMUL_SCHEMES = {
    "float32": SCHEMES["float32"],
    "int8": Scheme(INT8, INT8, INT32, weight_zero=11),
    "int8-ties": SCHEMES["int8-ties"],
    "int16": Scheme(INT16, INT16, INT64),
    "int16-int8": Scheme(INT16, INT8, INT64, has_ties=True),
}


@pytest.mark.parametrize("scheme", MATMUL_SCHEMES)
def test_batch_matmul(backend, scheme):
    assert_conforms(backend, batch_matmul(MATMUL_SCHEMES[scheme], PRODUCTS + BROADCASTS))


def test_batch_matmul_to_int32(backend):
    graph = batch_matmul("int8-ties", PRODUCTS[1:2], dtype=INT32, quantization=None)
    assert_conforms(backend, with_operand(graph, 0, quantization=Quantization.per_tensor(0.5)))


@pytest.mark.parametrize(("scheme", "is_asymmetric"), [("dynamic", True), ("dynamic-one-scale", False)])
def test_dynamic_range_batch_matmul(backend, scheme, is_asymmetric):
    cases = [(*case[:4], True) for case in PRODUCTS]
    assert_conforms(backend, batch_matmul(scheme, cases, asymmetric_quantize_inputs=is_asymmetric))


def test_batch_matmul_of_depth_zero(backend):
    graph = batch_matmul("float32", [((2, 3, 4), (2, 4, 5), False, False, False)])
    steps = seeded_inputs(graph, count=1) + seeded_inputs(graph, shapes=[(2, 3, 0), (2, 0, 5)], count=1)
    expected = [[left @ right] for left, right in steps]
    assert_conforms(backend, graph, steps, expected=expected)


def one_layer(scheme, **options):
    return fully_connected(scheme, MATRICES[:1], **options)


SHIFTED = Quantization.per_tensor(0.01, 3)
REFUSALS = [
    (one_layer("uint8", weights_format="SHUFFLED4x16INT8"), "shuffled weights"),
    (one_layer("float32", activations=["TANH"]), "TANH needs dynamic-range weights"),
    (with_operand(one_layer("int8"), -1, dtype=INT16), "int8 input cannot give int16"),
    (with_operand(one_layer("int8-int4"), 1, quantization=SHIFTED), "int4 weights must have a zero point"),
    (with_operand(one_layer("int8-ties"), 2, quantization=Quantization.per_tensor(1)), "the bias's scale"),
    (with_operand(one_layer("dynamic"), 1, quantization=per_axis(70, 1)), "scales must run along axis 0"),
    (sparse("int16", 16), "sparse weights must be symmetric int8"),
    (with_operand(batch_matmul("int8-ties", PRODUCTS[:1]), 1, dtype=FLOAT32), "cannot have float32 weights"),
    (batch_matmul(MATMUL_SCHEMES["int8"], PRODUCTS[:1], dtype=INT32), "an int32 output needs zero points"),
    (batch_matmul("dynamic", BROADCASTS[2:]), "at most one batch axis"),
    (batch_matmul("int8", PRODUCTS[:1]), "per-axis quantization"),
    (with_operand(batch_matmul("int16-int32", PRODUCTS[:1]), 1, quantization=SHIFTED), "zero point of 0"),
    (
        with_operand(batch_matmul("int8-ties", PRODUCTS[:1]), 1, quantization=None),
        "the weights have no scale",
    ),
]


@pytest.mark.parametrize(("graph", "reason"), REFUSALS, ids=[reason for _, reason in REFUSALS])
def test_refusals(graph, reason):
    assert_refused(graph, reason)
