"""Measures a model's start in a process of its own, which has imported nothing but the runtime."""

from __future__ import annotations

import pickle
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ai_edge_litert.interpreter import Interpreter, load_delegate

from litekiln import library_path
from litekiln.analysis.memory import resident_bytes
from litekiln.analysis.subgraphs import Subgraph
from litekiln.graph.errors import ExecutionError

if TYPE_CHECKING:
    from litekiln.graph.tensor import Array

_MARK = b"start:"  # an option such as `debug-data` also prints


class Start(NamedTuple):
    seconds: float  # from loading the delegate until the tensors are allocated
    memory: int  # the resident bytes that the process gained, up to the end of the first inference


def measure_start(
    content: bytes,
    subgraph: int,
    inputs: Mapping[int, Array],
    options: Mapping[str, str] | None,
    threads: int,
) -> Start:
    """`inputs` are by tensor. With `options` of None it is stock TfLite."""
    request = pickle.dumps((content, subgraph, inputs, options, threads))
    child = subprocess.run([sys.executable, "-m", __name__], input=request, capture_output=True, check=False)
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines() or [f"status {child.returncode}"]
        raise ExecutionError(f"cannot start the model in a new process: {lines[-1]}")
    report = next(line for line in child.stdout.splitlines() if line.startswith(_MARK))
    _, seconds, memory = report.split()
    return Start(float(seconds), int(memory))


def _start(
    content: bytes,
    subgraph: int,
    inputs: Mapping[int, Array],
    options: Mapping[str, str] | None,
    threads: int,
) -> Start:
    before = resident_bytes()
    start = time.perf_counter()
    delegates = [] if options is None else [load_delegate(library_path(), options)]
    interpreter = Interpreter(model_content=content, experimental_delegates=delegates, num_threads=threads)
    entry = Subgraph(interpreter, subgraph)
    for index, values in inputs.items():
        entry.resize(index, values.shape)
    entry.allocate()
    seconds = time.perf_counter() - start
    for index, values in inputs.items():
        entry.write(index, values)
    entry.invoke()
    return Start(seconds, max(resident_bytes() - before, 0))


if __name__ == "__main__":
    print(_MARK.decode(), *_start(*pickle.load(sys.stdin.buffer)))
