import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not (shutil.which("oclgrind") or os.environ.get("CI")), reason="needs Oclgrind"
)


def assert_clean_under_oclgrind(log, selection):
    command = ["oclgrind", "--data-races", "--uniform-writes", "--check-api", "--log", log, sys.executable]
    folder = Path(__file__).parent
    tests = [folder / "test_schedules.py", folder / "test_operations.py", "-k", selection]
    result = subprocess.run([*command, "-m", "pytest", "-q", *tests], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert log.read_text()[:3000] == ""


def test_a_few_kernels_have_no_races_or_stray_accesses(tmp_path):
    selection = "wild_index or (loops and 1-True) or (contractions and uint8 and 16) or within_a_pixel"
    assert_clean_under_oclgrind(tmp_path / "log", selection)


@pytest.mark.slow
def test_no_schedule_has_races_or_stray_accesses(tmp_path):
    assert_clean_under_oclgrind(tmp_path / "log", "test_schedules or wild_index or stored_type")
