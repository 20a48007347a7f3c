import numpy as np
import pytest

from litekiln.operators.unary import UNARY
from tests.delegate.operators.variants import (
    INT8,
    INT16,
    INT32,
    SHAPES,
    SPECIAL_FLOATS,
    Variants,
    every_value,
    scaled,
    single,
)
from tests.support import assert_conforms, assert_fails, assert_refused

STEPS = [(0.047, 0.021), (0.0625, 0.125), (0.125, 0.125), (0.004, 0.09), (0.9, 0.004)]


@pytest.mark.parametrize("code", UNARY)
def test_plain_types(backend, code):
    variants = Variants()
    for shape in SHAPES:
        variants.add(code, variants.random(shape))
    for dtype in UNARY[code].plain_types[1:]:
        special = variants.holding(SPECIAL_FLOATS.astype(dtype.numpy)) if dtype.is_float else None
        variants.add(code, variants.random((37,), dtype) if special is None else special)
    for values in (SPECIAL_FLOATS, np.geomspace(1e-30, 1e30, 61, dtype=np.float32)):
        variants.add(code, variants.holding(values))
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(code, dtype) for code, rule in UNARY.items() for dtype in rule.quantized_types],
    ids=str,
)
def test_every_quantized_value(backend, code, dtype):
    variants = Variants()
    for step, result in STEPS:
        values, quantization = every_value(dtype), scaled(dtype, step, -100)
        values = values[values >= quantization.zero_points[0]] if "SQRT" in code else values
        variants.add(code, variants.holding(values, quantization), quantization=scaled(dtype, result, -60))
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("dtype", [INT8, INT16], ids=str)
@pytest.mark.parametrize("code", ["SQRT", "RSQRT"])
def test_root_of_a_negative_value_fails_the_inference(backend, code, dtype):
    graph = single(code, ((3,), dtype, scaled(dtype, 0.1)))
    assert_fails(backend, graph, [np.array([4, -1, 9], dtype.numpy)], "is only defined for")


def test_type_without_a_kernel_is_refused():
    assert_refused(single("SQUARE", ((3,), INT32)), "int32 operands are not supported")
