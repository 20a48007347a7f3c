"""Tells whoever is watching how far a compilation has come."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_watcher: ContextVar[Callable[[str], None] | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watch_progress(watcher: Callable[[str], None]) -> Iterator[None]:
    """Inside the block, `watcher` hears of each step that compiling starts on this thread."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report_progress(step: str) -> None:
    """An empty `step` says that the compilation has ended."""
    if watcher := _watcher.get():
        watcher(step)
