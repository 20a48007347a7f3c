"""Measures a model's start in a process of its own, which has imported nothing but the runtime."""

from __future__ import annotations

import mmap
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate

from litekiln import library_path
from litekiln.graph.errors import ExecutionError

if TYPE_CHECKING:
    from litekiln.graph.tensor import Array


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
    seconds, memory = next(line for line in child.stdout.splitlines() if line.startswith(_MARK)).split()[1:]
    return Start(float(seconds), int(memory))


_MARK = b"start:"  # an option such as `debug-data` also prints


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _start(
    content: bytes,
    subgraph: int,
    inputs: Mapping[int, Array],
    options: Mapping[str, str] | None,
    threads: int,
) -> Start:
    before, start = _resident_bytes(), time.perf_counter()
    delegates = [] if options is None else [load_delegate(library_path(), options)]
    interpreter = Interpreter(model_content=content, experimental_delegates=delegates, num_threads=threads)
    wrapper = interpreter._interpreter
    for index, values in inputs.items():
        wrapper.ResizeInputTensor(index, np.array(values.shape, np.int32), False, subgraph)
    wrapper.AllocateTensors(subgraph)
    seconds = time.perf_counter() - start
    for index, values in inputs.items():
        wrapper.SetTensor(index, values, subgraph)
    wrapper.Invoke(subgraph)
    return Start(seconds, max(_resident_bytes() - before, 0))


if __name__ == "__main__":
    print(_MARK.decode(), *_start(*pickle.load(sys.stdin.buffer)))
