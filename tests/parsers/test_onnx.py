import numpy as np
import onnx
import pytest

from litekiln.graph.errors import ParseError
from litekiln.parsers import OnnxParser
from tests.parsers.onnx_cases import CASES, COMPOSED, IMAGE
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
)


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference_in_tflite_and_in_the_delegate(name):
    network, inputs = parse_onnx(onnx_model(*CASES[name])), CASES[name][1]
    expected = onnx_reference(*CASES[name])
    assert_close(run_stock(network, inputs), expected)
    assert_close(run_claimed(network, inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_constants_fold_to_the_same(name):
    body, inputs, constants, outputs, opset = CASES[name]
    body = body.replace("i = Conv(x, mix)", "i = Neg(x)")
    model = body, {}, inputs | constants, outputs, opset
    assert_close(run_stock(parse_onnx(onnx_model(*model)), {}), onnx_reference(*model))


def test_old_opsets_keep_their_meanings():
    x, bias = IMAGE["x"], noise(4)
    body = """
        a = Add<broadcast=1, axis=1>(x, bias) b = Softmax<axis=2>(x) c = Clip<min=0.0>(x) d = PRelu(x, bias)
        e = Slice<starts=[1], ends=[3], axes=[2]>(x) f = Pad<pads=[0,0,-1,0,0,0,0,1], value=2.0>(x)
    """
    network = parse_onnx(onnx_model(body, IMAGE, {"bias": bias}, "a b c d e f", opset=6))
    channels = bias[:, None, None]
    expected = [
        x + channels,
        np.exp(x) / np.exp(x).sum((2, 3), keepdims=True),
        x.clip(0),
        np.where(x > 0, x, x * channels),
        x[:, :, 1:3],
        np.pad(x[:, :, 1:], [(0, 0)] * 3 + [(0, 1)], constant_values=2),
    ]
    assert_close(run_stock(network, IMAGE), expected)


@pytest.mark.parametrize("size", [3, 4])
def test_local_response_of_odd_and_even_sizes(size):
    x = IMAGE["x"]
    sums = np.stack(
        [(x[:, max(0, c - (size - 1) // 2) : c + size // 2 + 1] ** 2).sum(1) for c in range(4)], 1
    )
    network = parse_onnx(onnx_model(f"y = LRN<size={size}, alpha=0.5, bias=2.0>(x)", IMAGE))
    assert_close(run_stock(network, IMAGE), [x / (2 + 0.5 / size * sums) ** 0.75])


NAN, INF = np.nan, np.inf
ALIGNED = 'mode="linear", coordinate_transformation_mode="align_corners"'


@pytest.mark.parametrize(
    ("body", "opset", "x", "constant", "expected"),
    [
        (f"Resize<{ALIGNED}>(x, , c)", 19, range(1, 10), [0.5], [1, 11 / 3, 19 / 3, 9]),
        ("Resize(x, c)", 10, range(1, 9), [0.75], [1, 3, 4, 5, 7, 8]),
        ("Pad(x, c)", 19, [1, 2, 3], [-4, 3], [0, 0]),
        ("Pad(x, c)", 19, [1, 2, 3], [2, -4], [0]),
        ("Max(x, c)", 19, [NAN, 1, 5], [1, NAN, 2], [NAN, NAN, 5]),
        ("Min(c, x)", 19, [NAN, 1, 5], [1, NAN, 2], [NAN, NAN, 2]),
        ("Max(x, c)", 19, [NAN, -1], 0.0, [NAN, 0]),
        ("ReduceLogSumExp(x, c)", 19, [[-INF, -INF], [0, -INF], [INF, 1]], [1], [[-INF], [0], [INF]]),
    ],
)
def test_edge_values(body, opset, x, constant, expected):
    inputs = {"x": np.array(x, np.float32)}
    network = parse_onnx(onnx_model(f"y = {body}", inputs, {"c": constant}, opset=opset))
    for run in (run_stock, run_claimed):
        np.testing.assert_allclose(run(network, inputs)[0], np.float32(expected), rtol=1e-6, strict=True)


def test_an_empty_output():
    network = parse_onnx(onnx_model("y = Slice(x, far, far)", IMAGE, {"far": [9]}))
    assert_close(run_claimed(network, IMAGE), [IMAGE["x"][9:]])


def test_top_k():
    model = "y, n = TopK<axis=1, largest=0>(x, k)", IMAGE, {"k": [2]}, "y n"
    assert_close(run_stock(parse_onnx(onnx_model(*model)), IMAGE), onnx_reference(*model))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "a = Hardmax(x) b = Hardmax(a) y = my.Own(b)",
            r"'Hardmax' \(node 'a' and 1 more\), 'my.Own' \(node 'y'\)",
        ),
        ("y = Relu<slope=1.0>(x)", r"node 'y' \(Relu\): unsupported attributes: 'slope'"),
        ("y = Relu(x, x)", "input 1 is not expected"),
        ("y = Add(x)", "input 1 is missing"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = Relu(z)", "reads 'z', which nothing defines"),
        ("y = Relu(x) y = Neg(x)", "writes 'y', which is already defined"),
        ("a = Add(x, y) y = Relu(a)", "cycle: '[ay]' -> '[ay]' -> '[ay]'"),
        ("y = Add(x, w)", r"node 'y' \(Add\): shapes \(2, 4, 7, 6\), \(6, 5, 3, 3\) do not broadcast"),
        ("y = Conv(x, w)", "the image has 4 channels, but the filter has 5"),
        ("n = Cast<to=7>(x) y = Squeeze(x, n)", "input 1 must be a constant"),
        ("n = Cast<to=11>(x) y = Add(n, n)", "ADD does not take float64"),
        ("a, y = MaxPool<kernel_shape=[2,2]>(x)", "output 1 is not supported"),
        ("y = MaxPool<kernel_shape=[9,2]>(x)", "spans 9 does not fit in 7"),
        ('y = Resize<mode="area">(x, , , huge)', "'mode' is 'area'; supported: 'nearest', 'linear'"),
        ("y = ConstantOfShape(huge)", "over 536870912 elements"),
        ("y = Tile(x, huge)", "over 536870912 elements"),
        ("y = Gather(x, huge)", "index is outside"),
    ],
)
def test_refusals_name_the_cause(body, message):
    with pytest.raises(ParseError, match=f"^<string>: .*{message}"):
        parse_onnx(onnx_model(body, IMAGE, {"w": noise(6, 5, 3, 3), "huge": [10**6] * 4}))


def test_only_ancestors_of_the_requested_outputs_are_parsed():
    model = onnx_model("a = Neg(x) y = Unheard(a, other)", IMAGE | {"other": noise(2)})
    network = parse_onnx(model, None, ["a"])
    assert (network.input_names, network.output_names, codes(network)) == (["x"], ["a"], ["NEG"])


def test_a_refusal_says_how_to_cut_the_operator_off():
    model = onnx_model("a = Neg(x) b = Unheard(a) y = Abs(b)", IMAGE)
    advice = "to end before that, pass --output a; to start after that, pass --input-shape b=SIZES$"
    with pytest.raises(ParseError, match=advice):
        parse_onnx(model)
    assert codes(parse_onnx(model, None, ["a"])) == ["NEG"]
    rest = parse_onnx(model, {"b": (3,)})
    assert_close(run_stock(rest, {"b": noise(3)}), [abs(noise(3))])


def test_float16_is_computed_in_float32_and_keeps_its_type_at_the_ends():
    inputs, weights = {"x": noise(2, 3).astype(np.float16)}, noise(3, 4).astype(np.float16)
    model = onnx_model("p = MatMul(x, w) y = Tanh(p)", inputs, {"w": weights})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    expected = np.tanh(inputs["x"].astype(np.float32) @ weights).astype(np.float16)
    network = parse_onnx(model)
    assert codes(network) == ["DEQUANTIZE", "CAST", "FULLY_CONNECTED", "TANH", "CAST"]
    assert_right_everywhere(network, inputs, [expected], 1e-3)


def test_gelu_is_recognised_with_float16_constants():
    body = "a = Div(x, root2) b = Erf(a) d = Add(b, one) e = Mul(x, d) y = Mul(e, half)"
    constants = {"root2": np.float16(2**0.5), "one": np.float16(1), "half": np.float16(0.5)}
    assert codes(parse_onnx(onnx_model(body, {"x": np.float16([1])}, constants))) == ["CAST", "GELU"]


def _with_function(definition):
    model = onnx_model("a = own.Leak(x) y = own.Leak<slope=0.25>(a)", IMAGE)
    model.functions.append(
        onnx.parser.parse_function(f'<domain: "own", opset_import: ["": 18]> {definition}')
    )
    model.opset_import.add(domain="own", version=1)
    return model


def test_functions_are_inlined_with_their_default_attributes():
    model = _with_function("Leak <slope: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }")
    x = IMAGE["x"]
    assert_close(run_stock(parse_onnx(model), IMAGE), [np.where(x > 0, x, x / 8)])
    with pytest.raises(ParseError, match="function 'Leak' calls itself"):
        parse_onnx(_with_function("Leak (p) => (q) { q = own.Leak(p) }"))


def test_random_operators_follow_their_distributions_and_their_seeds():
    body = """a = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x)
              c = Multinomial<sample_size=4000, seed=3.0>(odds)
              b = RandomUniform<low=1.0, high=5.0, shape=[4000], seed=2.0>()"""
    inputs = {"x": noise(40, 100), "odds": np.log(np.float32([[1, 3]]))}
    network = parse_onnx(onnx_model(body, inputs, outputs="a b c"))
    normal, uniform, classes = run_stock(network, inputs)
    measured = [normal.mean(), normal.std(), uniform.min(), uniform.max(), classes.mean()]
    np.testing.assert_allclose(measured, [3, 2, 1, 5, 0.75], rtol=0.05)
    assert_close(run_stock(network, inputs), [normal, uniform, classes], 0)


def test_an_infinite_mask_stays_infinite_in_an_output():
    inputs, mask = {"x": noise(2, 2)}, np.float32([[0, -INF], [-INF, -INF]])
    model = "a = Add(x, mask) b = ReduceMax(a, axes)", inputs, {"mask": mask, "axes": [1]}, "a b"
    for actual, expected in zip(
        run_stock(parse_onnx(onnx_model(*model)), inputs), onnx_reference(*model), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_int64_division_fails_rather_than_wrap():
    network = parse_onnx(onnx_model("y = Div(x, d)", {"x": np.int64([0, 0])}, {"d": 2}))
    assert_close(run_stock(network, {"x": np.int64([-7, 9])}), [np.int64([-3, 4])])
    with pytest.raises(RuntimeError, match="GATHER"):
        run_stock(network, {"x": np.int64([2**40, 9])})


@pytest.mark.parametrize("name", COMPOSED)
def test_composed_operators_match_the_reference(name):
    case = COMPOSED[name]
    assert_right_everywhere(parse_onnx(onnx_model(*case)), case[1], onnx_reference(*case))


def test_onnx_runtime_s_fused_operators_equal_their_parts():
    fused = """a = com.microsoft.BiasGelu(x, b) c = com.microsoft.FastGelu(x) e = Atan(x)
        d = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, x)
        f = com.microsoft.SkipLayerNormalization(x, a, b, b, b)"""
    parts = """s = Add(x, b) a = Gelu(s) c = Gelu<approximate="tanh">(x) e = Atan(x)
        t = Transpose<perm=[0,1,3,2]>(x)
        p = MatMul(x, t) d = Mul(p, half) u = Add(s, a) f = LayerNormalization<epsilon=1e-12>(u, b, b)"""
    rest = IMAGE, {"b": noise(6), "half": 0.5}, "a c d e f", 20
    assert_right_everywhere(parse_onnx(onnx_model(fused, *rest)), IMAGE, onnx_reference(parts, *rest))


def test_input_shapes():
    model = onnx_model("y = Neg(x)", IMAGE)
    axes = model.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_param = "batch"
    assert parse_onnx(model).output_binding_info("y").info.shape == (1, 4, 7, 6)
    axes[2].dim_param = "height"
    assert parse_onnx(model, {"x": (3, 4, 5, 2)}).output_binding_info("y").info.shape == (3, 4, 5, 2)
    for shapes, message in [
        ({"x": (1, 2)}, "another rank"),
        ({"z": (1, 2)}, "no input named 'z'; the names are 'x'"),
    ]:
        with pytest.raises(ParseError, match=message):
            parse_onnx(model, shapes)


def test_an_unknown_output_lists_near_names():
    body = " ".join(f"{name} = Neg(x)" for name in ["logits", *"abcdefghy"])
    with pytest.raises(ParseError, match=r"no tensor named 'logit'; the nearest names are 'logits'$"):
        parse_onnx(onnx_model(body, IMAGE), None, "logit")


def _with_external_weights(folder, location=None):
    folder.mkdir()
    path = folder / "model.onnx"
    model = onnx_model("y = Add(x, w)", IMAGE, {"unused": noise(3), "w": noise(6)})
    onnx.save(model, path, save_as_external_data=True, location="data.bin", size_threshold=0)
    if location:
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[1].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
    return path


def test_external_data(tmp_path):
    path = _with_external_weights(tmp_path / "model")
    assert_close(
        run_stock(OnnxParser().create_network_from_binary_file(path), IMAGE), [IMAGE["x"] + noise(6)]
    )
    path.with_name("data.bin").write_bytes(bytes(20))
    with pytest.raises(ParseError, match=r"constant 'w': its data file 'data.bin' is truncated"):
        OnnxParser().create_network_from_binary_file(path)


@pytest.mark.parametrize("location", ["../private", "{}/private", "link"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    (tmp_path / "private").write_bytes(bytes(100))
    path = _with_external_weights(tmp_path / "model", location.format(tmp_path))
    path.with_name("link").symlink_to(tmp_path / "private")
    with pytest.raises(ParseError, match="outside the model's folder"):
        OnnxParser().create_network_from_binary_file(path)
