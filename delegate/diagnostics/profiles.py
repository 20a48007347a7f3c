"""Timed runs, as Arm NN's JSON profile and as a trace for Perfetto."""

from __future__ import annotations

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from litekiln.diagnostics.layers import Layer, shape_text
from litekiln.graph.tensor import Array, DType, TensorInfo
from litekiln.kernels.backend import Workload

DETAILS_AND_TIMINGS, DETAILS_ONLY = 1, 2  # any other detail gives timings only
_MICROSECONDS = 1e6
_TYPE_NAMES = {
    DType.BOOL: "Boolean",
    DType.UINT8: "QAsymmU8",
    DType.INT8: "QAsymmS8",
    DType.INT16: "QSymmS16",
    DType.INT32: "Signed32",
    DType.INT64: "Signed64",
}


@dataclass(frozen=True, eq=False)
class Compilation:
    """A partition, as it was compiled for one set of shapes."""

    partition: int
    backend: str
    workloads: Sequence[Workload]
    layers: Sequence[Layer]  # of the workloads
    lowering_seconds: float
    loading_seconds: float  # compiling, or reading the cache


class Run(NamedTuple):
    compilation: Compilation
    start: float  # on the clock of `time.perf_counter`
    seconds: float
    workload_seconds: Array


def by_compilation(runs: Iterable[Run]) -> dict[Compilation, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.compilation].append(run)
    return dict(groups)


class _Event(NamedTuple):
    name: str
    seconds: Sequence[float]
    children: Sequence[_Event] = ()
    guid: int | None = None


def json_profile(latest: Compilation, runs: Sequence[Run], detail: int) -> str:
    """There is an `Execute` event for each set of shapes that ran."""
    groups = by_compilation(runs)
    compilations = list(groups) or [latest]
    root: dict[str, Any] = {}
    if detail in (DETAILS_AND_TIMINGS, DETAILS_ONLY):
        root["Graph"] = [_details(layer) for compilation in compilations for layer in compilation.layers]
    if detail != DETAILS_ONLY:
        executions = [_execution(*group) for group in groups.items()]
        events = [
            _Event("optimize_measurements", [each.lowering_seconds for each in compilations]),
            _Event("loaded_network_measurements", [each.loading_seconds for each in compilations]),
            _Event("inference_measurements", [run.seconds for run in runs], executions),
        ]
        root |= _numbered(events, itertools.count(1))
    return json.dumps({"ArmNN": root}, indent=2) + "\n"


def _execution(compilation: Compilation, runs: Sequence[Run]) -> _Event:
    workloads = [
        _Event(f"{layer.name}_Execute", [run.workload_seconds[place] for run in runs], guid=layer.guid)
        for place, layer in enumerate(compilation.layers)
    ]
    return _Event("Execute", [run.seconds for run in runs], workloads)


def _numbered(events: Sequence[_Event], numbers: Iterator[int]) -> dict[str, Any]:
    """Keys end in a number that counts events depth first."""
    members = {}
    for event in events:
        number = next(numbers)
        raw = [round(float(seconds) * _MICROSECONDS, 6) for seconds in event.seconds]
        members[f"{event.name}_#{number}"] = {
            **({} if event.guid is None else {"GUID": str(event.guid)}),
            "type": "Event",
            f"Wall clock time_#{number}": {"type": "Measurement", "raw": raw, "unit": "us"},
            **_numbered(event.children, numbers),
        }
    return members


def _details(layer: Layer) -> dict[str, Any]:
    inputs = [edge.info for edge in layer.inputs if edge.info]
    return {
        "Name": layer.name,
        "GUID": str(layer.guid),
        **{f"Input {slot}": _tensor_details(info) for slot, info in enumerate(inputs)},
        **{f"Output {slot}": _tensor_details(info) for slot, info in enumerate(layer.outputs)},
        "BackendID": layer.backend,
        **layer.parameters,
    }


def _tensor_details(info: TensorInfo) -> dict[str, str]:
    name = _TYPE_NAMES.get(info.dtype, info.dtype.value.capitalize())
    return {"Shape": shape_text(info.shape), "DataType": name, "Num Dims": str(info.rank)}


def trace(runs: Iterable[Run]) -> str:
    """Chrome's trace events. Workloads have a length but no start, so they lie end to end in their run."""
    events = []
    for run in runs:
        compilation = run.compilation
        events.append(_slice(f"partition {compilation.partition}", compilation, run.start, run.seconds, {}))
        starts = itertools.accumulate(run.workload_seconds.tolist(), initial=run.start)
        for layer, start, seconds in zip(compilation.layers, starts, run.workload_seconds, strict=False):
            events.append(_slice(layer.name, compilation, start, seconds, dict(layer.parameters)))
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def _slice(
    name: str, compilation: Compilation, start: float, seconds: float, facts: dict[str, str]
) -> dict[str, Any]:
    # Whole nanoseconds, so that neighbours meet exactly and a viewer sees no overlap.
    begin, end = round(start * 1e9), round((start + seconds) * 1e9)
    times = {"ph": "X", "ts": begin / 1e3, "dur": (end - begin) / 1e3}
    place = {"pid": os.getpid(), "tid": compilation.partition + 1}
    return {"name": name, "cat": compilation.backend, **times, **place, "args": facts}
