"""A stand-in for timing on Arm: instructions executed per inference under qemu, beside XNNPACK's.

It runs on x86-64, with the AArch64 Python of .ci/aarch64. An instruction is not a cycle.
"""

from __future__ import annotations

import argparse
import hashlib
import pickle
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.emulator import CACHE, CORES, Core, count_instructions
from litekiln.graph.errors import ExecutionError
from litekiln.graph.integers import ceil_divide
from litekiln.graph.reader import read_model
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.compiler import compile_computation, schedule
from litekiln.kernels.cpu.planning.schedule import For, ForBands, ForImages, Node, Run, runs_in
from litekiln.kernels.cpu.targets.catalogue import TARGETS
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Computation
from litekiln.kernels.reference import ReferenceBackend
from litekiln.lowering.graph_lowering import lower_graph

_FLOAT_TOLERANCE = 1e-3  # of an output's largest value


def count_stock(model: Path, core: Core) -> Counter[str]:
    key = f"{version('ai-edge-litert')} {core} {hashlib.sha256(model.read_bytes()).hexdigest()}"
    path = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pickle"
    if not path.exists():
        counts = _total(count_instructions(core, "stock", str(model)))
        path.write_bytes(pickle.dumps(counts))
    return Counter(pickle.loads(path.read_bytes()))


def count_litekiln(computation: Computation, core: Core) -> list[tuple[Any, Counter[str]]]:
    """Each workload and its count. The outputs must be those of CpuRef."""
    image, tensors = compile_computation(computation, TARGETS[core.target]), _tensors(computation)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((image, tensors)))
        counts = count_instructions(core, "litekiln", file.name, str(CACHE))
        results = pickle.loads(Path(file.name).read_bytes())
    ReferenceBackend().compile(computation).run([tensor.ctypes.data for tensor in tensors])
    if not all(map(_agree, results, tensors)):
        raise ExecutionError(f"the outputs on {core.target} are wrong")
    root = schedule(computation, TARGETS[core.target]).root
    totals: dict[Run, Counter[str]] = {run: Counter() for run in runs_in(root)}
    # Profiling reads the clock before and after each step.
    for run, count in zip(_steps_run(root), counts[1::2], strict=True):
        totals[run] += count
    return [(astuple(run.workload), own) for run, own in totals.items()]


def _tensors(computation: Computation) -> list[Array]:
    def draw(buffer: Buffer) -> Array:
        unit = np.random.default_rng(0).random(buffer.shape)
        scale = 1 if buffer.dtype.is_float else 100  # small enough for an index
        return np.array(unit * scale, buffer.dtype.numpy)

    return [*map(draw, computation.inputs), *map(draw, computation.outputs)]


def _agree(got: Array, want: Array) -> bool:
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.allclose(got, want, rtol=0, atol=_FLOAT_TOLERANCE * np.abs(want).max(initial=0))


def _steps_run(node: Node) -> list[Run]:
    """In the order in which one thread runs them."""
    if isinstance(node, Run):
        return [node]
    rounds = node.count if isinstance(node, For | ForImages) else 1
    if isinstance(node, ForBands):
        rounds = ceil_divide(node.warm_up, node.band) + ceil_divide(node.count, node.band)
    return [run for child in node.body for run in _steps_run(child)] * rounds


def _total(counts: Sequence[Counter[str]]) -> Counter[str]:
    return sum(counts, Counter())


def _mix(counts: Counter[str], length: int = 8) -> str:
    return ", ".join(f"{name} {count / counts.total():.0%}" for name, count in counts.most_common(length))


def _breakdown(title: str, workloads: Sequence[tuple[Any, Counter[str]]], stock: Counter[str]) -> str:
    lines = [
        f"\n### {title}\n",
        f"XNNPACK: {_mix(stock, 12)}\n",
        f"litekiln: {_mix(_total([counts for _, counts in workloads]), 12)}\n",
        "| Workload | Nodes | Thousands | Multiplies per instruction | Mix |",
        "|---|---|--:|--:|---|",
    ]
    for (name, origin, multiplies, _), counts in workloads:
        figures = f"{counts.total() / 1e3:.0f} | {multiplies / counts.total():.2f}"
        lines.append(f"| {name} | {' '.join(map(str, origin))} | {figures} | {_mix(counts)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neon_instructions", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="one that litekiln takes whole")
    parser.add_argument("--core", action="append", choices=CORES, help="it may be repeated (default: all)")
    parser.add_argument("--workloads", action="store_true", help="also break litekiln's count down")
    arguments = parser.parse_args()
    print("Millions of instructions per inference under qemu: a stand-in, not a timing.\n")
    print("| Model | Core | XNNPACK | litekiln | Ratio |\n|---|---|--:|--:|--:|")
    breakdowns = []
    for model in arguments.models:
        computation = lower_graph(read_model(model.read_bytes()).subgraphs[0])
        for core in map(CORES.__getitem__, arguments.core or CORES):
            stock, workloads = count_stock(model, core), count_litekiln(computation, core)
            ours = sum(counts.total() for _, counts in workloads)
            figures = f"{stock.total() / 1e6:.2f} | {ours / 1e6:.2f} | {ours / stock.total():.2f}"
            print(f"| {model.stem} | {core.name} | {figures} |", flush=True)
            breakdowns.append(_breakdown(f"{model.stem}, {core.name}", workloads, stock))
    if arguments.workloads:
        print("\n".join(breakdowns))


if __name__ == "__main__":
    main()
