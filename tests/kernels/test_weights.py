"""A tensor is packed once, whatever the shapes and nodes that read it."""

from dataclasses import replace

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels import blobs
from litekiln.kernels.cpu.compiler import emit_kernels
from litekiln.kernels.cpu.contraction import packing
from litekiln.kernels.cpu.contraction.weight_format import choose_formats
from litekiln.kernels.cpu.kernel import Weights
from litekiln.kernels.cpu.planning.schedule import Run
from litekiln.kernels.cpu.targets.catalogue import TARGETS, runnable_targets
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Contract
from tests.kernels.support import Sketch

FLOAT32, INT8, UINT8 = DType.FLOAT32, DType.INT8, DType.UINT8
SHAPES = [(1, 1, 1), (2, 1, 1), (1, 1, 7), (1, 5, 3), (1, 30, 40)]


def convolved(pixels, weights, **options):
    sketch = Sketch()
    source = sketch.input((*pixels, weights.shape[3]), weights.dtype)
    dtype = FLOAT32 if weights.dtype.is_float else DType.INT32
    return sketch.finish([sketch.contract((*pixels, weights.shape[0]), dtype, source, weights, **options)])


def packed_names(sketch, target):
    calls = emit_kernels(sketch.schedule(target)).calls.values()
    arguments = [argument for own in calls for call in own for argument in call.task.arguments]
    return {blobs.digest(argument.contents) for argument in arguments if isinstance(argument, Weights)}


@pytest.mark.parametrize("target", ["avx2", "avx512-vnni", "neon", "neon-i8mm"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((72, 1, 1, 40), FLOAT32), ((20, 2, 2, 32), UINT8), ((2, 1, 3, 3), INT8)], ids=str
)
def test_every_shape_packs_the_same_bytes(target, shape, dtype):
    weights = Sketch().weights(shape, dtype)
    zero = {"weight_zero": 100} if dtype is UINT8 else {}
    first, *others = (packed_names(convolved(pixels, weights, **zero), target) for pixels in SHAPES)
    assert first and all(names == first for names in others)


def test_nodes_and_programs_hold_one_copy_and_pack_it_once(monkeypatch):
    packings = []
    monkeypatch.setattr(
        packing, "_pack", lambda *given, pack=packing._pack: packings.append(1) or pack(*given)
    )

    def unrolled(rows):
        sketch = Sketch()
        state = sketch.input((1, 1, rows, 128))
        for _ in range(5):
            state = sketch.contract(
                state.shape, FLOAT32, state, Buffer.constant(np.eye(128, dtype=np.float32)[:, None, None])
            )
        return sketch.finish([state]).checked()

    programs = [unrolled(1), unrolled(50)]
    assert len(packings) == 1
    assert all(128 * 128 * 4 < program.constant_bytes < 2 * 128 * 128 * 4 for program in programs)
    assert programs[0]._constants[-1] is programs[1]._constants[-1]


def formats_of(shape, dtype, target, values=None):
    weights = Sketch().weights(shape, dtype) if values is None else Buffer.constant(values)
    runs = convolved((1, 2, 9), weights).nodes(Run, target)
    (contract,) = [run.step for run in runs if isinstance(run.step, Contract)]
    return choose_formats(contract, TARGETS[target])


@pytest.mark.parametrize(
    ("shape", "dtype", "target", "expected"),
    [
        ((64, 1, 1, 64), INT8, "neon", ["PairwiseMicrokernel BY_PLANE"]),
        ((64, 1, 1, 64), INT8, "neon-dot", ["LaneMicrokernel BY_PLANE"]),
        ((64, 1, 1, 64), INT8, "neon-i8mm", ["MatrixMicrokernel BY_PLANE"]),
        ((64, 1, 1, 12), INT8, "neon-i8mm", ["LaneMicrokernel BY_PLANE"]),
        ((4, 1, 1, 64), FLOAT32, "avx512", ["SpreadMicrokernel BY_PLANE"]),
        ((4, 1, 9, 1), FLOAT32, "avx512", ["Microkernel COLUMNS_LAST"]),  # a filter bank keeps its order
        ((24, 1, 1, 96), FLOAT32, "avx512", ["Microkernel BY_PLANE", "SpreadMicrokernel BY_PLANE"]),
        ((16, 3, 3, 16), INT8, "avx512-vnni", ["Microkernel COLUMNS_LAST"]),
    ],
    ids=str,
)
def test_each_format_is_chosen_for_the_layers_that_it_was_made_for(shape, dtype, target, expected):
    formats = formats_of(shape, dtype, target)
    assert [f"{type(each.microkernel).__name__} {each.order.name}" for each in formats] == expected


def test_large_weights_that_float16_holds_exactly_stay_in_it():
    values = np.random.default_rng(0).integers(-4, 5, (300, 1, 1, 256)).astype(np.float32)
    assert formats_of(values.shape, FLOAT32, "avx2", values)[0].microkernel.stores_halves
    assert not formats_of(values.shape, FLOAT32, "avx2", values / 3)[0].microkernel.stores_halves
    convolved((1, 2, 9), Buffer.constant(values)).checked()


@pytest.mark.parametrize("target", runnable_targets())
def test_rounds_of_zeros_are_skipped_and_nine_bit_weights_are_split(target):
    values = Sketch().array((40, 3, 3, 32), UINT8)
    values[:, :, :, 8:24] = values[16:, 0] = 200
    convolved((1, 6, 7), Buffer.constant(values), weight_zero=200).checked(target)
    (weight_format, *_) = formats_of(values.shape, UINT8, "avx512-vnni")
    whole = replace(weight_format, planes=range(3))
    index = packing.pack(values.reshape(40, -1).astype(np.int16) - 200, whole).index
    assert len(index.sources) > whole.unit_count // whole.span
    assert index.is_live.mean() < 0.7
