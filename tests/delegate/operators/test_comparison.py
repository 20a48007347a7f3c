import numpy as np
import pytest

from litekiln.operators.comparison import PREDICATES
from tests.delegate.operators.variants import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    SHAPES,
    SPECIAL_FLOATS,
    UINT8,
    Variants,
    every_value,
    scaled,
    single,
)
from tests.support import assert_conforms, assert_refused

COMPARISONS = ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")


@pytest.mark.parametrize("code", COMPARISONS)
def test_plain_comparison(backend, code):
    variants = Variants()
    for dtype in PREDICATES[code].plain_types:
        values = (
            SPECIAL_FLOATS.astype(dtype.numpy) if dtype.is_float else np.arange(-3, 16).astype(dtype.numpy)
        )
        variants.add(code, variants.holding(values[:, None]), variants.holding(values))
    for shape in SHAPES:
        variants.add(code, variants.random(shape), variants.random(shape[-1:]))
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("code", COMPARISONS)
def test_quantized_comparison(backend, code):
    variants = Variants()
    for dtype in (INT8, UINT8, INT16):
        values = np.arange(-300, 300, dtype=np.int16) if dtype is INT16 else every_value(dtype)
        for steps, offset in [((0.1, 0.1), 0), ((0.001, 0.001), 0), ((0.03, 0.01), 9)]:
            left = variants.holding(values[:, None], scaled(dtype, steps[0]))
            variants.add(code, left, variants.holding(values, scaled(dtype, steps[1], offset)))
    assert_conforms(backend, *variants.case())


def test_logical_operators(backend):
    variants = Variants()
    for shape in SHAPES:
        left, right = variants.random(shape, BOOL), variants.random(shape[-1:], BOOL)
        variants.add("LOGICAL_AND", left, right).add("LOGICAL_OR", right, left).add("LOGICAL_NOT", left)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("code", "shapes"),
    [
        ("SELECT", [(3, 17)] * 3),
        ("SELECT", [(5,), (5, 2, 5), (5, 2, 5)]),
        ("SELECT", [(), (2, 9), (2, 9)]),
        ("SELECT_V2", [(5,), (5, 2, 5), ()]),
        ("SELECT_V2", [(2, 1, 3, 1, 1), (4, 1, 1, 17), (2, 1)]),
        ("SELECT_V2", [(0, 3), (3,), ()]),
    ],
)
def test_select(backend, code, shapes):
    variants = Variants()
    condition = variants.random(shapes[0], BOOL)
    for dtype in (FLOAT32, FLOAT16, INT8, UINT8, INT16, INT32, INT64, BOOL):
        variants.add(
            code, condition, *(variants.random(shape, dtype, scaled(dtype, 0.1)) for shape in shapes[1:])
        )
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single("LESS", *[((4,), INT8, scaled(INT8, 2))] * 2), "must be less than 1"),
        (single("LESS", *[((4,), BOOL)] * 2), "bool operands are not supported"),
        (single("SELECT", *[((4,), INT32)] * 3), "condition must be bool"),
        (single("SELECT_V2", ((4,), BOOL), ((4,), INT32), ((4,), FLOAT32)), "types differ"),
    ],
)
def test_refusal(graph, reason):
    assert_refused(graph, reason)
