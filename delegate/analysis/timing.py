"""Times inferences."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litekiln.analysis.session import Session, runtime_errors
from litekiln.graph.tensor import Array

ROUNDS = 10


@dataclass(frozen=True)
class Timing:
    """All in seconds, for one inference."""

    runs: int
    median: float
    percentile_90: float
    percentile_99: float
    cpu: float  # the mean, over all the process's threads


def race(
    sessions: Sequence[Session],
    inputs: Sequence[Array],
    seconds: float,
    progress: Callable[[str], None] = lambda _: None,
) -> list[Timing]:
    """They take turns, so that a busy machine slows all alike. Each first runs once, untimed."""
    times, cpu = [array("d") for _ in sessions], [0.0] * len(sessions)
    for session in sessions:
        session.infer(inputs)
    for turn in range(ROUNDS):
        progress(f"timing, round {turn + 1} of {ROUNDS}")
        for place, session in enumerate(sessions):
            with runtime_errors("run the model"):
                cpu[place] += _take_turn(session, seconds / ROUNDS / len(sessions), times[place])
    return list(map(_summarize, times, cpu))


def _summarize(times: Sequence[float], cpu: float) -> Timing:
    median, high, highest = np.percentile(times, (50, 90, 99)).tolist()
    return Timing(len(times), median, high, highest, cpu / len(times))


def _take_turn(session: Session, seconds: float, times: array[float]) -> float:
    """Adds to `times`, and gives the processor time that it took."""
    start_cpu, now, invoke = time.process_time(), time.perf_counter, session.invoke
    deadline = now() + seconds
    while (start := now()) < deadline or not times:
        invoke()
        times.append(now() - start)
    return time.process_time() - start_cpu
