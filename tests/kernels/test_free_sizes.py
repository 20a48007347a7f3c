"""A general program gives the evaluator's results at every size, with no guard that it does not need."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from litekiln.graph.extents import FreeSizes
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.planning.schedule import ForBands, ForImages, Run
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from litekiln.kernels.ir.expression import cast, load, select
from litekiln.kernels.ir.primitives import Fold
from tests.kernels.layers import concatenated, random_chain, sliced
from tests.kernels.small_caches import eager_threads, small_caches
from tests.kernels.support import Sketch

FLOAT32, INT8, INT32 = DType.FLOAT32, DType.INT8, DType.INT32
LENGTHS = [(length,) for length in (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 64, 65, 100, 4)]


def generalised(build, first):
    sizes = FreeSizes()
    sketch = build(*(sizes.add(size) for size in first))
    sketch.computation = replace(sketch.computation, sizes=sizes)
    return sketch


def assert_right_at(build, first, others, target=None):
    general = generalised(build, first)
    program = general.compile(target)
    for number, sizes in enumerate([first, *others]):
        assert program.entry.call_resize(sizes), (sizes, general.computation.sizes.guards)
        program.arena.fill((0xFF, 0x7B)[number % 2])
        fixed = build(*sizes)
        for got, wanted in zip(fixed.outputs(program, 1 + number % 3), fixed.expected(), strict=True):
            tolerance = 1e-3 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=f"at {sizes}")
    return program


@pytest.mark.parametrize("seed", range(10))
def test_chains_of_layers_take_any_batch_height_and_width(seed):
    def build(*pixels):
        return random_chain(seed, pixels)

    targets = runnable_targets()
    # Winograd's method needs four rows and columns, even behind the strides.
    has_winograd = any(run.method.winograd for run in generalised(build, (2, 40, 37)).nodes(Run, targets[0]))
    others = [(1, 33, 65), (3, 50, 34)] if has_winograd else [(1, 1, 1), (3, 2, 9), (1, 17, 4), (2, 8, 23)]
    with small_caches() if seed % 2 else contextlib.nullcontext(), eager_threads():
        assert_right_at(build, (2, 40, 37), others, targets[seed // 2 % len(targets) * (not has_winograd)])


def test_a_general_program_runs_image_by_image_and_in_bands():
    with small_caches():
        sketch = generalised(lambda *pixels: random_chain(1, pixels), (2, 40, 37))
        assert sketch.nodes(ForImages) and sketch.nodes(ForBands)


def test_winograd_takes_any_size_that_holds_a_patch():
    def build(height, width):
        sketch = Sketch()
        return sketch.finish([sketch.convolution(sketch.input((1, height, width, 32)), 36, 3, border=1)])

    assert any(run.method.winograd for run in generalised(build, (30, 31)).nodes(Run))
    program = assert_right_at(build, (30, 31), [(4, 4), (5, 7), (8, 18), (23, 6)])
    assert not program.entry.call_resize((3, 20))


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
def test_attention_takes_any_length(dtype, target):
    def build(length):
        sketch, total = Sketch(), FLOAT32 if dtype.is_float else INT32
        queries, keys, values = (sketch.input((3, 1, length, 20), dtype) for _ in range(3))
        zero = 0 if dtype.is_float else 5
        keys = sketch.view(keys, (3, length, 1, 1, 20))
        scores = sketch.contract((3, 1, length, length), total, queries, keys, input_zero=zero)
        peaks = sketch.reduce(
            (3, 1, length), total, Fold.MAXIMUM, (length,), lambda at, k: load(scores, (*at, *k))
        )
        weights = sketch.map(
            scores.shape,
            dtype,
            lambda at: select(at[3] <= at[2], (load(peaks, at[:3]) - load(scores, at)) / 900, 0),
        )
        columns = sketch.view(sketch.transpose(values, (0, 1, 3, 2)), (3, 20, 1, 1, length))
        return sketch.finish([sketch.contract((3, 1, length, 20), total, weights, columns, input_zero=zero)])

    assert [run.method.name for run in generalised(build, (50,)).nodes(Run, target)].count("product") == 2
    assert_right_at(build, (50,), LENGTHS, target)


@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
def test_maps_reductions_scatters_and_scans_take_any_length(dtype):
    def build(length):
        sketch = Sketch()
        rows, flat, wide = (
            sketch.input(shape, dtype) for shape in ((length, 19), (2 * length,), (19, length))
        )
        total = FLOAT32 if dtype.is_float else INT32

        def running_sum(build, step, states):
            return [build.map((19,), total, lambda at: load(states[0], at) + load(rows, (step, *at)))]

        (carry,) = sketch.scan(length, [sketch.weights((19,), total)], running_sum)
        return sketch.finish(
            [
                sketch.transpose(rows, (1, 0)),
                sketch.transpose(wide, (1, 0)),
                concatenated(sketch, [wide, sketch.each(abs, wide), sketch.input((19, 1), dtype)], 1),
                sliced(sketch, flat, 0, length, 2 * length),
                sketch.map((length, 2), dtype, lambda at: load(flat, [2 * length - 1 - at[0] * 2 - at[1]])),
                sketch.map((length, length), total, lambda at: cast((at[0] * 3 + at[1]) % length, total)),
                sketch.reduce((19,), total, Fold.SUM, (length,), lambda at, k: load(wide, (*at, *k))),
                sketch.reduce((length,), total, Fold.SUM, (19,), lambda at, k: load(rows, (*at, *k))),
                sketch.reduce((length,), total, Fold.MINIMUM, (19,), lambda at, k: load(wide, (*k, *at))),
                sketch.scatter(
                    (length,), total, lambda at: cast(at[0], total), (2, length),
                    lambda at: (at[1:], cast(load(wide, at), total)), accumulates=True,
                ),
                carry.history,
            ]
        )  # fmt: skip

    with eager_threads():
        assert_right_at(build, (50,), LENGTHS)


def test_the_arena_follows_the_largest_size():
    def build(length):
        sketch = Sketch()
        return sketch.finish([sketch.convolution(sketch.convolution(sketch.input((1, 1, length, 8)), 64), 8)])

    program = generalised(build, (50,)).compile()
    capacities = [
        program.entry.call_resize([length]) and len(program.arena) for length in (10, 5000, 20, 4000)
    ]
    assert 0 < capacities[0] < capacities[1] == capacities[2] == capacities[3] < 2 * 5000 * 64 * 4
