"""GraphDefs against NumPy or ONNX's reference. The tests in peers/ compare with TensorFlow itself."""

import numpy as np
import pytest

from litekiln.graph.errors import ParseError
from litekiln.parsers import TfParser
from tests.parsers.support import (
    TfGraph,
    assert_close,
    assert_right_everywhere,
    codes,
    noise,
    onnx_reference,
    positive,
    run_claimed,
    run_stock,
)

X, P, W, C = noise(2, 6, 5, 4), positive(2, 6, 5, 4), noise(3, 3, 4, 2), positive(4)
INT32 = np.dtype(np.int32)


def as_onnx(body, **constants):
    (result,) = onnx_reference(f"y = {body}", {"x": X.transpose(0, 3, 1, 2)}, constants)
    return result.transpose(0, 2, 3, 1)


FILTER = W.transpose(3, 2, 0, 1)
STRIDED = {"strides": [1, 2, 2, 1], "padding": "SAME"}
ONNX_STRIDED = 'strides=[2,2], auto_pad="SAME_UPPER"'
CASES = [
    *[
        (name, ["x", C], {}, function(X, C))
        for name, function in [
            ("Add", np.add),
            ("AddV2", np.add),
            ("BiasAdd", np.add),
            ("Sub", np.subtract),
            ("Mul", np.multiply),
            ("RealDiv", np.divide),
            ("Maximum", np.maximum),
            ("Minimum", np.minimum),
            ("Greater", np.greater),
            ("Equal", np.equal),
        ]
    ],
    ("AddN", ["x", "p", "x"], {"N": 3}, X + P + X),
    ("Identity", ["x"], {}, X),
    ("Relu", ["x"], {}, X.clip(0)),
    ("Relu6", ["x"], {}, X.clip(0, 6)),
    ("Rsqrt", ["p"], {}, P**-0.5),
    ("Sigmoid", ["x"], {}, 1 / (1 + np.exp(-X))),
    ("Softplus", ["x"], {}, np.log1p(np.exp(X))),
    ("Tanh", ["x"], {}, np.tanh(X)),
    ("Softmax", ["x"], {}, np.exp(X) / np.exp(X).sum(-1, keepdims=True)),
    ("Mean", ["x", [1, 2]], {"keep_dims": True}, X.mean((1, 2), keepdims=True)),
    ("ArgMax", ["x", 1], {"output_type": INT32}, X.argmax(1).astype(np.int32)),
    ("Cast", ["p"], {"DstT": INT32}, P.astype(np.int32)),
    ("Conv2D", ["x", W], STRIDED, as_onnx(f"Conv<{ONNX_STRIDED}>(x, w)", w=FILTER)),
    (
        "Conv2D",
        ["x", W],
        {
            "strides": [1] * 4,
            "dilations": [1, 2, 1, 1],
            "padding": "EXPLICIT",
            "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0],
        },
        as_onnx("Conv<dilations=[2,1], pads=[1,0,2,1]>(x, w)", w=FILTER),
    ),
    (
        "DepthwiseConv2dNative",
        ["x", W],
        STRIDED,
        as_onnx(f"Conv<group=4, {ONNX_STRIDED}>(x, w)", w=W.transpose(2, 3, 0, 1).reshape(8, 1, 3, 3)),
    ),
    (
        "Conv2DBackpropInput",
        [[2, 12, 10, 2], W.swapaxes(2, 3), "x"],
        STRIDED,
        as_onnx(f"ConvTranspose<{ONNX_STRIDED}>(x, w)", w=FILTER.swapaxes(0, 1)),
    ),
    (
        "AvgPool",
        ["x"],
        {"ksize": [1, 3, 2, 1], **STRIDED},
        as_onnx("AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[0,0,1,1]>(x)"),
    ),
    (
        "MaxPool",
        ["x"],
        {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID", "data_format": "NCHW"},
        X.reshape(2, 6, 5, 2, 2).max(-1),
    ),
    (
        "FusedBatchNorm",
        ["x", C, -C, C / 2, C],
        {"is_training": False, "epsilon": 0.1},
        (X - C / 2) / np.sqrt(C + 0.1) * C - C,
    ),
    (
        "FusedBatchNormV3",
        ["x", C, C, C[:0], C[:0]],
        {},
        (X - X.mean((0, 1, 2))) / np.sqrt(X.var((0, 1, 2)) + 1e-4) * C + C,
    ),
    ("LRN", ["x"], {"bias": 2.0}, X / np.sqrt(2 + (X * X).sum(-1, keepdims=True))),
    ("BatchMatMulV2", ["x", "p"], {"adj_y": True}, X @ P.swapaxes(2, 3)),
    (
        "ResizeBilinear",
        ["x", [9, 7]],
        {"align_corners": True},
        as_onnx(
            'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , s)', s=[2, 4, 9, 7]
        ),
    ),
    ("ResizeNearestNeighbor", ["x", [12, 15]], {}, X.repeat(2, 1).repeat(3, 2)),
    ("ConcatV2", ["x", "p", -2], {}, np.concatenate([X, P], -2)),
    ("Pack", ["x", "p"], {"axis": -1}, np.stack([X, P], -1)),
    ("Stack", ["x", "p"], {}, np.stack([X, P])),
    ("ExpandDims", ["x", -1], {}, X[..., None]),
    ("Gather", ["x", [1, 0, 1]], {}, X[[1, 0, 1]]),
    ("GatherV2", ["x", [[3], [0]], 2], {}, X[:, :, [[3], [0]]]),
    ("Pad", ["x", [[0, 1], [2, 0], [0, 0], [1, 1]]], {}, np.pad(X, [[0, 1], [2, 0], [0, 0], [1, 1]])),
    ("MirrorPad", ["x", [[1, 2]] * 4], {"mode": "SYMMETRIC"}, np.pad(X, (1, 2), "symmetric")),
    ("Reshape", ["x", [3, -1]], {}, X.reshape(3, -1)),
    ("Shape", ["x"], {}, np.array(X.shape, np.int32)),
    ("Slice", ["x", [1, 0, 2, 0], [1, -1, 2, 3]], {}, X[1:, :, 2:4, :3]),
    ("Split", [3, "x"], {"num_split": 2}, np.split(X, 2, 3)),
    ("SplitV", ["x", [1, -1], 1], {"num_split": 2}, np.split(X, [1], 1)),
    ("Unpack", ["x"], {"num": 2}, list(X)),
    (
        "StridedSlice",
        ["x", [-1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, -2]],
        {"shrink_axis_mask": 1, "ellipsis_mask": 2, "new_axis_mask": 4, "begin_mask": 8, "end_mask": 8},
        X[-1, ..., None, ::-2],
    ),
    ("Transpose", ["x", [3, 0, 2, 1]], {}, X.transpose(3, 0, 2, 1)),
]


def parse(graph, *arguments):
    return TfParser().create_network_from_string(graph.text(), *arguments)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "expected"), CASES, ids=[case[0] for case in CASES]
)
def test_operator(operator, operands, attributes, expected):
    graph = TfGraph(x=X, p=P)
    graph.add(operator, *operands, **attributes)
    network, expected = parse(graph), expected if isinstance(expected, list) else [expected]
    assert_close(run_stock(network, graph.inputs), expected)
    assert_close(run_claimed(network, graph.inputs), expected)


def classifier():
    graph = TfGraph(x=X)
    padded = graph.add("Pad", "x", [[0, 0], [0, 1], [1, 1], [0, 0]])
    features = graph.add("Conv2D", padded, graph.add("Identity", W), strides=[1, 2, 2, 1], padding="VALID")
    features = graph.add("FusedBatchNormV3", features, *[C[:2]] * 4, is_training=False)
    pooled = graph.add("Mean", graph.add("Relu6", features, name="features"), [1, 2], keep_dims=True)
    scores = graph.add(
        "MatMul", graph.add("Squeeze", pooled, squeeze_dims=[1, 2]), noise(3, 2), transpose_b=True
    )
    checked = graph.add("Assert", graph.add("Unheard", "x"))
    graph.add("BiasAdd", scores, noise(3), f"^{checked}", name="scores", _class="loc:@x")
    return graph


def test_a_classifier_fuses_and_reads_alike_from_binary_and_text(tmp_path):
    graph = classifier()
    (tmp_path / "model.pb").write_bytes(graph.message.SerializeToString())
    (tmp_path / "model.pbtxt").write_text(graph.text() + "library { function { } } versions { producer: 27 }")
    network = TfParser().create_network_from_binary_file(tmp_path / "model.pb")
    assert codes(network) == ["CONV_2D", "MEAN", "RESHAPE", "FULLY_CONNECTED"]
    assert network.output_names == ["scores"]
    assert TfParser().create_network_from_text_file(tmp_path / "model.pbtxt").content == network.content


def test_names_may_end_in_a_port():
    network = parse(classifier(), {"x:0": (1, 8, 7, 4)}, ["features:0"])
    assert network.output_binding_info("features:0").info.shape == (1, 4, 4, 2)


def test_a_constant_repeats_its_last_listed_value():
    tensor = "dtype: DT_FLOAT tensor_shape { dim { size: 4 } } float_val: [1, 2]"
    text = f"""node {{ name: "c" op: "Const" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}
                       attr {{ key: "value" value {{ tensor {{ {tensor} }} }} }} }}"""
    network = TfParser().create_network_from_string(text, requested_outputs=["c"])
    assert run_stock(network, {})[0].tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        (
            "Conv2D",
            ["x", W],
            {"strides": [2, 1, 1, 1], "padding": "SAME"},
            "reaches over batches or channels",
        ),
        ("Conv2D", ["x", W], {**STRIDED, "data_format": "HWNC"}, "'data_format' is 'HWNC'"),
        ("Relu", ["x"], {"leak": 0.5}, "unsupported attributes: 'leak'"),
        ("Relu", ["y"], {}, "cycle: 'y' -> 'y'"),
        ("Add", ["x", [1]], {}, "types differ: float32, int32"),
    ],
)
def test_refusals_name_the_cause(operator, operands, attributes, message):
    graph = TfGraph(x=X)
    graph.add(operator, *operands, name="y", **attributes)
    with pytest.raises(ParseError, match=message):
        parse(graph, None, ["y"])


def test_free_axes_stay_free():
    graph = TfGraph(x=X)
    for axis in graph.message.node[0].attr[-1].value.shape.dim[:3]:
        axis.size = -1
    features, shape = graph.add("Conv2D", "x", W, **STRIDED), graph.add("Shape", "x")
    sides = graph.add("StridedSlice", shape, [1], [3], [1])
    batch = graph.add("StridedSlice", shape, [0], [1], [1], shrink_axis_mask=1)
    graph.add("Reshape", graph.add("ResizeNearestNeighbor", features, sides), graph.add("Pack", batch, -1))
    network, x = parse(graph), noise(3, 4, 6, 4)
    (small,) = onnx_reference(
        f"y = Conv<{ONNX_STRIDED}>(x, w)", {"x": x.transpose(0, 3, 1, 2)}, {"w": FILTER}
    )
    expected = small.transpose(0, 2, 3, 1).repeat(2, 1).repeat(2, 2).reshape(3, -1)
    assert_right_everywhere(network, {"x": x}, [expected])


@pytest.mark.parametrize("is_training", [False, True])
def test_switch_and_merge_on_a_constant_keep_one_branch(is_training):
    graph = TfGraph(x=X)
    flag = graph.add("PlaceholderWithDefault", np.array(is_training))
    pivots, data = graph.add("Switch", flag, flag), graph.add("Switch", "x", flag)
    waiting = graph.add("Const", "^" + graph.add("Identity", pivots + ":1"), value=C, dtype=C.dtype)
    graph.add("Identity", pivots)
    graph.add("Merge", graph.add("Neg", data), graph.add("Identity" if is_training else "Unheard", waiting))
    assert_close(run_stock(parse(graph), graph.inputs), [C if is_training else -X])


def test_a_graph_starts_at_an_inner_tensor_that_is_given_a_shape():
    graph = TfGraph(x=X)
    graph.add("Neg", graph.add("Mfcc", "x", name="features"))
    with pytest.raises(ParseError, match=r"'Mfcc' .*pass --input-shape features=SIZES"):
        parse(graph)
    network = parse(graph, {"features": (4,)})
    assert network.input_names == ["features"]
    assert_close(run_stock(network, {"features": C}), [-C])


def test_fake_quantization_becomes_integer_operators():
    def on_steps(values, least, step, count=255):
        return np.float32(np.clip(np.floor((values - least) / step + 0.5), 0, count) * step + least)

    graph = TfGraph(x=X)
    image = graph.add("FakeQuantWithMinMaxArgs", "x", min=-2.0, max=3.1)
    weights = graph.add("FakeQuantWithMinMaxVars", W, -2.0, 3.08, narrow_range=True)
    features = graph.add("BiasAdd", graph.add("Conv2D", image, weights, **STRIDED), C[:2])
    graph.add("FakeQuantWithMinMaxVars", graph.add("Relu6", features), 0.0, 6.0)
    network = parse(graph)
    (layer,) = [operator for operator in network.graph.operators if operator.code == "CONV_2D"]
    assert [network.graph.tensors[index].info.dtype for index in layer.inputs] == ["uint8", "uint8", "int32"]
    constants = {"w": on_steps(FILTER, -2, 0.02, 254), "b": C[:2]}
    (sums,) = onnx_reference(
        f"y = Conv<{ONNX_STRIDED}>(x, w, b)", {"x": on_steps(X, -2, 0.02).transpose(0, 3, 1, 2)}, constants
    )
    assert_right_everywhere(
        network, graph.inputs, [on_steps(sums.transpose(0, 2, 3, 1), 0, 6 / 255)], 1.1 / 255
    )
