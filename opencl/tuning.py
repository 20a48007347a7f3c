"""Tuning: trying the schedules that the cost model would pick for slightly different devices.

Each trial builds the whole program under one assumption and times every launch, and each launch keeps the
assumption under which it was quickest. So a model takes a few builds, however many layers it has.
"""

from __future__ import annotations

import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from litekiln.graph.errors import InvalidArgumentError
from litekiln.kernels.backend import Program
from litekiln.kernels.cancellation import check_cancelled
from litekiln.opencl.device import Device

if TYPE_CHECKING:
    from litekiln.kernels.ir.primitives import Computation

# (times the work-group size, times the cores). With more cores, the model picks smaller tiles.
ASSUMPTIONS = ((1, 1), (0.5, 1), (1, 4), (1, 0.25), (0.25, 1), (0.5, 4), (0.5, 0.25), (1, 16), (0.25, 4))
ASSUMPTIONS_BY_LEVEL = {1: 3, 2: 5, 3: len(ASSUMPTIONS)}
LAUNCH_WEIGHTS_BY_LEVEL = {1: (1.0,), 2: (1.0, 0.25), 3: (1.0, 0.25, 4.0)}
TIMED_RUNS = 5

_logger = logging.getLogger("litekiln")


@dataclass(frozen=True)
class Tuning:
    launch_weight: float = 1.0
    assumptions: Sequence[int] = ()  # for each launch; the first assumption serves any that are left

    def devices(self, device: Device, count: int) -> list[Device]:
        numbers = itertools.islice(itertools.chain(self.assumptions, itertools.repeat(0)), count)
        return [
            replace(
                device,
                largest_group=max(int(device.group_size * size), 1),
                cores=max(int(device.cores * cores), 1),
            )
            for size, cores in map(ASSUMPTIONS.__getitem__, numbers)
        ]

    @staticmethod
    def of(fields: Any) -> Tuning:
        """From JSON, which a user may have edited."""
        weight, assumptions = float(fields["launch_weight"]), tuple(fields["assumptions"])
        if not (
            0 <= weight < 1e6
            and all(type(item) is int and 0 <= item < len(ASSUMPTIONS) for item in assumptions)
        ):
            raise ValueError("a result is out of range")
        return Tuning(weight, assumptions)


def tune(computation: Computation, level: int, build: Callable[[Tuning], Program]) -> Tuning:
    arrays = [
        np.zeros(buffer.shape, buffer.dtype.numpy) for buffer in computation.inputs + computation.outputs
    ]
    tensors = [array.ctypes.data for array in arrays]

    def tuned(weight: float) -> Tuning:
        check_cancelled()
        first = build(Tuning(weight))
        count, others = len(first.workloads), range(1, ASSUMPTIONS_BY_LEVEL[level])
        programs = itertools.chain([first], (build(Tuning(weight, [number] * count)) for number in others))
        seconds = [np.min([program.profile(tensors) for _ in range(TIMED_RUNS)], 0) for program in programs]
        return Tuning(weight, tuple(np.argmin(seconds, 0).tolist()))

    def latency(tuning: Tuning) -> float:
        program, times = build(tuning), []
        for _ in range(TIMED_RUNS):
            start = time.perf_counter()
            program.run(tensors)
            times.append(time.perf_counter() - start)
        return min(times)

    finalists = list(map(tuned, LAUNCH_WEIGHTS_BY_LEVEL[level]))
    return min(finalists, key=latency) if len(finalists) > 1 else finalists[0]


class TuningFile:
    """JSON that maps a key to its tuning. It can be made on one machine and shipped to others like it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.results = self._read()

    def _read(self) -> dict[str, Tuning]:
        try:
            results = json.loads(self._path.read_text("utf-8-sig").strip() or "{}")
            return {key: Tuning.of(fields) for key, fields in results.items()}
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InvalidArgumentError(
                f"gpu-tuning-file {self._path} is not a tuning file: {error}"
            ) from error

    def add(self, key: str, tuning: Tuning) -> None:
        """What other processes have added since it was read stays."""
        self.results = self._read() | self.results | {key: tuning}
        partial = self._path.with_name(f"{self._path.name}.{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps(self.results, default=vars) + "\n")
            partial.replace(self._path)
        except OSError as error:
            _logger.warning("cannot write gpu-tuning-file %s: %s", self._path, error)
