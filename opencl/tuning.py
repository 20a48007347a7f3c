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
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Program
from litekiln.opencl.device import Device

if TYPE_CHECKING:
    from litekiln.kernels.ir.primitives import Computation


class Assumption(NamedTuple):
    """How an imagined device differs from the real one. With more cores, the model picks smaller tiles."""

    group_size_factor: float
    core_factor: float

    def applied_to(self, device: Device) -> Device:
        largest_group = max(int(device.group_size * self.group_size_factor), 1)
        cores = max(int(device.cores * self.core_factor), 1)
        return replace(device, largest_group=largest_group, cores=cores)


# Tuning files name these by position, so add new ones only at the end.
ASSUMPTIONS = (
    Assumption(1, 1),
    Assumption(0.5, 1),
    Assumption(1, 4),
    Assumption(1, 0.25),
    Assumption(0.25, 1),
    Assumption(0.5, 4),
    Assumption(0.5, 0.25),
    Assumption(1, 16),
    Assumption(0.25, 4),
)
ASSUMPTIONS_BY_LEVEL = {1: 3, 2: 5, 3: len(ASSUMPTIONS)}
LAUNCH_WEIGHTS_BY_LEVEL = {1: (1.0,), 2: (1.0, 0.25), 3: (1.0, 0.25, 4.0)}
TIMED_RUNS = 5
_GREATEST_LAUNCH_WEIGHT = 1e6  # far beyond any that is useful

_logger = logging.getLogger("litekiln")


@dataclass(frozen=True)
class Tuning:
    """What a search found for one program. The defaults trust the cost model."""

    launch_weight: float = 1.0  # scales what the cost model charges for a launch
    assumptions: Sequence[int] = ()  # for each launch; the first assumption serves any that are left

    def devices(self, device: Device, count: int) -> list[Device]:
        """The device that each of `count` launches is to be scheduled for."""
        numbers = itertools.islice(itertools.chain(self.assumptions, itertools.repeat(0)), count)
        return [ASSUMPTIONS[number].applied_to(device) for number in numbers]

    @staticmethod
    def of(fields: Any) -> Tuning:
        """The tuning in a JSON object, which a user may have edited."""
        weight = float(fields["launch_weight"])
        assumptions = tuple(fields["assumptions"])
        are_known = all(type(number) is int and 0 <= number < len(ASSUMPTIONS) for number in assumptions)
        if not (are_known and 0 <= weight < _GREATEST_LAUNCH_WEIGHT):
            raise ValueError("a result is out of range")
        return Tuning(weight, assumptions)


def tune(computation: Computation, level: int, build: Callable[[Tuning], Program]) -> Tuning:
    """The quickest tuning among those that `level` tries, timed on inputs of zeros."""
    buffers = computation.inputs + computation.outputs
    arrays = [np.zeros(buffer.shape, buffer.dtype.numpy) for buffer in buffers]
    tensors = [array.ctypes.data for array in arrays]

    def launch_seconds(program: Program) -> Array:
        return np.asarray(np.min([program.profile(tensors) for _ in range(TIMED_RUNS)], axis=0))

    def tuned(weight: float) -> Tuning:
        seconds = [launch_seconds(build(Tuning(weight)))]
        launch_count = len(seconds[0])
        for number in range(1, ASSUMPTIONS_BY_LEVEL[level]):
            seconds.append(launch_seconds(build(Tuning(weight, [number] * launch_count))))
        return Tuning(weight, tuple(np.argmin(seconds, axis=0).tolist()))

    def latency(tuning: Tuning) -> float:
        program = build(tuning)
        times = []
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
        """Write a result to the file, keeping those that other processes have added since it was read."""
        self.results = self._read() | self.results | {key: tuning}
        partial = self._path.with_name(f"{self._path.name}.{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps(self.results, default=vars) + "\n")
            partial.replace(self._path)
        except OSError as error:
            _logger.warning("cannot write gpu-tuning-file %s: %s", self._path, error)
