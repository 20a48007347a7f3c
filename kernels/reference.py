"""CpuRef: runs the primitives in NumPy, as they were lowered."""

from __future__ import annotations

import time
from collections.abc import Sequence

from litekiln.kernels.backend import Backend, Program, array_at
from litekiln.kernels.ir.costs import describe
from litekiln.kernels.ir.evaluate import read, run_primitives
from litekiln.kernels.ir.primitives import Computation


class ReferenceProgram(Program):
    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self.workloads = [describe(primitive) for primitive in computation.primitives]
        kept = {*computation.inputs, *computation.outputs, *(value for _, value in computation.updates)}
        self._last_reader = {
            buffer: primitive
            for primitive in computation.primitives
            for buffer in primitive.reads
            if buffer not in kept
        }

    def run(self, tensors: Sequence[int], threads: int = 1) -> None:
        self.profile(tensors, threads)

    def profile(self, tensors: Sequence[int], threads: int = 1) -> list[float]:
        computation = self._computation
        seconds = []
        addresses = dict(zip(computation.inputs, tensors, strict=False))
        memory = {buffer: array_at(address, buffer) for buffer, address in addresses.items()}
        memory |= {
            buffer: array.copy() for buffer, array in memory.items() if buffer not in computation.tables
        }
        for primitive in computation.primitives:
            start = time.perf_counter()
            run_primitives([primitive], memory)
            seconds.append(time.perf_counter() - start)
            for buffer in primitive.reads:
                if self._last_reader.get(buffer) is primitive:
                    memory.pop(buffer, None)
        for buffer, address in zip(computation.outputs, tensors[len(computation.inputs) :], strict=True):
            array_at(address, buffer)[...] = read(buffer, memory)
        for target, value in computation.updates:
            array_at(addresses[target], target)[...] = read(value, memory)
        return seconds


class ReferenceBackend(Backend):
    name = "CpuRef"

    def compile(
        self, computation: Computation, key: str | None = None, tuning_key: str | None = None
    ) -> Program:
        return ReferenceProgram(computation)
