"""Writes the code of the native replay, which `replay.py` describes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I32, I64, POINTER, VOID, Value, literal, zero
from litekiln.opencl.replay import MAP_READ_AND_WRITE, constants
from litekiln.opencl.replay_h import ffi

# Each inference starts its count this much further on, so a count left by an earlier one never passes for
# its own. Any large odd number would do; this is 2^32 over the golden ratio.
_TICKET_STRIDE = 0x9E3779B9

_NULL = zero(POINTER)
_BLOCKING = literal(I32, 1)
_NOT_BLOCKING = literal(I32, 0)
_NO_WAIT_LIST = (literal(I32, 0), _NULL)  # the queue runs its commands in order
_NO_EVENT = _NULL


def emit_replay() -> Module:
    """A module with `int32 replay(State *, void **tensors, int32 threads)`."""
    code = Function(I32, (POINTER, POINTER, I32))
    _Replay(code).emit()
    module = Module()
    module.define("replay", code)
    return module


class _Replay:
    def __init__(self, code: Function) -> None:
        self._code = code
        state, self._tensors, self._threads = code.parameters
        self._state = Record(code, ffi.typeof("State"), state)

    def emit(self) -> None:
        self._leave_if_unusable()
        self._copy_in()
        self._start_report()
        self._upload()
        self._launch()
        self._download()
        self._read_report()
        self._copy_out()
        self._code.ret(literal(I32, 0))

    def _leave_if_unusable(self) -> None:
        code, state = self._code, self._state
        with code.when(code.compare("ne", state.load("process"), code.call("getpid", I32))):
            code.ret(literal(I32, constants.FORKED))
        with self._when_set("has_overflowed"):
            self._hand_over()
        with self._when_set("failure"):
            code.ret(state.load("failure"))

    def _hand_over(self) -> None:
        """Return whatever the program with float32 activations does with the same tensors."""
        wider = self._state.load("wider")
        self._code.ret(self._code.call("replay", I32, wider, self._tensors, self._threads))

    # The caller's tensors

    def _copy_in(self) -> None:
        with self._each("copies_in", "copy_in_count") as copy:
            self._code.call("memcpy", VOID, self._staged(copy), self._tensor(copy), copy.load("byte_count"))

    def _copy_out(self) -> None:
        with self._each("copies_out", "copy_out_count") as copy:
            self._code.call("memcpy", VOID, self._tensor(copy), self._staged(copy), copy.load("byte_count"))

    def _tensor(self, copy: Record) -> Value:
        slot = self._code.offset(self._tensors, copy.load("tensor"), ffi.sizeof("void *"))
        return self._code.load(POINTER, slot)

    def _staged(self, copy: Record) -> Value:
        return self._in_host_memory(copy.load("offset"))

    def _in_host_memory(self, offset: Value) -> Value:
        return self._code.offset(self._state.load("host"), offset)

    # The report

    def _report(self) -> Record:
        address = self._in_host_memory(self._state.load("report_offset"))
        return Record(self._code, ffi.typeof("Report"), address)

    def _start_report(self) -> None:
        ticket = self._code.binary("add", self._state.load("ticket"), _TICKET_STRIDE)
        self._state.store("ticket", ticket)
        report = self._report()
        report.store("status", 0)
        report.store("finished_groups", ticket)

    def _read_report(self) -> None:
        """Return, unless every work-group has finished and every check has passed."""
        code, state = self._code, self._state
        report = self._report()
        finished = code.binary("sub", report.load("finished_groups"), state.load("ticket"))
        with code.when(code.compare("ne", finished, state.load("group_count"))):
            self._fail(constants.UNFINISHED)
        status = report.load("status")
        with code.when(code.compare("ne", status, 0)):
            with code.when(code.compare("eq", status, state.load("overflow_status"))):
                state.store("has_overflowed", 1)
                self._hand_over()
            code.ret(status)

    # OpenCL's commands

    def _upload(self) -> None:
        exchange = self._state.load("exchange")
        host = self._state.load("host")
        with self._when_set("is_mapped"):
            self._command("clEnqueueUnmapMemObject", exchange, host, *_NO_WAIT_LIST, _NO_EVENT)
        with self._when_clear("is_mapped"):
            region = literal(I64, 0), self._state.load("upload_bytes")
            self._command(
                "clEnqueueWriteBuffer", exchange, _NOT_BLOCKING, *region, host, *_NO_WAIT_LIST, _NO_EVENT
            )

    def _launch(self) -> None:
        code = self._code
        with self._each("launches", "launch_count") as launch:
            dimensions, global_offset = literal(I32, 1), _NULL
            grid = dimensions, global_offset, launch.address("item_count"), launch.address("group_size")
            self._command(
                "clEnqueueNDRangeKernel", launch.load("kernel"), *grid, *_NO_WAIT_LIST, launch.load("event")
            )
            with code.when(code.compare("ne", launch.load("is_flushed"), 0)):
                self._command("clFlush")

    def _download(self) -> None:
        with self._when_set("is_mapped"):
            self._map_exchange()
        with self._when_clear("is_mapped"):
            self._read_exchange()

    def _map_exchange(self) -> None:
        code, state = self._code, self._state
        error = code.stack(ffi.sizeof("int32_t"))
        code.store(literal(I32, constants.CL_MAP_FAILURE), error)
        region = literal(I64, 0), state.load("exchange_bytes")
        arguments = state.load("exchange"), _BLOCKING, literal(I64, MAP_READ_AND_WRITE), *region
        function = self._function("clEnqueueMapBuffer")
        host = code.call(function, POINTER, state.load("queue"), *arguments, *_NO_WAIT_LIST, _NO_EVENT, error)
        self._fail_on_error(code.load(I32, error))
        with code.when(code.compare("eq", host, _NULL)):
            self._fail_with_error(literal(I32, constants.CL_MAP_FAILURE))
        state.store("host", host)

    def _read_exchange(self) -> None:
        state = self._state
        start = state.load("download_offset")
        byte_count = self._code.binary("sub", state.load("exchange_bytes"), start)
        arguments = state.load("exchange"), _BLOCKING, start, byte_count, self._in_host_memory(start)
        self._command("clEnqueueReadBuffer", *arguments, *_NO_WAIT_LIST, _NO_EVENT)

    def _function(self, name: str) -> Value:
        return self._state.member("opencl").load(name)

    def _command(self, name: str, *arguments: Value) -> None:
        """Call an OpenCL function that takes the queue first and returns an error code."""
        error = self._code.call(self._function(name), I32, self._state.load("queue"), *arguments)
        self._fail_on_error(error)

    # Failures

    def _fail_on_error(self, error: Value) -> None:
        with self._code.when(self._code.compare("ne", error, 0)):
            self._fail_with_error(error)

    def _fail_with_error(self, error: Value) -> None:
        self._state.store("driver_error", error)
        self._fail(constants.DRIVER_ERROR)

    def _fail(self, status: int) -> None:
        code, state = self._code, self._state
        code.call(self._function("clFinish"), I32, state.load("queue"))  # an upload may still be reading
        state.store("failure", status)
        code.ret(literal(I32, status))

    # Control flow

    @contextmanager
    def _each(self, array_field: str, count_field: str) -> Iterator[Record]:
        with self._code.each(0, self._state.load(count_field)) as position:
            yield self._state.follow(array_field).element(position)

    def _when_set(self, field: str) -> AbstractContextManager[None]:
        return self._code.when(self._code.compare("ne", self._state.load(field), 0))

    def _when_clear(self, field: str) -> AbstractContextManager[None]:
        return self._code.when(self._code.compare("eq", self._state.load(field), 0))
