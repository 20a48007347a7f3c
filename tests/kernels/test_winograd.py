"""Winograd's method keeps each output's error inside its own window, on any data."""

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.contraction import winograd_kernel
from litekiln.kernels.cpu.planning.schedule import Run
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Window
from litekiln.kernels.llvm.values import F32, literal
from tests.kernels.support import Sketch

LAYERS = {4: (1, 22, 23, 37), 2: (3, 3, 15, 64)}  # by the outputs along a patch's side


def layer(outputs, target, weight_scales=1):
    shape, random, sketch = LAYERS[outputs], np.random.default_rng(0), Sketch()
    source = sketch.given(random.uniform(-1, 1, shape).astype(np.float32))
    weights = (random.uniform(-0.1, 0.1, (48, 3, 3, shape[3])) * weight_scales).astype(np.float32)
    window = Window(before=(1, 1))
    sketch.finish(
        [sketch.contract((*shape[:3], 48), DType.FLOAT32, source, Buffer.constant(weights), window=window)]
    )
    assert [run.method.winograd.outputs for run in sketch.nodes(Run, target) if run.method.winograd] == [
        outputs
    ]
    return sketch, sketch.values[source], weights


def assert_errors_stay_in_windows(sketch, program, values, weights):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(values, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    with np.errstate(invalid="ignore", over="ignore"):
        exact = np.einsum("nyxcij,oijc->nyxo", windows.astype(np.float64), weights)
        sizes = np.einsum("nyxcij,oijc->nyxo", np.abs(windows.astype(np.float64)), np.abs(weights))
    for threads in (1, 3):
        (actual,), is_finite = sketch.outputs(program, threads), np.isfinite(exact)
        np.testing.assert_array_equal(actual[~is_finite], exact[~is_finite])
        assert (np.abs(actual[is_finite] - exact[is_finite]) <= 1e-5 * sizes[is_finite]).all()


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("outputs", LAYERS)
def test_an_outlier_spoils_only_its_own_windows(outputs, target):
    sketch, values, weights = layer(outputs, target)
    program, ordinary = sketch.compile(target), values.copy()
    for mark in (1, 100, 65535, 1e9, -1e30, np.inf, np.nan):
        for background in (1, 1e-6, 0):
            values[...] = ordinary * background
            values[0, 0, 5, -1] = values[-1, -1, -1, 0] = values[0, 2, 10, 3] = mark
            assert_errors_stay_in_windows(sketch, program, values, weights)


def test_a_large_channel_with_small_weights_hides_no_outlier():
    sketch, values, weights = layer(4, None, weight_scales=np.r_[1e-6, np.ones(36)])
    values[..., 0] = 1e6
    values[0, 9, 9, 1:] = 1e5
    assert_errors_stay_in_windows(sketch, sketch.compile(), values, weights)


@pytest.mark.parametrize("outputs", LAYERS)
def test_only_the_patches_near_an_outlier_are_summed_directly(outputs, monkeypatch):
    def marked_sums(self, record, corner, tile):
        return [literal(F32.vector(self._convolution.lanes), 777)] * tile.sum_count

    monkeypatch.setattr(winograd_kernel.TileLoop, "sums", marked_sums)
    sketch, values, _ = layer(outputs, None)
    program = sketch.compile()
    np.maximum(values, 0, out=values)  # as after a ReLU
    assert not (sketch.outputs(program)[0] == 777).any()
    values[0, 1, 1] = 1e9
    assert 0 < (sketch.outputs(program)[0] == 777).all(-1).sum() <= 16


def test_weights_that_could_overflow_the_transforms_are_not_transformed():
    with pytest.raises(AssertionError, match=r"\[\] == \[4\]"):
        layer(4, None, weight_scales=1e30)
