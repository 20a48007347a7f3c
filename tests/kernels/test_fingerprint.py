"""The cache key follows every module of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import litekiln

SCRIPT = "from litekiln.kernels.fingerprint import compiler_fingerprint as f; print(f())"


def fingerprint_of(folder):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, cwd=folder)


def test_any_module_in_any_folder_changes_the_fingerprint(tmp_path):
    package = tmp_path / "litekiln"
    shutil.copytree(Path(litekiln.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    seen = [fingerprint_of(tmp_path)]
    assert fingerprint_of(tmp_path) == seen[0]  # the bytecode that the first run left does not count
    for name in ["new/folder/module.py", "kernels/cpu/new/module.py", "parsers/sourceless.pyc"]:
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text("")
        seen.append(fingerprint_of(tmp_path))
    assert len(set(seen)) == len(seen)
