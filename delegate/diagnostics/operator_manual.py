"""Prints the operator table as the page docs/operators.md."""

from __future__ import annotations

from litekiln.graph import options
from litekiln.lowering.registry import OPERATORS

_INTRODUCTION = """\
# Operators

litekiln claims these {count} operators. Any other node stays with TfLite, as does one outside its row's types
and limits; `logging-severity=info` prints the reason for each. [deployment.md](deployment.md#limits) has the
limits that hold for every node.

An operand that decides a shape must be a constant, or be computed from constants and the shapes of tensors.
"Version" is the newest version of the operator that litekiln knows.

This page is generated: `uv run python -m litekiln.diagnostics.operator_manual > docs/operators.md`.

| Operator | Version | Types | Limits |
|---|---|---|---|
"""


def page() -> str:
    rows = []
    for code, support in sorted(OPERATORS.items(), key=lambda row: (row[0] not in options.OPERATORS, row[0])):
        version = options.OPERATORS[code].max_version if code in options.OPERATORS else "custom"
        rows.append(f"| `{code}` | {version} | {support.types} | {support.limits} |\n")
    return _INTRODUCTION.format(count=len(rows)) + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
