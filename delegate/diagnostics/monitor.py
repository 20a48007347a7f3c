"""Watches one partition for the diagnostic options. A file that cannot be written fails no inference."""

from __future__ import annotations

import contextlib
import itertools
import logging
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from litekiln.diagnostics.dot import dot_graph
from litekiln.diagnostics.layers import Diagram, node_name
from litekiln.diagnostics.profiles import Compilation, Run, json_profile, trace
from litekiln.diagnostics.tensors import debug_line, dump_text
from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Program, array_at
from litekiln.lowering.graph_lowering import Lowering
from litekiln.options import Options
from litekiln.partitioning.claim import Claim

RUNS_KEPT = 10_000  # the latest, so that a service that is profiled for days does not fill the memory
DEFAULT_TIMELINE = Path("litekiln_timeline.json")

_logger = logging.getLogger("litekiln")
_network_ids = itertools.count()  # one for each partition of the process, so that no two share a dump's name


class Monitor:
    """`number` counts the delegate's partitions, and `nodes` are this one's."""

    def __init__(
        self, options: Options, claim: Claim, nodes: Sequence[int], number: int, is_timed: bool = False
    ) -> None:
        self.options, self.graph, self.runs = options, claim.graph, deque[Run](maxlen=RUNS_KEPT)
        self.nodes = [node for node in nodes if not claim.is_static(node)]
        self._number, self._network_id, self._guids = number, next(_network_ids), itertools.count()
        self._is_timed = is_timed or options.watches_inferences
        self._latest: Compilation | None = None
        self._requests = itertools.count()
        self._has_warned = False

    def inner_tensors(self, lowering: Lowering, outputs: Sequence[int]) -> list[int]:
        """What the program must write besides `outputs`, for `debug-data` to print."""
        written = (tensor for node in self.nodes for tensor in self.graph.operators[node].outputs)
        inner = (tensor for tensor in written if tensor not in outputs) if self.options.debug_data else ()
        return [tensor for tensor in inner if lowering.buffer(tensor).size]

    def watch(
        self,
        backend: str,
        program: Program,
        lowering: Lowering,
        outputs: Sequence[int],
        times: Sequence[float],
    ) -> Program:
        """The program to run in this one's place. `times` are when lowering and compiling began."""
        seconds = times[1] - times[0], time.perf_counter() - times[1]
        diagram = Diagram(self.graph, lowering.shapes, self._guids)
        diagram.add_inputs(lowering.inputs, backend)
        layers = diagram.add_program(self.nodes, program.workloads, backend)
        diagram.add_outputs(outputs, backend)
        self._latest = Compilation(self._number, backend, program.workloads, layers, *seconds)
        asked = self.options.serialize_to_dot
        for path in filter(None, (asked and self._own_file(asked), self._dump_file("networkgraph.dot"))):
            self._write(path, dot_graph(diagram.layers))
        return _WatchedProgram(self, program, self._latest, lowering, outputs) if self._is_timed else program

    def next_request(self) -> int:
        return next(self._requests)

    def dump(self, prefix: str, arrays: Sequence[Array]) -> None:
        for position, values in enumerate(arrays):
            if path := self._dump_file(f"{prefix}{position}.dump"):
                self._write(path, dump_text(values))
                with self._writing(path):
                    np.save(path.with_suffix(".npy"), values)

    def print(self, text: str) -> None:
        with self._writing("the standard output"):
            sys.stdout.write(text)
            sys.stdout.flush()

    def finish(self) -> None:
        """Write what covers all the runs. The interpreter's memory may be gone by now."""
        options, runs = self.options, list(self.runs)
        if self._latest and (options.enable_internal_profiling or options.dump_dir):
            profile = json_profile(self._latest, runs, options.internal_profiling_detail)
            if options.enable_internal_profiling:
                self.print(profile)
            if path := self._dump_file("profiling.json"):
                self._write(path, profile)
        if runs and options.timeline_profiling:
            dumped = None if options.outgoing_capture_file else self._dump_file("timeline.json")
            self._write(
                dumped or self._own_file(options.outgoing_capture_file or DEFAULT_TIMELINE), trace(runs)
            )

    def _own_file(self, path: Path) -> Path:
        """graph.dot for the first partition, and then graph.1.dot and so on."""
        return path.parent / f"{path.stem}.{self._number}{path.suffix}" if self._number else path

    def _dump_file(self, name: str) -> Path | None:
        return self.options.dump_dir and self.options.dump_dir / f"{self._network_id}_{name}"

    def _write(self, path: Path, text: str) -> None:
        with self._writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")

    @contextlib.contextmanager
    def _writing(self, destination: Path | str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # a closed stream raises ValueError
            level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
            _logger.log(level, "cannot write to %s: %s", destination, error)


class _WatchedProgram(Program):
    """It has no native entry, so every inference comes through `run`."""

    def __init__(
        self,
        monitor: Monitor,
        program: Program,
        compilation: Compilation,
        lowering: Lowering,
        outputs: Sequence[int],
    ) -> None:
        self._monitor, self._program, self._compilation = monitor, program, compilation
        self.workloads = program.workloads
        self.arena_bytes, self.constant_bytes = program.arena_bytes, program.constant_bytes
        self._inputs = list(lowering.inputs.values())
        self._first_output = len(lowering.arguments)
        self._outputs = {tensor: lowering.buffer(tensor) for tensor in outputs}
        inner = {tensor: lowering.buffer(tensor) for tensor in monitor.inner_tensors(lowering, outputs)}
        self._inner = {tensor: np.zeros(buffer.shape, buffer.dtype.numpy) for tensor, buffer in inner.items()}

    def run(self, tensors: Sequence[int], threads: int = 1) -> None:
        self.profile(tensors, threads)

    def profile(self, tensors: Sequence[int], threads: int = 1) -> list[float]:
        monitor, request = self._monitor, self._monitor.next_request()
        if monitor.options.dump_dir:
            monitor.dump(f"{request}_Input", list(map(array_at, tensors, self._inputs)))
        addresses = [*tensors, *(array.ctypes.data for array in self._inner.values())]
        start = time.perf_counter()
        seconds = self._program.profile(addresses, threads)
        monitor.runs.append(Run(self._compilation, start, time.perf_counter() - start, np.array(seconds)))
        if monitor.options.dump_dir or monitor.options.debug_data:
            outputs = list(map(array_at, tensors[self._first_output :], self._outputs.values()))
            monitor.dump(f"{request}_Output", outputs)
            if monitor.options.debug_data:
                self._print(self._inner | dict(zip(self._outputs, outputs, strict=True)))
        return seconds

    def failure(self, status: int) -> str:
        return self._program.failure(status)

    def _print(self, values: dict[int, Array]) -> None:
        graph = self._monitor.graph
        for node in self._monitor.nodes:
            for slot, tensor in enumerate(graph.operators[node].outputs):
                if tensor in values:
                    self._monitor.print(debug_line(node, node_name(graph, node), slot, values[tensor]) + "\n")
