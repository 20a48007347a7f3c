"""litekiln compare: checks every output against the reference kernels, and names the node that differs."""

from __future__ import annotations

import argparse

from litekiln.analysis.comparison import ORACLE, REFERENCE, Comparison, Culprit, host
from litekiln.analysis.differences import FLOAT_TOLERANCE
from litekiln.cli.flags import delegate_options, not_negative
from litekiln.cli.inputs import add_inference, read_inputs
from litekiln.cli.models import read_subject
from litekiln.cli.terminal import counted, print_json, print_line, print_table, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if an output differs."
    parser.add_argument(
        "--tolerance",
        type=not_negative,
        default=FLOAT_TOLERANCE,
        help="for floats only, as a share of a tensor's largest value (default: %(default)s)",
    )
    add_inference(parser)


def run(arguments: argparse.Namespace) -> int:
    options = delegate_options(arguments)
    subject, inputs = read_inputs(read_subject(arguments.model, arguments), arguments)
    with progress(f"running {arguments.model}") as show:
        comparison = Comparison(subject, options, inputs, arguments.threads, arguments.tolerance)
        outputs, culprit = comparison.outputs(), None if comparison.agrees else comparison.culprit(show)
    notes = _notes(comparison)
    if arguments.json:
        facts = {"agrees": comparison.agrees, "peer": comparison.peer, "claimed": comparison.claimed}
        print_json(facts | {"outputs": outputs, "culprit": culprit, "notes": notes})
        return int(not comparison.agrees)
    rows = (
        (each.name, f"{each.dtype}{list(each.shape)}", each.litekiln, each.stock or "-") for each in outputs
    )
    print_table(("output", "type", "litekiln", "stock TfLite"), rows)
    verdict = "agrees with" if comparison.agrees else "differs from"
    print_line()
    print_line(f"litekiln ran {counted(comparison.claimed, 'node')}, and {verdict} {comparison.peer}.")
    for line in (*(_explain(culprit) if culprit else ()), *notes):
        print_line(line)
    return int(not comparison.agrees)


def _notes(comparison: Comparison) -> list[str]:
    if comparison.peer != REFERENCE:
        return ["The reference kernels cannot run this model, and stock TfLite's integers are not exact."]
    if host() != ORACLE:
        return [f"These reference kernels ({host()}) are not the oracle ({ORACLE}), and may be a step off."]
    return []


def _explain(culprit: Culprit) -> list[str]:
    lines = [
        f"The first to differ is node {culprit.node} ({culprit.operator}), "
        f"in {culprit.tensor!r}: {culprit.difference}."
    ]
    if culprit.is_fused:
        lines.append("It differs only when it is fused with the nodes before it.")
    if culprit.has_inexact_inputs:
        lines.append("Its inputs already differ by float rounding, which it may only have magnified.")
    else:
        lines.append(f"To keep it with TfLite, set exclude-nodes={culprit.node}.")
    return lines
