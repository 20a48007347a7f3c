import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("oclgrind")


def reports(log, selection, *plugins):
    """What Oclgrind finds wrong in the tests that `selection` picks, and pytest's own result."""
    command = ["oclgrind", "--data-races", "--uniform-writes", "--check-api", "--log", log, sys.executable]
    folder = Path(__file__).parent
    tests = [folder / "test_schedules.py", folder / "test_operations.py", "-k", selection, "-m", ""]
    result = subprocess.run(
        [*command, "-m", "pytest", "-q", *plugins, *tests], capture_output=True, text=True
    )
    return log.read_text(), result


def assert_clean_under_oclgrind(log, selection):
    found, result = reports(log, selection)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert found[:3000] == ""


def test_a_few_kernels_have_no_races_or_stray_accesses(tmp_path):
    selection = "wild_index or (loops and 1-True) or (contractions and uint8 and 16) or local_memory"
    assert_clean_under_oclgrind(tmp_path / "log", selection)


@pytest.mark.slow
def test_no_schedule_has_races_or_stray_accesses(tmp_path):
    assert_clean_under_oclgrind(tmp_path / "log", "test_schedules or wild_index or stored_type")


@pytest.mark.slow
def test_the_simulator_notices_a_missing_barrier(tmp_path, monkeypatch):
    (tmp_path / "no_barriers.py").write_text(
        "from litekiln.opencl.code import Code\nCode.barrier = lambda *_: None"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "data race" in reports(tmp_path / "log", "local_memory", "-p", "no_barriers")[0]
