"""The operators that come out, which decide how fast a converted model runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litekiln.graph import DType, TensorInfo
from litekiln.graph.writer import write_model
from litekiln.parsers import Network
from litekiln.parsers.builder import movement
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.value import Value
from tests.parsers.support import (
    assert_close,
    codes,
    noise,
    onnx_model,
    onnx_reference,
    parse_onnx,
    positive,
    run_stock,
)

INPUT = {"x": noise(1, 4, 6, 6) * 3}
CONSTANTS = {
    "w": noise(4, 4, 3, 3),
    "dense": noise(5, 144),
    "bias": noise(5),
    "square": noise(6, 6),
    "row": noise(6),
    "s": noise(4),
    "v": positive(4),
    "half": 0.5,
    "one": 1.0,
    "three": 3.0,
    "six": 6.0,
    "zero": 0.0,
    "root2": 2**0.5,
    "k": 0.044715,
    "c": (2 / np.pi) ** 0.5,
    "tiny": 1e-12,
    "far": 1e6,
    "double": [1.0, 1.0, 2.0, 2.0],
    "halves": [2, 2],
    "groups": [1, 2, 2, 6, 6],
    "whole": [1, 4, 6, 6],
}
SAME = "Conv<pads=[1,1,1,1]>"


def converted(body):
    network = parse_onnx(onnx_model(body, INPUT, CONSTANTS))
    assert_close(run_stock(network, INPUT), onnx_reference(body, INPUT, CONSTANTS))
    return network


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Div(x, root2) b = Erf(a) d = Add(b, one) e = Mul(x, d) y = Mul(e, half)", "GELU"),
        ("h = Mul(half, x) a = Div(x, root2) b = Erf(a) d = Add(one, b) y = Mul(d, h)", "GELU"),
        (
            "a = Pow(x, three) b = Mul(a, k) d = Add(x, b) e = Mul(d, c) f = Tanh(e) g = Add(f, one) "
            "h = Mul(x, half) y = Mul(h, g)",
            "GELU",
        ),
        ("a = Add(x, three) b = Clip(a, zero, six) d = Mul(x, b) y = Div(d, six)", "HARD_SWISH"),
        ("a = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, a)", "HARD_SWISH"),
        ("a = Mul(x, k) y = Max(a, x)", "LEAKY_RELU"),
        ("y = Clip(x, zero, six)", "RELU6"),
        # Curves that are only nearly those of an activation stay as they are.
        ("y = Clip(x, tiny)", "MAXIMUM"),
        ("y = Clip(x, zero, far)", "RELU MINIMUM"),
        ("a = HardSigmoid(x) y = Mul(x, a)", "MUL ADD MINIMUM MUL"),
        ("a = MatMul(x, square) b = Add(row, a) y = Relu(b)", "FULLY_CONNECTED"),
        (
            f"a = {SAME}(x, w) b = Flatten(a) y = Gemm<transB=1>(b, dense, bias)",
            "TRANSPOSE CONV_2D FULLY_CONNECTED",
        ),
        (
            f"a = {SAME}(x, w) b = BatchNormalization(a, s, s, s, v) "
            f"d = Relu(b) e = {SAME}(d, w) f = Add(e, d) "
            "g = Relu(f) h = MaxPool<kernel_shape=[2,2]>(g) y = GlobalAveragePool(h)",
            "TRANSPOSE CONV_2D CONV_2D ADD MAX_POOL_2D MEAN RESHAPE",
        ),
        (
            f"a = {SAME}(x, w) b = Sigmoid(a) d = Mul(a, b) "
            "e, f = Split<axis=1>(d, halves) g = Concat<axis=1>(f, e) "
            "h = Resize(g, , double) y = Conv(h, w)",
            "TRANSPOSE CONV_2D LOGISTIC MUL SLICE SLICE CONCATENATION "
            "RESIZE_NEAREST_NEIGHBOR CONV_2D TRANSPOSE",
        ),
        (  # a channel shuffle needs one transpose, within the channels
            f"a = {SAME}(x, w) b = Reshape(a, groups) d = Transpose<perm=[0,2,1,3,4]>(b) "
            "e = Reshape(d, whole) y = Conv(e, w)",
            "TRANSPOSE CONV_2D RESHAPE TRANSPOSE RESHAPE CONV_2D TRANSPOSE",
        ),
    ],
)
def test_emitted_operators(body, expected):
    assert codes(converted(body)) == expected.split()


def test_nothing_fuses_into_a_tensor_that_is_also_read_elsewhere():
    assert codes(converted("a = MatMul(x, square) b = Relu(a) y = Sub(a, b)")) == [
        "FULLY_CONNECTED",
        "RELU",
        "SUB",
    ]


def test_shared_weights_are_stored_once():
    network = converted("a = MatMul(x, square) b = MatMul(a, square) y = MatMul(b, square)")
    assert len({operator.inputs[1] for operator in network.graph.operators}) == 1


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_chain_of_transposes_and_reshapes_matches_numpy(data):
    factors = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=5))
    expected = given_input = noise(*factors)
    draft = Draft()
    value = Value.tensor(draft, draft.builder.input("x", TensorInfo(expected.shape, DType.FLOAT32)))
    for _ in range(3):
        axes, sizes = data.draw(st.permutations(range(value.rank))), data.draw(st.permutations(factors))
        cuts = sorted(data.draw(st.lists(st.integers(0, len(sizes)), max_size=4)))
        shape = [int(part.prod()) for part in np.split(np.array(sizes), cuts)]
        value, expected = (
            movement.reshape(movement.transpose(value, axes), shape),
            expected.transpose(axes).reshape(shape),
        )
        value, expected = value + value.like(noise(shape[-1])), expected + noise(shape[-1])
    network = Network(write_model(draft.builder.finish([value.stored()])))
    assert_close(run_stock(network, {"x": given_input}), [expected])
