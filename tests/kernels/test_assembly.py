"""Inner loops are what their schedules intend. Cross-compiling needs none of the processors."""

import pytest

from benchmarks.inner_loops import inner_loops
from litekiln.kernels.cpu.targets.catalogue import TARGETS

MULTIPLIES = {  # for floats, and for bytes
    "avx512-vnni": ("vfmadd", "vpdpbusd"),
    "avx512-cascade": ("vfmadd", "vpdpbusd"),
    "avx512": ("vfmadd", "vpmaddwd"),
    "avx-vnni": ("vfmadd", "vpdpbusd"),
    "avx2": ("vfmadd", "vpmaddwd"),
    "neon-dot": ("fmla", "sdot"),
    "neon-i8mm": ("fmla", "smmla"),
    "neon": ("fmla", ("smull", "smlal")),
}
HELPERS = {("neon", False): "sadalp", ("neon-i8mm", False): "zip"}  # that their byte products need


@pytest.mark.parametrize("is_float", [True, False], ids=["float32", "int8"])
@pytest.mark.parametrize("name", [name for name in TARGETS if name != "portable"])
def test_a_pointwise_loop_multiplies_in_registers(name, is_float):
    target = TARGETS[name]
    loop = inner_loops(target, is_float)["pointwise"]
    assert all(line.startswith(MULTIPLIES[name][not is_float]) for line in loop.multiplies), loop.multiplies
    assert len(loop.multiplies) >= 8, "too few sums hide the instruction's latency"
    assert not loop.spills
    if target.is_neon and (is_float or name == "neon-dot"):
        assert all(line.endswith("]") for line in loop.multiplies), "they should multiply by lane"
    if target.is_neon:  # few instructions are left for loads
        helpers = [line for line in loop.instructions if line.startswith(HELPERS.get((name, is_float), ()))]
        assert len(loop.multiplies) + len(helpers) > 0.7 * len(loop.instructions)
