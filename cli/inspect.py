"""litekiln inspect: where each node runs and why, what is fused, and how much memory it takes."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from litekiln.analysis.inspection import inspect_subject
from litekiln.analysis.report import PartitionReport, Report
from litekiln.cli.flags import add_delegate_options, add_json, delegate_options
from litekiln.cli.models import add_model, read_subject
from litekiln.cli.terminal import counted, print_json, print_line, print_table, progress, size_text
from litekiln.cli.writing import write_text

_REFUSALS_IN_SUMMARY = 4
_PROBLEMS_IN_SUMMARY = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dot", type=Path, metavar="FILE", help="draw the optimised graph, for Graphviz")
    parser.add_argument("--summary", action="store_true", help="print only totals and the commonest refusals")
    add_json(parser)
    add_model(parser)
    add_delegate_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = delegate_options(arguments)
    with progress(f"compiling {arguments.model}"):
        report = inspect_subject(read_subject(arguments.model, arguments), options)
    if arguments.dot:
        write_text(arguments.dot, report.dot, arguments.model)
    if arguments.json:
        print_json({"nodes": report.nodes, "partitions": report.partitions, "problems": report.problems})
    elif arguments.summary:
        _print_summary(report)
    else:
        _print_everything(report)
    return 0


def _print_summary(report: Report) -> None:
    _print_share(report)
    _print_totals(report)
    _print_refusals(report, _REFUSALS_IN_SUMMARY)
    _print_problems(report, _PROBLEMS_IN_SUMMARY)


def _print_everything(report: Report) -> None:
    _print_nodes(report)
    for partition in report.partitions:
        _print_fusions(partition)
    _print_share(report)
    _print_partitions(report)
    _print_refusals(report, limit=None)
    _print_problems(report, limit=None)


def _print_share(report: Report) -> None:
    print_line(f"claimed {len(report.claimed)} of {counted(len(report.nodes), 'node')}")


def _print_nodes(report: Report) -> None:
    headers = (">subgraph", ">node", "operator", "back end", ">partition", "why it stays")
    rows = [
        (node.subgraph, node.index, node.operator, node.backend, node.partition, node.reason)
        for node in report.nodes
    ]
    has_subgraphs = any(node.subgraph for node in report.nodes)
    first_column = 0 if has_subgraphs else 1
    print_table(headers[first_column:], (row[first_column:] for row in rows))
    print_line()


def _print_fusions(partition: PartitionReport) -> None:
    if fusions := dict.fromkeys(workload.name for workload in partition.workloads if len(workload.nodes) > 1):
        print_table([f"fused in partition {partition.index}"], ([name] for name in fusions))
        print_line()


def _print_partitions(report: Report) -> None:
    for partition in report.partitions:
        print_line(f"partition {partition.index}: {_describe([partition])}")


def _print_totals(report: Report) -> None:
    """A line for each back end, however many partitions there are."""
    for backend in dict.fromkeys(partition.backend for partition in report.partitions):
        own = [partition for partition in report.partitions if partition.backend == backend]
        print_line(f"{counted(len(own), 'partition')}: {_describe(own)}")


def _describe(partitions: Sequence[PartitionReport]) -> str:
    """The sums over some partitions of one back end."""
    nodes = sum(len(each.nodes) for each in partitions)
    place = f"{counted(nodes, 'node')} on {partitions[0].backend}"
    waiting = sum(not each.is_compiled for each in partitions)
    if waiting == len(partitions):
        return f"{place}, compiled on the first run"
    workloads = counted(sum(len(each.workloads) for each in partitions), "workload")
    arena = size_text(sum(each.arena_bytes for each in partitions))
    constants = size_text(sum(each.constant_bytes for each in partitions))
    facts = f"{place}, as {workloads}, with {arena} of working memory and {constants} of constants"
    return f"{facts}, apart from {waiting} compiled on the first run" if waiting else facts


def _print_refusals(report: Report, limit: int | None) -> None:
    """The commonest first."""
    counts = Counter((node.operator, node.reason) for node in report.unclaimed)
    shown = counts.most_common(limit)
    for (operator, reason), count in shown:
        print_line(f"TfLite keeps {counted(count, f'{operator} node')}: {reason}")
    if rest := len(report.unclaimed) - sum(count for _, count in shown):
        print_line(f"TfLite keeps {counted(rest, 'other node')}; leave out --summary to list them")


def _print_problems(report: Report, limit: int | None) -> None:
    """Each signature may have one."""
    problems = list(dict.fromkeys(report.problems))
    shown = problems[:limit]
    for problem in shown:
        print_line(f"warning: {problem}")
    if rest := len(problems) - len(shown):
        print_line(f"warning: {counted(rest, 'other problem')}; leave out --summary to list them")
