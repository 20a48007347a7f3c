"""Whatever a driver does to an inference, and whether or not it says so, no stale answer gets out."""

import cffi
import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, TensorInfo
from litekiln.graph.writer import write_model
from litekiln.opencl.replay_h import ffi
from litekiln.plugin import observe
from tests.opencl.support import posing_as
from tests.support.host import delegated, logged_warnings, run_steps

SUCCESS, OUT_OF_RESOURCES = 0, -5
SHAPE = (300, 64)
LAUNCH_POINTER = "int (*)(void *, void *, unsigned, size_t *, size_t *, size_t *, unsigned, void *, void *)"
shims = cffi.FFI()


@pytest.fixture(scope="module")
def model():
    """Squares less the columns' maxima, which takes more than one launch."""
    builder = GraphBuilder()
    value = builder.input("x", TensorInfo(SHAPE, DType.INT32))
    maxima = builder.add("REDUCE_MAX", [value, builder.constant(np.array([0], np.int32))])
    return write_model(builder.finish([builder.add("SUB", [builder.add("MUL", [value, value]), maxima])]))


def assert_right(interpreter, seed):
    values = np.random.default_rng(seed).integers(-1000, 1000, SHAPE, np.int32)
    np.testing.assert_array_equal(run_steps(interpreter, [[values]])[0][0], values**2 - values.max(0))


def warning_after_shim(model, device, name, make_shim):
    """Run once, and then twice with an OpenCL function replaced. Every answer must be right."""
    with posing_as(device), observe() as seen:
        interpreter = delegated(model, "GpuAcc,CpuRef")
        assert_right(interpreter, 0)
    program = seen.partitions[0].variant.program
    assert seen.partitions[0].variant.backend == "GpuAcc" and program.launch_count > 1
    real = getattr(program.state.opencl, name)
    shim = make_shim(real, program)
    setattr(program.state.opencl, name, ffi.cast(ffi.typeof(real), shim))
    with logged_warnings() as warnings:
        assert_right(interpreter, 1)
        assert_right(interpreter, 2)
    (warning,) = warnings
    return warning


def returning(result):
    """Makes a shim that does nothing else."""
    return lambda *_: shims.callback("intptr_t(void)", lambda: result)


COMMANDS = [
    ("discrete", "clEnqueueWriteBuffer"),
    ("discrete", "clEnqueueReadBuffer"),
    ("discrete", "clEnqueueNDRangeKernel"),
    ("mobile", "clEnqueueNDRangeKernel"),
]


@pytest.mark.parametrize(
    ("device", "name"), [*COMMANDS, ("mobile", "clEnqueueUnmapMemObject"), ("mobile", "clFlush")]
)
def test_an_error_moves_the_inference_to_the_next_back_end(model, device, name):
    warning = warning_after_shim(model, device, name, returning(OUT_OF_RESOURCES))
    assert "OpenCL error OUT_OF_RESOURCES" in warning


def test_a_vendors_positive_error_is_not_taken_for_a_failed_check(model):
    assert "OpenCL error 999" in warning_after_shim(model, "discrete", "clEnqueueReadBuffer", returning(999))


def test_a_mapping_that_fails_without_an_error_code(model):
    assert "OpenCL error MAP_FAILURE" in warning_after_shim(
        model, "mobile", "clEnqueueMapBuffer", returning(0)
    )


@pytest.mark.parametrize(("device", "name"), COMMANDS)
def test_a_command_that_reports_success_and_does_nothing(model, device, name):
    assert "did not finish every kernel" in warning_after_shim(model, device, name, returning(SUCCESS))


@pytest.mark.parametrize("device", ["discrete", "mobile"])
@pytest.mark.parametrize("victim", [0, -1])
def test_a_kernel_that_is_stopped_before_its_last_work_group(model, device, victim):
    def make_shim(real, program):
        kernel_to_stop = program.state.launches[victim % program.launch_count].kernel

        def launch(queue, kernel, dimensions, offset, items, group_size, *rest):
            if kernel == kernel_to_stop:
                items = shims.new("size_t *", items[0] - group_size[0])
            if items[0] == 0:
                return SUCCESS
            return shims.cast(LAUNCH_POINTER, real)(
                queue, kernel, dimensions, offset, items, group_size, *rest
            )

        return shims.callback(LAUNCH_POINTER, launch)

    warning = warning_after_shim(model, device, "clEnqueueNDRangeKernel", make_shim)
    assert "did not finish every kernel" in warning
