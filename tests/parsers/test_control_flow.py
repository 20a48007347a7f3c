"""ONNX's branches, loops and recurrent layers."""

import numpy as np
import pytest

from litekiln.graph.errors import ExecutionError, ParseError
from tests.parsers.support import (
    assert_close,
    assert_right_everywhere,
    codes,
    noise,
    onnx_model,
    onnx_reference,
    parse_onnx,
    with_free_axes,
)

UNITS = 5


def recurrent(name, gates, attributes="", directions=1):
    weights = {
        "w": noise(directions, gates * UNITS, 3) / 2,
        "r": noise(directions, gates * UNITS, UNITS) / 2,
        "b": noise(directions, 2 * gates * UNITS),
    }
    return f"y, h = {name}<hidden_size={UNITS}{attributes}>(x, w, r, b)", weights, "y h"


LAYERS = {
    "lstm": recurrent("LSTM", 4),
    "gru": recurrent("GRU", 3),
    "gru that resets last": recurrent("GRU", 3, ", linear_before_reset=1"),
    "rnn": recurrent("RNN", 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_of_any_length_keeps_no_state_between_inferences(name):
    body, *rest = LAYERS[name]
    network = parse_onnx(with_free_axes(onnx_model(body, {"x": noise(1, 1, 3)}, *rest), 0, 1))
    assert codes(network).count("WHILE") == 1
    for shape in [(7, 2, 3), (7, 2, 3), (1, 1, 3)]:
        inputs = {"x": noise(*shape)}
        assert_right_everywhere(network, inputs, onnx_reference(body, inputs, *rest))


@pytest.mark.parametrize("steps", [4, 20])
def test_both_directions_stop_at_each_sequence_s_length(steps):
    body, weights, outputs = recurrent("LSTM", 4, ', direction="bidirectional"', 2)
    inputs = {"x": noise(steps, 2, 3), "n": np.int32([steps, 2])}
    every, last = np.zeros((steps, 2, 2, UNITS), np.float32), np.zeros((2, 2, UNITS), np.float32)
    for direction, stride in enumerate([1, -1]):
        own = {name: array[direction, None] for name, array in weights.items()}
        for row, length in enumerate(inputs["n"]):
            sequence = {"x": inputs["x"][:length, row, None][::stride]}
            y, h = onnx_reference(LAYERS["lstm"][0], sequence, own, outputs)
            every[:length, direction, row], last[direction, row] = y[::stride, 0, 0], h[0, 0]
    network = parse_onnx(onnx_model(body.replace("b)", "b, n)"), inputs, weights, outputs))
    assert ("WHILE" in codes(network)) == (steps == 20)
    assert_right_everywhere(network, inputs, [every, last])


def if_node(chosen, other):
    return f"y = If(c) <then_branch = a () => (p) {{ {chosen} }}, else_branch = b () => (q) {{ {other} }}>"


def test_an_if_reads_outer_tensors_and_may_give_either_shape():
    body = "n = Neg(x) " + if_node("p = Concat<axis=0>(n, x)", "q = Mul(x, w)")
    x, weights = noise(2, 3), noise(3)
    network = parse_onnx(onnx_model(body, {"x": x, "c": np.array(True)}, {"w": weights}))
    for condition, expected in [(True, np.concatenate([-x, x])), (False, x * weights)]:
        assert_right_everywhere(network, {"x": x, "c": np.array(condition)}, [expected])


def test_a_constant_condition_leaves_only_its_branch():
    network = parse_onnx(onnx_model(if_node("p = Neg(x)", "q = Abs(x)"), {"x": noise(2)}, {"c": False}))
    assert codes(network) == ["ABS"]


def test_an_unsupported_operator_in_a_branch_is_named():
    with pytest.raises(ParseError, match=r"unsupported operators: 'Unheard' \(node 'q'\)"):
        parse_onnx(onnx_model(if_node("p = Neg(x)", "q = Unheard(x)"), {"x": noise(2), "c": np.array(True)}))


@pytest.mark.parametrize(
    ("chosen", "other"),
    [
        ("p = Squeeze(x, one)", "q = Identity(x)"),
        ("p = Squeeze(x, one) p2 = Neg(p)", "q = Concat<axis=0>(x, cube)"),
    ],
)
def test_a_branch_that_cannot_be_written_fails_the_inference_that_takes_it(chosen, other):
    body = "h = Slice(x, zero, nine, one) n = Shape<start=1>(h) c = Equal(n, one) "
    body += if_node(chosen, other).replace("(x", "(h")
    model = onnx_model(
        body, {"x": noise(2, 1)}, {"zero": [0], "nine": [9], "one": [1], "cube": noise(2, 2, 2)}
    )
    network = parse_onnx(with_free_axes(model, 1))
    assert_close(network.run({"x": noise(2, 1)}).values(), [noise(2, 1)[:, 0]])
    with pytest.raises(ExecutionError):
        network.run({"x": noise(2, 3)})


def test_a_branch_that_is_not_taken_may_squeeze_a_longer_axis():
    body = if_node("p = Squeeze(x, one)", "q = ReduceSum<keepdims=0>(x, one)")
    inputs = {"x": noise(2, 3), "c": np.array(False)}
    network = parse_onnx(with_free_axes(onnx_model(body, inputs, {"one": [1]}), 1))
    assert_right_everywhere(network, inputs, [inputs["x"].sum(1)])
    assert_right_everywhere(network, {"x": noise(2, 1), "c": np.array(True)}, [noise(2, 1)[:, 0]])


@pytest.mark.parametrize(("most", "passes"), [(9, 3), (2, 2)])
def test_a_loop_ends_by_its_condition_or_its_count_and_its_state_may_grow(most, passes):
    body = """y, rows = Loop(most, yes, x) <body = b (n, c, s) => (more, longer, row) {
        longer = Concat<axis=0>(s, x) more = Less(n, two) f = Cast<to=1>(n) row = Mul(x, f) }>"""
    inputs = {"x": noise(2), "most": np.array(most)}
    network = parse_onnx(onnx_model(body, inputs, {"yes": True, "two": 2}, "y rows"))
    expected = [np.tile(noise(2), passes + 1), noise(2) * np.arange(passes, dtype=np.float32)[:, None]]
    assert_right_everywhere(network, inputs, expected)


def test_a_scan_along_any_axis_in_either_direction():
    body = """y, sums = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
        scan_output_axes=[1], body = b (s, e) => (t, u) { t = Add(s, e) u = Identity(t) }>"""
    inputs = {"x": noise(2, 5)}
    network = parse_onnx(with_free_axes(onnx_model(body, inputs, {"start": [0.0, 0.0]}, "y sums"), 1))
    assert_right_everywhere(network, inputs, [inputs["x"].sum(1), inputs["x"][:, ::-1].cumsum(1)])
