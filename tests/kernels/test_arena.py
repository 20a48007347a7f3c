"""Buffers share the arena's bytes, but never while both are live."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import load
from litekiln.kernels.ir.primitives import Fold
from litekiln.kernels.passes.plan import make_plan, place_in_arena
from tests.kernels.support import Sketch


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9), st.integers(0, 4)), max_size=20))
def test_live_buffers_never_overlap(rows):
    lifetimes = {Buffer((size,), DType.INT8): (first, first + length) for size, first, length in rows}
    offsets, end = place_in_arena({buffer: buffer.size for buffer in lifetimes}, lifetimes)
    taken = [
        cell
        for buffer, (first, last) in lifetimes.items()
        for cell in itertools.product(
            range(first, last + 1), range(offsets[buffer], offsets[buffer] + buffer.size)
        )
    ]
    assert len(set(taken)) == len(taken)
    assert all(0 <= byte < end for _, byte in taken)
    assert end <= sum(buffer.size for buffer in lifetimes)


def test_a_view_keeps_its_source_alive():
    sketch = Sketch()
    early = sketch.each(abs, sketch.input((4, 6)))
    view, other = sketch.view(early, (24,)), sketch.each(abs, sketch.each(abs, sketch.input((24,))))
    sketch.finish([sketch.each(lambda a, b: a + b, view, other)])
    assert make_plan(sketch.computation).lifetimes()[early] == (0, 3)


def test_what_a_loop_reads_lasts_through_every_round():
    sketch = Sketch()

    def mixed(build, source, scale):
        """A reduction is a step of its own, whose result could take an earlier buffer's place."""
        return build.reduce(
            (40,), source.dtype, Fold.SUM, (40,), lambda at, k: load(source, k) * load(scale, at) + at[0]
        )

    start = sketch.input((40,), DType.INT32)
    outer = mixed(sketch, start, start)

    def body(build, _, states):
        value = mixed(build, states[0], outer)
        for _ in range(3):
            value = mixed(build, value, value)
        return [value]

    (carry,) = sketch.scan(3, [start], body)
    sketch.finish([carry.history]).checked()


def test_a_long_chain_needs_no_more_memory_than_a_short_one():
    def arena_bytes(length):
        sketch = Sketch()
        image = sketch.input((1, 8, 8, 32), DType.INT8)
        for _ in range(length):
            image = sketch.convolution(image, 32)
        return sketch.finish([image]).checked().arena_bytes

    assert arena_bytes(12) == arena_bytes(4)
