"""GpuAcc's launches and traffic, and its speed beside LiteRT's GPU accelerator.

    python -m benchmarks.gpu plan MODEL...      needs no device
    python -m benchmarks.gpu compare MODEL...   needs a GPU, its OpenCL driver, and Vulkan for LiteRT

A compared inference writes the inputs, runs and reads the outputs. Both sides keep floats in float32, and
take turns within one process.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.gpu_options import GpuOptions
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.interpreter import Interpreter, load_delegate
from ai_edge_litert.options import Options

import litekiln
from litekiln.analysis.session import Subject
from litekiln.analysis.timing import take_turns
from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import ABSENT, Graph
from litekiln.graph.reader import read_model
from litekiln.graph.tensor import Array
from litekiln.kernels.ir.primitives import Computation
from litekiln.lowering.graph_lowering import Lowering
from litekiln.opencl.compiler import Compiler
from litekiln.opencl.device import ARCHITECTURES, DOTS, Device
from litekiln.plugin import observe

Infer = Callable[[Sequence[Array]], list[Array]]

PLANNED_DEVICES = {
    "large": Device(
        ARCHITECTURES["nvidia"],
        cores=132,
        largest_group=1024,
        local_bytes=32_768,
        has_fast_local_memory=True,
        dot=DOTS[0],
    ),
    "small": Device(
        ARCHITECTURES["arm"],
        cores=4,
        largest_group=256,
        local_bytes=32_768,
        shares_host_memory=True,
        dot=DOTS[1],
    ),
}


def claimable_part(graph: Graph) -> Computation:
    """All the nodes that can be lowered, as one computation."""
    lowering, wanted = Lowering(graph), list(graph.outputs)
    computed: set[int] = set()
    for index, operator in enumerate(graph.operators):
        try:
            lowering.add(index)
            computed.update(operator.outputs)
        except UnsupportedError:
            wanted += [tensor for tensor in operator.inputs if tensor != ABSENT]
    return lowering.computation([tensor for tensor in wanted if tensor in computed])


def plan(path: Path) -> Iterator[str]:
    graph = read_model(path.read_bytes()).subgraphs[0]
    computation = claimable_part(graph)
    yield str(len(graph.operators))
    for device in PLANNED_DEVICES.values():
        blueprint = Compiler(computation, device).blueprint()
        traffic = sum(blueprint.launches[number].workload.bytes_moved for number in blueprint.order)
        yield from (str(len(blueprint.order)), f"{traffic / 1e6:.2f}")
    exchange = blueprint.exchange
    yield f"{sum(copy.byte_count for copy in exchange.copies_in + exchange.copies_out) / 1e3:.1f}"


def interpreted(interpreter: Any) -> Infer:
    interpreter.allocate_tensors()
    inputs = [detail["index"] for detail in interpreter.get_input_details()]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def infer(feed: Sequence[Array]) -> list[Array]:
        for index, array in zip(inputs, feed, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return infer


def with_litert(path: Path, like: Sequence[Array]) -> tuple[Infer, bool]:
    """The model under LiteRT's GPU accelerator, and whether that took all of it. The rest is on the CPU."""
    accelerators = HardwareAccelerator.GPU | HardwareAccelerator.CPU
    options = Options(accelerators, gpu_options=GpuOptions(enforce_f32=True))
    model: Any = CompiledModel.from_file(str(path), options=options)
    rows = model.get_delegation_metrics()["accelerators"]
    if not any(row["delegated_node_count"] for row in rows if row["hardware_type"] & HardwareAccelerator.GPU):
        raise RuntimeError("its GPU accelerator took no node")
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)

    def infer(feed: Sequence[Array]) -> list[Array]:
        for buffer, array in zip(inputs, feed, strict=True):
            buffer.write(array)
        model.run_by_index(0, inputs, outputs)
        return [buffer.read(array.size, array.dtype) for buffer, array in zip(outputs, like, strict=True)]

    return infer, bool(model.is_non_cpu_fully_accelerated())


def median_milliseconds(sides: Sequence[Infer], feed: Sequence[Array], runs: int) -> list[float]:
    timings = take_turns([partial(infer, feed) for infer in sides], runs=runs)
    return [timing.median * 1e3 for timing in timings]


def largest_difference(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference in any output, as a share of that output's range."""
    pairs = zip(actual, (array.ravel().astype(float) for array in expected), strict=True)
    return max(float(np.abs(got.ravel() - wanted).max() / (np.ptp(wanted) or 1)) for got, wanted in pairs)


def compare(path: Path, options: dict[str, str], runs: int) -> Iterator[str]:
    delegate = load_delegate(litekiln.library_path(), {"backends": "GpuAcc"} | options)
    with observe() as seen:
        interpreter = Interpreter(str(path), experimental_delegates=[delegate])
        ours = interpreted(interpreter)
    feed = Subject(path.read_bytes()).random_inputs()
    expected = ours(feed)
    if {partition.variant and partition.variant.backend for partition in seen.partitions} != {"GpuAcc"}:
        raise SystemExit(f"{path} did not run on GpuAcc")
    try:
        theirs, is_whole = with_litert(path, expected)
        difference = largest_difference(theirs(feed), expected)
    except RuntimeError as error:
        print(f"LiteRT cannot run {path} on the GPU: {error}", file=sys.stderr)
        yield from (f"{median_milliseconds([ours], feed, runs)[0]:.3f}", "did not start", "", "")
        return
    our_time, their_time = median_milliseconds([ours, theirs], feed, runs)
    remark = "" if is_whole else " (partly on the CPU)"
    yield from (f"{our_time:.3f}", f"{their_time:.3f}{remark}")
    yield from (f"{their_time / our_time:.2f}", f"{difference:.1e}")


def print_table(headings: Sequence[str], paths: Sequence[Path], row: Callable[[Path], Iterator[str]]) -> None:
    print(f"| Model | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for path in paths:
        print(f"| {path.stem} | {' | '.join(row(path))} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["plan", "compare"])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=200, help="timed inferences on each side")
    parser.add_argument("--gpu-device", default="0")
    parser.add_argument("--gpu-tuning-level", default="0")
    given = parser.parse_args(arguments)
    if given.runs < 1:
        parser.error("--runs must be at least 1")
    if given.action == "plan":
        figures = [f"{figure}, {name} GPU" for name in PLANNED_DEVICES for figure in ("Launches", "MB")]
        print_table(["Nodes", *figures, "kB in and out"], given.models, plan)
        return
    from litekiln.opencl.driver import open_driver

    print(f"GpuAcc runs on {open_driver(given.gpu_device).identity}\n")
    options = {"gpu-device": given.gpu_device, "gpu-tuning-level": given.gpu_tuning_level}
    headings = ["GpuAcc, ms", "LiteRT, ms", "Speed-up", "Difference"]
    print_table(headings, given.models, lambda path: compare(path, options, given.runs))


if __name__ == "__main__":
    main()
