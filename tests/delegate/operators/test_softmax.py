import numpy as np
import pytest

from litekiln.graph.tensor import Quantization
from tests.delegate.operators.variants import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    Variants,
    scaled,
    single,
)
from tests.support import assert_conforms, assert_refused

SHAPES = [(1,), (0, 5), (67, 2), (40, 17), (2, 3, 1, 2, 1, 64), (3, 400)]
STEPS = [0.02, 0.1, 0.0625, 0.37, 3.1, 0.003]
BETAS = [1.0, 1.0, 0.3, 2.2, 1.0, 1.0]


def probabilities(dtype, source):
    return (
        scaled(dtype, 2**-7)
        if source is INT16
        else Quantization.per_tensor(256.0**-dtype.size, dtype.limits[0])
    )


@pytest.mark.parametrize("code", ["SOFTMAX", "LOG_SOFTMAX"])
def test_floats(backend, code):
    variants, inf = Variants(), np.inf
    for shape, beta in zip(SHAPES, [1.0, 1.0, 0.3, -1.5, 0.0, 1.0], strict=True):
        variants.add(code, variants.random(shape), **({"beta": beta} if code == "SOFTMAX" else {}))
    rows = [[1, -inf, 2], [-inf, -inf, -inf], [inf, 0, 1], [0, np.nan, 1], [1000, 1001, 900]]
    variants.add(code, variants.holding(np.array(rows, np.float32)))
    assert_conforms(backend, *variants.case())


def test_half_precision(backend):
    graph, values = (
        single("SOFTMAX", ((2, 4), FLOAT16)),
        np.array([[1, 1, 1, 1], [0, 0, -99, -99]], np.float16),
    )
    assert_conforms(backend, graph, [[values]])


@pytest.mark.parametrize(
    ("source", "result"),
    [(INT8, INT8), (UINT8, UINT8), (INT8, INT16), (UINT8, INT16), (INT16, INT16)],
    ids=str,
)
def test_quantized_softmax(backend, source, result):
    variants = Variants()
    for shape, step, beta in zip(SHAPES, STEPS, BETAS, strict=True):
        values = variants.random(shape, source, scaled(source, step, 5))
        variants.add("SOFTMAX", values, dtype=result, quantization=probabilities(result, source), beta=beta)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("depth", [600, 9000])
def test_long_even_rows_on_which_the_reference_aborts(backend, depth):
    graph = single("SOFTMAX", ((2, depth), INT8, scaled(INT8, 0.2)), quantization=probabilities(INT8, INT8))
    values = np.full((2, depth), -128, np.int8)
    values[1, 7] = 127
    assert_conforms(backend, graph, [[values]], expected=[[values]])


@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
def test_quantized_log_softmax(backend, dtype):
    variants = Variants()
    for shape, step in zip([*SHAPES, (50, 9)], [*STEPS, 20.0], strict=True):
        values = variants.random(shape, dtype, scaled(dtype, step, 5))
        variants.add("LOG_SOFTMAX", values, quantization=scaled(dtype, 1 / 16, 127))
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single("SOFTMAX", ((4,), INT32)), "int32 operands are not supported"),
        (single("SOFTMAX", ((4,), FLOAT32), dtype=FLOAT16), "types differ"),
        (single("SOFTMAX", ((4,), INT8, scaled(INT8, 0.1))), "scale 1/256 and zero point -128"),
        (single("SOFTMAX", ((4,), INT16, scaled(INT16, 0.1))), "scale 1/32768 and zero point 0"),
        (single("SOFTMAX", ((4,), UINT8, scaled(UINT8, 0.1)), beta=0.0), "too small"),
        (single("SOFTMAX", ((4,), INT16, scaled(INT16, 2**-7)), beta=1e12), "too large"),
        (single("LOG_SOFTMAX", ((4,), UINT8, scaled(UINT8, 0.1))), "scale 1/16 and zero point 255"),
    ],
)
def test_refusal(graph, reason):
    assert_refused(graph, reason)
