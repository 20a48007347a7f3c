"""Extents compute what ints do, and guard every answer that could change."""

import ctypes
import operator
import random

import numpy as np
import pytest

from litekiln.graph import extents
from litekiln.graph.extents import FreeSizes, bounds, holds_at, same, value_at
from litekiln.graph.integers import ceil_divide
from litekiln.kernels.llvm.function import Module
from litekiln.kernels.llvm.jit import Library, Processor, compile_object
from litekiln.kernels.size_code import SizeCode, write_size_interpreter

ARITHMETIC = [operator.add, operator.sub, operator.mul, extents.minimum, extents.maximum]
DIVISIONS = [operator.floordiv, operator.mod, ceil_divide]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]


def random_function(choose, depth=4):
    """Of two sizes, which may be ints or Extents."""
    if depth == 0 or choose.random() < 0.15:
        number = choose.randint(-3, 9)
        return choose.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    left, right = random_function(choose, depth - 1), random_function(choose, depth - 1)
    if choose.random() < 0.4:
        divide, by = choose.choice(DIVISIONS), choose.choice([2, 2, 3, 4, None])
        return lambda a, b: divide(left(a, b), by or b)
    combine = choose.choice(ARITHMETIC)
    return lambda a, b: combine(left(a, b), right(a, b))


@pytest.fixture(scope="module")
def run_natively():
    module = Module()
    module.define("run", write_size_interpreter())
    library = Library(compile_object(module, Processor()))
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 4)(library.address("run"))

    def run(code, free):
        instructions, registers = code.instructions, np.zeros(code.register_count, np.int64)
        registers[: len(free)] = free
        failed = function(instructions.ctypes.data, len(instructions), registers.ctypes.data, len(free))
        return None if failed else registers

    yield run


def test_values_bounds_and_guards_agree_with_plain_ints(run_natively):
    choose = random.Random(0)
    for _ in range(400):
        function, compare, sizes = random_function(choose), choose.choice(COMPARISONS), FreeSizes()
        extent = function(sizes.add(choose.randint(1, 20)), sizes.add(choose.randint(1, 20)))
        assert not sizes.guards
        answer, code = compare(extent, 3), SizeCode(sizes)
        code.require(sizes.guards)
        register = code.register(extent)
        for free in ([choose.randint(1, 20), choose.randint(1, 20)] for _ in range(12)):
            value, registers = function(*free), run_natively(code, free)
            holds = all(holds_at(guard, free) for guard in sizes.guards)
            assert holds == (registers is not None) == (compare(value, 3) == answer)
            if holds:
                assert value_at(extent, free) == registers[register] == value
                assert bounds(extent)[0] <= value <= bounds(extent)[1]


def test_the_shapes_of_ordinary_layers_simplify():
    sizes = FreeSizes()
    height, width = sizes.add(224), sizes.add(100)
    halved = ceil_divide(height, 2)
    assert ceil_divide(halved, 2) is ceil_divide(height, 4)
    assert bounds((halved - 1) * 2 + 3 - height) == (1, 2)
    assert (halved - 1) * (width + 2) * 8 // (width + 2) is (halved - 1) * 8
    assert same(height * 2 // 2, height) and not same(height, width)
    assert max(0, halved) is halved and halved * width != 0
    assert not sizes.guards


def test_what_a_guard_says_is_known_afterwards():
    sizes = FreeSizes()
    fine, coarse = ceil_divide(side := sizes.add(64), 16), ceil_divide(side, 32)
    assert not same(2 * coarse, fine)
    assert 2 * coarse == fine
    assert same(2 * coarse, fine) and 8 * coarse + 1 > 4 * fine
    assert len(sizes.guards) == 1


def test_whatever_needs_a_number_fixes_the_extent():
    for use in (range, float, lambda extent: extent * 0.5, np.zeros, lambda extent: np.arange(3) * extent):
        sizes = FreeSizes()
        use(sizes.add(7))
        assert [all(holds_at(guard, [size]) for guard in sizes.guards) for size in (6, 7, 8)] == [0, 1, 0]


def test_sizes_out_of_range_or_overflowing_are_refused(run_natively):
    sizes = FreeSizes()
    size = sizes.add(7)
    assert size * size * size * size < 2**31
    code = SizeCode(sizes)
    code.require(sizes.guards)
    assert [run_natively(code, [size]) is None for size in (0, 7, 2**16, 2**24 + 1)] == [1, 0, 1, 1]
