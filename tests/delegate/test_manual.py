from pathlib import Path

from litekiln.diagnostics.operator_manual import page


def test_the_page_of_operators_is_current():
    stored = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    assert stored == page(), "run: uv run python -m litekiln.diagnostics.operator_manual > docs/operators.md"
