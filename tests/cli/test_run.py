import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import soundfile
from PIL import Image

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from tests.delegate.diagnostics.support import awkward_network, chain, two_signatures
from tests.delegate.models import integers, start

STEPS = Quantization.per_tensor(0.5, 10)
VALUES = [[1.5, -2.0, 3.0], [40.0, 0.5, 6.0]]


def copy(shape, dtype=DType.FLOAT32, quantization=None, signature=None):
    builder, x = start(shape, signature, dtype, quantization)
    return builder.finish([builder.add("TRANSPOSE", [x, integers(*range(len(shape)))], name="y")])


def subtraction():
    builder = GraphBuilder()
    operands = [builder.input(name, TensorInfo((2,), DType.FLOAT32)) for name in ("left", "right")]
    return builder.finish([builder.add("SUB", operands)])


@pytest.fixture
def run(litekiln):
    return lambda graph, *arguments: litekiln("run", graph, "--backends", "CpuRef", "--json", *arguments)


def data(outcome):
    assert outcome.code == 0, outcome.err
    return outcome.json["outputs"][0]["data"]


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 3\n40 .5 6",
        "\ufeff1.5,-2,3,\r\n\r\n4e1, 0.5, +6\r\n",
        "1.5\t\N{MINUS SIGN}2\t3\r40\N{NO-BREAK SPACE}0.5\t6",
        "Run 3\na;b;c\n1,5;-2;3\n40;0,5;6\n;;\n",
        '"1.5","-2","3"\n"40","0.5","6"\n',
        "[[1.5, -2, 3], [40, 0.5, 6]]",
        "[1.5,-2,3; 40,0.5,6]",
        "# Shape [2,3]\n1.5 -2 3 # first\n40 0.5 6",
    ],
)
def test_text_reads_the_same_however_it_was_saved(run, text):
    Path("x.txt").write_bytes(text.encode())
    assert data(run(copy((2, 3)), "--input", "x.txt")) == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 numbers, but the input takes 2"),
        (b"1,5 2,5", "has 4 numbers, but the input takes 2; a comma separates numbers"),
        (b"1\nN/A\n2", "line 2: 'N/A' is not a number"),
        (b"1,#DIV/0!", "line 1: '#DIV/0!' is not a number"),
        (b"a,b\n,2", "has 1 numbers, but the input takes 2; line 2 has an empty cell"),
        (b"1 2x", "line 1: '2x' is not a number"),
        (b"\x7fELF\0\x01", "cannot read x.txt as text, an image, audio or a NumPy file"),
        (b"1 200", "int8 cannot hold 200; if the values are real ones, add --quantize-input"),
        (b"1 0.5", "int8 cannot hold 0.5"),
        (b"1 " + b"9" * 30, "more than 64 bits"),
    ],
)
def test_bad_text_is_refused_with_its_cause(run, content, message):
    Path("x.txt").write_bytes(content)
    assert message in run(copy((2,), DType.INT8, STEPS), "--input", "x.txt").error


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-32"])
def test_text_may_be_in_any_usual_encoding(run, encoding):
    Path("x.csv").write_bytes("BMI,Temp (\N{DEGREE SIGN}C)\n1.5\xa0-2,3\n40,0.5,6\n".encode(encoding))
    assert data(run(copy((2, 3)), "--input", "x.csv")) == VALUES


def test_large_integers_stay_exact(run):
    Path("x.txt").write_text(f"{2**62 + 1} -1")
    assert data(run(copy((2,), DType.INT64), "--input", "x.txt")) == [2**62 + 1, -1]


def test_it_quantizes_and_dequantizes(run):
    Path("x.txt").write_text("0.25 -0.25 1.1 1000")
    arguments = copy((4,), DType.INT8, STEPS), "--input", "x.txt", "--quantize-input"
    assert data(run(*arguments)) == [11, 9, 12, 127]
    assert data(run(*arguments, "--dequantize-output")) == [0.5, -0.5, 1.0, 58.5]


def test_arrays_go_to_inputs_by_order_or_by_name(run):
    five, one = np.full(2, 5.0), np.ones(2, np.int8)
    np.save("five.npy", five)
    np.save("a=b.npy", one)
    np.savez("named.npz", right=one, left=five)
    np.savez("ordered.npz", five, one)
    for files in (["five.npy", "a=b.npy"], ["right=a=b.npy", "five.npy"], ["named.npz"], ["ordered.npz"]):
        assert data(run(subtraction(), "--input", *files)) == [4, 4]
    for files, message in {
        ("five.npy",): "no values for input 'right'",
        ("left=five.npy", "left=five.npy"): "the same input twice",
        ("left=named.npz",): "has 2 arrays",
        ("missing.npy",): "missing.npy: No such file",
    }.items():
        assert message in run(subtraction(), "--input", *files).error


def test_an_array_may_size_a_free_axis_but_is_never_reordered(run):
    values = np.array(VALUES)
    np.save("x.npy", np.asfortranarray(values))
    assert data(run(copy((1, 3), signature=(-1, 3)), "--input", "x.npy")) == VALUES
    assert data(run(copy((1, 2, 3)), "--input", "x.npy")) == [VALUES]
    assert "its shape is [3, 2], not [2, 3]" in run(copy((3, 2)), "--input", "x.npy").error
    assert data(run(copy((3, 2)), "--input", "x.npy", "--input-shape", "2,3")) == VALUES


def test_a_damaged_or_pickled_array_is_refused(run):
    np.save("objects.npy", np.array([{}]))
    np.savez("whole.npz", np.zeros(6))
    Path("cut.npz").write_bytes(Path("whole.npz").read_bytes()[:100])
    Path("empty.npy").touch()
    for name in ("objects.npy", "cut.npz", "empty.npy"):
        assert f"{name} is not a sound NumPy file" in run(copy((6,)), "--input", name).error


@pytest.mark.parametrize(
    ("graph", "flags", "expected"),
    [
        (copy((1, 2, 2, 3), DType.UINT8), [], [255, 51, 0] * 4),
        (copy((1, 2, 2, 3), DType.INT8, STEPS), ["--bgr"], [-128, -77, 127] * 4),
        (copy((1, 1, 1, 3)), [], [1, -0.6, -1]),
        (copy((1, 3, 2, 2)), ["--mean", "5,1,0", "--std", "10"], [25] * 4 + [5] * 4 + [0] * 4),
        (copy((1, 1, 3), DType.INT8, STEPS), ["--std", "51"], [20, 12, 10]),
        (copy((1, 3, 6, 1), DType.UINT8), ["--resize", "pad"], [0] * 6 + [106] * 6 + [0] * 6),
        (copy((1, 2, 2, 1), DType.UINT8), ["--resize", "crop"], [106] * 4),
    ],
)
def test_images_are_resized_and_normalized(run, graph, flags, expected):
    Image.new("RGB", (60, 10), (255, 51, 0)).save("photo.PNG")
    np.testing.assert_allclose(np.ravel(data(run(graph, "--input", "photo.PNG", *flags))), expected, 1e-6)


def test_an_image_is_turned_upright_and_scaled_down_from_16_bits(run):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(np.array([[0x1000, 0xFFFF]], np.uint16)).save("deep.png", exif=exif)
    assert np.ravel(data(run(copy((1, 1, 2, 1), DType.UINT8), "--input", "deep.png"))).tolist() == [255, 16]
    assert "is not one image" in run(copy((2, 3)), "--input", "deep.png").error
    assert "--std no zero" in run(copy((1, 2, 1)), "--input", "deep.png", "--std", "0").error
    Path("cut.png").write_bytes(Path("deep.png").read_bytes()[:30])
    assert "cannot read the image" in run(copy((1, 2, 1)), "--input", "cut.png").error


@pytest.mark.parametrize(("name", "form"), [("a.jfif", "JPEG"), ("a.avif", "AVIF"), ("download", "PNG")])
def test_an_image_is_known_by_its_content(run, name, form):
    Image.new("RGB", (2, 2), (200, 200, 200)).save(name, form)
    pixels = data(run(copy((1, 2, 2, 1), DType.UINT8), "--input", name))
    np.testing.assert_allclose(pixels, 200, atol=3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "expected"), [(0, [0, 255]), (255, [255, 0])], ids=["black", "white"])
def test_ink_shows_on_a_transparent_background(run, mode, ink, expected):
    Image.fromarray(np.array([[[ink] * 3 + [255], [ink] * 3 + [0]]], np.uint8)).convert(mode).save("ink.png")
    assert np.ravel(data(run(copy((1, 1, 2, 1), DType.UINT8), "--input", "ink.png"))).tolist() == expected
    assert np.ravel(data(run(copy((1, 1, 2, 4), DType.UINT8), "--input", "ink.png")))[3::4].tolist() == [
        255,
        0,
    ]


@pytest.mark.parametrize(
    ("stored", "dtype", "expected"),
    [
        ([0.001, 0.5], np.float32, [0.255, 127.5]),
        ([0.5, 240], np.float32, [0.5, 240]),
        ([80, 240], np.int32, [80, 240]),
        ([257, 65535], np.int32, [1, 255]),
        ([-5, 1000], np.float32, [-5, 1000]),
    ],
)
def test_a_deep_tiff_keeps_its_values(run, stored, dtype, expected):
    Image.fromarray(np.array([stored], dtype)).save("deep.tif")
    pixels = data(run(copy((1, 1, 2, 3)), "--input", "deep.tif", "--std", "1"))
    np.testing.assert_allclose(np.ravel(pixels), np.repeat(expected, 3), 1e-6)


def test_an_image_of_unknown_scale_needs_one(run):
    Image.fromarray(np.array([[-5, 1000]], np.float32)).save("deep.tif")
    assert "run from -5 to 1000" in run(copy((1, 1, 2, 3)), "--input", "deep.tif").error


def test_without_pillow_text_is_read_and_an_image_names_the_extra(run, monkeypatch):
    Image.new("L", (1, 1)).save("a.png")
    Path("a.txt").write_text("3")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert data(run(copy((1, 1, 1)), "--input", "a.txt")) == [[[3]]]
    assert "litekiln[images]" in run(copy((1, 1, 1)), "--input", "a.png").error


TONE = [0, 0.5, -1, 0.25]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
def test_audio_reads_the_same_in_any_sample_type(run, subtype):
    soundfile.write("a.WAV", TONE, 16_000, subtype)
    outcome = run(copy((1, 4)), "--input", "a.WAV")
    assert (data(outcome), outcome.err) == ([TONE], "")


@pytest.mark.parametrize(
    ("graph", "flags", "expected"),
    [
        (copy((4,), DType.INT16), [], [0, 16384, -32768, 8192]),
        (copy((4,), DType.UINT8), [], [128, 192, 0, 160]),
        (copy((4,), DType.INT8, Quantization.per_tensor(1 / 64, 3)), [], [3, 35, -61, 19]),
        (copy((4,), DType.INT8, STEPS), ["--full-scale", "4"], [10, 14, 2, 12]),
        (copy((4,), DType.INT32), ["--full-scale", "32768"], [0, 16384, -32768, 8192]),
        (copy((4,)), ["--full-scale", "8"], [0, 4, -8, 2]),
        (copy((1, 1), signature=(-1, -1)), [], [TONE]),
        (copy((1,), signature=(-1,)), [], TONE),
        (copy((2, 4)), [], [TONE, TONE]),
        (copy((3,)), ["--trim-or-pad"], TONE[:3]),
        (copy((1, 10), signature=(-1, 10)), ["--trim-or-pad"], [TONE + [0] * 6]),
    ],
)
def test_audio_takes_the_inputs_type_and_shape(run, graph, flags, expected):
    soundfile.write("a.wav", TONE, 16_000)
    assert data(run(graph, "--input", "a.wav", *flags)) == expected


def test_stereo_keeps_its_channels_or_is_mixed(run):
    channels = np.array([TONE, [0.5] * 4])
    soundfile.write("a.wav", channels.T, 16_000)
    assert data(run(copy((1, 2, 4)), "--input", "a.wav")) == [channels.tolist()]
    assert data(run(copy((4, 2)), "--input", "a.wav")) == channels.T.tolist()
    assert data(run(copy((4,)), "--input", "a.wav")) == channels.mean(axis=0).tolist()


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (copy((1, 16)), "has 4 samples at 44100 Hz, but the input takes 16"),
        (copy((1, 49, 10, 1)), "is not one waveform"),
        (copy((1, 1, 80), signature=(1, -1, 80)), "is not one waveform"),
        (copy((4, 3)), "has 2 channels, but the input takes 3"),
        (copy((4,), DType.INT8, STEPS), "steps of 0.5 are too coarse"),
        (copy((4,), DType.INT32), "give it with --full-scale"),
    ],
)
def test_audio_that_does_not_fit_is_refused_with_the_cause(run, graph, message):
    soundfile.write("a.wav", np.zeros((4, 2)), 44_100)
    assert message in run(graph, "--input", "a.wav").error


def test_a_damaged_recording_is_refused(run):
    Path("a.wav").write_bytes(b"RIFF")
    assert "cannot read the recording a.wav" in run(copy((4,)), "--input", "a.wav").error


def test_outputs_are_saved_inside_their_folder_and_read_back(run, litekiln):
    np.save("x.npy", np.array([[0.5, -1], [4.5, 2]]))
    for form in ("npy", "txt"):
        outcome = run(awkward_network(), "--input", "x.npy", "--output", f"out/{form}", "--format", form)
        (path,) = Path("out", form).iterdir()
        assert outcome.json["outputs"][0]["file"] == str(path)
        assert data(run(copy((2, 2)), "--input", str(path))) == [[0, 1], [-4, -2]]


def test_a_long_output_is_printed_with_its_largest_values(litekiln):
    np.save("x.npy", np.arange(200))
    assert "199: 199, 198: 198" in litekiln("run", copy((200,), DType.UINT8), "--input", "x.npy").out


def test_it_runs_a_signature_an_inner_tensor_and_an_onnx_file(run):
    np.save("x.npy", np.array([-1.5, 2.5, 0, 1]))
    assert data(run(two_signatures(), "--signature", "size", "--input", "c=x.npy")) == [1, 2, 0, 1]
    inner = run(chain("NEG", "FLOOR", shape=(4,)), "--output-name", "neg", "--input", "x.npy")
    assert data(inner) == [1.5, -2.5, 0, -1]
    header = '<ir_version: 8, opset_import: ["" : 18]>'
    onnx.save(onnx.parser.parse_model(f"{header} g (float[N] x) => (float[N] y) {{ y = Relu(x) }}"), "m.onnx")
    assert data(run("m.onnx", "--input-shape", "x=4", "--input", "x.npy")) == [0, 2.5, 0, 1]
