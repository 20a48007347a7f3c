import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import litekiln  # noqa: F401 (a fixture)

EXAMPLE = str(Path(__file__).parents[2] / "examples/custom_operator.py")


@pytest.mark.usefixtures("private_operators")
def test_the_example_agrees_with_numpy_and_the_commands_run_its_model(litekiln):  # noqa: F811
    printed = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True).stdout
    assert float(printed.split()[-1]) < 1e-5
    arguments = ["rms_norm.tflite", "--operator-files", EXAMPLE, "--json"]
    report = litekiln("compare", *arguments).json
    assert (report["agrees"], report["claimed"]) == (True, 2)
    [result] = litekiln("bench", *arguments, "--seconds", "0", "--skip-load").json["models"]
    assert [row["claimed"] for row in result["rows"]] == [0, 2]
