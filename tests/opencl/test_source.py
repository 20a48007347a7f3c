"""What Clang makes of the kernels for GPUs that the tests do not have. PoCL's package brings Clang along."""

import glob
import subprocess
from dataclasses import replace

import pytest

from litekiln.graph.tensor import DType
from litekiln.opencl.compiler import Compiler
from litekiln.opencl.device import DOTS
from tests.opencl.devices import DEVICES
from tests.opencl.support import Sketch
from tests.opencl.test_schedules import convolve

CLANGS = sorted(glob.glob("/usr/bin/clang-1[5-9]") + glob.glob("/usr/bin/clang-[2-9][0-9]"))
CLANG = CLANGS[-1] if CLANGS else "clang-15"
pytestmark = pytest.mark.needs(CLANG)


def compiled(dtype, dot, *flags):
    sketch = Sketch()
    sketch.finish([convolve(sketch, sketch.input((1, 56, 56, 64), dtype), 64, taps=3)])
    source = Compiler(sketch.computation, replace(DEVICES["discrete"], dot=dot)).blueprint().source
    command = [CLANG, "-x", "cl", "-O2", "-S", "-o", "-", "-", *flags]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_ptx_has_dot_products_and_only_wide_cached_loads():
    assembly = compiled(DType.UINT8, DOTS[0], "-cl-std=CL1.2", "--target=nvptx64-nvidia-nvcl", "-march=sm_80")
    assert "dp4a.s32.s32" in assembly and "ld.global.nc.v4.u32" in assembly
    assert "ld.global.nc.u8" not in assembly and "ld.global.u" not in assembly


@pytest.mark.parametrize("dot", DOTS[1:], ids=lambda dot: dot.name)
def test_other_dot_products_match_their_extensions_declarations(dot):
    header = ["-cl-no-stdinc", "-include", "opencl-c.h", f"-D{dot.requires}", "-cl-std=CL2.0"]
    assert dot.name in compiled(DType.INT8, dot, "--target=spir64", "-emit-llvm", *header)
