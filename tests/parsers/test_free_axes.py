"""A model is converted once with free axes, and then run at several sizes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litekiln.graph.errors import ParseError
from litekiln.parsers.builder import extents
from tests.parsers.onnx_cases import CASES, COMPOSED, IMAGE, each, on_image
from tests.parsers.support import (
    assert_close,
    assert_right_everywhere,
    codes,
    noise,
    onnx_model,
    onnx_reference,
    parse_onnx,
    run_claimed,
    run_stock,
    with_free_axes,
)

ALL = CASES | COMPOSED
NEED_A_FIXED_BATCH = ("convolutions", "slicing")  # one uses it as a filter, and one squeezes any axis of 1
ON_IMAGES = [name for name, case in ALL.items() if case[1] is IMAGE and name not in NEED_A_FIXED_BATCH]
OF_ANY_SIZE = {
    **{name: ALL[name] for name in ("reductions", "along an axis", "transposed convolutions", "padding")},
    "windows": each(
        "Conv<pads=[1,1,1,1], strides=[2,2]>(i, w)",
        'Conv<auto_pad="SAME_UPPER", strides=[2,3]>(i, w)',
        'Conv<auto_pad="SAME_LOWER", strides=[2,2]>(i, w)',
        "MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(i)",
        "MaxPool<kernel_shape=[2,2], dilations=[2,3]>(i)",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(i)",
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(i)",
        opset=19,
        w=noise(6, 4, 3, 3),
    ),
    "resizing": each(
        *("Resize(i, , double)", 'Resize<mode="linear">(i, , double)', 'Resize<mode="linear">(i, , uneven)'),
        'Resize<axes=[2,3], mode="linear", coordinate_transformation_mode="align_corners">(i, , , sizes)',
        double=[1.0, 1.0, 2.0, 2.0],
        uneven=[1.0, 1.0, 0.5, 1.7],
        sizes=[5, 9],
    ),
    "shape arithmetic": on_image(
        "s = Shape(i) h = Slice(s, two, three) w = Slice(s, three, far) area = Mul(h, w) "
        "t = Concat<axis=0>(rest, area) a = Reshape(i, t) half = Div(w, two) b = Slice(i, half, far, three) "
        "crop = Sub(h, eight) pads = Concat<axis=0>(none, crop, none, none, two) c = Pad(i, pads) "
        "n = Squeeze(area) d = Range(zero, n, one) e = ConstantOfShape(h) f = Expand(one, s) "
        "g = Gather<axis=2>(i, last) k, l = Split<axis=3, num_outputs=2>(i) "
        "m = Slice(i, last1, first, two, last1)",
        "a b c d e f g k l m",
        two=[2],
        three=[3],
        eight=[8],
        far=[2**62],
        rest=[-1],
        none=[0, 0],
        zero=0,
        one=1,
        last=-1,
        last1=[-1],
        first=[-(2**62)],
    ),
}


def signature(network):
    return network.graph.tensors[network.graph.inputs[0]].signature


@pytest.mark.parametrize("name", ON_IMAGES)
def test_a_free_batch(name):
    network = parse_onnx(with_free_axes(onnx_model(*ALL[name]), 0))
    assert_close(run_stock(network, IMAGE), onnx_reference(*ALL[name]))


@pytest.mark.parametrize("name", OF_ANY_SIZE)
def test_free_batch_height_and_width(name):
    body, _, *rest = OF_ANY_SIZE[name]
    network = parse_onnx(with_free_axes(onnx_model(body, IMAGE, *rest), 0, 2, 3))
    assert signature(network) == (-1, 4, -1, -1)
    for shape in [(3, 4, 9, 8), (1, 4, 10, 11)]:
        inputs = {"x": noise(*shape)}
        assert_right_everywhere(network, inputs, onnx_reference(body, inputs, *rest))


def test_a_classifier_with_a_free_batch_has_no_shape_operators_and_is_claimed_whole():
    body = "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, g)"
    weights = {"w": noise(3, 4, 3, 3), "g": noise(3, 5)}
    network = parse_onnx(with_free_axes(onnx_model(body, IMAGE, weights), 0, 2, 3))
    assert codes(network) == ["TRANSPOSE", "CONV_2D", "MEAN", "RESHAPE", "FULLY_CONNECTED"]
    for shape in [(6, 4, 5, 5), (1, 4, 8, 3)]:
        inputs = {"x": noise(*shape)}
        assert_close(run_claimed(network, inputs), onnx_reference(body, inputs, weights))


def test_the_file_states_sizes_at_which_the_model_is_valid():
    network = parse_onnx(with_free_axes(onnx_model("y = MaxPool<kernel_shape=[5,1]>(x)", IMAGE), 0, 2, 3))
    assert network.input_binding_info("x").info.shape == (1, 4, 8, 1)


def test_an_axis_that_allows_one_size_is_fixed_and_a_broadcast_decides_the_stated_sizes():
    body = "p = Conv<strides=[4,4]>(x, w) r = Reshape(p, rows) c = Concat<axis=2>(r, r) y = Add(c, places)"
    constants, inputs = (
        {"w": noise(2, 4, 4, 4), "rows": [0, 2, -1], "places": noise(50)},
        {"x": noise(3, 4, 20, 20)},
    )
    network = parse_onnx(with_free_axes(onnx_model(body, inputs, constants), 0, 1, 2, 3))
    assert signature(network) == (-1, 4, -1, -1)
    assert_right_everywhere(network, inputs, onnx_reference(body, inputs, constants))


def test_what_needs_a_fixed_size_gets_a_batch_of_one_or_asks_for_a_shape(caplog):
    model = onnx_model("y = Squeeze(x)", IMAGE)
    assert parse_onnx(with_free_axes(model, 0)).output_binding_info("y").info.shape == (4, 7, 6)
    assert "fixed at 1, because of node 'y' (Squeeze)" in caplog.text
    with pytest.raises(
        ParseError, match=r"\(Squeeze\): it needs a fixed size.*axes of 'x' with --input-shape"
    ):
        parse_onnx(with_free_axes(model, 2))


_STEPS = {
    "add": lambda left, right, number: left + right - number,
    "multiply": lambda left, right, number: left * right,
    "divide": lambda left, right, number: left // number,
    "remainder": lambda left, right, number: left % number,
    "subtract": lambda left, right, number: left * number - right,
    "maximum": lambda left, right, number: extents.maximum(left, right),
    "minimum": lambda left, right, number: extents.minimum(left, number),
}


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(list(_STEPS)), st.integers(1, 4)), max_size=6),
    st.integers(0, 40),
    st.integers(0, 9),
)
def test_arithmetic_on_extents_agrees_with_integers(steps, height, width):
    sizes, numbers = [extents.unknown_size(), extents.unknown_size()], [height, width]
    assignment = extents.Assignment(dict(zip(map(extents.sole_unknown, sizes), numbers, strict=True)))
    for name, number in steps:
        for values in (sizes, numbers):
            values.append(_STEPS[name](values[-1], values[-2], number))
        assert extents.least(sizes[-1]) <= assignment(sizes[-1]) == numbers[-1]
