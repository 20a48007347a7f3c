"""Threads share out a workload's elements, so their number never changes a bit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.compiler import compile_computation
from litekiln.kernels.cpu.targets.catalogue import TARGETS, runnable_targets
from litekiln.kernels.ir.expression import load
from litekiln.kernels.ir.primitives import Fold
from tests.kernels.support import Sketch, assert_all_equal

COUNTS = (2, 3, 7)


def large_layers(dtype):
    """Each way of sharing: by rows, by tiles of channels, by bands, by planes, and by a loop's elements."""
    sketch = Sketch()
    wide, deep = sketch.input((1, 75, 67, 24), dtype), sketch.input((1, 7, 9, 600), dtype)
    if dtype.is_float:  # then the order of a sum shows
        sketch.values = {buffer: values / np.float32(7) for buffer, values in sketch.values.items()}
    image, rows = sketch.convolution(wide, 72, 3, border=1), sketch.input((301, 1500), dtype)
    return sketch.finish(
        [
            sketch.convolution(image, None, 3, border=1),
            sketch.convolution(sketch.convolution(deep, 1000), None, 3, border=1),
            sketch.transpose(rows, (1, 0)),
            sketch.reduce((301,), dtype, Fold.SUM, (1500,), lambda at, k: load(rows, (*at, *k)) / 3),
        ]
    )


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT8], ids=str)
def test_results_are_the_same_at_any_thread_count(dtype):
    sketch = large_layers(dtype)
    steps = compile_computation(sketch.computation, TARGETS[runnable_targets()[0]]).metadata["steps"]
    assert sum(step["parts"] >= max(COUNTS) for step in steps) >= 4, "the layers are too small to be shared"
    program = sketch.compile()
    alone = sketch.outputs(program)
    for got, wanted in zip(alone, sketch.expected(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=0.01)
    for threads in COUNTS:
        program.arena.fill(0x55)  # or a part that nobody ran would find the last result there
        assert_all_equal(sketch.outputs(program, threads), alone)


def test_programs_that_want_the_pool_at_once_are_both_right():
    sketch = Sketch()
    sketch.finish([sketch.convolution(sketch.input((1, 40, 40, 64), DType.INT8), 64, 3)])
    expected, programs = sketch.expected(), [sketch.compile(), sketch.compile()]

    def run_often(program):
        for _ in range(30):
            assert_all_equal(sketch.outputs(program, 3), expected)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_often, programs))
