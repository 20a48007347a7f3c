"""litekiln inspect: where each node runs and why, what is fused, and how much memory it takes."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

from litekiln.analysis.inspection import inspect_subject
from litekiln.analysis.report import PartitionReport, Report
from litekiln.cli.flags import add_delegate_options, add_json, delegate_options
from litekiln.cli.models import add_model, read_subject
from litekiln.cli.terminal import counted, print_json, print_line, print_table, progress, size_text
from litekiln.cli.writing import write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dot", type=Path, metavar="FILE", help="draw the optimised graph, for Graphviz")
    parser.add_argument("--summary", action="store_true", help="leave out the tables of nodes and of fusions")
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
        return 0
    if not arguments.summary:
        _print_nodes(report)
        for partition in report.partitions:
            _print_fusions(partition)
    _print_summary(report)
    return 0


def _print_nodes(report: Report) -> None:
    first = 0 if any(node.subgraph for node in report.nodes) else 1
    headers = (">subgraph", ">node", "operator", "back end", ">partition", "why it stays")
    rows = [(n.subgraph, n.index, n.operator, n.backend, n.partition, n.reason) for n in report.nodes]
    print_table(headers[first:], (row[first:] for row in rows))
    print_line()


def _print_fusions(partition: PartitionReport) -> None:
    if fusions := dict.fromkeys(workload.name for workload in partition.workloads if len(workload.nodes) > 1):
        print_table([f"fused in partition {partition.index}"], ([name] for name in fusions))
        print_line()


def _print_summary(report: Report) -> None:
    print_line(f"claimed {len(report.claimed)} of {counted(len(report.nodes), 'node')}")
    for partition in report.partitions:
        facts = (
            f"as {counted(len(partition.workloads), 'workload')}, with {size_text(partition.arena_bytes)} "
            f"of working memory and {size_text(partition.constant_bytes)} of constants"
            if partition.is_compiled
            else "compiled when it first runs"
        )
        nodes = counted(len(partition.nodes), "node")
        print_line(f"partition {partition.index}: {nodes} on {partition.backend}, {facts}")
    for (operator, reason), count in Counter((n.operator, n.reason) for n in report.unclaimed).items():
        print_line(f"TfLite keeps {counted(count, f'{operator} node')}: {reason}")
    for problem in report.problems:
        print_line(f"warning: {problem}")
