from pathlib import Path

from litekiln.operators.manual import page


def test_the_page_of_operators_is_current():
    stored = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    assert stored == page(), "run: uv run python -m litekiln.operators.manual > docs/operators.md"
