"""Classify a photo with stock TfLite and with litekiln, and print the labels and both times.

With no arguments, it builds an int8 MobileNetV2 from weights on the Hugging Face hub (14 MB, once).
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate
from huggingface_hub import hf_hub_download
from matplotlib import get_data_path
from mobilenet import IMAGE_SIZE, WEIGHTS_REPOSITORY, build_mobilenet
from PIL import Image, ImageOps
from platformdirs import user_cache_path
from quantization import observe_ranges, quantize
from safetensors.numpy import load_file

import litekiln
from litekiln.cli.image_input import read_photo
from litekiln.cli.text_input import decode_text
from litekiln.graph.tensor import Array
from litekiln.graph.writer import save_model, write_model

SAMPLE_PHOTO = Path(get_data_path()) / "sample_data" / "grace_hopper.jpg"  # in the public domain
LABELS_REPOSITORY = "microsoft/resnet-50"
IMAGENET_CLASSES = 1000
TIMED_RUNS = 50


def as_input(photo: Image.Image, width: int, height: int, dtype: Any) -> Array:
    """The middle of the photo as a batch of one: bytes for an 8-bit model, else floats from -1 to 1."""
    pixels = np.asarray(ImageOps.fit(photo, (width, height)), np.float32)[None]
    centred = {np.uint8: pixels, np.int8: pixels - 128}.get(dtype, pixels / 128 - 1)
    return centred.astype(dtype)


def calibration_samples() -> list[Array]:
    """The sample photo, its halves and its quarters, each also turned on its side."""
    photo = read_photo(SAMPLE_PHOTO)
    across, down = ([(0, size), (0, size // 2), (size // 2, size)] for size in photo.size)
    parts = [photo.crop((left, top, right, bottom)) for left, right in across for top, bottom in down]
    parts += [part.transpose(Image.Transpose.ROTATE_90) for part in parts]
    return [as_input(part, IMAGE_SIZE, IMAGE_SIZE, np.float32) for part in parts]


def quantized_mobilenet() -> bytes:
    graph = build_mobilenet(load_file(hf_hub_download(WEIGHTS_REPOSITORY, "model.safetensors")))
    ranges = observe_ranges(graph, [[sample] for sample in calibration_samples()])
    ranges[graph.inputs[0]][:] = -1, 127 / 128  # so that an input is a pixel's byte less 128
    ranges[graph.operators[-1].inputs[0]] *= 2  # another photo may get far higher scores than the samples
    return write_model(quantize(graph, ranges))


def default_model() -> Path:
    path = user_cache_path("litekiln-examples", ensure_exists=True) / "mobilenet_v2_int8.tflite"
    if not path.exists():
        print(f"Building {path}")
        save_model(quantized_mobilenet(), path)
    return path


def class_names(path: Path | None, count: int) -> list[str]:
    if path:
        names = decode_text(path.read_bytes()).strip().splitlines()
    elif count in (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):
        config = json.loads(Path(hf_hub_download(LABELS_REPOSITORY, "config.json")).read_bytes())
        names = [config["id2label"][str(number)] for number in range(IMAGENET_CLASSES)]
    else:
        names = [f"class {number}" for number in range(count)]
    if count - len(names) not in (0, 1):
        raise ValueError(f"{path} has {len(names)} labels, but the model has {count} classes")
    return ["background"] * (count - len(names)) + names


def classify(interpreter: Interpreter, photo: Image.Image) -> Array:
    """The score of each class."""
    interpreter.allocate_tensors()
    image, result = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    if len(image["shape"]) != 4 or (image["shape"][0], image["shape"][3]) != (1, 3):
        raise ValueError(f"the model takes {image['shape']}, not one image of [1, height, width, 3]")
    _, height, width, _ = image["shape"].tolist()
    interpreter.set_tensor(image["index"], as_input(photo, width, height, image["dtype"]))
    interpreter.invoke()
    scale, zero_point = result["quantization"]
    scores: Array = interpreter.get_tensor(result["index"]).reshape(-1).astype(np.float64)
    return (scores - float(zero_point)) * float(scale or 1)


def milliseconds(interpreter: Interpreter) -> float:
    start = time.perf_counter()
    interpreter.invoke()
    return (time.perf_counter() - start) * 1000


def compare(model: Path, photo: Image.Image, labels: Path | None, threads: int) -> None:
    stock = Interpreter(str(model), num_threads=threads)
    delegate = load_delegate(litekiln.library_path())
    delegated = Interpreter(str(model), num_threads=threads, experimental_delegates=[delegate])

    stock_scores, scores = classify(stock, photo), classify(delegated, photo)
    names = class_names(labels, len(scores))
    print("litekiln   stock  label")
    for best in np.argsort(-scores, kind="stable")[:5]:
        print(f"{scores[best]:8.3f}{stock_scores[best]:8.3f}  {names[best]}")

    # Taking turns puts any other load on the machine on both alike.
    runs = [(milliseconds(stock), milliseconds(delegated)) for _ in range(TIMED_RUNS)]
    before, after = map(statistics.median, zip(*runs, strict=True))
    print(f"\nstock TfLite {before:.2f} ms, litekiln {after:.2f} ms: {before / after:.1f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a .tflite image classifier (default: MobileNetV2)")
    parser.add_argument("--image", type=Path, default=SAMPLE_PHOTO, help="a photo (default: Grace Hopper)")
    parser.add_argument("--labels", type=Path, help="a file with one label a line (default: ImageNet's)")
    parser.add_argument("--threads", type=int, default=1, help="threads for each runtime (default: 1)")
    arguments = parser.parse_args()
    try:
        photo = read_photo(arguments.image)
        compare(arguments.model or default_model(), photo, arguments.labels, arguments.threads)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"classify.py: {error}")


if __name__ == "__main__":
    main()
