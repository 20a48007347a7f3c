"""litekiln profile: the time of each workload, named by the nodes that it computes."""

from __future__ import annotations

import argparse
from pathlib import Path

from litekiln.analysis.profiling import Profile, profile
from litekiln.cli.flags import add_seconds, delegate_options
from litekiln.cli.inputs import add_inference, read_inputs
from litekiln.cli.models import read_subject
from litekiln.cli.terminal import counted, print_json, print_line, print_table, progress
from litekiln.cli.writing import write_text
from litekiln.diagnostics.profiles import trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the last inferences, for Perfetto")
    parser.add_argument("--slowest-first", action="store_true", help="sort by time, not in running order")
    add_seconds(parser)
    add_inference(parser)


def run(arguments: argparse.Namespace) -> int:
    options = delegate_options(arguments)
    subject, inputs = read_inputs(read_subject(arguments.model, arguments), arguments)
    with progress(f"compiling {arguments.model}") as show:
        found = profile(subject, options, inputs, arguments.threads, arguments.seconds, show)
    if arguments.trace:
        write_text(arguments.trace, trace(found.runs), arguments.model)
    if arguments.json:
        print_json({name: value for name, value in vars(found).items() if name != "runs"})
    else:
        _print_profile(found, arguments.slowest_first)
    return 0


def _print_profile(found: Profile, is_sorted: bool) -> None:
    total = sum(each.seconds for each in found.workloads)
    rows = (
        (
            each.partition,
            each.backend,
            f"{each.seconds * 1e6:.1f}",
            f"{each.seconds / (total or 1):.1%}",
            f"{each.giga_multiplies_per_second:.1f}" if each.giga_multiplies_per_second else None,
            f"{each.gigabytes_per_second:.1f}",
            each.name,
            each.kernel,
        )
        for each in (
            sorted(found.workloads, key=lambda each: -each.seconds) if is_sorted else found.workloads
        )
    )
    print_table((">partition", "back end", ">us", ">share", ">GMAC/s", ">GB/s", "nodes", "kernel"), rows)
    print_line()
    print_line(
        f"{counted(len(found.workloads), 'workload')} in {total * 1e3:.3f} ms: "
        f"{total / found.latency:.0%} of an unprofiled inference, {found.latency * 1e3:.3f} ms "
        f"(medians of {found.inferences})"
    )
    if found.unclaimed_nodes:
        print_line(f"The rest includes {counted(found.unclaimed_nodes, 'node')} of TfLite's own.")
