"""The elementary functions against float64, with multiply-adds both fused and not."""

import math

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.ir import functions, operations
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import load

SPECIAL = np.array([0, 1e-45, 1e-39, 0.5, 1, 2, 3, 88.7, 88.8, 103, 2**24, 3e38, np.inf, np.nan], np.float32)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


@pytest.fixture(autouse=True, params=["fused", "unfused"])
def _multiply_add(request, monkeypatch):
    if request.param == "unfused":
        monkeypatch.setitem(operations._FUNCTIONS, operations.Op.MULTIPLY_ADD, lambda a, b, c: a * b + c)
    with np.errstate(all="ignore"):
        yield


def samples(seed=0):
    random = np.random.default_rng(seed)
    anything = random.integers(0, 2**32, 20000, np.uint32).view(np.float32)
    ranges = [random.uniform(-reach, reach, 20000) for reach in (1, 4, 20, 110, 5000)]
    return np.concatenate([SPECIAL, anything, *ranges, np.arange(3000) * np.pi / 2]).astype(np.float32)


def computed(function, *arrays):
    def element(at):
        return function(*(load(Buffer.constant(array), at) for array in arrays))

    return Builder().map(arrays[0].shape, DType.FLOAT32, element).value


def assert_near(actual, exact, units, floor=0.0):
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    spacing = np.maximum(np.spacing(np.abs(rounded[finite])).astype(np.float64), floor)
    assert (np.abs(actual[finite] - exact[finite]) / spacing).max() <= units


@pytest.mark.parametrize(
    ("function", "exact", "floor"),
    [
        (functions.exp, np.exp, 0),
        (functions.log, np.log, 0),
        (functions.tanh, np.tanh, 0),
        (functions.logistic, lambda x: 1 / (1 + np.exp(-x)), 0),
        (functions.sine, np.sin, 1e-11),
        (functions.cosine, np.cos, 1e-11),
        (functions.normal_distribution, np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2), 4e-8),
    ],
)
def test_function_of_any_float(function, exact, floor):
    x = samples()
    assert_near(computed(function, x), exact(x.astype(np.float64)), 3.5, floor)


@pytest.mark.parametrize(
    ("function", "exact", "floor"),
    [(functions.exp_of_negative, np.exp, 3e-39), (functions.expm1_of_negative, np.expm1, 0)],
)
def test_function_of_a_negative_float(function, exact, floor):
    x = -np.abs(samples())
    assert_near(computed(function, x), exact(x.astype(np.float64)), 3.5, floor)


def pairs():
    first, second = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    x, y = samples(1), samples(2)
    whole_range = np.random.default_rng(3).uniform(-104, 89, len(x)) / np.log(np.abs(x))
    shuffled = np.random.default_rng(4).permutation(y)
    seconds = [second, y, shuffled, np.rint(shuffled), whole_range.astype(np.float32)]
    return np.concatenate([first, x, x, x, np.abs(x)]), np.concatenate(seconds)


@pytest.mark.parametrize(
    ("function", "exact", "units"), [(functions.power, np.power, 5), (functions.atan2, np.arctan2, 3.5)]
)
def test_function_of_two_floats(function, exact, units):
    x, y = pairs()
    assert_near(computed(function, x, y), exact(x.astype(np.float64), y.astype(np.float64)), units)
