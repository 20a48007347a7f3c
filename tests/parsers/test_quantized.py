"""Quantized ONNX models become quantized operators, and give the same values to within a step."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from litekiln.graph import DType
from tests.parsers.support import (
    assert_close,
    assert_right_everywhere,
    codes,
    noise,
    onnx_model,
    onnx_reference,
    parse_onnx,
    positive,
    run_claimed,
    with_free_axes,
)

IMAGE = {"x": noise(2, 4, 6, 6)}


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min + 1, limits.max, shape, dtype, endpoint=True)


def rounded(source, result, scale="step"):
    return (
        f"{source}q = QuantizeLinear({source}, {scale}, zero) "
        f"{result} = DequantizeLinear({source}q, {scale}, zero) "
    )


def weight_types(network):
    layers = [
        item for item in network.graph.operators if item.code.endswith(("CONV_2D", "CONNECTED", "_CONV"))
    ]
    return {network.graph.tensors[layer.inputs[1]].info.dtype for layer in layers}


QDQ = (
    rounded("x", "a", "fine")
    + "k = DequantizeLinear<axis=0>(w, scales, zeros) bias = DequantizeLinear(b, tiny) "
    + "c = Conv<pads=[1,1,1,1], strides=[2,2]>(a, k, bias) r = Relu(c) "
    + rounded("r", "d")
    + "m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(d) "
    + rounded("m", "e")
    + "s = Add(d, e) "
    + rounded("s", "f")
    + "j = Concat<axis=1>(f, d) "
    + rounded("j", "y")
)
WEIGHTS = {
    "int8 per channel": (integers(np.int8, 5, 4, 3, 3), positive(5) / 300, np.zeros(5, np.int8)),
    "uint8 with a zero point": (integers(np.uint8, 5, 4, 3, 3), 0.004, np.uint8(120)),
}


@pytest.mark.parametrize("zero", [np.int8(-3), np.uint8(110)], ids=["int8", "uint8"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_quantize_and_dequantize_pairs_become_integer_operators(kind, zero):
    constants = dict(zip(["w", "scales", "zeros"], WEIGHTS[kind], strict=True))
    constants |= {
        "zero": zero,
        "fine": 0.03,
        "step": 0.1,
        "tiny": 1e-4,
        "b": np.arange(5, dtype=np.int32) * 999,
    }
    network = parse_onnx(with_free_axes(onnx_model(QDQ, IMAGE, constants, opset=19), 0))
    assert [codes(network).count(code) for code in ("QUANTIZE", "DEQUANTIZE")] == [1, 1]
    assert weight_types(network) == {DType.of(constants["w"])}
    expected = onnx_reference(QDQ, IMAGE, constants, opset=19)
    assert_right_everywhere(network, IMAGE, expected, 0.21 / np.abs(expected[0]).max())
    assert_close(run_claimed(network, IMAGE), expected, 0.21 / np.abs(expected[0]).max())


def test_linear_operators_stay_in_integers_through_those_that_only_move_elements():
    body = """q = QuantizeLinear(x, fine, zero) c = QLinearConv(q, fine, zero, w, tiny, none, step, zero)
        p = Slice(c, ones, ends, axes) f = Flatten(p)
        m = QLinearMatMul(f, step, zero, g, tiny, none, coarse, zero)
        y = DequantizeLinear(m, coarse, zero)"""
    constants = {"w": integers(np.int8, 3, 4, 3, 3), "g": integers(np.int8, 27, 4), "none": np.int8(0)}
    constants |= {"zero": np.uint8(120), "fine": 0.03, "step": 0.1, "coarse": 0.2, "tiny": 0.004}
    constants |= {"ones": [1, 1], "ends": [4, 4], "axes": [2, 3]}
    network = parse_onnx(onnx_model(body, IMAGE, constants, opset=19))
    assert [codes(network).count(code) for code in ("QUANTIZE", "DEQUANTIZE", "CAST")] == [1, 1, 0]
    expected = onnx_reference(body, IMAGE, constants, opset=19)
    assert_right_everywhere(network, IMAGE, expected, 0.21 / np.abs(expected[0]).max())


OLD_BIAS = "d = Div(b, both) f = Floor(d) n = Cast<to=6>(f) e = Reshape(n, channels) t = Add(p, e)"
DYNAMIC = {
    "product": ("t = MatMulInteger(q, w, zero, wz)", (6, 5)),
    "convolution": ("t = ConvInteger<dilations=[2,1], pads=[1,1,1,1]>(q, w, zero, wz)", (5, 4, 3, 3)),
    "depthwise": ("t = ConvInteger<group=4>(q, w, zero, wz)", (4, 1, 3, 3)),
    "with a bias": (f"p = ConvInteger(q, w, zero, wz) {OLD_BIAS}", (5, 4, 1, 1)),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_quantization_becomes_a_dynamic_range_layer(name):
    layer, shape = DYNAMIC[name]
    body = f"q, scale, zero = DynamicQuantizeLinear(x) both = Mul(scale, ws) {layer} "
    body += "c = Cast<to=1>(t) y = Mul(c, both)"
    constants = {
        "w": integers(np.uint8, *shape),
        "wz": np.uint8(119),
        "ws": 0.01,
        "b": noise(5),
        "channels": [1, -1, 1, 1],
    }
    network = parse_onnx(onnx_model(body, IMAGE, constants))
    assert weight_types(network) == {DType.INT8}
    assert len(set(codes(network)) - {"TRANSPOSE", "PAD"}) == 1
    assert_right_everywhere(network, IMAGE, onnx_reference(body, IMAGE, constants), 0.02)


def test_an_integer_product_by_itself_is_exact():
    inputs, constants = (
        {"x": integers(np.uint8, 2, 900) | 224},
        {"w": integers(np.uint8, 900, 3) | 224, "z": np.uint8(1)},
    )
    model = "y = MatMulInteger(x, w, z)", inputs, constants
    assert_right_everywhere(parse_onnx(onnx_model(*model)), inputs, onnx_reference(*model), 0)


@pytest.mark.parametrize("zero_points", ["", ", z"])
@pytest.mark.parametrize("block", [16, 32])
def test_four_bit_blocks(block, zero_points):
    blocks, inputs = 64 // block, {"x": noise(2, 3, 64)}
    packed, offsets = integers(np.uint8, 8, blocks, block // 2), integers(np.uint8, 8, blocks // 2)
    constants = {"w": packed, "s": positive(8 * blocks) / 20, "z": offsets}
    body = f"y = com.microsoft.MatMulNBits<K=64, N=8, bits=4, block_size={block}>(x, w, s{zero_points})"
    network = parse_onnx(onnx_model(body, inputs, constants))
    assert (DType.INT4 in weight_types(network)) == (block == 32)
    steps, zeros = (
        np.stack([item & 15, item >> 4], -1).reshape(8, blocks, -1) * 1.0 for item in (packed, offsets)
    )
    weights = (steps - (zeros if zero_points else 8)) * constants["s"].reshape(8, blocks, 1)
    assert_right_everywhere(network, inputs, [inputs["x"] @ np.float32(weights).reshape(8, 64).T], 0.02)


def test_four_bit_weights_are_dequantized_by_block():
    inputs, steps, scales = {"x": noise(2, 4)}, np.arange(-8, 4).reshape(4, 3), positive(2, 3)
    body = "k = DequantizeLinear<axis=0, block_size=2>(w, s) y = MatMul(x, k)"
    model = onnx_model(body, inputs, {"s": scales}, opset=21)
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, steps.shape, steps.ravel()))
    assert_right_everywhere(
        parse_onnx(model), inputs, [inputs["x"] @ np.float32(steps * scales.repeat(2, 0))]
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Add", "q, step, zero"),
        ("Mul", "q, step, zero"),
        ("Sigmoid", ""),
        ("GlobalAveragePool", ""),
    ],
)
def test_onnx_runtime_s_linear_operators_equal_their_float_ones_between_roundings(name, arguments):
    constants = {"step": 0.05, "zero": np.uint8(100)}
    operands = ", ".join(filter(None, ["q, step, zero", arguments, "step, zero"]))
    body = f"q = QuantizeLinear(x, step, zero) r = com.microsoft.QLinear{name}({operands}) "
    network = parse_onnx(onnx_model(body + "y = DequantizeLinear(r, step, zero)", IMAGE, constants))
    plain = rounded("x", "a") + f"b = {name}({'a, a' if arguments else 'a'}) " + rounded("b", "y")
    expected = onnx_reference(plain, IMAGE, constants, opset=19)
    assert_right_everywhere(network, IMAGE, expected, 0.051 / np.abs(expected[0]).max())
