"""Loads what the compiler made, and runs it."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from litekiln.graph.errors import ExecutionError
from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Entry, Program, Workload
from litekiln.kernels.cache import Artifact, Cache
from litekiln.kernels.cpu.runtime.abi import MOST_THREADS, SLOT_BYTES, Call, Header, Patch, Step
from litekiln.kernels.llvm.function import Module
from litekiln.kernels.llvm.jit import Library, cached_library

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)

DOUBT_OFFSET = 4


class Base(IntEnum):
    """What an argument's offset counts from."""

    NUMBER = 0
    ARENA = 1
    TABLES = 2
    WEIGHTS = 3
    FLAGS = 4  # the status, and then the doubt
    SCRATCH = 5
    TENSOR = 6  # the offset is a position among the caller's tensors


def _pages(byte_count: int) -> Array:
    """Zeroed memory that costs nothing until it is touched, and is returned to the system when freed."""
    return np.frombuffer(mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE), np.uint8)


class Runtime:
    """The process's one copy of the native runtime, and its thread pool."""

    _instance: Runtime | None = None
    _lock = threading.Lock()

    def __init__(self, cache: Cache) -> None:
        self.function = (
            cached_library(cache, "runtime", _write_runtime).keep_forever().address("litekiln_run_program")
        )
        self.pool = _pages(MOST_THREADS * SLOT_BYTES)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.pool))  # its threads outlive Python
        os.register_at_fork(after_in_child=lambda: self.pool.fill(0))

    @classmethod
    def shared(cls, cache: Cache) -> Runtime:
        if cls._instance is None:
            with cls._lock:
                cls._instance = cls._instance or Runtime(cache)
        return cls._instance


def _write_runtime() -> Module:
    from litekiln.kernels.cpu.runtime.interpreter import write_runtime  # a warm start needs no generator

    return write_runtime()


class CpuProgram(Program):
    def __init__(self, artifact: Artifact, runtime: Runtime) -> None:
        steps, (code, tables, weights) = artifact.metadata["steps"], artifact.blobs
        objects = np.split(code, artifact.metadata["object_ends"][:-1])
        self._artifact, self._library = artifact, Library(*(part.tobytes() for part in objects))
        self.arena, self._flags = _pages(artifact.metadata["arena_bytes"]), np.zeros(2, np.int32)
        self._scratch = _pages(MOST_THREADS * artifact.metadata["scratch_bytes"] + 1)
        self.arena_bytes, self.constant_bytes = self.arena.nbytes, tables.nbytes + weights.nbytes
        self.workloads = [
            Workload(name, tuple(origin), *costs)
            for name, origin, *costs in (step["workload"] for step in steps if "workload" in step)
        ]
        self._bases = [
            0,
            *(array.ctypes.data for array in (self.arena, tables, weights, self._flags, self._scratch)),
            0,
        ]
        self._header = self._lay_out(steps, runtime)
        self.entry = Entry(runtime.function, self._header.ctypes.data)
        self._function = _ENTRY(runtime.function)

    def _lay_out(self, steps: list[dict[str, Any]], runtime: Runtime) -> Array:
        """Write the records of `tables`, with real addresses."""
        tasks = [task for step in steps for task in step.get("tasks", ())]
        arguments = [argument for task in tasks for argument in task[4]]
        self._arguments = np.array([self._bases[base] + offset for base, offset in arguments], np.uint64)
        position, calls, kernels = (
            self._arguments.ctypes.data,
            [],
            {name: self._library.address(name) for name in {task[0] for task in tasks}},
        )
        patches = [
            (position + 8 * number, offset)
            for number, (base, offset) in enumerate(arguments)
            if base == Base.TENSOR
        ]
        for name, begin, end, total, own in tasks:
            calls.append((kernels[name], position, begin, end, total))
            position += 8 * len(own)
        self._calls, self._patches = _records(calls, Call.SIZE), _records(patches, Patch.SIZE)
        position, records = self._calls.ctypes.data, []
        for step in steps:
            if "loop" in step:
                counter, rounds, length = step["loop"]
                records.append((0, 0, 0, 0, self._bases[Base.ARENA] + counter, rounds, length))
            else:
                trigger = 0 if "workload" in step else self._bases[Base.FLAGS] + DOUBT_OFFSET
                records.append((position, len(step["tasks"]), step["parts"], trigger, 0, 0, 0))
                position += Call.SIZE * len(step["tasks"])
        self._steps = _records(records, Step.SIZE)
        header = (
            self._steps.ctypes.data,
            len(steps),
            self._patches.ctypes.data,
            len(patches),
            self._bases[Base.FLAGS],
            runtime.pool.ctypes.data,
            0,
        )
        return _records([header], Header.SIZE)

    def run(self, tensors: Sequence[int], threads: int = 1) -> None:
        addresses = np.array(tensors, np.uint64)
        if status := self._function(self._header.ctypes.data, addresses.ctypes.data, threads):
            raise ExecutionError(self.failure(status))

    def profile(self, tensors: Sequence[int], threads: int = 1) -> list[float]:
        steps = self._artifact.metadata["steps"]
        nanoseconds = np.zeros(len(steps), np.int64)
        self._header[Header.PROFILE // 8] = nanoseconds.ctypes.data
        try:
            self.run(tensors, threads)
        finally:
            self._header[Header.PROFILE // 8] = 0
        return [
            time * 1e-9 for time, step in zip(nanoseconds.tolist(), steps, strict=True) if "workload" in step
        ]

    def failure(self, status: int) -> str:
        return str(self._artifact.metadata["messages"][status - 1])


def _records(rows: Sequence[Sequence[int]], record_bytes: int) -> Array:
    return np.array(rows, np.uint64).reshape(len(rows) * record_bytes // 8)
