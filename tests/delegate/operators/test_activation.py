import numpy as np
import pytest

from litekiln.graph.tensor import Quantization
from litekiln.operators.activation import ACTIVATIONS
from tests.delegate.operators.variants import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    SHAPES,
    SPECIAL_FLOATS,
    UINT8,
    Variants,
    every_value,
    scaled,
    single,
)
from tests.support import assert_conforms, assert_refused, random_array

OPTIONS = {
    "LEAKY_RELU": [{"alpha": alpha} for alpha in (0.1, -0.5, 1.7, 0.0)],
    "GELU": [{"approximate": False}, {"approximate": True}],
}
STEPS = [(0.047, 0.021), (0.0625, 0.125), (0.125, 0.125), (0.004, 0.09), (0.71, 0.05)]


def output_quantization(code, dtype, step):
    if code == "LOGISTIC" or (code, dtype) == ("TANH", INT16):
        return scaled(dtype, 2**-7 if dtype is INT16 else 2**-8, -128)
    return scaled(dtype, step, -30)


@pytest.mark.parametrize("code", ACTIVATIONS)
def test_floats(backend, code):
    variants = Variants()
    inputs = [variants.random(shape) for shape in SHAPES]
    inputs += [
        variants.holding(SPECIAL_FLOATS),
        variants.holding(np.linspace(-110, 110, 99, dtype=np.float32)),
    ]
    if FLOAT16 in ACTIVATIONS[code].plain_types:  # TfLite's GELU rounds each step to half precision
        halves = np.array([0, 8, np.inf, np.nan]) if code == "GELU" else SPECIAL_FLOATS
        inputs.append(variants.holding(halves.astype(np.float16)))
    for options in OPTIONS.get(code, [{}])[:2]:
        for source in inputs:
            variants.add(code, source, **options)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(code, dtype) for code, rule in ACTIVATIONS.items() for dtype in rule.quantized_types],
    ids=str,
)
def test_every_quantized_value(backend, code, dtype):
    variants, choices = Variants(), OPTIONS.get(code, [{}])
    for number, (step, result) in enumerate(STEPS):
        source = variants.holding(every_value(dtype), scaled(dtype, step, 9))
        options = choices[number % len(choices)]
        variants.add(code, source, quantization=output_quantization(code, dtype, result), **options)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("dtype", [FLOAT32, INT8, UINT8, INT16], ids=str)
def test_prelu(backend, dtype):
    variants, alpha_type = Variants(), INT8 if dtype is INT16 else dtype
    for shape, (step, result) in zip([(1, 1, 19), (7, 1), (), (2, 5, 7, 19)], STEPS, strict=False):
        source = variants.random((2, 5, 7, 19), dtype, scaled(dtype, step, 9))
        slopes = scaled(alpha_type, 0.0078125, -20)
        constant = variants.builder.constant(random_array(shape, alpha_type), slopes)
        alpha = variants.random(shape, alpha_type, slopes) if len(shape) == 4 else constant
        variants.add("PRELU", source, alpha, quantization=scaled(dtype, result, -30))
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single("ELU", ((4,), UINT8, scaled(UINT8, 0.1))), "uint8 operands are not supported"),
        (single("RELU", ((4,), INT16, Quantization.per_tensor(0.1, 3))), "zero points must be 0"),
        (single("LOGISTIC", ((4,), INT8, scaled(INT8, 0.1))), "scale must be 1/256"),
        (single("TANH", ((4,), INT16, scaled(INT16, 0.1))), "scale must be 1/32768"),
        (
            single("TANH", ((4,), INT16, scaled(INT16, 1e4)), quantization=scaled(INT16, 2**-7)),
            "out of range",
        ),
        (
            single("HARD_SWISH", ((4,), INT8, scaled(INT8, 1)), quantization=scaled(INT8, 1e-3)),
            "out of range",
        ),
        (single("HARD_SWISH", ((4,), INT8, scaled(INT8, 1e4))), "input's scale is out of range"),
        (single("LEAKY_RELU", ((4,), INT8, scaled(INT8, 1)), alpha=-1e20), "alpha -1e.20 is out of range"),
        (single("PRELU", ((4,), FLOAT32), ((3, 4), FLOAT32)), "broadcast to the input's shape"),
        (single("PRELU", *[((4,), INT16, scaled(INT16, 1))] * 2), "alpha must be int8"),
    ],
)
def test_refusal(graph, reason):
    assert_refused(graph, reason)
