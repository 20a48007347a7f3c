"""What a model costs apart from its inferences: start-up, resizing, memory and idling.

    python -m benchmarks.lifecycle MODEL.tflite [FIGURE...]

Each figure is measured in a process of its own, so litekiln is imported only inside the functions.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate


def load(content: bytes, is_delegated: bool = True, threads: int = 1) -> Any:
    """An interpreter that has given its first result."""
    delegates = []
    if is_delegated:
        import litekiln

        delegates.append(load_delegate(litekiln.library_path()))
    interpreter = Interpreter(model_content=content, experimental_delegates=delegates, num_threads=threads)
    infer(interpreter)
    return interpreter


def infer(interpreter: Any) -> None:
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.zeros(detail["shape"], detail["dtype"]))
    interpreter.invoke()


def chain(length: int) -> bytes:
    """A model of `length` small nodes, which takes any number of rows."""
    from litekiln.graph.builder import GraphBuilder
    from litekiln.graph.tensor import DType, TensorInfo
    from litekiln.graph.writer import write_model

    builder = GraphBuilder()
    generator = np.random.default_rng(0)
    value = builder.input("x", TensorInfo((1, 32), DType.FLOAT32), (-1, 32))
    for _ in range(length // 2):
        value = builder.add("FULLY_CONNECTED", [value, generator.random((32, 32), np.float32), None])
        value = builder.add("TANH", [value])
    return write_model(builder.finish([value]))


def resident_megabytes() -> float:
    from litekiln.analysis.memory import resident_bytes

    gc.collect()
    return resident_bytes() / 1e6


def growth(action: Callable[[int], object], count: int, warm_up: int) -> float:
    for number in range(warm_up):
        action(number)
    before = resident_megabytes()
    for number in range(warm_up, warm_up + count):
        action(number)
    return resident_megabytes() - before


def start(content: bytes) -> str:
    begun = time.perf_counter()
    load(content)
    return f"{time.perf_counter() - begun:.3f} s from import to the first result"


def resize(content: bytes) -> str:
    from litekiln.analysis.timing import take_turns

    def resizer(interpreter: Any) -> Callable[[], None]:
        detail = interpreter.get_input_details()[0]
        batches = itertools.cycle([1, 2])

        def resize_once() -> None:
            interpreter.resize_tensor_input(detail["index"], [next(batches), *detail["shape"][1:]])
            interpreter.allocate_tensors()

        return resize_once

    resizers = [resizer(load(content, is_delegated)) for is_delegated in (True, False)]
    ours, stock = (timing.median * 1e3 for timing in take_turns(resizers, runs=50))
    return f"{ours:.3f} ms to resize to a known batch and allocate; stock takes {stock:.3f} ms"


def loads(content: bytes) -> str:
    return f"{growth(lambda _: load(content), 1000, warm_up=20):+.1f} MB over 1,000 loads"


def invokes(_: bytes) -> str:
    interpreter = load(chain(4))
    megabytes = growth(lambda _: interpreter.invoke(), 10**6, warm_up=10)
    return f"{megabytes:+.1f} MB over 1,000,000 invokes of 4 nodes"


def shapes(_: bytes) -> str:
    interpreter = load(chain(4))

    def use(number: int) -> None:
        interpreter.resize_tensor_input(0, [number + 1, 32])
        infer(interpreter)

    return f"{growth(use, 300, warm_up=20):+.1f} MB over 300 new shapes of 4 nodes"


def copies(content: bytes) -> str:
    def megabytes(is_delegated: bool) -> float:
        kept: list[Any] = []
        return growth(lambda _: kept.append(load(content, is_delegated)), 10, warm_up=2) / 10

    return f"{megabytes(True):.1f} MB for each further interpreter; stock takes {megabytes(False):.1f} MB"


def idle(content: bytes) -> str:
    interpreter = load(content, threads=2)
    time.sleep(0.2)
    begun = time.process_time()
    time.sleep(1)
    taken = time.process_time() - begun
    del interpreter
    return f"{taken * 1e3:.1f} ms of CPU time in an idle second, with two threads"


def nodes(_: bytes) -> str:
    load(chain(2))
    results = []
    for length in (500, 5000):
        content = chain(length)
        before = resident_megabytes()
        begun = time.perf_counter()
        interpreter = load(content)
        seconds = time.perf_counter() - begun
        results.append(f"{length} nodes load in {seconds:.2f} s and {resident_megabytes() - before:.0f} MB")
        del interpreter
    return "; ".join(results)


# They share one cache, which is empty for the first.
FIGURES = {"cold": start, "warm": start} | {
    figure.__name__: figure for figure in (resize, loads, invokes, shapes, copies, idle, nodes)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("figures", nargs="*", default=list(FIGURES), help=", ".join(FIGURES))
    parser.add_argument("--here", action="store_true", help="measure in this process, with the user's cache")
    arguments = parser.parse_args()
    if unknown := set(arguments.figures) - set(FIGURES):
        parser.error(f"unknown figures: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as cache:
        for name in arguments.figures:
            if arguments.here:
                print(f"{name:8}{FIGURES[name](arguments.model.read_bytes())}", flush=True)
            else:
                command = [sys.executable, "-m", "benchmarks.lifecycle", str(arguments.model), name, "--here"]
                subprocess.run(command, env=os.environ | {"LITEKILN_CACHE_DIR": cache}, check=False)


if __name__ == "__main__":
    main()
