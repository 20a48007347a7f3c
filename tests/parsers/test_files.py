"""Files as users have them: saved by any editor, truncated, damaged, or of the wrong kind."""

import random
import re
from pathlib import Path

import pytest
from google.protobuf import text_format

from litekiln.graph.errors import FileAccessError, InvalidArgumentError, ModelNotFoundError, ParseError
from litekiln.parsers import CaffeParser, OnnxParser, TfParser, load_as_tflite
from tests.parsers.caffe_cases import OLD_NETWORK, OLD_WEIGHTS
from tests.parsers.onnx_cases import CASES
from tests.parsers.support import onnx_model, write_caffe
from tests.parsers.test_tensorflow import classifier

BINARY, TEXT = ["a.onnx", "a.pb", "a.caffemodel", "a.tflite"], ["a.txtpb", "a.pbtxt", "net.prototxt"]


@pytest.fixture
def folder(tmp_path):
    write_caffe(tmp_path, OLD_NETWORK, OLD_WEIGHTS)
    (tmp_path / "a.caffemodel").write_bytes((tmp_path / "net.caffemodel").read_bytes())
    for message, binary, text in (
        (onnx_model(*CASES["slicing"]), "a.onnx", "a.txtpb"),
        (classifier().message, "a.pb", "a.pbtxt"),
    ):
        (tmp_path / binary).write_bytes(message.SerializeToString())
        (tmp_path / text).write_text(text_format.MessageToString(message))
    (tmp_path / "a.tflite").write_bytes(load_as_tflite(tmp_path / "a.pb"))
    return tmp_path


@pytest.mark.parametrize("name", TEXT)
def test_text_reads_alike_however_it_was_saved(folder, name):
    path = folder / name
    clean, expected = b"# caf\xe9\n" + path.read_bytes(), load_as_tflite(path)
    for variant in (
        clean.replace(b"\n", b"\r\n"),
        clean.replace(b"\n", b"\r"),
        b"\xef\xbb\xbf" + clean.rstrip(),
    ):
        path.write_bytes(variant)
        assert load_as_tflite(path) == expected


@pytest.mark.parametrize("name", BINARY + TEXT)
def test_bad_files_are_named(folder, name):
    path = folder / name
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], b"\x89PNG\r\n\x1a\n" + bytes(range(256))):
        path.write_bytes(content)
        with pytest.raises(ParseError, match=f"{name}: "):
            load_as_tflite(path)
    path.unlink()
    with pytest.raises(ModelNotFoundError, match=f"{name}: no such file"):
        load_as_tflite(path)
    path.mkdir()
    with pytest.raises(FileAccessError, match=f"cannot read .*{name}"):
        load_as_tflite(path)


def test_bad_arguments(folder):
    with pytest.raises(InvalidArgumentError, match="whole numbers"):
        load_as_tflite(folder / "a.pb", {"x": (None, 2)})
    with pytest.raises(InvalidArgumentError, match="only with a Caffe"):
        load_as_tflite(folder / "a.pb", weights=folder / "a.caffemodel")


def damaged(content, generator):
    changed = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        place = generator.randrange(len(changed))
        changed[place] = generator.choice([0, 1, 255, changed[place] ^ 1, generator.randrange(256), *b"09-"])
    return changed


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BINARY + TEXT)
def test_a_damaged_file_converts_or_raises_a_parse_error(folder, name, rounds):
    path, generator = folder / name, random.Random(0)
    whole, refused = path.read_bytes(), 0
    for _ in range(rounds):
        path.write_bytes(damaged(whole, generator))
        try:
            assert load_as_tflite(path)[4:8] == b"TFL3"
        except ParseError:
            refused += 1
    assert 0 < refused < rounds


@pytest.mark.parametrize(
    ("heading", "parser"), [("ONNX", OnnxParser), ("TensorFlow", TfParser), ("Caffe", CaffeParser)]
)
def test_the_manual_lists_the_operators(heading, parser):
    manual = (Path(__file__).parents[2] / "docs" / "parsers.md").read_text()
    listed = re.findall(r"\w+", manual.split(f"### {heading}\n\n")[1].split("\n\n")[0])
    assert set(listed) - {"Placeholder", "Input"} == {
        word for name in parser._translators for word in name.removeprefix("com.microsoft.").split(" and ")
    }
