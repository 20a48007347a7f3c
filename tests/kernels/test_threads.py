"""Threads share out a workload's elements, so their number never changes a bit."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.planning.schedule import Parallel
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
    shared = [node for node in sketch.nodes(Parallel) if node.threads >= max(COUNTS)]
    assert len(shared) >= 4, "the layers are too small to be shared"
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


def test_a_worker_that_is_interrupted_in_its_sleep_works_again():
    """A handler that outlasts a wake-up makes the worker start its wait afresh."""
    run_in_child("""
        before = set(os.listdir("/proc/self/task"))
        sketch.outputs(program, 2)
        (worker,) = set(os.listdir("/proc/self/task")) - before
        time.sleep(0.1)
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGHUP, libc.sleep)  # so the handler is sleep(1)
        libc.tgkill(os.getpid(), int(worker), signal.SIGHUP)
        time.sleep(0.1)
        sketch.outputs(program, 2)
        time.sleep(1.1)
        pool.slots[1].holder = 0
        for _ in range(2000):
            sketch.outputs(program, 2)
            if pool.slots[1].holder == 1:
                sys.exit(0)
        sys.exit("the worker took no region")
    """)


def test_a_worker_rests_once_it_has_cost_more_than_it_saves():
    run_in_child("""
        sketch.outputs(program, 2)
        charge = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(runtime.library.address("litekiln_charge"))
        address, now, pool.threads, pool.has_fine_clocks = host.address_of(pool), time.monotonic_ns(), 2, 1
        pool.accounts[1].since = pool.accounts[1].debt = 0
        charge(address, 3_000_000, now)
        assert pool.threads == 2, "one lost time slice is forgiven"
        charge(address, 10**9, now)
        assert pool.threads == 1 and pool.accounts[1].since > now
        pool.accounts[1].since, serial = 2**62, pool.serial
        assert_all_equal(sketch.outputs(program, 2), sketch.expected())
        assert pool.serial == serial, "a resting worker gets no job"
        pool.accounts[1].since = 0
        sketch.outputs(program, 2)
        assert pool.serial > serial
    """)


def run_in_child(script):
    """With a pool of its own."""
    preamble = """
        import ctypes, os, signal, sys, time
        from litekiln.kernels import host
        from litekiln.kernels.cache import Cache
        from litekiln.kernels.cpu.runtime.program import Runtime
        from tests.kernels.support import Sketch, assert_all_equal
        sketch = Sketch()
        sketch.finish([sketch.convolution(sketch.input((1, 40, 40, 128)), 128)])
        program, runtime = sketch.compile(), Runtime.shared(Cache(None))
        pool = runtime.pool
        pool.has_fine_clocks = 0  # so that a busy machine rests no worker
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(preamble + script)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
