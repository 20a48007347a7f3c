"""Time whole models beside stock TfLite (XNNPACK) and, if it is installed, OpenVINO. It prints Markdown.

The runtimes take turns in one process for each model. Memory is measured with a warm cache.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.chart import save_chart
from benchmarks.contest import OPENVINO, OURS, STOCK, Contest
from litekiln.graph.errors import BackendUnavailableError, LitekilnError

Result = TypeVar("Result")
_HEADER = (
    f"| Model | {OURS} ms | {STOCK} ms | {OPENVINO} ms | Against {STOCK} | Against {OPENVINO} "
    f"| {OURS} MB | {STOCK} MB |\n|---|{'--:|' * 7}"
)


@dataclass(frozen=True)
class Row:
    name: str
    latencies: dict[str, float]
    added_bytes: list[int]

    @property
    def speed_ups(self) -> dict[str, float]:
        return {peer: time / self.latencies[OURS] for peer, time in self.latencies.items() if peer != OURS}

    def __str__(self) -> str:
        times, ratios = self.latencies, self.speed_ups
        cells = [
            self.name.replace("|", "\\|"),
            *(f"{times[name] * 1e3:.3f}" if name in times else "-" for name in (OURS, STOCK, OPENVINO)),
            *(f"{ratios[peer]:.2f}x" if peer in ratios else "-" for peer in (STOCK, OPENVINO)),
            *(f"{count / 1e6:.1f}" for count in self.added_bytes),
        ]
        return f"| {' | '.join(cells)} |"


def _apart(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure(contest: Contest, seconds: float) -> Row:
    latencies = _apart(contest.latencies, seconds)  # first, since it fills the cache
    return Row(contest.model.stem, latencies, [_apart(contest.added_bytes, name) for name in (OURS, STOCK)])


def summary(rows: Sequence[Row]) -> str:
    stock = [row.speed_ups[STOCK] for row in rows]
    best = statistics.geometric_mean(min(row.speed_ups.values()) for row in rows)
    return (
        f"Against {STOCK}: median {statistics.median(stock):.2f}x, geometric mean "
        f"{statistics.geometric_mean(stock):.2f}x, worst {min(stock):.2f}x. "
        f"Against the faster peer: geometric mean {best:.2f}x."
    )


def _print_table(arguments: argparse.Namespace, threads: int, cache: str) -> list[Row]:
    options, rows = {"cache-dir": cache} | ({"cpu-target": "avx2"} if arguments.avx2 else {}), []
    print(f"### {_title(arguments, threads)}\n\n{_HEADER}", flush=True)
    for model in arguments.models:
        try:
            rows.append(measure(Contest(model, threads, options, arguments.avx2), arguments.seconds))
            print(rows[-1], flush=True)
        except BackendUnavailableError as error:
            sys.exit(str(error))
        except (LitekilnError, OSError, BrokenProcessPool) as error:
            print(f"{model}: {error}", file=sys.stderr)
    if rows:
        print(f"\n{summary(rows)}\n")
    return rows


def _title(arguments: argparse.Namespace, threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}{', all held to AVX2' * arguments.avx2}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="a .tflite file")
    parser.add_argument("--threads", action="append", type=int, help="a table each; it may be repeated")
    parser.add_argument("--seconds", type=float, default=3.0, help="to time each model for (default: 3)")
    parser.add_argument("--avx2", action="store_true", help="hold litekiln and its peers to AVX2")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the first table's speed-ups as SVG")
    arguments = parser.parse_args()
    counts = arguments.threads or [1]
    with tempfile.TemporaryDirectory() as cache:
        tables = [_print_table(arguments, threads, cache) for threads in counts]
    if arguments.chart and tables[0]:
        rows = sorted(tables[0], key=lambda row: -row.speed_ups[STOCK])
        title = f"litekiln's speed-up, {_title(arguments, counts[0])}"
        save_chart(arguments.chart, title, {row.name: row.speed_ups for row in rows})
    return int(any(len(rows) < len(arguments.models) for rows in tables))


if __name__ == "__main__":
    sys.exit(main())
