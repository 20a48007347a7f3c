"""The native entry point of every program: copy in, enqueue a list of launches, wait once, and copy out."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from litekiln.kernels.cache import Cache
from litekiln.kernels.llvm.jit import Library, cached_library
from litekiln.kernels.llvm.values import I32, I64, POINTER, VOID, Type, Value, literal, zero

if TYPE_CHECKING:
    from litekiln.kernels.llvm.function import Function, Module

FORKED = -10_000  # the other negative statuses are OpenCL's error codes
CALLED = (
    "clEnqueueWriteBuffer",
    "clEnqueueReadBuffer",
    "clEnqueueMapBuffer",
    "clEnqueueUnmapMemObject",
    "clEnqueueNDRangeKernel",
    "clFlush",
    "clFinish",
    "getpid",
    "memcpy",
)
MAP_READ_AND_WRITE = 3
_WORD = 8
_NULL = zero(POINTER)
_ALL_ALONE = (literal(I32, 0), _NULL)  # the queue is in order, so no command lists events to wait for


def _words(*names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names]


class State(ctypes.Structure):
    _fields_ = _words(
        *CALLED,
        "process",  # a forked child has none of the driver's threads, and would wait for ever
        "failure",  # once the device has failed, it is not asked again
        "queue",
        "exchange",
        "exchange_bytes",
        "status_offset",
        "upload_bytes",
        "download_offset",
        "host",  # the exchange buffer's mapping if it `is_mapped`, or else pinned memory to copy through
        "is_mapped",
        "copies_in",  # rows of (tensor, offset, bytes)
        "copies_in_count",
        "copies_out",
        "copies_out_count",
        "launches",  # rows of (kernel, work-items, work-group size, whether to flush, where to put its event)
        "launches_count",
    )


class _Writer:
    def __init__(self, function: Function) -> None:
        self._code = function
        self._state, self._tensors, _ = function.parameters

    def write(self) -> None:
        code = self._code
        with code.when(
            code.compare("ne", self._field("process", I32), code.call(self._field("getpid"), I32))
        ):
            code.give(literal(I32, FORKED))
        self._give_unless_zero(self._field("failure", I32))
        self._copy("copies_in")
        code.store(literal(I32, 0), self._field("host"), self._field("status_offset", I64))
        self._upload()
        self._launch()
        self._download()
        self._give_unless_zero(code.load(I32, self._field("host"), self._field("status_offset", I64)))
        self._copy("copies_out")
        code.give(literal(I32, 0))

    def _upload(self) -> None:
        exchange, host = self._field("exchange"), self._field("host")
        with self._when_mapped(True):
            self._call("clEnqueueUnmapMemObject", exchange, host, *_ALL_ALONE, _NULL)
        with self._when_mapped(False):
            span = literal(I64, 0), self._field("upload_bytes", I64)
            self._call("clEnqueueWriteBuffer", exchange, literal(I32, 0), *span, host, *_ALL_ALONE, _NULL)

    def _launch(self) -> None:
        code = self._code
        with self._rows("launches", 5) as row:
            sizes = code.offset(row, _WORD), code.offset(row, 2 * _WORD)
            kernel, event = code.load(POINTER, row), code.load(POINTER, row, 4 * _WORD)
            self._call("clEnqueueNDRangeKernel", kernel, literal(I32, 1), _NULL, *sizes, *_ALL_ALONE, event)
            with code.when(code.compare("ne", code.load(I64, row, 3 * _WORD), 0)):
                self._call("clFlush")

    def _download(self) -> None:
        code, exchange, size = self._code, self._field("exchange"), self._field("exchange_bytes", I64)
        blocking = literal(I32, 1)
        with self._when_mapped(True):
            error, region = code.stack(4), (literal(I64, MAP_READ_AND_WRITE), literal(I64, 0), size)
            arguments = self._field("queue"), exchange, blocking, *region, *_ALL_ALONE, _NULL, error
            host = code.call(self._field("clEnqueueMapBuffer"), POINTER, *arguments)
            self._fail_on(code.load(I32, error))
            code.store(host, self._state, State.host.offset)
        with self._when_mapped(False):
            start = self._field("download_offset", I64)
            span = start, code.binary("sub", size, start), code.offset(self._field("host"), start)
            self._call("clEnqueueReadBuffer", exchange, blocking, *span, *_ALL_ALONE, _NULL)

    def _copy(self, table: str) -> None:
        code = self._code
        with self._rows(table, 3) as row:
            position, offset, size = (code.load(I64, row, column * _WORD) for column in range(3))
            tensor = code.load(POINTER, code.offset(self._tensors, position, _WORD))
            staged = code.offset(self._field("host"), offset)
            ends = (staged, tensor) if table == "copies_in" else (tensor, staged)
            code.call(self._field("memcpy"), VOID, *ends, size)

    def _field(self, name: str, kind: Type = POINTER) -> Value:
        return self._code.load(kind, self._state, getattr(State, name).offset)

    @contextmanager
    def _rows(self, table: str, columns: int) -> Iterator[Value]:
        with self._code.each(0, self._field(f"{table}_count", I64)) as number:
            yield self._code.offset(self._field(table), number, columns * _WORD)

    @contextmanager
    def _when_mapped(self, is_mapped: bool) -> Iterator[None]:
        with self._code.when(self._code.compare("eq", self._field("is_mapped", I64), is_mapped)):
            yield

    def _call(self, name: str, *arguments: Value) -> None:
        self._fail_on(self._code.call(self._field(name), I32, self._field("queue"), *arguments))

    def _fail_on(self, error: Value) -> None:
        code = self._code
        with code.when(code.compare("ne", error, 0)):
            code.call(self._field("clFinish"), I32, self._field("queue"))  # an upload may still be reading
            code.store(error, self._state, State.failure.offset)
            code.give(error)

    def _give_unless_zero(self, status: Value) -> None:
        with self._code.when(self._code.compare("ne", status, 0)):
            self._code.give(status)


def _write_module() -> Module:
    from litekiln.kernels.llvm.function import Function, Module

    module, function = Module(), Function(I32, [POINTER, POINTER, I32])
    _Writer(function).write()
    module.define("replay", function)
    return module


_libraries: list[Library] = []


def replay_address(cache: Cache) -> int:
    if not _libraries:
        _libraries.append(cached_library(cache, "opencl replay", _write_module).keep_forever())
    return _libraries[0].address("replay")
