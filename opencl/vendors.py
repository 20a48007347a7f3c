"""Which vendors' drivers the OpenCL ICD loader finds, and how to make it find only some of them."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

Variables = Mapping[str, str | None]  # of the environment; None means unset

_SYSTEM_FOLDER = "/etc/OpenCL/vendors"


def installed_libraries() -> list[str]:
    """The drivers' libraries, by the rules of ocl-icd, the loader that pyopencl's wheels bring."""
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    folder = Path(os.environ.get("OPENCL_VENDOR_PATH") or _SYSTEM_FOLDER)
    choice = os.environ.get("OCL_ICD_VENDORS")
    if not choice or os.path.isdir(choice):
        libraries += _libraries_in(Path(choice or folder))
        if pyopencl_home := os.environ.get("PYOPENCL_HOME"):
            libraries += _libraries_in(Path(pyopencl_home, ".libs"))
    elif choice.endswith(".icd"):
        libraries.append(_library_named_by(folder / choice) or _library_named_by(Path(choice)))
    else:
        libraries.append(choice)
    return [library for library in dict.fromkeys(libraries) if library]


def _libraries_in(folder: Path) -> list[str]:
    return [_library_named_by(path) for path in sorted(folder.glob("*.icd"))]


def _library_named_by(icd_file: Path) -> str:
    """Empty if the file cannot be read, since the loader passes over such a file too."""
    try:
        return os.fsdecode(icd_file.read_bytes().strip())
    except OSError:
        return ""


@contextlib.contextmanager
def loader_variables(libraries: Sequence[str]) -> Iterator[Variables]:
    """Environment variables under which the loader finds only `libraries`, until the block ends."""
    with tempfile.TemporaryDirectory(prefix="litekiln-") as folder:
        for number, library in enumerate(libraries):
            Path(folder, f"{number}.icd").write_bytes(os.fsencode(library) + b"\n")
        # Unset, because an empty OCL_ICD_FILENAMES makes ocl-icd overrun its heap.
        yield {"OCL_ICD_VENDORS": folder, "OCL_ICD_FILENAMES": None, "PYOPENCL_HOME": None}


def set_variables(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def environment_with(variables: Variables) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    previous = {name: os.environ.get(name) for name in variables}
    set_variables(variables)
    try:
        yield
    finally:
        set_variables(previous)
