"""litekiln compare: checks every output against the reference kernels, and names the node that differs."""

from __future__ import annotations

import argparse

from litekiln.analysis.comparison import (
    FLOAT16_TOLERANCE,
    ORACLE,
    REFERENCE,
    Comparison,
    Culprit,
    OutputComparison,
    host,
)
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
        help=f"how far a float may be off, as a share of its own value (default: {FLOAT_TOLERANCE}, "
        f"or {FLOAT16_TOLERANCE} with --reduce-fp32-to-fp16)",
    )
    add_inference(parser)


def run(arguments: argparse.Namespace) -> int:
    options = delegate_options(arguments)
    subject, inputs = read_inputs(read_subject(arguments.model, arguments), arguments)
    with progress(f"running {arguments.model}") as show:
        comparison = Comparison(subject, options, inputs, arguments.threads, arguments.tolerance)
        outputs = comparison.outputs()
        culprit = None if comparison.agrees else comparison.culprit(show)
    notes = _notes(comparison)
    if arguments.json:
        facts = {"agrees": comparison.agrees, "peer": comparison.peer, "claimed": comparison.claimed}
        print_json(facts | {"outputs": outputs, "culprit": culprit, "notes": notes})
    else:
        _print_verdict(comparison, outputs)
        explanation = _explain(culprit) if culprit else []
        for line in explanation + notes:
            print_line(line)
    return 0 if comparison.agrees else 1


def _print_verdict(comparison: Comparison, outputs: list[OutputComparison]) -> None:
    rows = (
        (each.name, f"{each.dtype}{list(each.shape)}", each.litekiln, each.stock or "-") for each in outputs
    )
    print_table(("output", "type", "litekiln", "stock TfLite"), rows)
    verdict = "agrees with" if comparison.agrees else "differs from"
    print_line()
    print_line(f"litekiln ran {counted(comparison.claimed, 'node')}, and {verdict} {comparison.peer}.")


def _notes(comparison: Comparison) -> list[str]:
    notes = []
    if comparison.peer != REFERENCE:
        notes.append(
            "The reference kernels cannot run this model, and stock TfLite's integers are not exact."
        )
    elif host() != ORACLE:
        notes.append(
            f"These reference kernels ({host()}) are not the oracle ({ORACLE}), and may be a step off."
        )
    if comparison.judge.has_estimated_from_stock:
        notes.append(
            "This model cannot run with added noise, so floats are held to stock TfLite's median error."
        )
    return notes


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
