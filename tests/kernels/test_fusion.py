"""Work that could be free is free: a slower program would pass every conformance test."""

import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.expression import clamp, load, maximum
from litekiln.kernels.ir.indexing import load_padded
from litekiln.kernels.ir.primitives import Contract, Fold, Map, Reduce
from litekiln.kernels.passes.pipeline import FUSE, SIMPLIFY, run_passes
from litekiln.kernels.passes.plan import make_plan
from tests.kernels.support import Sketch

each_type = pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT8], ids=str)


def steps_for(sketch, *outputs):
    """The kinds of the steps that are left, which must still give the right results."""
    sketch.finish(outputs).checked()
    return [type(step) for step in make_plan(run_passes(sketch.computation, (*SIMPLIFY, *FUSE))).steps]


def padded(sketch, image, fill):
    batch, height, width, depth = image.shape
    shape = (batch, height + 2, width + 2, depth)
    return sketch.map(
        shape, image.dtype, lambda at: load_padded(image, (at[0], at[1] - 1, at[2] - 1, at[3]), fill)
    )


@each_type
@pytest.mark.parametrize(("fill", "steps"), [(0, [Contract]), (1, [Map, Contract])])
def test_only_padding_with_zeros_joins_a_convolution(dtype, fill, steps):
    sketch = Sketch()
    image = padded(sketch, sketch.input((1, 6, 7, 8), dtype), fill)
    assert steps_for(sketch, sketch.convolution(image, 16, 3)) == steps


@each_type
def test_a_residual_sum_and_its_activation_join_the_epilogue(dtype):
    sketch = Sketch()
    skipped = sketch.convolution(sketch.input((1, 5, 6, 8), dtype), 16)
    summed = sketch.each(lambda a, b: clamp(a + b, -128, 127), sketch.convolution(skipped, 16), skipped)
    assert steps_for(sketch, sketch.each(lambda a: maximum(a, 0), summed)) == [Contract, Contract]


def test_a_chain_through_a_reshape_and_a_transpose_is_one_map():
    sketch = Sketch()
    product = sketch.each(lambda a, b: a * b, sketch.input((6, 20)), sketch.input((6, 20)))
    moved = sketch.transpose(sketch.view(sketch.each(abs, product), (6, 4, 5)), (1, 0, 2))
    assert steps_for(sketch, sketch.each(lambda a: a - 3, moved)) == [Map]


def test_a_reduction_takes_in_the_maps_on_both_sides():
    sketch = Sketch()
    squares = sketch.each(lambda a: a * a, sketch.input((7, 100)))
    sums = sketch.reduce((7,), squares.dtype, Fold.SUM, (100,), lambda at, k: load(squares, (*at, *k)))
    assert steps_for(sketch, sketch.each(lambda a: a / 4, sums)) == [Reduce]


def test_a_result_that_is_wanted_stays_and_one_that_is_not_goes():
    sketch = Sketch()
    source = sketch.input((1, 4, 4, 8))
    sketch.convolution(source, 4)
    wanted = sketch.convolution(source, 8)
    assert steps_for(sketch, wanted, sketch.each(abs, wanted)) == [Contract, Map]


def test_float16_storage_still_rounds():
    sketch = Sketch()
    source = sketch.input((50,))
    halves = sketch.map((50,), DType.FLOAT16, lambda at: load(source, at) / 3)
    assert steps_for(sketch, sketch.map((50,), DType.FLOAT32, lambda at: load(halves, at) * 5)) == [Map, Map]
