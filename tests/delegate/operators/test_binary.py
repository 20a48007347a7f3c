import numpy as np
import pytest

from litekiln.graph.tensor import DType, Quantization
from litekiln.operators.binary import BINARY
from tests.delegate.operators.variants import (
    ACTIVATIONS,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    SHAPES,
    SPECIAL_FLOATS,
    UINT8,
    Variants,
    every_value,
    scaled,
    single,
)
from tests.support import assert_conforms, assert_fails, assert_refused, random_array

BROADCASTS = [((2, 17), (17,)), ((1, 5, 1, 33), (3, 1)), ((), (4, 3)), ((2, 1, 3, 1, 2, 5), (2, 1, 4, 1, 1))]
FUSING = ["ADD", "SUB", "MUL", "DIV"]
DIVIDING = ["DIV", "FLOOR_DIV", "FLOOR_MOD"]
# Steps of the two inputs and the output: ordinary, full of ties, and far apart.
STEPS = [(0.031, 0.047, 0.061), (0.25, 0.5, 1.0), (0.0011, 1.7, 0.9), (0.07, 0.07, 0.009)]


def second_operand(code, shape, dtype):
    if code == "POW":
        return random_array(shape, dtype, 1, (0, 3))
    values = random_array(shape, dtype, 1)  # the least integer over -1 is undefined
    return (
        np.where((values == 0) | (values == -1), 3, values).astype(dtype.numpy)
        if code in DIVIDING
        else values
    )


@pytest.mark.parametrize("code", BINARY)
def test_plain_types_broadcasts_and_activations(backend, code):
    variants = Variants()
    for dtype in BINARY[code].plain_types:
        pairs = [(shape, shape) for shape in (SHAPES if dtype is FLOAT32 else SHAPES[3:4])]
        pairs += [] if code in ("ADD_N", "ATAN2") else BROADCASTS[: 4 if dtype is FLOAT32 else 1]
        for left, right in pairs:
            variants.add(
                code, variants.random(left, dtype), variants.holding(second_operand(code, right, dtype))
            )
        for activation in ACTIVATIONS[1:3] if code in FUSING else ():
            constant = second_operand(code, (9,), dtype)
            variants.add(code, variants.random((9,), dtype), constant, fused_activation_function=activation)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("code", BINARY)
def test_every_pair_of_special_floats(backend, code):
    variants = Variants()
    divisors = SPECIAL_FLOATS[2:] if code == "FLOOR_DIV" else SPECIAL_FLOATS
    left, right = (variants.holding(grid.copy()) for grid in np.meshgrid(SPECIAL_FLOATS, divisors))
    assert_conforms(backend, *variants.add(code, left, right).case())


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(code, dtype) for code, rule in BINARY.items() for dtype in rule.quantized_types],
    ids=str,
)
def test_quantized_pairs(backend, code, dtype):
    """Every pair of 8-bit values."""
    variants = Variants()
    values = random_array((256,), dtype, extremes=True) if dtype is INT16 else every_value(dtype)
    for activation, (first, second, result) in zip(ACTIVATIONS, [*STEPS, STEPS[0]], strict=True):
        quantization = scaled(dtype, second, -128 if activation == "RELU" else 3)
        divisors = values[values != quantization.zero_points[0]] if code == "DIV" else values
        left = variants.holding(values[:, None], scaled(dtype, first, -7))
        options = {"fused_activation_function": activation} if code in FUSING else {}
        options |= {"pot_scale_int16": False} if code in ("ADD", "SUB") else {}
        right = variants.holding(divisors, quantization)
        variants.add(code, left, right, quantization=scaled(dtype, result, 11), **options)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("code", ["ADD", "SUB"])
def test_int16_with_power_of_two_scales(backend, code):
    variants = Variants()
    for steps in [(1, 1), (1, 0.125), (0.5, 1)]:
        inputs = [variants.random((300,), INT16, scaled(INT16, step)) for step in steps]
        variants.add(code, *inputs, quantization=scaled(INT16, 1))
    assert_conforms(backend, *variants.case())


def test_int16_product_narrowed_to_eight_bits(backend):
    variants = Variants()
    inputs = [variants.random((300,), INT16, Quantization.per_tensor(2**-15)) for _ in range(2)]
    for dtype in (INT8, UINT8):
        variants.add("MUL", *inputs, dtype=dtype, quantization=scaled(dtype, 2**-7))
    assert_conforms(backend, *variants.case())


def test_integer_powers_overflow_as_tflite_does(backend):
    variants = Variants()
    bases = variants.holding(np.arange(-7, 8, dtype=np.int32)[:, None])
    variants.add("POW", bases, variants.holding(np.arange(40, dtype=np.int32)))
    assert_conforms(backend, *variants.add("POW", bases, np.array([31], np.int32)).case())


def test_powers_with_one_exponent(backend):
    variants = Variants()
    bases = variants.random((70,))
    for exponent in np.array([1, 2, 3, 3.000001, 7, 0.5, -2, 0], np.float32):
        variants.add("POW", bases, np.array(exponent)).add("POW", bases, variants.holding(np.array(exponent)))
    assert_conforms(backend, *variants.case())


def test_constant_integer_divisors(backend):
    variants = Variants()
    values = variants.random((70,), INT32)
    for code in DIVIDING:
        for divisor in (1, 7, -3):
            variants.add(code, values, np.array(divisor, np.int32))
    assert_conforms(backend, *variants.case())


def test_sum_of_many(backend):
    assert_conforms(backend, single("ADD_N", *[((3, 19), FLOAT32)] * 5))


@pytest.mark.parametrize(
    ("code", "dtype", "bad", "message"),
    [
        ("DIV", INT32, 0, "Division by 0"),
        ("DIV", INT8, 5, "Division by 0"),
        ("FLOOR_DIV", FLOAT32, 0, "Division by 0"),
        ("FLOOR_MOD", INT32, 0, "Division by 0"),
        ("POW", INT32, -1, "does not support negative value"),
    ],
)
def test_bad_operand_fails_the_inference(backend, code, dtype, bad, message):
    operand, values = ((19,), dtype, scaled(dtype, 0.1, 5)), np.ones(19, dtype.numpy)
    assert_fails(
        backend, single(code, operand, operand), [values, np.append(values[1:], values[:1] * bad)], message
    )


@pytest.mark.parametrize(
    ("code", "bad", "message"),
    [("DIV", 0, "by 0"), ("FLOOR_DIV", 0, "by 0"), ("FLOOR_MOD", 0, "by 0"), ("POW", -1, "negative")],
)
def test_bad_constant_fails_the_inference(backend, code, bad, message):
    graph = single(code, ((3,), INT32), np.array(bad, np.int32))
    assert_fails(backend, graph, [np.ones(3, np.int32)], message)


def quantized(dtype, scale, zero_point=0, shape=(4,)):
    return shape, dtype, Quantization.per_tensor(scale, zero_point)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single("ADD", ((4,), FLOAT32), ((4,), INT32)), "types differ"),
        (single("POW", ((4,), INT8), ((4,), INT8)), "int8 operands are not supported"),
        (single("MUL", ((4,), INT8), ((4,), INT8)), "needs a positive scale"),
        (single("ADD", quantized(INT16, 0.3, 1), quantized(INT16, 0.3)), "zero points must be 0"),
        (single("SUB", quantized(INT16, 0.5), quantized(INT16, 1)), "power-of-two scales"),
        (single("SUB", quantized(INT8, 1e-7), quantized(INT8, 1)), "output's scale is too small"),
        (single("DIV", *[quantized(INT16, 1e-5)] * 2), "output's scale is too small"),
        (single("MUL", quantized(INT8, 1), quantized(INT8, 1e10)), "multiplier of 1e.10"),
        (
            single("MUL", *[quantized(INT8, 1e-10)] * 2, fused_activation_function="RELU6"),
            "too small for RELU6",
        ),
        (single("MUL", *[((4,), DType.UINT32)] * 2, fused_activation_function="RELU_N1_TO_1"), "cannot hold"),
    ],
)
def test_refusal(graph, reason):
    assert_refused(graph, reason)
