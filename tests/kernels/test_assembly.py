"""Inner loops are what their schedules intend. Cross-compiling needs none of the processors."""

import pytest

from benchmarks.inner_loops import inner_loops
from litekiln.kernels.cpu.targets.catalogue import TARGETS
from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.jit import Processor, compile_assembly
from litekiln.kernels.llvm.values import I64, POINTER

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


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (TARGETS["neon"].processor, ["ldr", "nop", "madd", "ret"]),
        (Processor("aarch64"), ["ldr", "nop", "madd", "ret"]),  # of the runtime, and of `portable`
        (TARGETS["neon-dot"].processor, ["ldr", "madd", "ret"]),
    ],
)
def test_code_that_a_cortex_a53_may_run_avoids_erratum_835769(processor, expected):
    code = Function(I64, [POINTER, I64, I64])
    pointer, left, right = code.parameters
    code.ret(code.binary("add", code.load(I64, pointer), code.binary("mul", left, right)))
    module = Module()
    module.define("multiply_add", code)
    lines = compile_assembly(module, processor).splitlines()
    assert [line.split()[0] for line in lines if line[:1] == "\t" and line[1].isalpha()] == expected
