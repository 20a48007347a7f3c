"""Identifies the compiler, so that no version, edit or other architecture ever meets a stale cache entry."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator

import llvmlite
from blake3 import blake3

# These are top-level folders of the repository, so an editable install may leave them beside the top package.
_SIBLING_PACKAGES = ("cli", "graph", "kernels", "opencl", "parsers")


@functools.cache
def compiler_fingerprint() -> str:
    """A hash of every module of the package, of its version, of LLVM's and of the architecture."""
    package = sys.modules["litekiln"]  # it lies above this layer, so it is not imported
    digest = blake3(f"{package.__version__} {llvmlite.__version__} {os.uname().machine}".encode())
    parent = os.path.dirname(os.path.dirname(__file__))
    folders = [package.__path__[0], *(os.path.join(parent, name) for name in _SIBLING_PACKAGES)]
    for folder in folders:
        for path in _modules_under(folder, skipping=folders):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                digest.update(path.removeprefix(folder).encode() + b"\0" + file.read())
    return digest.hexdigest()


def _modules_under(folder: str, skipping: list[str]) -> Iterator[str]:
    """Source files, and the bytecode of an install that has no sources."""
    with contextlib.suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.endswith((".py", ".pyc", ".h")):
                yield entry.path
            elif entry.name != "__pycache__" and entry.path not in skipping and entry.is_dir():
                yield from _modules_under(entry.path, skipping)
