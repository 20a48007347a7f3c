import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.hosts.commands import PROJECT, run


@pytest.fixture(scope="session")
def distributions(tmp_path_factory):
    """A folder with the sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--python", sys.executable, "--out-dir", folder, PROJECT)
    return folder


@pytest.fixture(scope="session")
def wheel(distributions):
    return next(distributions.glob("*.whl"))


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The conformance cases with the oracle's outputs: those of an earlier run, or else recorded now."""
    folder = Path(os.environ.get("LITEKILN_TEST_RECORD") or tmp_path_factory.mktemp("cases"))
    if not any(folder.iterdir()):
        variables = {"LITEKILN_TEST_RECORD": str(folder), "LITEKILN_TEST_BACKENDS": "CpuRef"}
        run(sys.executable, "-m", "pytest", "tests/delegate", cwd=PROJECT, variables=variables)
    return folder


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    """A working directory outside the checkout, with only the code that replays cases."""
    folder = tmp_path_factory.mktemp("outside")
    (folder / "tests/support").mkdir(parents=True)
    for package in ("tests", "tests/support"):
        (folder / package / "__init__.py").touch()
    for name in ("case.py", "host.py", "replay.py"):
        shutil.copy(PROJECT / "tests/support" / name, folder / "tests/support")
    return folder
