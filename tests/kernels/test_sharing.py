"""Layers that are alike share their code, which is what keeps compiling quick."""

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.compiler import emit_kernels
from litekiln.kernels.cpu.contraction import dense
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from litekiln.kernels.ir.expression import load, multiply_add
from litekiln.kernels.ir.indexing import load_padded
from litekiln.kernels.passes import pipeline
from tests.kernels.support import Sketch


def kernel_count(sketch):
    return len(emit_kernels(sketch.schedule()).context.module)


def scaled_layers(depths_and_scales):
    sketch, outputs = Sketch(), []
    for depth, scale in depths_and_scales:
        source, weights = sketch.input((1, 1, 24, depth)), sketch.weights((32, 1, 1, depth))
        output = sketch.contract((1, 1, 24, 32), DType.FLOAT32, source, weights)
        outputs.append(sketch.each(lambda value, scale=scale: value * scale, output))
    return sketch.finish(outputs)


def test_layers_that_differ_in_weights_and_scale_are_written_once(monkeypatch):
    sketch = scaled_layers([(16, 3.0), (16, 5.0), (16, -7.0)])
    sketch.checked()
    assert kernel_count(sketch) == kernel_count(scaled_layers([(16, 3.0)]))
    written, write = [], dense._DenseKernel._write
    monkeypatch.setattr(pipeline, "VERIFIES", False)
    monkeypatch.setattr(dense._DenseKernel, "_write", lambda *given: written.append(1) or write(*given))
    sketch.checked()
    for_three = len(written)
    scaled_layers([(16, 3.0)]).checked()
    assert for_three == len(written) - for_three


def test_slices_that_differ_in_their_start_share_a_kernel():
    sketch = Sketch()
    source = sketch.input((20, 30))
    slices = [
        sketch.map((20, 9), source.dtype, lambda at, start=start: load(source, (at[0], at[1] + start)))
        for start in (0, 1, 21)
    ]
    sketch.finish(slices).checked()
    assert kernel_count(sketch) == 1


def test_a_pad_is_an_interior_and_four_borders():
    sketch = Sketch()
    source = sketch.input((20, 30))
    padded = sketch.map((22, 32), source.dtype, lambda at: load_padded(source, (at[0] - 1, at[1] - 1), 7.0))
    sketch.finish([padded]).checked()
    (calls,) = emit_kernels(sketch.schedule()).calls.values()
    assert len(calls) == 5


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(("width", "channels"), [(24, 32), (22, 19), (7, 8)])
def test_a_long_epilogue_gives_each_pixel_its_own_result(target, width, channels):
    def chain(value, step):
        for _ in range(6):
            value = multiply_add(value, 2.0, step)
        return value

    sketch = Sketch()
    product = sketch.convolution(sketch.input((1, 2, width, 5)), channels)
    steps = sketch.given(np.arange(product.size, dtype=np.float32).reshape(product.shape))
    sketch.finish([sketch.each(chain, product, steps)]).checked(target)
