"""With reduce-fp32-to-fp16, values are rounded but never clipped."""

import numpy as np
import pytest

from litekiln.graph.errors import ExecutionError
from litekiln.kernels.cache import Cache
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import FLOAT32, check, load
from litekiln.kernels.ir.primitives import Fold
from litekiln.kernels.reference import ReferenceProgram
from litekiln.opencl.backend import GpuBackend
from litekiln.opencl.probes import run_on_arrays
from tests.opencl.support import Sketch, posing_as

SHAPE = (1, 5, 5, 32)
VALUES = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)


def dense(sketch, value, scale=1):
    weights = np.random.default_rng(1).uniform(-scale, scale, (32, 1, 1, 32)).astype(np.float32)
    return sketch.contract(value.shape, FLOAT32, value, Buffer.constant(weights))


def two_layers(scale=1):
    sketch = Sketch()
    return sketch.finish([dense(sketch, dense(sketch, sketch.input(SHAPE)), scale)]).computation


def compiled(computation, device="discrete", halves=True, cache=None):
    with posing_as(device):
        return GpuBackend(Cache(cache), reduce_fp32_to_fp16=halves).compile(computation, cache and "key")


def relative_error(program, computation, values):
    (actual,) = run_on_arrays(program, computation, [values])
    (expected,) = run_on_arrays(ReferenceProgram(computation), computation, [values])
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("device", ["discrete", "mobile"])
def test_activations_are_float16_until_one_overflows(device):
    computation = two_layers()
    program = compiled(computation, device)
    assert 2 * program.constant_bytes == compiled(computation, device, halves=False).constant_bytes
    assert 1e-5 < relative_error(program, computation, VALUES) < 1e-3
    assert not program.state.has_overflowed
    assert relative_error(program, computation, VALUES * np.float32(1e6)) < 1e-3
    assert program.state.has_overflowed
    assert relative_error(program, computation, VALUES) < 1e-3


def test_a_cached_program_survives_an_overflow_and_holds_its_weights_once(tmp_path):
    computation = two_layers()
    compiled(computation, cache=tmp_path)
    program = compiled(computation, cache=tmp_path)
    assert program._constants is program._wider._constants
    values, output = VALUES * np.float32(1e6), np.zeros(SHAPE, np.float32)
    for _ in range(2):
        assert len(program.profile([values.ctypes.data, output.ctypes.data])) == len(program.workloads)
    assert relative_error(program, computation, values) < 1e-3


def test_infinity_and_nan_are_stored_as_they_are():
    computation, values = two_layers(), VALUES.copy()
    values[0, 0, :2, 0] = np.inf, np.nan
    program = compiled(computation)
    (output,) = run_on_arrays(program, computation, [values])
    assert np.isnan(output[0, 0, :2]).all() and np.isfinite(output[0, 1:]).all()
    assert not program.state.has_overflowed


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_weights_outside_the_range_of_float16_stay_float32(scale):
    computation = two_layers(scale)
    assert relative_error(compiled(computation), computation, VALUES) < 1e-3


def test_a_sum_stays_float32():
    sketch = Sketch()
    source = sketch.input(SHAPE)
    total = sketch.reduce(
        (1, 1, 1, 32), FLOAT32, Fold.SUM, (5, 5), lambda at, inner: load(source, (0, *inner, at[3]))
    )
    computation = sketch.finish([dense(sketch, total)]).computation
    program = compiled(computation)
    assert program.blueprint.overflow_status is None
    assert relative_error(program, computation, np.full(SHAPE, 60_000, np.float32)) < 1e-3


def test_a_check_that_fails_after_an_overflow_has_its_own_message():
    sketch = Sketch()
    result = dense(sketch, dense(sketch, sketch.input(SHAPE)))
    checked = sketch.map(
        SHAPE, FLOAT32, lambda at: check(load(result, at) < 1e6, load(result, at), "too big")
    )
    computation = sketch.finish([checked]).computation
    with pytest.raises(ExecutionError, match=r"^too big$"):
        run_on_arrays(compiled(computation), computation, [VALUES * np.float32(1e6)])
