"""Keeps threads out of use while they cost more than they save.

A thread that loses its core in the middle of a region holds the whole inference up, and nobody can redo its
work, since it may wake at any time and go on writing. So the pool counts the time that inferences lose in
that way. When that outgrows what a thread saves, its last worker rests for long enough that trying it
again costs little. With one thread fewer, the system can give each a core of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from litekiln.kernels.cpu.runtime.functions import is_set, own_processor_time, read_clock, record, wall_time
from litekiln.kernels.llvm.function import Function, as_value
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I64, POINTER, VOID, Value

_SAVING = 4  # a worker is taken to save one part in this many of the time for which it is in use
_MOST_CREDIT = 8_000_000  # nanoseconds, which is about two of Linux's time slices
_REST_PER_LOSS = 64
_LONGEST_REST = 2_000_000_000
_SHORTEST_STALL = 200_000  # no inference that took less has lost its core


def is_resting(code: Function, pool: Record, worker: Value, now: Value) -> Value:
    return code.compare("slt", now, pool.member("accounts", worker).load("since"))


def write_charge() -> Function:
    """(pool, nanoseconds lost, the time now)"""
    code = Function(VOID, [POINTER, I64, I64])
    pool, lost, now = record(code, "Pool", code.parameters[0]), *code.parameters[1:]
    last = code.binary("sub", pool.load("threads"), 1)
    is_measured = code.binary("and", is_set(code, pool.load("has_fine_clocks")), code.compare("sgt", lost, 0))
    with code.when(code.binary("and", is_measured, is_set(code, last))):
        account = pool.member("accounts", last)
        saved = code.binary("sdiv", code.binary("sub", now, account.load("since")), _SAVING)
        owed = code.maximum(code.binary("sub", account.load("debt"), saved), -_MOST_CREDIT)
        debt = code.binary("add", as_value(owed), lost)
        rest = code.minimum(
            code.binary("mul", as_value(code.maximum(debt, 0)), _REST_PER_LOSS), _LONGEST_REST
        )
        account.store("debt", as_value(code.minimum(debt, 0)))
        account.store("since", code.binary("add", now, as_value(rest)))
        with code.when(code.compare("sgt", debt, 0)):
            pool.store("threads", last)
    return code


def _charge(code: Function, pool: Record, started: Value, ended: Value, processor_time: Value) -> None:
    lost = code.binary("sub", code.binary("sub", ended, started), processor_time)
    code.call("litekiln_charge", VOID, pool.pointer, lost, ended)


@contextmanager
def timing_wait(code: Function, pool: Record, worker: Value) -> Iterator[None]:
    """Charge the part of a wait for which the worker was not running."""
    clock = pool.member("accounts", worker).load("clock")
    started, used = wall_time(code), read_clock(code, clock)
    yield
    with code.when(is_set(code, worker)):
        used = code.binary("sub", read_clock(code, clock), used)
        _charge(code, pool, started, wall_time(code), used)


class CallerStopwatch:
    """Charges the part of an inference for which the caller itself was not running."""

    def __init__(self, code: Function, pool: Record) -> None:
        self._code, self._pool, self._started, self._used = code, pool, code.stack(8), code.stack(8)

    def start(self) -> None:
        self._code.store(own_processor_time(self._code), self._used)
        self._code.store(wall_time(self._code), self._started)

    def stop(self) -> None:
        code = self._code
        started, ended = code.load(I64, self._started), wall_time(code)
        with code.when(code.compare("sgt", code.binary("sub", ended, started), _SHORTEST_STALL)):
            used = code.binary("sub", own_processor_time(code), code.load(I64, self._used))
            _charge(code, self._pool, started, ended, used)
