import re
import subprocess
import sys
from pathlib import Path


def test_litekiln_survives_the_mutants_that_stock_survives():
    command = [
        sys.executable,
        "-m",
        "tests.delegate.mutations",
        "150",
    ]  # it forks, so it needs a quiet process
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) stock ran, litekiln ran", done.stdout)[1]) >= 30
