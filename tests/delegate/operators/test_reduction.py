import numpy as np
import pytest

from litekiln.operators.reduction import REDUCTIONS
from tests.delegate.operators.variants import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Variants,
    axes,
    scaled,
    single,
)
from tests.support import assert_conforms, assert_refused

CASES = [
    ((2, 7, 7, 19), (1, 2)),
    ((5, 37), (-1,)),
    ((3, 4, 5), (0, 2, 0)),
    ((4, 5), (1, 0)),
    ((3, 4), ()),
    ((), (0,)),
    ((2, 1, 3, 2, 1, 3), (1, 3)),
    ((0, 4), (1,)),
    ((3, 0), (1,)),
]
TYPED = [
    (code, dtype) for code, (_, dtypes) in REDUCTIONS.items() for dtype in dtypes if dtype is not FLOAT16
]


@pytest.mark.parametrize(("code", "dtype"), TYPED, ids=str)
def test_reduction(backend, code, dtype):
    variants, is_product = Variants(), code == "REDUCE_PROD"
    is_scaled = not (is_product and dtype is UINT8)
    cases = CASES[:-1] if is_product and dtype in (INT8, INT16) else CASES  # the reference writes nothing
    for number, (shape, folded) in enumerate(cases):
        quantization = scaled(dtype, 0.0117, 6) if is_scaled else None
        result = scaled(dtype, [0.0117, 0.031, 0.005][number % 3], -11) if is_scaled else None
        result = quantization if code in ("REDUCE_MAX", "REDUCE_MIN") else result
        source = variants.random(shape, dtype, quantization)
        variants.add(code, source, axes(*folded), keep_dims=bool(number % 2), quantization=result)
    limits = (0.5, 1.5) if dtype is FLOAT32 and code in ("MEAN", "SUM", "REDUCE_PROD") else None
    assert_conforms(backend, *variants.case(limits))


def test_half_precision_sum_is_kept_in_single(backend):
    assert_conforms(backend, single("SUM", ((2, 3000), FLOAT16), axes(1)), [[np.ones((2, 3000), np.float16)]])


@pytest.mark.parametrize("code", ["ARG_MAX", "ARG_MIN"])
def test_the_index_of_the_extreme_among_nan(backend, code):
    variants, generator = Variants(), np.random.default_rng(0)
    for shape in [(40, 3), (40, 4), (40, 7), (40, 9, 1), (40, 21), (5, 9, 7)]:
        values = generator.normal(size=shape).astype(np.float32)
        values[generator.random(shape) < 0.6] = np.nan
        variants.add(code, variants.holding(values), axes(1))
    assert_conforms(backend, *variants.case())


def test_extremes_of_special_floats(backend):
    variants, inf, nan = Variants(), np.inf, np.nan
    rows = np.array(
        [[nan, 1, 2], [1, nan, 0], [nan] * 3, [-inf] * 3, [inf] * 3, [nan, -inf, inf]], np.float32
    )
    for code in ("REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN"):
        variants.add(code, variants.holding(rows.T.copy()), axes(0))
    for row in rows[:4]:
        variants.add("REDUCE_MAX", variants.holding(row), axes(0))
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("dtype", [FLOAT32, INT8, UINT8, INT32, BOOL], ids=str)
@pytest.mark.parametrize("code", ["ARG_MAX", "ARG_MIN"])
def test_first_index_of_the_extreme(backend, code, dtype):
    variants = Variants()
    for shape, axis, result in [
        ((5, 67), -1, INT32),
        ((3, 9, 21), 1, INT64),
        ((1,), 0, INT32),
        ((0, 3), 1, INT32),
    ]:
        source = variants.random(shape, dtype, scaled(dtype, 0.1))
        variants.add(code, source, np.array([axis], result.numpy), output_type=result)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("dtype", [FLOAT32, INT32, INT64], ids=str)
def test_cumulative_sum(backend, dtype):
    variants = Variants()
    for number, (shape, axis) in enumerate(
        [((37,), 0), ((3, 5, 18), 1), ((4, 9), -1), ((6, 3), 0), ((2, 0), 1), ((3, 1), 1)]
    ):
        options = {"exclusive": bool(number & 1), "reverse": bool(number & 2)}
        variants.add("CUMSUM", variants.random(shape, dtype), np.array(axis, np.int32), **options)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single("MEAN", ((4,), FLOAT32), np.array([0], np.int64)), "axes must be int32"),
        (single("REDUCE_ANY", ((4,), INT32), axes(0)), "int32 operands are not supported"),
        (single("REDUCE_MAX", ((4,), INT8, scaled(INT8, 1)), axes(0), quantization=scaled(INT8, 2)), "alike"),
        (single("REDUCE_PROD", ((4,), UINT8, scaled(UINT8, 1)), axes(0)), "uint8 operands are not supported"),
        (
            single("REDUCE_PROD", ((1,), INT8, scaled(INT8, 1)), axes(0), quantization=scaled(INT8, 1e-6)),
            "too small",
        ),
        (single("ARG_MAX", ((4,), INT16), axes(0)), "int16 operands are not supported"),
        (single("ARG_MAX", ((4,), INT32), axes(0), output_type=INT16), "indices of type int16"),
        (single("CUMSUM", ((4,), FLOAT32), ((), INT32)), "constant"),
    ],
)
def test_refusal(graph, reason):
    assert_refused(graph, reason)
