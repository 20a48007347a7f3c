"""Resizing, failures after the claim, and the lifetimes of delegates and interpreters."""

import ctypes
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from litekiln import plugin
from litekiln.graph.errors import BackendUnavailableError
from litekiln.graph.tensor import DType
from litekiln.kernels.backend import Backend, Entry, Program
from litekiln.kernels.cpu.backend import CpuBackend
from litekiln.kernels.llvm import jit
from litekiln.kernels.llvm.function import Module
from litekiln.lowering import graph_lowering as lowering
from litekiln.partitioning import backends, partition
from litekiln.plugin import observe
from litekiln.tflite import fast_invoke
from tests.delegate.models import integers, quantized_network, split_network, start
from tests.support import model_bytes, seeded_inputs
from tests.support.case import assert_matches
from tests.support.host import delegated, logged_warnings, make_delegate, oracle, python_calls, run_steps

GRAPH = quantized_network()
MODEL, STEPS = model_bytes(GRAPH), seeded_inputs(GRAPH)
EXPECTED = run_steps(oracle(MODEL), STEPS)


def assert_right(interpreter, steps=STEPS):
    assert_matches(
        run_steps(interpreter, steps), EXPECTED if steps is STEPS else run_steps(oracle(MODEL), steps)
    )


def at_size(height, width=8):
    return seeded_inputs(GRAPH, shapes=[(1, height, width, 16)], count=1)


def test_even_the_first_inference_runs_no_python():
    interpreter = delegated(model_bytes(split_network()))
    interpreter.allocate_tensors()
    with python_calls() as names:
        interpreter._interpreter.Invoke(0)
    assert names == ["__exit__", "python_calls"]


@pytest.fixture
def compiling_each_shape(monkeypatch):
    monkeypatch.setattr(CpuBackend, "takes_free_sizes", False)


def test_a_shape_seen_before_is_prepared_with_no_python(compiling_each_shape):
    interpreter = delegated(MODEL)
    assert_right(interpreter, at_size(8) + at_size(3))
    with python_calls() as names:
        assert_right(interpreter, at_size(8) + at_size(3))
    assert not {"prepare", "_select"} & set(names)


def test_old_shapes_are_dropped_and_come_back_from_the_cache(monkeypatch, compiling_each_shape):
    monkeypatch.setattr(partition, "VARIANTS_KEPT", 2)
    with observe() as observation:
        interpreter = delegated(MODEL)
    programs = []
    for height in (3, 2, 3, 5):  # going back to 3 takes no Python, and still counts as a use
        assert_right(interpreter, at_size(height))
        programs.append(weakref.ref(observation.partitions[0].variant.program))
    gc.collect()
    assert [program() is not None for program in programs] == [True, False, True, True]
    with python_calls() as names:
        assert_right(interpreter, at_size(2))
    assert "compile_object" not in names


def test_an_empty_batch_between_full_ones():
    empty = seeded_inputs(GRAPH, shapes=[(0, 8, 8, 16)], count=1)
    results = run_steps(delegated(MODEL), STEPS + empty + STEPS)
    assert_matches(results, [*EXPECTED, [np.zeros((0, 8, 8, 16), np.int8)], *EXPECTED])


def test_an_impossible_size_is_an_error_at_allocation_that_does_no_harm():
    interpreter = delegated(MODEL)
    assert_right(interpreter)
    interpreter.resize_tensor_input(0, (1, 8, 8, 5))
    with pytest.raises(RuntimeError, match=r"litekiln: .* at function \w+ \[\w+\.py:\d+\]"):
        interpreter.allocate_tensors()
    assert_right(interpreter)


def test_inputs_are_left_unchanged_and_buffers_may_move():
    with observe() as observation:
        interpreter = delegated(MODEL)
    places = set()
    for steps in (at_size(2), at_size(300, 40), at_size(2)):  # the arena grows, and so it moves
        assert_right(interpreter, steps)
        np.testing.assert_array_equal(interpreter.get_tensor(0), steps[0][0])
        places.add((observation.partitions[0].variant, interpreter.tensor(0)().ctypes.data))
    assert len({variant for variant, _ in places}) == 2
    assert len(places) == 3


def test_an_inference_after_a_failed_one_succeeds(backend):
    builder, indices = start((2,), dtype=DType.INT32)
    content = model_bytes(builder.finish([builder.add("GATHER", [integers(5, 6, 7), indices])]))
    interpreter = delegated(content, backend)
    with pytest.raises(RuntimeError, match="litekiln: "):
        run_steps(interpreter, [[integers(0, 3)]])
    assert_matches(run_steps(interpreter, [[integers(2, 0)]]), [[integers(7, 5)]])


def fail(*_, **__):
    raise MemoryError("injected")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(CpuBackend, "compile"), (Module, "define"), (jit, "_verified"), (jit.Library, "__init__")],
    ids=["passes", "emitting", "code generation", "loading"],
)
def test_a_failure_after_the_claim_gives_right_outputs_and_one_warning(monkeypatch, owner, name):
    graph = split_network()
    content, steps = model_bytes(graph), seeded_inputs(graph) + seeded_inputs(graph, shapes=[(1, 3, 4, 8)])
    interpreter = delegated(content)
    monkeypatch.setattr(owner, name, fail)
    with logged_warnings() as warnings:
        assert_matches(run_steps(interpreter, steps), run_steps(oracle(content), steps), "sum")
    assert len(warnings) == 1
    assert "CpuAcc failed" in warnings[0]


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [
        (plugin, "find_stride", 1),
        (plugin, "decide", 1),
        (lowering, "infer_shapes", 3),
        (plugin, "node_functions", 1),
    ],
)
def test_a_failure_before_the_claim_gives_right_outputs(monkeypatch, owner, name, count):
    monkeypatch.setattr(owner, name, fail)
    with logged_warnings() as warnings:
        assert_right(delegated(MODEL))
    assert len(warnings) == count
    assert "injected" in warnings[0]


class LostDevice(Backend, Program):
    def compile(self, computation, *keys):
        return self

    def run(self, tensors, threads=1):
        raise BackendUnavailableError("the device is gone")

    profile = run


def test_a_device_that_is_lost_hands_over_within_the_inference(monkeypatch):
    create = backends.create_backend
    monkeypatch.setattr(
        backends,
        "create_backend",
        lambda name, *rest: LostDevice() if name == "GpuAcc" else create(name, *rest),
    )
    with logged_warnings() as warnings, observe() as observation:
        assert_right(delegated(MODEL, "GpuAcc"))
    assert len(warnings) == 1
    assert observation.partitions[0].variant.backend == "CpuAcc"


@pytest.mark.parametrize("is_shared", [True, False], ids=["one delegate", "many delegates"])
def test_fifty_interpreters_on_many_threads(tmp_path, is_shared):
    options = {"cache-dir": str(tmp_path / "cache")}
    shared = make_delegate(options=options)

    def create(number):
        delegate = shared if is_shared else make_delegate(options=options)
        return oracle(MODEL, experimental_delegates=[delegate], num_threads=1 + number % 2)

    with logged_warnings() as warnings, ThreadPoolExecutor(8) as pool:
        interpreters = list(pool.map(create, range(50)))
        while interpreters:
            list(pool.map(assert_right, interpreters))
            list(pool.map(lambda _: interpreters.pop(len(interpreters) // 3) and None, range(25)))
    assert not warnings


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_order_of_destruction_frees_everything(order):
    gc.collect()
    before = len(plugin._plugins), len(plugin._partitions)
    delegate = make_delegate()
    holders = [[oracle(MODEL, experimental_delegates=[delegate])] for _ in range(2)] + [[delegate]]
    for position in order:
        if position == 2:  # as a C host may, whatever still uses it
            delegate.__del__()
        holders[position].clear()
        for holder in filter(None, holders[:2]):
            assert_right(holder[0])
    assert (len(plugin._plugins), len(plugin._partitions)) == before


def test_programs_in_a_cycle_of_garbage_are_freed():
    with observe() as observation:
        interpreter = delegated(MODEL)
    assert_right(interpreter)
    cycle = [observation.partitions.pop().variant.program]
    cycle.append(cycle)
    program = weakref.ref(cycle[0])
    del interpreter, cycle
    gc.collect()
    assert program() is None


@pytest.mark.parametrize(
    ("option", "wanted", "usable", "expected"),
    [("0", None, 4, 1), ("0", 3, 4, 3), ("0", 8, 4, 4), ("2", 1, 4, 2), ("2", 8, 4, 2), ("8", 1, 3, 3)],
)
def test_the_thread_count_that_a_program_gets(monkeypatch, option, wanted, usable, expected):
    counts = []
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    spy = signature(lambda state, tensors, threads: counts.append(threads) or 0)
    entry = Entry(ctypes.cast(spy, ctypes.c_void_p).value, 0)
    monkeypatch.setattr(partition, "usable_processors", lambda: usable)
    monkeypatch.setattr(partition, "FastPath", lambda _, *rest: fast_invoke.FastPath(entry, *rest))
    run_steps(delegated(MODEL, options={"number-of-threads": option}, num_threads=wanted), STEPS[:1])
    assert counts == [expected]
