"""Write the zoo's models into a folder, as NAME_f32.tflite and NAME_int8.tflite."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.zoo import MODELS, in_int8
from litekiln.graph.writer import write_model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), help="the models to write")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        graph = MODELS[name]()
        for suffix, version in (("f32", graph), ("int8", in_int8(graph))):
            path = arguments.folder / f"{name}_{suffix}.tflite"
            path.write_bytes(write_model(version))
            print(f"{path}: {len(version.operators)} operators")


if __name__ == "__main__":
    main()
