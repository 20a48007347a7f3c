"""A partition's second shape gets a program for all sizes, which native code prepares."""

import numpy as np
import pytest

from litekiln.graph.tensor import DType, TensorInfo
from litekiln.kernels.cpu import compiler
from litekiln.kernels.cpu.backend import CpuBackend
from litekiln.plugin import observe
from tests.delegate.models import convolve, integers, left_to_tflite, quantized_network, split_network, start
from tests.delegate.operators.layers import Layers
from tests.delegate.programs import Scope
from tests.delegate.test_claims import behind_where
from tests.delegate.test_control_flow import noise, recurrence
from tests.support import model_bytes, random_array, seeded_inputs
from tests.support.case import assert_matches
from tests.support.host import EAGER, delegated, logged_warnings, oracle, python_calls, run_steps


class Subject:
    """A model under litekiln, whose every result is compared with the oracle's."""

    def __init__(self, graph, options=EAGER, tolerance="exact"):
        self._graph, self._model, self._tolerance = graph, model_bytes(graph), tolerance
        with observe() as observation:
            self.interpreter = delegated(self._model, options=options)
        self.partitions = observation.partitions

    def run(self, *sizes):
        """Each of `sizes` is the shape of the one input, or a list with a shape for each input."""
        all_shapes = [shapes if isinstance(shapes, list) else [shapes] for shapes in sizes]
        return self.feed([seeded_inputs(self._graph, shapes=shapes, count=1)[0] for shapes in all_shapes])

    def feed(self, steps):
        """Whether litekiln ran any Python."""
        with logged_warnings() as warnings, python_calls() as names:
            results = run_steps(self.interpreter, steps)
        assert not warnings
        assert_matches(results, run_steps(oracle(self._model), steps), self._tolerance)
        return "guarded" in names  # which wraps each of the plugin's callbacks

    def free_size_counts(self, partition=0):
        """For each of the partition's programs."""
        variants = self.partitions[partition].variants
        return sorted(len(variant.pattern.groups) if variant.pattern else 0 for variant in variants)


@pytest.fixture
def compilations(monkeypatch):
    computations, compile_computation = [], compiler.compile_computation

    def note_and_compile(computation, *rest):
        computations.append(computation)
        return compile_computation(computation, *rest)

    monkeypatch.setattr(compiler, "compile_computation", note_and_compile)
    return computations


def negation(shape, signature=None):
    builder, x = start(shape, signature)
    return builder.finish([builder.add("NEG", [x])])


def test_sizes_never_seen_run_no_python_and_neither_does_the_first():
    subject = Subject(quantized_network())
    assert subject.run((1, 8, 8, 16), (2, 9, 12, 16))
    assert not subject.run((3, 2, 33, 16), (2, 40, 5, 16), (1, 7, 7, 16))
    assert subject.partitions[0].variant.pattern
    assert not subject.run((1, 8, 8, 16))
    assert not subject.partitions[0].variant.pattern
    assert subject.free_size_counts() == [0, 3]


def test_a_further_axis_gets_a_program_that_replaces_the_last():
    subject = Subject(negation((3, 5, 7)))
    subject.run((3, 5, 7), (3, 6, 7))
    assert subject.free_size_counts() == [0, 1]
    subject.run((3, 6, 9))
    assert subject.free_size_counts() == [0, 2]
    assert not subject.run((3, 2, 7), (3, 50, 70))


def test_another_rank_starts_anew():
    subject = Subject(negation((3, 5)))
    subject.run((3, 5), (3, 6), (4,), (9,))
    assert not subject.run((3, 20), (17,), (3, 2), (2,))


def test_inputs_share_a_size_only_where_they_must():
    builder, x = start((5, 5), (-1, -1))
    y = builder.input("y", TensorInfo((5, 5), DType.FLOAT32), (-1, -1))
    subject = Subject(builder.finish([builder.add("SUB", [x, y])]))
    subject.run([(5, 5)] * 2, [(6, 6)] * 2)
    assert subject.free_size_counts() == [0, 2]
    assert not subject.run([(3, 11)] * 2)
    subject.run([(4, 9), (1, 9)], [(4, 9), (4, 1)], [(2, 7)] * 2)
    subject.interpreter.resize_tensor_input(0, (3, 7))
    with pytest.raises(RuntimeError, match=r"litekiln: .*broadcast"):
        subject.interpreter.allocate_tensors()
    assert not subject.run([(8, 3)] * 2)


@pytest.mark.parametrize(
    ("code", "filter_shape"), [("DEPTHWISE_CONV_2D", (1, 3, 3, 8)), ("CONV_2D", (8, 3, 3, 2))]
)
def test_the_groups_of_a_convolution_stay_fixed(code, filter_shape):
    builder, x = start((1, 5, 5, 8), (-1, -1, -1, -1))
    operands = [x, random_array(filter_shape, np.float32), random_array((8,), np.float32)]
    subject = Subject(builder.finish([builder.add(code, operands)]), tolerance="sum")
    subject.run((1, 5, 5, 8), (1, 6, 7, 8))
    assert subject.free_size_counts() == [0, 3]


def test_channels_that_a_free_size_gives_stay_fixed():
    builder, x = start((1, 5, 5, 4), (1, -1, -1, -1))
    zeros = integers(0, 0, 0, 0)
    halved = builder.add("STRIDED_SLICE", [x, zeros, zeros, integers(1, 1, 1, 2)], end_mask=15)
    subject = Subject(builder.finish([convolve(builder, halved)]), tolerance="sum")
    subject.run((1, 5, 5, 4), (1, 6, 7, 4))
    assert not subject.run((1, 9, 6, 3))


def test_a_quantized_product_of_any_depth():
    def shapes(depth):
        return [(1, depth, 130), (1, depth, 64)]

    layers = Layers("int16")
    left, right = shapes(5)
    operands = [layers.input(left), layers.input(right)]
    layers.add("BATCH_MATMUL", operands, adj_x=True, adj_y=False)
    subject = Subject(layers.graph())
    subject.run(shapes(5), [(10, 1, 130), (10, 1, 64)], shapes(7))
    assert subject.free_size_counts()[-1] > 0


def test_fixed_rows_of_a_slice_that_a_free_size_bounds():
    builder, x = start((20, 18))
    head = builder.add("STRIDED_SLICE", [x, integers(0, 0), integers(15, 18), integers(1, 1)])
    rows = builder.add("TILE", [head, integers(1, 4)])
    picked = builder.add("EMBEDDING_LOOKUP", [integers(2, 11), rows])
    joined = builder.add("CONCATENATION", [head, random_array((15, 1), np.float32)], axis=1)
    subject = Subject(builder.finish([rows, picked, joined]))
    subject.run((20, 18), (15, 18))
    assert not subject.run((17, 18))


def test_a_size_that_fails_a_guard_is_a_clear_error():
    builder, x = start((8,), (-1,))
    subject = Subject(builder.finish([builder.add("NEG", [builder.add("RESHAPE", [x, integers(-1, 4)])])]))
    subject.run((8,), (12,))
    subject.interpreter.resize_tensor_input(0, (14,))
    with pytest.raises(RuntimeError, match=r"litekiln: .*14"):
        subject.interpreter.allocate_tensors()
    assert not subject.run((40,), (12,))


def test_shape_values_cross_partitions_as_free_sizes():
    subject = Subject(split_network(), tolerance="sum")
    subject.run((1, 6, 6, 8), (1, 7, 9, 8))
    assert not subject.run((1, 5, 4, 8), (1, 6, 6, 8), (1, 12, 5, 8))


def test_a_tensor_filled_to_a_shape_is_computed_while_running():
    builder, x = start((2, 3), (-1, 3))
    ones = builder.add("FILL", [builder.add("SHAPE", [x]), np.float32(1)], shapes=[(2, 3)])
    later = left_to_tflite(builder, builder.add("NEG", [x]))
    subject = Subject(builder.finish([builder.add("ADD", [later, ones]), ones]))
    subject.run((2, 3), (4, 3))
    assert not subject.run((9, 3), (2, 3), (5, 3))


def test_a_shape_that_passes_through_floats_reaches_the_next_partition():
    builder, x = start((2, 6), (-1, 6))
    sizes = builder.add("CAST", [builder.add("SHAPE", [x])], dtype=DType.FLOAT32)
    scaled = builder.add("MUL", [sizes, np.float32([1.5, 1])])
    shape = builder.add("CAST", [scaled], dtype=DType.INT32)
    total = builder.add("REDUCE_MAX", [x, integers(0)], keep_dims=True)
    spread = builder.add("BROADCAST_TO", [left_to_tflite(builder, total), shape], shapes=[(3, 6)])
    Subject(builder.finish([spread])).run((2, 6), (4, 6), (7, 6), (2, 6), (4, 6))


def test_sizes_that_the_data_decides_run_no_python():
    def steps(*counts):
        return [[np.where(np.arange(12) < count, 2.5, -1).astype(np.float32)] for count in counts]

    subject = Subject(behind_where(), options={})
    subject.feed(steps(3, 5, 0))
    assert len(subject.partitions) == 2
    assert not subject.feed(steps(12, 2, 0, 3, 7))


def test_a_sequence_grows_with_no_python_in_a_loop_that_tflite_runs():
    def step(body, _counter, rows):
        row = body.add("REDUCE_MAX", [body.add("NEG", [rows]), integers(0)], keep_dims=True)
        return [body.add("CONCATENATION", [rows, row], axis=0)]

    main = Scope()
    count, first = main.takes((), DType.INT32), main.takes((1, 16), signature=(-1, 16))
    subject = Subject(main.model(*main.repeat(count, [first], step)))
    subject.feed([[np.int32(4), random_array((1, 16), np.float32)]])
    assert not subject.feed([[np.int32(30), random_array((1, 16), np.float32)]])
    assert any(variant.pattern for partition in subject.partitions for variant in partition.variants)


def test_a_claimed_loop_takes_any_length():
    subject = Subject(recurrence(), tolerance="sum")
    subject.feed([[noise(length, 1, 8)] for length in (5, 7)])
    assert not subject.feed([[noise(length, 1, 8)] for length in (2, 40)])


def test_an_input_that_stays_empty_leaves_the_others_free():
    builder, x = start((3, 4), (-1, 4))
    past = builder.input("past", TensorInfo((0, 4), DType.FLOAT32), (-1, 4))
    subject = Subject(builder.finish([builder.add("CONCATENATION", [past, x], axis=0)]))
    subject.run([(3, 4), (0, 4)], [(5, 4), (0, 4)])
    assert not subject.run([(9, 4), (0, 4)])


def test_a_general_program_that_fails_to_compile_is_tried_once(monkeypatch):
    failures, compile_plainly = [], CpuBackend.compile

    def compile_fixed_only(backend, computation, *rest):
        if computation.sizes:
            failures.append(computation)
            raise MemoryError("injected")
        return compile_plainly(backend, computation, *rest)

    monkeypatch.setattr(CpuBackend, "compile", compile_fixed_only)
    subject = Subject(negation((3,), (-1,)))
    subject.run((3,), (4,), (5,), (6,))
    assert len(failures) == 1
    assert [variant.backend for variant in subject.partitions[0].variants] == ["CpuAcc"] * 4


def test_a_cached_program_that_refuses_the_sizes_gives_way_to_a_new_one(monkeypatch, tmp_path, compilations):
    compile_plainly = compiler.compile_computation

    def compile_with_a_guard(computation, *rest):
        if computation.sizes:
            bool(computation.sizes.free[0] < 100)
        return compile_plainly(computation, *rest)

    monkeypatch.setattr(compiler, "compile_computation", compile_with_a_guard)
    graph, options = negation((3,), (-1,)), {"cache-dir": str(tmp_path / "cache")}
    Subject(graph, options).run((3,), (4,))
    Subject(graph, options).run((3,), (200,))
    assert len(compilations) == 3
    subject = Subject(graph, options)
    subject.run((3,), (300,), (50,))
    assert not subject.run((400,), (60,))
    assert len(compilations) == 3


def test_a_warm_start_at_other_sizes_compiles_nothing(tmp_path, compilations):
    graph, options = quantized_network(), {"cache-dir": str(tmp_path / "cache")}
    Subject(graph, options).run((1, 8, 8, 16), (1, 9, 12, 16))
    Subject(graph, options).run((1, 8, 8, 16), (1, 31, 6, 16))
    assert len(compilations) == 2
