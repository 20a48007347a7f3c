"""Classify a folder of images with Ray Data, with one interpreter in each actor.

    uv run --with "ray[data]" examples/score_folder.py MODEL.tflite IMAGES OUTPUT

It starts a local cluster, or joins the one that RAY_ADDRESS names; IMAGES and OUTPUT must then be on storage
that every node sees. OUTPUT gets CSV files with each image's path, best class and score.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ai_edge_litert.interpreter import Interpreter, load_delegate

import litekiln


class Classifier:
    """Ray builds one in each actor. Those of one machine share code and weights through the cache."""

    def __init__(self, model: bytes) -> None:
        delegate = load_delegate(litekiln.library_path())
        self.interpreter = Interpreter(model_content=model, experimental_delegates=[delegate])
        self.interpreter.allocate_tensors()
        self.input = self.interpreter.get_input_details()[0]
        self.output = self.interpreter.get_output_details()[0]

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        pixels, dtype = row["image"][None], self.input["dtype"]
        # Image models take pixels over the whole range of an 8-bit type, or as floats from -1 to 1.
        values = pixels / 127.5 - 1 if dtype == np.float32 else pixels.astype(int) + np.iinfo(dtype).min
        self.interpreter.set_tensor(self.input["index"], values.astype(dtype))
        self.interpreter.invoke()
        scores = self.interpreter.get_tensor(self.output["index"]).ravel()
        scale, zero_point = self.output["quantization"]
        score = (float(scores.max()) - zero_point) * (scale or 1)
        return {"path": row["path"], "class": int(scores.argmax()), "score": score}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="an image classifier in a .tflite file")
    parser.add_argument("images", help="a folder of images")
    parser.add_argument("output", help="a folder for the results")
    arguments = parser.parse_args()
    model = arguments.model.read_bytes()
    _, height, width, _ = Interpreter(model_content=model).get_input_details()[0]["shape"].tolist()

    ray.init(include_dashboard=False)
    actors = max(int(ray.cluster_resources()["CPU"]) - 1, 1)  # one processor is left for reading and writing
    images = ray.data.read_images(arguments.images, size=(height, width), mode="RGB", include_paths=True)
    pool = ray.data.ActorPoolStrategy(min_size=1, max_size=actors)
    images.map(Classifier, fn_constructor_args=[model], compute=pool, num_cpus=1).write_csv(arguments.output)


if __name__ == "__main__":
    main()
