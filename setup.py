"""Adds one step to the build that pyproject.toml describes: each C header becomes a cffi module."""

from pathlib import Path

import cffi
from setuptools import setup
from setuptools.command.build_py import build_py


def write_cffi_module(header: Path) -> None:
    """Write `NAME_h.py` beside `NAME.h`. Importing its `ffi` parses no C, and it suits any architecture."""
    declarations = cffi.FFI()
    declarations.cdef(header.read_text(encoding="utf-8"))
    name = f"{header.stem}_h"
    declarations.set_source(name, None)
    declarations.emit_python_code(str(header.with_name(f"{name}.py")))


class BuildWithHeaders(build_py):
    """The modules go among the sources, where wheels and editable installs alike pick them up."""

    def run(self) -> None:
        for package in self.packages:
            for header in Path(self.get_package_dir(package)).glob("*.h"):
                write_cffi_module(header)
        super().run()


setup(cmdclass={"build_py": BuildWithHeaders})
