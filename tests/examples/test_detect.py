import sys

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import Image

from examples import detect
from litekiln.graph.model import Operator, Tensor
from litekiln.graph.options import RAW
from litekiln.graph.tensor import DType, TensorInfo
from litekiln.plugin import observe
from tests.delegate.models import integers, quantized_network, start
from tests.support import model_bytes


def detector():
    """One anchor in the top right quarter. Its classes are background, green and blue."""
    builder, x = start((1, 8, 8, 3))
    scores = builder.add("RESHAPE", [builder.add("MEAN", [x, integers(1, 2)]), integers(1, 1, 3)])
    offsets, anchors = map(
        builder.constant, (np.zeros((1, 1, 4), np.float32), np.float32([[0.25, 0.75, 0.5, 0.5]]))
    )
    shapes = (1, 1, 4), (1, 1), (1, 1), (1,)
    results = tuple(builder.tensor(Tensor("", TensorInfo(shape, DType.FLOAT32))) for shape in shapes)
    options = {"max_detections": 1, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.5} | {
        f"{axis}_scale": 1.0 for axis in "xywh"
    }
    stored = {RAW: flexbuffers.Dumps(options)}
    builder.graph.operators.append(
        Operator("TFLite_Detection_PostProcess", (offsets, scores, anchors), results, stored, is_custom=True)
    )
    return builder.finish(results[::-1])


def test_it_prints_and_draws_what_it_finds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(model_bytes(detector()))
    (tmp_path / "labels").write_bytes("\ufeffgreen\r\nblue\r\n".encode())
    Image.new("RGB", (200, 100), "blue").save("photo.png")
    monkeypatch.setattr(
        sys, "argv", ["detect", "m.tflite", "photo.png", "--labels=labels", "--output=out.png"]
    )
    with observe() as observation:
        detect.main()
    assert observation.claims[0].nodes == [0, 1]
    assert capsys.readouterr().out == "1.00  blue  (100, 0, 200, 50)\n"
    assert Image.open("out.png").getpixel((100, 25)) == (255, 0, 0)


def test_it_refuses_another_kind_of_model():
    with pytest.raises(ValueError, match="no TFLite_Detection_PostProcess"):
        detect.result_tensors(model_bytes(quantized_network()))
