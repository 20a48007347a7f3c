"""Images, bands and views: each is chosen where it should be, and changes no result."""

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.planning.schedule import For, ForBands, ForImages, Run
from litekiln.kernels.cpu.targets.catalogue import TARGETS, runnable_targets
from litekiln.kernels.ir.expression import load
from tests.kernels.layers import concatenated, random_chain, sliced
from tests.kernels.small_caches import eager_threads, small_caches
from tests.kernels.support import Sketch, assert_all_equal
from tests.kernels.wide_vectors import WIDE, wide_vectors

FLOAT32, INT8 = DType.FLOAT32, DType.INT8
both_types = pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)


def inverted_residuals(shape, dtype):
    sketch = Sketch()
    image = sketch.convolution(sketch.input(shape, dtype), 16, 3, border=1)
    for _ in range(2):
        wide = sketch.convolution(sketch.convolution(image, 96), None, 3, border=1)
        image = sketch.each(lambda a, b: (a + b) / 2, image, sketch.convolution(wide, 16))
    return sketch.finish([image])


def assert_right_on_any_threads(sketch, target=None):
    program, expected = sketch.compile(target), sketch.expected()
    for threads, poison in ((1, 0xFF), (2, 0x7B), (5, 0xFF)):
        program.arena.fill(poison)
        for got, wanted in zip(sketch.outputs(program, threads), expected, strict=True):
            tolerance = 1e-3 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)
    return program


@both_types
@pytest.mark.parametrize("target", TARGETS)
def test_the_costs_choose_loops_for_large_work_only(target, dtype):
    def loops(shape):
        sketch = inverted_residuals(shape, dtype)
        return len(sketch.nodes(ForImages, target)), bool(sketch.nodes(ForBands, target))

    assert loops((1, 8, 8, 3)) == loops((3, 4, 4, 3)) == (0, False)
    assert loops((1, 1000, 200, 3)) == (0, True)
    assert loops((200, 12, 12, 3)) == (1, False)
    assert loops((4, 1000, 200, 3)) == (1, True)


def test_working_memory_follows_neither_the_batch_nor_the_height():
    def arena_bytes(shape):
        return inverted_residuals(shape, INT8).compile().arena_bytes

    assert arena_bytes((256, 40, 40, 3)) == arena_bytes((64, 40, 40, 3))
    assert arena_bytes((1, 2000, 200, 3)) < 2000 * 200 * 96 / 2  # half of one inner tensor


def test_a_batch_of_single_pixels_reads_its_weights_once():
    sketch = Sketch()
    sketch.finish([sketch.convolution(sketch.convolution(sketch.input((2000, 1, 1, 512)), 512), 512)])
    assert not sketch.nodes(ForImages)


@pytest.mark.parametrize("seed", range(16))
def test_chains_are_right_in_bands_and_image_by_image(seed):
    targets = runnable_targets()
    with small_caches(), eager_threads():
        assert_right_on_any_threads(random_chain(seed), targets[seed % len(targets)])


@pytest.mark.parametrize("seed", [1, 4, 6])
def test_chains_are_right_with_sixteen_lanes_on_any_processor(seed):
    with wide_vectors(), small_caches(), eager_threads():
        assert_right_on_any_threads(random_chain(seed), WIDE)


def test_the_random_chains_reach_every_kind_of_step():
    with small_caches():
        runs = [run for seed in range(16) for run in random_chain(seed).nodes(Run, "avx2") if run.pace]
        assert any(random_chain(seed).nodes(ForImages) for seed in range(16))
    assert {run.method.name for run in runs} == {"map", "reduce", "dense", "depthwise", "winograd"}
    assert any(run.slides for run in runs)


def methods(sketch):
    return [run.method.name for run in sketch.nodes(Run)]


@both_types
def test_branches_write_straight_into_their_concatenation(dtype):
    sketch = Sketch()
    stem = sketch.convolution(sketch.input((2, 9, 11, 8), dtype), 16)
    branches = [stem, sketch.convolution(stem, None, 3, border=1), sketch.convolution(stem, 20)]
    sketch.finish([sketch.convolution(concatenated(sketch, branches, 3), 5, 2, border=1)])
    assert methods(sketch)[-4:] == ["dense", "depthwise", "dense", "dense"]
    assert_right_on_any_threads(sketch)


def test_heads_write_straight_into_the_callers_tensor():
    sketch = Sketch()
    heads = [sketch.convolution(sketch.input((1, side, side, 16)), 16) for side in (6, 3)]
    sketch.finish([concatenated(sketch, [sketch.view(head, (1, head.size // 4, 4)) for head in heads], 1)])
    assert methods(sketch) == ["dense", "dense"]
    assert sketch.checked().arena_bytes < heads[0].byte_count


@pytest.mark.parametrize(("axis", "start", "stop", "copies"), [(3, 16, 48, 0), (1, 2, 7, 0), (3, 3, 35, 1)])
def test_a_layer_reads_a_slice_where_it_lies_unless_it_splits_a_plane(axis, start, stop, copies):
    sketch = Sketch()
    wide = sketch.convolution(sketch.input((1, 9, 11, 16)), 64)
    sketch.finish([sketch.convolution(sliced(sketch, wide, axis, start, stop), 16)])
    assert methods(sketch).count("map") == copies
    sketch.checked()


def test_a_scan_is_a_loop_of_the_tree():
    sketch = Sketch()
    start = sketch.input((8,))
    (carry,) = sketch.scan(
        5, [start], lambda build, _, states: [build.map((8,), FLOAT32, lambda at: load(states[0], at) + 1)]
    )
    (loop,) = sketch.finish([carry.state]).nodes(For)
    assert loop.count == 5
    assert_all_equal(sketch.outputs(sketch.compile()), [sketch.values[start] + 5])


def test_the_schedule_prints_as_a_tree():
    lines = str(inverted_residuals((4, 1000, 200, 3), INT8).schedule("neon")).splitlines()
    headings = [
        "Allocate for each program",
        "Parallel on",
        "For each of 4 groups",
        "For bands of",
        "Slide the",
    ]
    indents = [next(line.index(heading) for line in lines if heading in line) for heading in headings]
    assert indents == sorted(set(indents))
    assert any("planes of 4, halo (1, 1, 1, 1)" in line for line in lines)
    assert any("= depthwise(" in line and "rows below" in line for line in lines)
