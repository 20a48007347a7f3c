"""Prints the operator table as the page docs/operators.md."""

from __future__ import annotations

from litekiln.lowering.registry import DEFINITIONS

_INTRODUCTION = """\
# Operators

litekiln claims these {count} operators. Any other node stays with TfLite, as does one outside its row's types
and limits; `logging-severity=info` prints the reason for each. [deployment.md](deployment.md#limits) has the
limits that hold for every node. You can add [custom operators](custom-operators.md) of your own.

An operand that decides a shape must be a constant, or be computed from constants and the shapes of tensors.
"Version" is the newest version of the operator that litekiln knows.

This page is generated: `uv run python -m litekiln.diagnostics.operator_manual > docs/operators.md`.

| Operator | Version | Types | Limits |
|---|---|---|---|
"""


def page() -> str:
    rows = []
    built_in = [definition for definition in DEFINITIONS.values() if not definition.support.is_user_defined]
    for spec, support in sorted(built_in, key=lambda row: (row.spec.is_custom, row.spec.name)):
        version = "custom" if spec.is_custom else spec.max_version
        rows.append(f"| `{spec.name}` | {version} | {support.types} | {support.limits} |\n")
    return _INTRODUCTION.format(count=len(rows)) + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
