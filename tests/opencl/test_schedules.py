"""The loop nests: every tiling of each primitive, and the chains that share a launch."""

import itertools

import pytest

from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.expression import FLOAT32, INT32, INT64, as_index, cast, clamp, load
from litekiln.kernels.ir.indexing import load_padded
from litekiln.kernels.ir.primitives import Fold, Window
from litekiln.opencl.schedule import Scheduler
from tests.opencl.devices import DEVICES
from tests.opencl.support import Sketch

INT8, UINT8, INT16 = DType.INT8, DType.UINT8, DType.INT16


def convolve(sketch, source, outputs, taps=1, groups=1, stride=1, dilation=1, weights=None, dtype=None):
    """With padding, a bias, and for integers zero points."""
    batch, height, width, channels = source.shape
    is_float = source.dtype.is_float
    shape = (batch, ceil_divide(height, stride), ceil_divide(width, stride), outputs)
    weights = weights or sketch.weights((outputs, taps, taps, channels // groups), source.dtype)
    sums = FLOAT32 if is_float else INT64 if source.dtype is INT16 else INT32
    bias = sketch.weights((outputs,), FLOAT32 if is_float else INT16)

    def epilogue(total, at):
        biased = total + cast(load(bias, at[3:]), sums)
        return clamp(biased, -50, 50) if is_float else biased

    return sketch.contract(
        shape,
        dtype or sums,
        source,
        weights,
        epilogue,
        window=Window((stride, stride), (dilation, dilation), (taps // 2 * dilation,) * 2),
        input_zero=0 if is_float else 100,
        weight_zero=131 if source.dtype is UINT8 else 0,
        accumulator=sums,
    )


@pytest.fixture
def force(monkeypatch):
    """Each stage takes the tiling that is nearest to (height, width, split)."""
    allowed = Scheduler._allowed

    def forced(*wanted):
        def distance(tiling):
            shape = tiling.height, tiling.width, tiling.split
            return [abs(a - b) for a, b in zip(shape, wanted, strict=True)]

        monkeypatch.setattr(Scheduler, "_allowed", lambda *args: [min(allowed(*args), key=distance)])

    return forced


TILES = [(4, 8, 1), (2, 4, 2), (1, 4, 16), (1, 1, 1)]
TILED_CASES = [
    pytest.param(tile, dtype, marks=() if row == column else pytest.mark.slow)
    for (row, tile), (column, dtype) in itertools.product(
        enumerate(TILES), enumerate([FLOAT32, INT8, UINT8, INT16])
    )
]


@pytest.mark.parametrize(("tile", "dtype"), TILED_CASES, ids=str)
def test_contractions(force, tile, dtype):
    force(*tile)
    sketch = Sketch()
    wide, image, even = (sketch.input(shape, dtype) for shape in ((2, 1, 3, 144), (1, 5, 3, 3), (1, 3, 4, 8)))
    matrices = (2, 5, 1, 1, 144)
    outputs = [
        convolve(sketch, wide, 8),
        convolve(sketch, image, 6, taps=3, stride=2),
        convolve(sketch, even, 8, taps=3, groups=8),
        convolve(sketch, even, 6, taps=2, groups=2, dilation=2),
        convolve(sketch, sketch.input((1, 1, 5, 135), dtype), 3),
        convolve(
            sketch, wide, 5, weights=(sketch.input if tile[1] == 4 else sketch.weights)(matrices, dtype)
        ),
    ]
    sketch.finish(outputs).check("discrete")


@pytest.mark.parametrize("tile", [(1, 1, 1), (4, 1, 4), (1, 1, 128)], ids=str)
def test_reductions(force, tile):
    force(*tile)
    sketch = Sketch()
    floats, bytes_, flags = (sketch.input((300, 12), dtype) for dtype in (FLOAT32, INT8, DType.BOOL))
    rows = sketch.view(floats, (12, 300))
    outputs = [
        sketch.reduce((12,), FLOAT32, Fold.SUM, (300,), lambda at, inner: load(rows, (*at, *inner))),
        sketch.reduce((12,), INT32, Fold.PRODUCT, (300,), lambda at, inner: load(bytes_, (*inner, *at)) | 1),
        sketch.reduce((), FLOAT32, Fold.MINIMUM, (300, 12), lambda _, inner: load(floats, inner)),
        sketch.reduce((300,), DType.BOOL, Fold.MAXIMUM, (12,), lambda at, inner: load(flags, (*at, *inner))),
        sketch.reduce(
            (12,),
            FLOAT32,
            Fold.SUM,
            (300,),
            lambda at, inner: load(rows, (*at, *inner)) * 0.1,
            is_ordered=True,
        ),
    ]
    sketch.finish(outputs).check("discrete")


def test_a_long_reduction_is_shared_between_work_groups():
    sketch = Sketch()
    source = sketch.input((2, 20_001), INT8)
    total = sketch.reduce((2,), INT32, Fold.SUM, (20_001,), lambda at, inner: load(source, (*at, *inner)))
    program = sketch.finish([total]).check("discrete")
    assert " ".join(workload.name for workload in program.workloads).count("Reduce") == 2


@pytest.mark.parametrize("device", ["discrete", "tiny"])
def test_scatters_keep_their_order_where_points_collide(device):
    sketch, outputs = Sketch(), []
    for count, width, accumulates in itertools.product((9, 300), (1, 5), (False, True)):
        rows = sketch.given(sketch.array((count,), INT8) // 20)
        updates = sketch.given(sketch.array((count, width), FLOAT32) / 7)

        def write(at, rows=rows, updates=updates):
            return (load(rows, at[:1]), at[1]), load(updates, at)

        outputs.append(
            sketch.scatter(
                (4, width), FLOAT32, lambda at: at[0], updates.shape, write, accumulates=accumulates
            )
        )
    sketch.finish(outputs).check(device)


def inverted_residual(sketch, side, dtype):
    source = sketch.input((1, side, side, 8), dtype)
    value = convolve(sketch, source, 8, taps=3, groups=8, dtype=dtype)
    return convolve(sketch, convolve(sketch, value, 4, dtype=dtype), 8, dtype=dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
def test_layers_that_stay_within_a_pixel_share_a_launch(device, dtype):
    sketch = Sketch()
    assert sketch.finish([inverted_residual(sketch, 13, dtype)]).check(device).launch_count == 1


def test_local_memory_keeps_a_chains_intermediates_off_the_bus():
    sketch = Sketch()
    sketch.finish([inverted_residual(sketch, 13, FLOAT32)])
    near, far = (sketch.check(device).workloads[0].bytes_moved for device in ("discrete", "mobile"))
    assert far - near == 13 * 13 * (8 + 4) * 4


@pytest.mark.parametrize("shape", [(1, 40, 40, 8), (100, 4, 4, 8)], ids=str)
def test_a_window_over_other_groups_results_waits_for_the_next_launch(shape):
    sketch = Sketch()
    first = convolve(sketch, sketch.input(shape), 8, taps=3, groups=8)
    assert sketch.finish([convolve(sketch, first, 8, taps=3, groups=8)]).check("discrete").launch_count == 2


@pytest.mark.parametrize("reach", [0, 1])
def test_a_row_statistic_and_its_readers(reach):
    """A reader that also looks at the next row must not share the launch."""
    sketch = Sketch()
    source = sketch.input((301, 96))
    greatest = sketch.reduce(
        (301,), FLOAT32, Fold.MAXIMUM, (96,), lambda at, inner: load(source, (*at, *inner))
    )
    centred = sketch.map(
        source.shape, FLOAT32, lambda at: load(source, at) - load_padded(greatest, [at[0] + reach], 0)
    )
    assert sketch.finish([centred]).check("discrete").launch_count == 1 + reach


@pytest.mark.parametrize(
    ("device", "pixels", "is_one_launch"),
    [("discrete", 1, True), ("discrete", 900, False), ("tiny", 2, True)],
)
def test_loops_run_inside_a_kernel_or_from_the_launch_list(device, pixels, is_one_launch):
    sketch = Sketch()
    state, sequence = sketch.input((1, 1, pixels, 16)), sketch.input((3, 16))
    weights = sketch.weights((16, 1, 1, 16))

    def body(build, step, states):
        def epilogue(total, at):
            return clamp(total + load(sequence, (step, at[3])), -9, 9)

        return [build.contract(state.shape, FLOAT32, states[0], weights, epilogue)]

    (carry,) = sketch.scan(3, [state], body)
    program = sketch.finish([carry.history], updates=((state, carry.state),)).check(device)
    assert (program.launch_count == 1) == is_one_launch


def test_a_kernel_with_more_buffers_than_arguments():
    sketch = Sketch()
    terms = [sketch.input((3,), INT32) for _ in range(300)]
    total = sketch.map((3,), INT32, lambda at: sum((load(term, at) for term in terms), as_index(0)))
    sketch.finish([total]).check()


def test_outputs_that_no_step_computes():
    sketch = Sketch()
    source, empty = sketch.input((5,)), sketch.weights((0, 3))
    sketch.finish([source, source, sketch.weights((2,)), empty]).check()
    assert sketch.finish([empty]).check().launch_count == 0
