"""What a model with one image input costs at other sizes than its own, and beside a busy core.

python -m benchmarks.sizes scale MODEL.tflite 32,224,224,3    a pixel's cost, and the working memory
python -m benchmarks.sizes unseen MODEL.tflite 160 320 16     new sides from 160 to 320, multiples of 16
python -m benchmarks.sizes busy MODEL.tflite...               two threads, with one core taken
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter, load_delegate

import litekiln
from litekiln.analysis.memory import peak_resident_bytes, reset_peak
from litekiln.analysis.noise import noise
from litekiln.analysis.timing import take_turns
from litekiln.graph.tensor import DType, Shape

_UNSEEN_SIZES = 100
_SPECIALISED_SIZES = 6


def load(model: Path, is_delegated: bool = True, shape: Shape | None = None, threads: int = 1) -> Any:
    """An interpreter that has run once, at `shape` or else at the file's own."""
    delegates = [load_delegate(litekiln.library_path())] if is_delegated else []
    interpreter = Interpreter(str(model), experimental_delegates=delegates, num_threads=threads)
    if shape:
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        dtype = DType(detail["dtype"].__name__)
        interpreter.set_tensor(detail["index"], noise(dtype, tuple(detail["shape"])))
    interpreter.invoke()
    return interpreter


def run_at(interpreter: Any, shape: Shape) -> float:
    """The seconds that a resize and an inference take, filling the input aside."""
    index, start = interpreter.get_input_details()[0]["index"], time.perf_counter()
    interpreter.resize_tensor_input(index, shape)
    interpreter.allocate_tensors()
    resizing = time.perf_counter() - start
    interpreter.tensor(index)().fill(1)
    start = time.perf_counter()
    interpreter.invoke()
    return resizing + time.perf_counter() - start


def added_megabytes(model: Path, is_delegated: bool, shape: Shape) -> float:
    """How far this shape raises the peak, once a run at the file's own has paid the fixed costs."""
    interpreters = [load(model, is_delegated)]
    reset_peak()
    before = peak_resident_bytes()
    interpreters.append(load(model, is_delegated, shape))
    return (peak_resident_bytes() - before) / 1e6


def scale(arguments: argparse.Namespace) -> None:
    model, shape = arguments.model, tuple(map(int, arguments.shape.split(",")))
    own, large, stock = load(model), load(model, shape=shape), load(model, False, shape)
    growth = large.get_tensor(_input(large)).size / own.get_tensor(_input(own)).size
    timings = take_turns([own.invoke, large.invoke, stock.invoke], seconds=arguments.seconds, runs=10)
    own_time, large_time, stock_time = (timing.median for timing in timings)
    memory = []
    for is_delegated in (True, False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            memory.append(fresh.submit(added_megabytes, model, is_delegated, shape).result())
    print(
        f"{model.stem} at {shape}: a pixel costs {large_time / growth / own_time:.2f}x, "
        f"{stock_time / large_time:.2f}x as fast as stock, in {memory[0]:.0f} MB against {memory[1]:.0f}"
    )


def _input(interpreter: Any) -> int:
    return int(interpreter.get_input_details()[0]["index"])


def unseen(arguments: argparse.Namespace) -> None:
    ours, stock = load(arguments.model), load(arguments.model, False)
    batch, _, _, channels = ours.get_input_details()[0]["shape"].tolist()
    sides = range(arguments.least, arguments.greatest + 1, arguments.step)
    shapes = [(batch, height, width, channels) for height, width in itertools.product(sides, sides)]
    random.Random(0).shuffle(shapes)
    second, *others = shapes[: _UNSEEN_SIZES + 1]
    run_at(ours, second)  # this one compiles the general program
    totals = [
        sum(times) for times in zip(*((run_at(ours, at), run_at(stock, at)) for at in others), strict=True)
    ]
    ratios = []
    for shape in others[:_SPECIALISED_SIZES]:
        run_at(ours, shape)
        specialised = load(arguments.model, shape=shape)
        general, fixed = take_turns(
            [ours.invoke, specialised.invoke], seconds=arguments.seconds / _SPECIALISED_SIZES
        )
        ratios.append(general.median / fixed.median)
    ours_total, stock_total = totals
    print(
        f"{arguments.model.stem}: {stock_total / ours_total:.2f}x as fast as stock "
        f"over {len(others)} new sizes; "
        f"the general program takes {statistics.mean(ratios):.2f}x the specialised one's time, "
        f"and at worst {max(ratios):.2f}x"
    )


def _spin(processor: int) -> None:
    os.sched_setaffinity(0, [processor])
    while True:
        pass


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    """Keeps this process to two cores, and another busy on the second."""
    processors = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, processors)
    spinner = multiprocessing.get_context("spawn").Process(target=_spin, args=processors[1:])
    spinner.start()
    try:
        yield
    finally:
        spinner.kill()


def busy(arguments: argparse.Namespace) -> None:
    with busy_core():
        for model in arguments.models:
            interpreters = [load(model, threads=threads) for threads in (1, 2)]
            one, two = (_mean_seconds(interpreter, arguments.seconds / 2) for interpreter in interpreters)
            print(f"{model.stem}: two threads take {two / one:.2f}x the time of one")


def _mean_seconds(interpreter: Any, seconds: float) -> float:
    """The mean, since a median would hide the stalls."""
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        interpreter.invoke()
        runs += 1
    return elapsed / runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement")
    commands = parser.add_subparsers(required=True)
    for measure, names in ((scale, ["model", "shape"]), (unseen, ["model", "least", "greatest", "step"])):
        command = commands.add_parser(measure.__name__)
        command.set_defaults(measure=measure)
        for name in names:
            command.add_argument(name, type={"model": Path, "shape": str}.get(name, int))
    command = commands.add_parser("busy")
    command.set_defaults(measure=busy)
    command.add_argument("models", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
