"""Prints reports. A name from a model stays text: it is never markup, and never a control sequence."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from litekiln.diagnostics.layers import printable
from litekiln.kernels.progress import watch_progress

_WIDTH_OF_A_FILE = 10_000  # so that a row stays one line, for grep
_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_DRAWINGS = 0.1


def print_line(text: str = "") -> None:
    print(printable(text))


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=dataclasses.asdict))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with ">" is of a column that is aligned right."""
    columns = (
        Column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
        for header in headers
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else str(cell))) for cell in row))
    console = Console() if Console().is_terminal else Console(width=_WIDTH_OF_A_FILE)
    with console.capture() as capture:
        console.print(table)
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n")


@contextlib.contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that shows the current step on a terminal. It has no thread to upset timings."""
    console = Console(stderr=True)
    columns = TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as display:
        task = display.add_task(printable(first))
        line = _ProgressLine(lambda text: display.update(task, description=printable(text), refresh=True))
        line.show_step(first)
        with watch_progress(line.show_compiling):
            yield line.show_step


class _ProgressLine:
    """A command's step, and after it how far the compiler is, once the step has taken a second."""

    def __init__(self, draw: Callable[[str], None]) -> None:
        self._draw = draw
        self._step = ""
        self._next_drawing = 0.0
        self._shows_compiling = False

    def show_step(self, step: str) -> None:
        self._step, self._shows_compiling = step, False
        self._next_drawing = time.monotonic() + _QUIET_SECONDS
        self._draw(step)

    def show_compiling(self, detail: str) -> None:
        if not detail and self._shows_compiling:
            self._shows_compiling = False
            self._draw(self._step)
        elif detail and time.monotonic() >= self._next_drawing:
            self._shows_compiling = True
            self._next_drawing = time.monotonic() + _SECONDS_BETWEEN_DRAWINGS
            self._draw(f"{self._step}: {detail}")


def size_text(byte_count: float) -> str:
    return f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} kB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
