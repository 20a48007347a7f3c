"""Where the time of an inference goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from litekiln.analysis.session import DelegateOptions, Session, Subject
from litekiln.analysis.timing import race
from litekiln.diagnostics.profiles import Run, by_compilation
from litekiln.graph.tensor import Array


@dataclass(frozen=True)
class WorkloadTime:
    partition: int
    backend: str
    name: str
    kernel: str
    nodes: tuple[int, ...]
    calls: float  # in an inference; a loop's body has more than one
    seconds: float  # in an inference: the median of a call, times the calls
    giga_multiplies_per_second: float
    gigabytes_per_second: float


@dataclass(frozen=True)
class Profile:
    workloads: tuple[WorkloadTime, ...]
    latency: float  # the median with profiling off, in seconds
    inferences: int
    unclaimed_nodes: int
    runs: tuple[Run, ...]  # those of the last few inferences


_INFERENCES_TRACED = 20


def profile(
    subject: Subject,
    options: DelegateOptions,
    inputs: Sequence[Array],
    threads: int,
    seconds: float,
    progress: Callable[[str], None] = lambda _: None,
) -> Profile:
    """A second interpreter, without timers, takes turns with the profiled one to give the true latency."""
    plain, timed = Session(subject, options, threads), Session(subject, options, threads, is_timed=True)
    logs = [partition.monitor.runs for partition in timed.observation.partitions if partition.monitor]
    timed.infer(inputs)
    calls = [len(log) for log in logs]
    for log in logs:
        log.clear()  # the first inference finds its memory cold
    latency, timing = race([plain, timed], inputs, seconds, progress)
    workloads = (row for log, count in zip(logs, calls, strict=True) for row in _summarize(log, count))
    latest = (
        run
        for log, count in zip(logs, calls, strict=True)
        for run in list(log)[-count * _INFERENCES_TRACED :]
    )
    unclaimed = sum(len(claim.refusals) for claim in timed.observation.claims)
    return Profile(tuple(workloads), latency.median, timing.runs, unclaimed, tuple(latest))


def _summarize(runs: Sequence[Run], calls: int) -> Iterator[WorkloadTime]:
    """`runs` are one partition's, which an inference calls `calls` times, perhaps at several shapes."""
    for compilation, own in by_compilation(runs).items():
        share = calls * len(own) / len(runs)
        medians = np.median([run.workload_seconds for run in own], axis=0).tolist()
        for workload, layer, median in zip(compilation.workloads, compilation.layers, medians, strict=True):
            per_nanosecond = 1e-9 / median if median else 0.0
            yield WorkloadTime(
                compilation.partition,
                compilation.backend,
                layer.name,
                workload.name,
                tuple(sorted(workload.origin)),
                share,
                median * share,
                workload.multiplies * per_nanosecond,
                workload.bytes_moved * per_nanosecond,
            )
