"""Loads a program image into this process, and runs it."""

from __future__ import annotations

import os
import platform
import time
import weakref
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from litekiln.graph.errors import ExecutionError
from litekiln.graph.tensor import Array
from litekiln.kernels import host
from litekiln.kernels.backend import Entry, Program
from litekiln.kernels.blobs import SLACK_BYTES
from litekiln.kernels.cache import Cache
from litekiln.kernels.cpu.runtime.abi_h import ffi
from litekiln.kernels.cpu.runtime.image import ProgramImage
from litekiln.kernels.llvm.function import Module
from litekiln.kernels.llvm.jit import Library, cached_library
from litekiln.kernels.status import StatusTable

_LEAST_THREAD_LIMIT = 8


class Runtime:
    """The process's one copy of the native runtime, and its thread pool."""

    _instances: ClassVar[list[Runtime]] = []  # two threads may race to make it; the first to finish wins

    def __init__(self, cache: Cache) -> None:
        self.library = cached_library(cache, "runtime", _write_runtime)
        self.function = self.library.address("litekiln_run_program")
        self._memory = np.frombuffer(host.zeroed_pages(ffi.sizeof("Pool")), np.uint8)
        self.pool = ffi.cast("Pool *", self._memory.ctypes.data)
        self.most_threads = min(max(os.cpu_count() or 1, _LEAST_THREAD_LIMIT), len(self.pool.slots))
        self._reset()
        host.keep_forever(self)  # its threads outlive Python
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers, as a forked child does."""
        self._memory.fill(0)
        self.pool.most_threads = self.most_threads
        self.pool.has_fine_clocks = time.thread_time_ns() != time.thread_time_ns()

    @classmethod
    def shared(cls, cache: Cache) -> Runtime:
        if not cls._instances:
            cls._instances.append(Runtime(cache))
        return cls._instances[0]


def _write_runtime() -> Module:
    from litekiln.kernels.cpu.runtime.interpreter import write_runtime  # a warm start needs no generator

    return write_runtime(platform.machine())


_resize_functions: list[int] = []


def resize_function(cache: Cache) -> int:
    """The address of the native `resize`, which serves every general program."""
    if not _resize_functions:
        library = cached_library(cache, "resize", _write_resize).keep_forever()
        _resize_functions.append(library.address("litekiln_resize"))
    return _resize_functions[0]


def _write_resize() -> Module:
    from litekiln.kernels.cpu.runtime.resize import write_resize  # a warm start needs no generator

    return write_resize()


def _release_arena(sizing: host.CData, records: Array) -> None:
    """`records` is the memory that `sizing` lies in, which must last until now."""
    if sizing.arena:
        host.unmap(host.address_of(sizing.arena), sizing.capacity)


class CpuProgram(Program):
    def __init__(self, image: ProgramImage, runtime: Runtime, resize: int = 0) -> None:
        """`resize` is what `resize_function` gives, if the image has free sizes."""
        self._constants, self._library = image.constants, Library(*image.objects)
        self._statuses, self.workloads = StatusTable(image.messages), image.workloads
        self._records = image.records.copy()
        self._header = ffi.cast("Program *", self._records.ctypes.data)
        self._fixed_arena = np.zeros(0, np.uint8)
        self.arena_bytes = image.shared_bytes + image.thread_bytes  # each further thread touches its own part
        if not resize:
            threads = runtime.most_threads if self._header.most_threads > 1 else 1
            room = image.shared_bytes + threads * image.thread_bytes + SLACK_BYTES
            self._fixed_arena = np.frombuffer(host.zeroed_pages(room), np.uint8)
        self.constant_bytes = sum(blob.nbytes for blob in image.constants)
        self._relocate(image)
        self._header.pool = runtime.pool
        self.entry: Entry = Entry(runtime.function, self._records.ctypes.data, resize)
        if sizing := self._header.sizing:
            sizing.threads = runtime.most_threads
            weakref.finalize(self, _release_arena, sizing, self._records).atexit = False

    @property
    def arena(self) -> Array:
        """That of a general program moves as it grows."""
        sizing = self._header.sizing
        return (
            np.frombuffer(ffi.buffer(sizing.arena, sizing.capacity), np.uint8)
            if sizing
            else self._fixed_arena
        )

    def _relocate(self, image: ProgramImage) -> None:
        data = [array.ctypes.data for array in (self._records, self._fixed_arena, *image.constants)]
        addresses = np.array([*data, *map(self._library.address, image.kernels)], np.int64)
        positions, symbols = image.relocations.T
        self._records[positions] += addresses[symbols]

    def run(self, tensors: Sequence[int], threads: int = 1) -> None:
        if status := self.entry.call(tensors, threads):
            raise ExecutionError(self.failure(status))

    def profile(self, tensors: Sequence[int], threads: int = 1) -> list[float]:
        nanoseconds = ffi.new("int64_t[]", len(self.workloads))
        self._header.profile = nanoseconds
        try:
            self.run(tensors, threads)
        finally:
            self._header.profile = ffi.NULL
        return [count * 1e-9 for count in nanoseconds]

    def failure(self, status: int) -> str:
        return self._statuses.message_of(status)
