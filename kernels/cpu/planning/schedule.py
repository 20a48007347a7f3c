"""The schedule: a small tree above the kernels that says what runs when, on which threads, in what memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from litekiln.kernels.backend import Workload
from litekiln.kernels.cpu.planning.memory import Memory, Scope
from litekiln.kernels.cpu.planning.methods import Method
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Primitive
from litekiln.kernels.ir.printing import Printer


class Pace(NamedTuple):
    """How a step keeps up with the items of its chain, in rows of its own output.

    Once the chain has done the items below n, the step has done the rows below `rate * n + lead`.
    For the chain to start at item n, the step must start at row `rate * n + lag`.
    """

    rate: int
    lead: int = 0
    lag: int = 0


class Slide(NamedTuple):
    """After a band, move the rows of `buffer` that the next band needs to the top of its memory."""

    buffer: Buffer
    rate: int
    rows: range  # at item n, these plus rate * n


@dataclass(frozen=True, eq=False)
class Run:
    """Compute a step: all of it or, with a `pace`, its rows of the current band."""

    step: Primitive
    method: Method
    workload: Workload
    pace: Pace | None = None
    slides: tuple[Slide, ...] = ()  # of the buffers whose last reader it is


@dataclass(frozen=True, eq=False)
class For:
    """Run the body `count` times in order. The scalar `counter` holds the round's number."""

    counter: Buffer
    count: int
    body: Sequence[Node]


@dataclass(frozen=True, eq=False)
class While:
    """Run the body for as long as the scalar `flag` is not zero. The body sets it for the next round."""

    flag: Buffer
    body: Sequence[Node]


@dataclass(frozen=True, eq=False)
class If:
    """Run the body unless the scalar `flag` is zero."""

    flag: Buffer
    body: Sequence[Node]


@dataclass(frozen=True, eq=False)
class ForImages:
    """Run the body for each of `count` groups of images, in any order."""

    count: int
    body: Sequence[Node]


@dataclass(frozen=True, eq=False)
class ForBands:
    """Run a chain of steps over `count` items, `band` at a time. An item is a few rows of the last step.

    A thread may start at any item, once it has run through the `warm_up` items before that one.
    """

    count: int
    band: int
    warm_up: int
    body: Sequence[Run]


@dataclass(frozen=True, eq=False)
class Allocate:
    """Give these buffers memory. Inside a Parallel, each thread has its own."""

    scope: Scope
    buffers: Sequence[Buffer]
    body: Sequence[Node]


@dataclass(frozen=True, eq=False)
class Parallel:
    """Up to `threads` threads share the items of the body's one node, cut into at most `regions`."""

    threads: int
    regions: int
    body: Sequence[Node]


Node = Run | For | While | If | ForImages | ForBands | Allocate | Parallel


def nodes_in(root: Node) -> Iterator[Node]:
    """The node and all below it, in the order in which they start."""
    yield root
    if not isinstance(root, Run):
        for child in root.body:
            yield from nodes_in(child)


def runs_in(root: Node) -> list[Run]:
    return [node for node in nodes_in(root) if isinstance(node, Run)]


def schedule_text(root: Node, memory: Memory, printer: Printer) -> str:
    return "\n".join(_lines(root, memory, printer))


def _lines(node: Node, memory: Memory, printer: Printer) -> Iterator[str]:
    if isinstance(node, Run):
        yield from _run_lines(node, printer)
        return
    yield _heading(node, printer)
    if isinstance(node, Allocate):
        for buffer in node.buffers:
            yield f"  - {printer.typed(buffer)}, {memory.layout(buffer)}, {memory.byte_count(buffer)} bytes"
    for child in node.body:
        yield from (f"  {line}" for line in _lines(child, memory, printer))


def _heading(node: For | While | If | ForImages | ForBands | Allocate | Parallel, printer: Printer) -> str:
    match node:
        case For():
            return f"For {printer.name(node.counter)} below {node.count}:"
        case While():
            return f"While {printer.name(node.flag)}:"
        case If():
            return f"If {printer.name(node.flag)}:"
        case ForImages():
            return f"For each of {node.count} groups of images:"
        case ForBands():
            return f"For bands of {node.band} among {node.count} items, with a warm-up of {node.warm_up}:"
        case Allocate():
            return f"Allocate for each {node.scope.value}:"
        case Parallel():
            return f"Parallel on up to {node.threads} threads, in up to {node.regions} regions:"


def _run_lines(run: Run, printer: Printer) -> Iterator[str]:
    operands = ", ".join(printer.name(buffer) for buffer in run.step.reads if not buffer.is_constant)
    rows = f", rows below {run.pace.rate}n{run.pace.lead:+}" if run.pace else ""
    yield f"Run {printer.typed(run.step.writes[0])} = {run.method}({operands}){rows}"
    for slide in run.slides:
        yield f"Slide the last {len(slide.rows)} rows of {printer.name(slide.buffer)}"
