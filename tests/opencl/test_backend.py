"""Devices, options, the cache, and what happens when a driver fails."""

import gc
import json
import os
from dataclasses import replace

import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.errors import ClRuntimeUnavailableError, InvalidArgumentError
from litekiln.graph.tensor import DType, TensorInfo
from litekiln.graph.writer import write_model
from litekiln.kernels.cache import Cache
from litekiln.opencl import backend, compiler, probes
from litekiln.opencl.backend import GpuBackend
from litekiln.opencl.device import Device
from litekiln.opencl.discovery import discover
from litekiln.opencl.driver import Driver
from tests.opencl.devices import PORTABLE_DOT
from tests.opencl.support import Sketch, run_python
from tests.opencl.test_schedules import inverted_residual
from tests.support.host import delegated, logged_warnings, run_steps

VALUES = np.arange(6, dtype=np.int32)


@pytest.fixture(scope="module")
def sketch():
    sketch = Sketch()
    return sketch.finish([inverted_residual(sketch, 9, DType.FLOAT32)])


@pytest.fixture(scope="module")
def model():
    builder = GraphBuilder()
    value = builder.input("x", TensorInfo(VALUES.shape, DType.INT32))
    return write_model(builder.finish([builder.add("MUL", [value, value])]))


def assert_squares(interpreter):
    np.testing.assert_array_equal(run_steps(interpreter, [[VALUES]])[0][0], VALUES**2)


def test_a_device_is_chosen_by_number_or_by_part_of_its_name():
    name = discover().devices[0].name
    for choice in (None, "0", name[1:-1].upper()):
        assert GpuBackend(Cache(None), choice).driver.name == name
    for choice in ("99", "no such card"):
        with pytest.raises(InvalidArgumentError, match=f"gpu-device is '{choice}', but the devices are 0: "):
            GpuBackend(Cache(None), choice)


LOAD = """
import sys
from litekiln.partitioning.backends import Backends
from litekiln.options import Options
print(Backends(Options(backends=("GpuAcc", "CpuAcc"))).names)
Backends(Options(backends=("GpuAcc",)))
"""


def test_with_no_driver_the_next_back_end_is_used_or_the_load_fails(tmp_path):
    output = run_python(LOAD, OCL_ICD_VENDORS=str(tmp_path))
    assert output.startswith("['CpuAcc'") and output.count("; using CpuAcc") == 1
    assert "Error: GpuAcc found no OpenCL 1.2 device: install" in output.splitlines()[-1]


def test_without_pyopencl_the_message_names_the_extra():
    output = run_python("import sys; sys.modules['pyopencl'] = None" + LOAD)
    assert output.splitlines()[-1].endswith("install litekiln[opencl]")


def test_the_gpu_needs_no_writable_cache_folder(tmp_path):
    (tmp_path / "file").touch()
    folders = {"XDG_CACHE_HOME": str(tmp_path / "file/cache"), "POCL_CACHE_DIR": str(tmp_path)}
    script = "import os; os.environ.pop('PYOPENCL_NO_CACHE', None)" + LOAD
    assert run_python(script, **folders) == "['GpuAcc', 'CpuAcc', 'CpuRef']\n"


def test_the_cpu_loads_no_driver():
    script = (
        "import sys, litekiln.plugin" + LOAD.replace("GpuAcc", "CpuRef") + "print('pyopencl' in sys.modules)"
    )
    assert run_python(script).splitlines()[-1] == "False"


def test_a_cached_program_needs_no_compiler_and_shares_its_weights(sketch, tmp_path, monkeypatch):
    first = GpuBackend(Cache(tmp_path)).compile(sketch.computation, "key")
    monkeypatch.setattr(compiler, "Compiler", None)
    binaries, build = [], Driver.build
    monkeypatch.setattr(Driver, "build", lambda *args: binaries.append(args[3]) or build(*args))
    second = GpuBackend(Cache(tmp_path)).compile(sketch.computation, "key")
    assert binaries[0] and second.workloads == first.workloads and second._constants is first._constants
    del first
    gc.collect()
    sketch.assert_right(second)


def test_a_new_driver_or_option_misses_the_cache(sketch, tmp_path, monkeypatch):
    gpu = GpuBackend(Cache(tmp_path))
    gpu.compile(sketch.computation, "key")
    monkeypatch.setattr(compiler, "Compiler", None)
    with pytest.raises(TypeError):
        GpuBackend(Cache(tmp_path), reduce_fp32_to_fp16=True).compile(sketch.computation, "key")
    monkeypatch.setattr(gpu.driver, "identity", "another version")
    with pytest.raises(TypeError):
        gpu.compile(sketch.computation, "key")


def test_a_binary_that_the_driver_refuses_is_built_from_source(sketch, tmp_path, monkeypatch):
    monkeypatch.setattr(Driver, "binary", lambda *_: b"not a program" * 100)
    GpuBackend(Cache(tmp_path)).compile(sketch.computation, "key")
    sketch.assert_right(GpuBackend(Cache(tmp_path)).compile(sketch.computation, "key"))


@pytest.mark.parametrize("limit", [1, 24])
def test_a_kernels_own_work_group_limit_is_obeyed(sketch, monkeypatch, limit):
    monkeypatch.setattr(Driver, "group_limit", lambda *_: limit)
    assert all(launch.group_size <= limit for launch in sketch.check("discrete").blueprint.launches)


def test_after_a_build_failure_the_next_back_end_runs_the_model(model, monkeypatch):
    GpuBackend(Cache(None))
    monkeypatch.setattr(Device, "preamble", "#error broken compiler\n")
    with logged_warnings() as warnings:
        assert_squares(delegated(model, "GpuAcc,CpuRef"))
    assert len(warnings) == 1 and "failed to build a program" in warnings[0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_moves_to_the_cpu_and_leaves_the_parent_its_device(model):
    interpreter = delegated(model, "GpuAcc,CpuRef")
    assert_squares(interpreter)
    if (child := os.fork()) == 0:
        try:
            assert_squares(interpreter)
            assert_squares(delegated(model, "GpuAcc,CpuRef"))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with logged_warnings() as warnings:
        assert_squares(interpreter)
    assert not warnings


def test_probes_keep_only_what_works(monkeypatch):
    gpu = GpuBackend(Cache(None))
    wrong, unknown = (replace(PORTABLE_DOT, statement=text) for text in ("{result} = {total};", "nonsense;"))
    monkeypatch.setattr(probes, "DOTS", (wrong, unknown, PORTABLE_DOT))
    assert probes.probed(Device(), [""], gpu._probe_program) == Device(dot=PORTABLE_DOT)
    assert probes.probed(Device(), [], gpu._probe_program) == Device()


def test_a_device_that_cannot_run_the_probes_is_unavailable(monkeypatch):
    monkeypatch.setattr(backend, "_devices", {})
    monkeypatch.setattr(Device, "preamble", "#error broken compiler\n")
    with pytest.raises(ClRuntimeUnavailableError, match=r"GpuAcc cannot use .* failed to build"):
        GpuBackend(Cache(None))


def test_a_profile_has_a_figure_for_each_launch_and_leaves_the_program_usable(sketch):
    program = sketch.check()
    output = np.zeros(sketch.computation.outputs[0].shape, np.float32)
    seconds = program.profile([array.ctypes.data for array in (*sketch.values.values(), output)])
    assert len(seconds) == len(program.workloads)
    np.testing.assert_array_equal(output, sketch.run(program)[0])


def test_tuning_is_saved_and_then_used_without_a_search(sketch, tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    path.write_text('\ufeff{"other": {"launch_weight": 1, "assumptions": [2]}}\r\n', "utf-8")
    sketch.assert_right(GpuBackend(Cache(None), None, 2, path).compile(sketch.computation, "key", "entry"))
    other, key = json.loads(path.read_text())
    assert other == "other"
    path.write_text(json.dumps({key: {"launch_weight": 1, "assumptions": [4]}}))
    monkeypatch.setattr(backend, "tune", None)
    for level in (0, 3):
        gpu = GpuBackend(Cache(None), None, level, path)
        program = gpu.compile(sketch.computation, "key of a later release", "entry")
        assert program.blueprint.launches[0].group_size == gpu.device.group_size // 4
    sketch.assert_right(program)


@pytest.mark.parametrize(
    "text", ["[1]", "{", '{"a": {}}', '{"a": {"launch_weight": 1, "assumptions": [99]}}']
)
def test_a_file_that_holds_no_tuning_is_refused_and_kept(tmp_path, text):
    (path := tmp_path / "notes").write_text(text)
    with pytest.raises(InvalidArgumentError, match="is not a tuning file"):
        GpuBackend(Cache(None), None, 1, path)
    assert path.read_text() == text
