"""Lets a long compilation stop early, at places where stopping leaves nothing half done."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_should_stop: ContextVar[Callable[[], bool] | None] = ContextVar("should_stop", default=None)


class Cancelled(BaseException):
    """The compilation was stopped. It is no failure, so `except Exception` lets it pass."""


@contextlib.contextmanager
def cancel_when(should_stop: Callable[[], bool] | None) -> Iterator[None]:
    """Inside the block, `check_cancelled` raises on this thread once `should_stop` is true."""
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)


def check_cancelled() -> None:
    """Call this between the steps of any long work, since Ctrl-C takes effect nowhere else."""
    should_stop = _should_stop.get()
    if should_stop and should_stop():
        raise Cancelled
