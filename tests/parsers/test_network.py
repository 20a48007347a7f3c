import numpy as np
import pytest

from litekiln.cli.main import main
from litekiln.graph import DType, TensorInfo
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.errors import FileAccessError, InvalidArgumentError, ParseError
from litekiln.graph.model import Tensor
from litekiln.graph.writer import write_model
from litekiln.parsers import Network, TfLiteParser
from tests.parsers.support import assert_close, codes, noise, onnx_model, parse_onnx, run_stock

INPUTS = {"x": noise(2, 3), "n": np.array([1, 0], np.int32)}
MODEL = onnx_model("a = Neg(x) y = Gather(a, n) z = Abs(x)", INPUTS, outputs="y z")
CLAIM_ALL = {"backends": "CpuRef", "disable-tflite-runtime-fallback": "true"}


def test_bindings():
    network = parse_onnx(MODEL)
    assert network.input_binding_info("n") == (1, TensorInfo((2,), DType.INT32))
    assert network.output_binding_info("y") == (0, TensorInfo((2, 3), DType.FLOAT32))
    with pytest.raises(InvalidArgumentError, match="no output named 'x'; the names are 'y', 'z'"):
        network.output_binding_info("x")


@pytest.mark.parametrize("options", [None, CLAIM_ALL])
def test_run_gives_named_arrays_that_later_runs_leave_alone(options):
    network, x = parse_onnx(MODEL), INPUTS["x"]
    first = network.run(INPUTS, options)
    second = network.run({"n": [0, 0], "x": x.astype(np.float64) * 2}, options)
    assert_close([first["y"], first["z"], second["y"]], [-x[[1, 0]], abs(x), -2 * x[[0, 0]]])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"x": noise(2, 3)}, None, "no values were given for 'n'"),
        (INPUTS | {"q": 1}, None, "no input named 'q'"),
        (INPUTS | {"x": noise(3, 2)}, None, r"must have shape \(2, 3\), not \(3, 2\)"),
        (INPUTS | {"n": [0.5, 1]}, None, "int32, which cannot hold these float64 values"),
        (INPUTS | {"n": [2**40, 1]}, None, "int32, which cannot hold these int64 values"),
        (INPUTS, {"backends": "Abacus"}, "Abacus"),
    ],
)
def test_run_refuses_bad_arguments(inputs, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        parse_onnx(MODEL).run(inputs, options)


def test_run_follows_the_free_axes_of_a_tflite_model():
    builder = GraphBuilder()
    x = builder.input("x", TensorInfo((1, 3), DType.FLOAT32), signature=(-1, 3))
    network = Network(write_model(builder.finish([builder.add("NEG", [x], name="y")])))
    for rows in (4, 1, 4):
        assert_close([network.run({"x": noise(rows, 3)}, CLAIM_ALL)["y"]], [-noise(rows, 3)])


def test_run_keeps_recurrent_state():
    builder, weights = GraphBuilder(), noise(3, 3)
    x = builder.input("x", TensorInfo((1, 3), DType.FLOAT32))
    state = [builder.tensor(Tensor("", builder.info(x), is_variable=True)) for _ in range(2)]
    inputs = [x, *[weights] * 8, *[None] * 3, *[noise(3)] * 4, None, None, *state]
    network = Network(
        write_model(builder.finish([builder.add("LSTM", inputs, name="y", fused_activation_function="TANH")]))
    )
    first, second = (network.run({"x": noise(1, 3)}, CLAIM_ALL)["y"] for _ in range(2))
    assert not np.allclose(first, second)


def test_a_saved_network_reads_back_unchanged_and_can_be_cut_and_resized(tmp_path):
    network, path = parse_onnx(MODEL), tmp_path / "saved.tflite"
    network.save(path)
    parse = TfLiteParser().create_network_from_binary_file
    assert parse(path).content == network.content
    cut = parse(path, {"x": (5, 3)}, ["z"])
    assert (codes(cut), cut.output_binding_info("z").info.shape) == (["ABS"], (5, 3))
    assert_close(run_stock(cut, INPUTS | {"x": noise(5, 3)}), [abs(noise(5, 3))])
    with pytest.raises(ParseError, match=r"saved.tflite: there is no input named 'z'"):
        parse(path, {"z": (1,)})


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken.tflite").mkdir()
    with pytest.raises(FileAccessError, match=r"cannot write .*taken.tflite"):
        parse_onnx(MODEL).save(tmp_path / "taken.tflite")
    assert [path.name for path in tmp_path.iterdir()] == ["taken.tflite"]


def test_the_convert_command(tmp_path, capsys):
    source, target = tmp_path / "model.onnx", tmp_path / "model.tflite"
    source.write_bytes(MODEL.SerializeToString())
    assert main(["convert", str(source), str(target), "--input-shape", "x=4,3", "--output", "z"]) == 0
    assert "output 'z': float32 [4, 3]" in capsys.readouterr().out
    written = target.read_bytes()
    assert written == parse_onnx(MODEL, {"x": (4, 3)}, ["z"]).content
    for arguments, message in [
        ([source, target, "--output", "q"], "no tensor named 'q'"),
        ([target, source], "must end in .tflite"),
        ([target, target], "would overwrite the model"),
    ]:
        assert main(["convert", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    assert (source.read_bytes(), target.read_bytes()) == (MODEL.SerializeToString(), written)
