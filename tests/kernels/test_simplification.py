"""Expressions are simplified as they are built. That keeps their values, and their bounds hold them."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import BOOL, INT32, apply, axes, cast, constant, select
from litekiln.kernels.ir.indexing import flatten, reshape_indices
from litekiln.kernels.ir.operations import COMPARISONS, Op, compute

EXTENTS = (3, 8, 21)
GRID = np.indices(EXTENTS, np.int32)
BINARY = [Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR, Op.XOR, Op.MULTIPLY_HIGH]
RIGHT_OPERANDS = {
    (Op.FLOOR_DIVIDE, Op.MODULO, Op.DIVIDE): st.sampled_from([1, 2, 3, 4, 7, 8, 21, 24, 2**16, 2**31 - 1]),
    (Op.SHIFT_LEFT, Op.SHIFT_RIGHT): st.integers(0, 31),
    (Op.ADD, Op.MULTIPLY, Op.DIVIDE): st.sampled_from([-(2**31), -24, -1, 1, 3, 8, 21, 2**27, 2**31 - 1]),
}
repeatably = settings(max_examples=300, deadline=None, derandomize=True, database=None)


# A case is an expression, and the values that its unsimplified operations give over the grid.
def number(value):
    return constant(value, INT32), np.full(EXTENTS, value, np.int32)


def applied(op, *cases):
    expressions, arrays = zip(*cases, strict=True)
    result = compute(op, BOOL if op in COMPARISONS else INT32, *arrays)
    return cast(apply(op, *expressions), INT32), result.astype(np.int32)


def selected(left, right, if_true, if_false):
    return select(left[0] < right[0], if_true[0], if_false[0]), np.where(
        left[1] < right[1], if_true[1], if_false[1]
    )


def grown(cases):
    return st.one_of(
        st.builds(applied, st.sampled_from([Op.ADD, Op.SUBTRACT]), cases, cases),
        st.builds(applied, st.sampled_from(BINARY + sorted(COMPARISONS)), cases, cases),
        st.builds(applied, st.sampled_from([Op.NEGATE, Op.ABSOLUTE, Op.LEADING_ZEROS]), cases),
        st.builds(selected, cases, cases, cases, cases),
        *(
            st.builds(applied, st.sampled_from(ops), cases, right.map(number))
            for ops, right in RIGHT_OPERANDS.items()
        ),
    )


AXES = st.sampled_from(list(zip(axes(EXTENTS), GRID, strict=True)))
NUMBERS = (st.integers(-30, 30) | st.integers(*INT32.limits)).map(number)


def assert_holds(expression, expected):
    np.testing.assert_array_equal(np.broadcast_to(evaluate(expression, {}, {}, GRID), EXTENTS), expected)
    assert expression.bounds[0] <= expected.min() and expected.max() <= expression.bounds[1]


@repeatably
@given(st.recursive(AXES | NUMBERS, grown, max_leaves=8))
def test_simplification_keeps_values_within_the_bounds(case):
    assert_holds(*case)


@repeatably
@given(
    st.lists(st.integers(-24, 24) | st.sampled_from([168, 2**26, -(2**28)]), min_size=4, max_size=4),
    st.sampled_from([2, 3, 7, 8, 21, 24]),
    st.sampled_from([Op.FLOOR_DIVIDE, Op.MODULO]),
)
def test_dividing_a_sum_of_axes_keeps_its_values(factors, divisor, op):
    case = number(factors[-1])
    for index, values, factor in zip(axes(EXTENTS), GRID, factors, strict=False):
        case = applied(Op.ADD, case, applied(Op.MULTIPLY, (index, values), number(factor)))
    assert_holds(*applied(op, case, number(divisor)))


@settings(repeatably, max_examples=40)
@given(st.permutations([2, 2, 2, 3, 3, 7, 1]), st.integers(0, 3), st.integers(3, 7))
def test_reshaped_indices_name_the_same_element(factors, first, second):
    shape = tuple(map(math.prod, (factors[:first], factors[first:second], factors[second:])))
    positions = np.arange(math.prod(EXTENTS)).reshape(EXTENTS)
    indices = reshape_indices(axes(EXTENTS), EXTENTS, shape)
    for index, expected in zip(indices, np.unravel_index(positions, shape), strict=True):
        assert_holds(index, expected)
    assert_holds(flatten(indices, shape), positions)
