"""Times inferences, or any other action."""

from __future__ import annotations

import math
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
    """All in seconds, for one run."""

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
    """Time `invoke` alone. Each session first runs once, untimed."""
    for session in sessions:
        session.infer(inputs)
    with runtime_errors("run the model"):
        return take_turns([session.invoke for session in sessions], seconds=seconds, progress=progress)


def take_turns(
    actions: Sequence[Callable[[], object]],
    *,
    seconds: float = 0.0,
    runs: int = 1,
    progress: Callable[[str], None] = lambda _: None,
) -> list[Timing]:
    """Time each action at least `runs` times, and all together for at least `seconds`.

    They take turns, so that a busy machine, clocks and heat treat all alike.
    """
    stopwatches = [_Stopwatch(action) for action in actions]
    for round_number in range(1, ROUNDS + 1):
        progress(f"timing, round {round_number} of {ROUNDS}")
        runs_so_far = math.ceil(runs * round_number / ROUNDS)
        for stopwatch in stopwatches:
            stopwatch.take_turn(seconds / ROUNDS / len(actions), runs_so_far)
    return [stopwatch.timing() for stopwatch in stopwatches]


class _Stopwatch:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self._times = array("d")
        self._cpu_seconds = 0.0

    def take_turn(self, seconds: float, total_runs: int) -> None:
        # Local names keep attribute look-ups out of what is timed.
        now = time.perf_counter
        action = self._action
        cpu_before = time.process_time()
        deadline = now() + seconds
        while len(self._times) < total_runs or now() < deadline:
            start = now()
            action()
            self._times.append(now() - start)
        self._cpu_seconds += time.process_time() - cpu_before

    def timing(self) -> Timing:
        runs = len(self._times)
        median, percentile_90, percentile_99 = np.percentile(self._times, (50, 90, 99)).tolist()
        return Timing(runs, median, percentile_90, percentile_99, self._cpu_seconds / runs)
