"""Runs each `python` or `sh` block of the manual that has the line `<!-- tested -->` above it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from PIL import Image

from litekiln.graph.tensor import DType, Quantization
from tests.delegate.models import integers, start
from tests.support import model_bytes, random_array

ROOT = Path(__file__).parents[2]
MARK = "<!-- tested -->"
PAGES = [
    page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))) if MARK in page.read_text()
]
APP = """
import sys
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1] if sys.argv[1:] else "model.tflite")
interpreter.allocate_tensors()
interpreter.invoke()
"""
ONNX = """<ir_version: 8, opset_import: ["" : 18]>
g (float[1,3,224,224] x) => (float[1,3,224,224] y) { y = Relu(x) }"""


def classifier():
    pixels, scores = Quantization.per_tensor(1 / 128), Quantization.per_tensor(1 / 256, -128)
    builder, x = start((1, 224, 224, 3), (-1, 224, 224, 3), DType.INT8, pixels)
    weights = builder.constant(
        random_array((10, 3, 3, 3), np.int8, 0, (-127, 127)), Quantization.per_tensor(0.002)
    )
    bias = builder.constant(np.zeros(10, np.int32), Quantization.per_tensor(0.002 / 128))
    features = builder.add("CONV_2D", [x, weights, bias], stride_w=8, stride_h=8)
    logits = builder.add("MEAN", [features, integers(1, 2)])
    return builder.finish([builder.add("SOFTMAX", [logits], quantization=scores)])


@pytest.fixture
def folder(tmp_path):
    """The files that snippets may name."""
    (tmp_path / "model.tflite").write_bytes(model_bytes(classifier()))
    (tmp_path / "app.py").write_text(APP)
    onnx.save(onnx.parser.parse_model(ONNX), tmp_path / "model.onnx")
    Image.fromarray(random_array((48, 64, 3), np.uint8)).save(tmp_path / "photo.jpg")
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_marked_snippets_run(page, folder):
    text, python = page.read_text(), shlex.quote(sys.executable)
    snippets = re.findall(rf"^{MARK}\n```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert len(snippets) == text.count(MARK), "a mark must stand right above a python or sh block"
    environment = os.environ | {"LITEKILN_CACHE_DIR": str(folder / "cache")}
    functions = f'python() {{ {python} "$@"; }}; litekiln() {{ python -m litekiln.cli "$@"; }}\n'
    for language, code in snippets:
        script = functions + code.replace("uv run ", "")
        command = [sys.executable, "-c", code] if language == "python" else ["/bin/sh", "-ec", script]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
