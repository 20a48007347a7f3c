"""Find objects in a photo with an SSD or EfficientDet-Lite model, and draw their boxes.

The model must end in TFLite_Detection_PostProcess. That node stays with TfLite; litekiln runs the rest.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate
from PIL import Image, ImageDraw

import litekiln
from litekiln.cli.image_input import read_photo
from litekiln.cli.text_input import decode_text
from litekiln.graph.reader import read_model


class Detection(NamedTuple):
    category: int
    score: float
    box: tuple[int, int, int, int]  # left, top, right and bottom, in pixels


def result_tensors(model: bytes) -> tuple[int, ...]:
    """Boxes, classes, scores and count. Exporters reorder a model's outputs, but not this node's."""
    for operator in read_model(model).subgraphs[0].operators:
        if operator.code == "TFLite_Detection_PostProcess":
            return operator.outputs
    raise ValueError("the model has no TFLite_Detection_PostProcess node")


def detect(model: bytes, photo: Image.Image) -> Iterator[Detection]:
    results, delegate = result_tensors(model), load_delegate(litekiln.library_path())
    interpreter = Interpreter(model_content=model, experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    image = interpreter.get_input_details()[0]
    _, height, width, _ = image["shape"].tolist()
    pixels, dtype = np.asarray(photo.resize((width, height)), np.float32)[None], image["dtype"]
    values = pixels / 127.5 - 1 if dtype == np.float32 else pixels + np.iinfo(dtype).min
    interpreter.set_tensor(image["index"], values.astype(dtype))
    interpreter.invoke()
    boxes, categories, scores, count = (interpreter.get_tensor(index)[0] for index in results)
    for place in range(int(count)):
        top, left, bottom, right = (
            np.rint(boxes[place].clip(0, 1) * (photo.size[::-1] * 2)).astype(int).tolist()
        )
        yield Detection(int(categories[place]), float(scores[place]), (left, top, right, bottom))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a .tflite detector")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--labels", type=Path, help="a file with one label a line, from class 0")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least score (default: 0.5)")
    parser.add_argument("--output", type=Path, help="save the photo with its boxes here")
    arguments = parser.parse_args()
    try:
        labels = decode_text(arguments.labels.read_bytes()).splitlines() if arguments.labels else []
        photo = read_photo(arguments.photo)
        found = [
            each for each in detect(arguments.model.read_bytes(), photo) if each.score >= arguments.threshold
        ]
        pen = ImageDraw.Draw(photo)
        for category, score, box in found:
            label = labels[category] if category < len(labels) else f"class {category}"
            print(f"{score:.2f}  {label}  {box}")
            pen.rectangle(box, outline="red", width=3)
            pen.text((box[0] + 5, box[1] + 5), label, fill="red")
        if not found:
            print(f"nothing scored {arguments.threshold} or more")
        if arguments.output:
            photo.save(arguments.output)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"detect.py: {error}")


if __name__ == "__main__":
    main()
