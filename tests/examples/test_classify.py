import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples.quantization import observe_ranges, quantize
from litekiln.graph import DType, TensorInfo
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.writer import write_model

SCRIPT = Path(__file__).parents[2] / "examples" / "classify.py"


def classify(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_user_s_model_image_and_labels(tmp_path, quantized):
    builder, shape = GraphBuilder(), (1, 8, 6, 3)
    means = builder.add(
        "MEAN", [builder.input("x", TensorInfo(shape, DType.FLOAT32)), np.array([1, 2], np.int32)]
    )
    scores = builder.add("FULLY_CONNECTED", [means, np.eye(3, dtype=np.float32), np.zeros(3, np.float32)])
    graph = builder.finish([builder.add("SOFTMAX", [scores])])
    if quantized:
        graph = quantize(graph, observe_ranges(graph, [[np.full(shape, end, np.float32)] for end in (-1, 1)]))
    model, image, labels = (tmp_path / name for name in ("colours.tflite", "photo.png", "labels.txt"))
    model.write_bytes(write_model(graph))
    Image.new("RGBA", (40, 30), "lime").save(image)
    labels.write_bytes(b"\xef\xbb\xbfred\r\ngreen\r\nblue\r\n")

    lines = classify("--model", model, "--image", image, "--labels", labels).stdout.splitlines()
    ours, stock, label = lines[1].split()
    assert (label, [float(ours), float(stock)]) == ("green", pytest.approx([0.786] * 2, abs=0.01))
    assert "litekiln" in lines[-1]


def test_a_missing_image_is_one_line(tmp_path):
    result = classify("--image", tmp_path / "absent.jpg")
    assert (result.returncode, result.stderr.count("\n"), "absent.jpg" in result.stderr) == (1, 1, True)


@pytest.mark.slow
def test_with_no_arguments_it_recognises_the_sample_photo():
    assert classify().stdout.splitlines()[2].endswith("military uniform")
