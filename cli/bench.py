"""litekiln bench: stock TfLite and litekiln, interleaved in one run."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from litekiln.analysis.comparison import Comparison
from litekiln.analysis.session import Session, Subject, stock_options
from litekiln.analysis.timing import Timing, race
from litekiln.cli.flags import add_delegate_options, add_json, add_seconds, delegate_options, thread_count
from litekiln.cli.inputs import add_inputs, read_inputs
from litekiln.cli.models import add_model, read_subject
from litekiln.cli.startup import measure_start
from litekiln.cli.terminal import counted, print_json, print_line, print_table, progress, size_text
from litekiln.graph.tensor import Array
from litekiln.options import parse_options

STOCK = "stock"


@dataclass(frozen=True)
class Row:
    """Times are in seconds."""

    runner: str
    threads: int
    timing: Timing
    speedup: float  # over stock TfLite on as many threads
    claimed: int
    outputs: str | None = None  # "equal", "close" or "differ"
    cold_load: float | None = None
    warm_load: float | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Result:
    model: str
    nodes: int
    peer: str  # what the outputs were compared with
    rows: list[Row]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if an output differs from the reference kernels'."
    parser.add_argument(
        "--threads",
        type=lambda text: list(map(thread_count, text.split(","))),
        default=[1],
        metavar="1,2,4",
        help="the thread counts to time (default: 1)",
    )
    parser.add_argument(
        "--side-by-side",
        type=lambda text: [name.strip() for name in text.split(",")],
        metavar="CpuAcc,CpuAcc:avx2,GpuAcc",
        help="time each of these back ends alone, with a CPU target or a GPU device after a colon",
    )
    parser.add_argument("--skip-load", action="store_true", help="do not measure loading and memory")
    add_seconds(parser)
    add_json(parser)
    add_model(parser, "+")
    add_inputs(parser)
    add_delegate_options(parser)


def run(arguments: argparse.Namespace) -> int:
    runners = _runners(arguments)
    # Reading them all first reports a bad file at once, not after the others have been timed.
    models = [(path, *read_inputs(read_subject(path, arguments), arguments)) for path in arguments.model]
    results: list[Result] = []
    for path, subject, inputs in models:
        with progress(str(path)) as show:
            results.append(_Bench(path, subject, inputs, show).measure(runners, arguments))
        if not arguments.json:
            _print_result(results[-1], is_first=len(results) == 1)
    if arguments.json:
        print_json({"models": results})
    has_differences = any(row.outputs == "differ" for result in results for row in result.rows)
    return 1 if has_differences else 0


def _runners(arguments: argparse.Namespace) -> dict[str, dict[str, str]]:
    """The delegate's options for each row."""
    options = delegate_options(arguments)
    runners = {}
    for name in arguments.side_by_side or ():
        backend, _, choice = name.partition(":")
        runners[name] = options | {"backends": backend}
        if choice:
            key = "gpu-device" if backend.lower() == "gpuacc" else "cpu-target"
            runners[name][key] = choice
        parse_options(runners[name])
    return runners or {"litekiln": options}


class _Bench:
    def __init__(
        self, path: Path, subject: Subject, inputs: Sequence[Array], show: Callable[[str], None]
    ) -> None:
        self._path = path
        self._subject = subject
        self._inputs = inputs
        self._progress = show

    def _show(self, step: str) -> None:
        self._progress(f"{self._path}: {step}")

    def measure(self, runners: dict[str, dict[str, str]], arguments: argparse.Namespace) -> Result:
        subject, inputs = self._subject, self._inputs
        checks = {}
        for name in runners:
            self._show(f"checking {name}")
            checks[name] = Comparison(subject, runners[name], inputs, max(arguments.threads))
        everyone: dict[str, dict[str, str] | None] = {STOCK: stock_options(subject), **runners}
        if (stock := everyone[STOCK]) and arguments.operator_files:  # for the process that measures loading
            stock["operator-files"] = arguments.operator_files
        rows = []
        for threads in arguments.threads:
            sessions = [Session(subject, options, threads) for options in everyone.values()]
            timings = race(sessions, inputs, arguments.seconds, self._show)
            for (name, options), timing in zip(everyone.items(), timings, strict=True):
                row = Row(name, threads, timing, timings[0].median / timing.median, claimed=0)
                if name in checks:
                    row = replace(row, claimed=checks[name].claimed, outputs=_verdict(checks[name]))
                is_loaded = not arguments.skip_load and threads == arguments.threads[0]
                rows.append(self._with_start(row, options) if is_loaded else row)
        nodes = sum(len(graph.operators) for graph in subject.model.subgraphs)
        return Result(str(self._path), nodes, next(iter(checks.values())).peer, rows)

    def _with_start(self, row: Row, options: dict[str, str] | None) -> Row:
        """The first process finds an empty cache, and the second what the first left."""
        self._show(f"loading {row.runner} in a new process")
        subject = self._subject
        feeds = dict(zip(subject.graph.inputs, self._inputs, strict=True))
        with tempfile.TemporaryDirectory() as cache:
            own = None if options is None else options | {"cache-dir": cache}
            cold, warm = (
                measure_start(subject.content, subject.entry.subgraph, feeds, own, row.threads)
                for _ in range(2)
            )
        return replace(row, cold_load=cold.seconds, warm_load=warm.seconds, memory_bytes=warm.memory)


def _verdict(comparison: Comparison) -> str:
    if not comparison.agrees:
        return "differ"
    return "close" if any(each.count for each in comparison.differences) else "equal"


def _print_result(result: Result, is_first: bool) -> None:
    if not is_first:
        print_line()
    print_line(f"{result.model}: {counted(result.nodes, 'node')}; outputs are compared with {result.peer}")
    headers = (
        "runner",
        ">threads",
        ">claimed",
        "outputs",
        ">median ms",
        ">p90",
        ">p99",
        ">CPU ms",
        ">speed-up",
    )
    starts = (">cold load s", ">warm load s", ">memory") if result.rows[0].memory_bytes is not None else ()
    print_table((*headers, *starts), map(_cells, result.rows))


def _cells(row: Row) -> list[object]:
    times = row.timing.median, row.timing.percentile_90, row.timing.percentile_99, row.timing.cpu
    claimed = None if row.runner == STOCK else row.claimed
    cells: list[object] = [row.runner, row.threads, claimed, row.outputs]
    cells += [*(f"{seconds * 1e3:.3f}" for seconds in times), f"{row.speedup:.2f}x"]
    if row.memory_bytes is not None:
        cells += [f"{row.cold_load:.3f}", f"{row.warm_load:.3f}", size_text(row.memory_bytes)]
    return cells
