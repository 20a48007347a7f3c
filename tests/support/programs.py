"""Tests that need more than uv and a C compiler, such as Graphviz, an emulator or an OpenCL driver.

Such a test is marked `needs(PROGRAM, ...)`, and is skipped where one is missing. `.ci/run` chooses them by
that mark, with LITEKILN_TEST_SKIP_NOTHING set. It is not `CI` that decides, which every service sets.
"""

import os
import shutil

import pytest

IS_EVERYTHING_REQUIRED = bool(os.environ.get("LITEKILN_TEST_SKIP_NOTHING"))


def require_programs(*names):
    for name in names:
        if not shutil.which(name):
            stop = pytest.fail if IS_EVERYTHING_REQUIRED else pytest.skip
            stop(f"{name} is not installed")
