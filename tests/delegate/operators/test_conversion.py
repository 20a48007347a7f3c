import numpy as np
import pytest

from litekiln.graph.tensor import DType, Quantization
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
from tests.support import assert_conforms, assert_refused, random_array

CASTABLE = [
    FLOAT32,
    FLOAT16,
    DType.FLOAT64,
    INT8,
    UINT8,
    INT16,
    DType.UINT16,
    INT32,
    DType.UINT32,
    INT64,
    BOOL,
]


def per_axis(count, axis, zero_point=0):
    return Quantization(np.geomspace(0.01, 0.3, count, dtype=np.float32), np.arange(count) * zero_point, axis)


@pytest.mark.parametrize("dtype", [INT8, UINT8, INT16], ids=str)
def test_quantize_floats(backend, dtype):
    variants = Variants()
    for step in (0.037, 0.25):
        quantization = scaled(dtype, step, -9)
        ties = (np.arange(-300, 300, dtype=np.float32) + np.float32(0.5)) * quantization.scales[0]
        near_ties = [ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))]
        values = variants.holding(np.concatenate([*near_ties, SPECIAL_FLOATS, SPECIAL_FLOATS * 1e12]))
        variants.add("QUANTIZE", values, dtype=dtype, quantization=quantization)
    for shape, source in [*((shape, FLOAT32) for shape in SHAPES), ((19,), FLOAT16)]:
        variants.add(
            "QUANTIZE", variants.random(shape, source), dtype=dtype, quantization=scaled(dtype, 0.02, 5)
        )
    for axis, count in enumerate((3, 5, 17)):
        variants.add(
            "QUANTIZE", variants.random((3, 5, 17)), dtype=dtype, quantization=per_axis(count, axis, 2)
        )
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (INT8, [INT8, UINT8, INT16]),
        (UINT8, [INT8, UINT8, INT16]),
        (INT16, [INT8, INT16, INT32]),
        (INT32, [INT8, INT16]),
    ],
    ids=str,
)
def test_requantize(backend, source, targets):
    variants, default = Variants(), Quantization.per_tensor(1e-4)
    values = random_array((4000,), INT32, 0, (-99999, 99999)) if source is INT32 else every_value(source)
    values = variants.holding(values, scaled(source, 0.125, 7) or default)
    for dtype in targets:
        for step in (0.125, 0.5, 0.0371, 1.9):
            variants.add("QUANTIZE", values, dtype=dtype, quantization=scaled(dtype, step, 7) or default)
    assert_conforms(backend, *variants.case())


def test_dequantize(backend):
    variants = Variants()
    for dtype in (INT8, UINT8, INT16):
        variants.add("DEQUANTIZE", variants.holding(every_value(dtype), scaled(dtype, 0.0371, -9)))
    variants.add("DEQUANTIZE", variants.holding(every_value(INT16).view(np.float16)))
    for axis, dtype in enumerate((INT8, UINT8)):
        variants.add("DEQUANTIZE", variants.random((5, 5, 3), dtype, per_axis(5, axis, 3)))
    nibbles = random_array((3, 7), INT8, 0, (-8, 7))
    for quantization in (scaled(INT8, 0.3, 1), per_axis(7, 1)):
        weights = variants.builder.add(
            "DEQUANTIZE", [variants.builder.constant(nibbles, quantization, dtype=DType.INT4)]
        )
        variants.add("MUL", weights, variants.random((3, 7)))
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize("source", CASTABLE, ids=str)
def test_cast(backend, source):
    variants = Variants()
    if source.is_float:
        edges = np.array([127.5, 128, 255.9, 256, 32768, 65536, 2**31, 2**32, 2**63, 1e30])
        with np.errstate(over="ignore"):
            values = np.concatenate([SPECIAL_FLOATS, edges, -edges]).astype(source.numpy)
    else:
        values = np.concatenate(
            [random_array((40,), source, 0, source.limits), random_array((40,), source, 1)]
        )
    values = variants.holding(values)
    for dtype in CASTABLE:
        variants.add("CAST", values, dtype=dtype)
    assert_conforms(backend, *variants.case())


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single("QUANTIZE", ((4,), FLOAT32), dtype=INT8), "needs a scale"),
        (
            single("QUANTIZE", ((4,), INT16, scaled(INT16, 1)), dtype=UINT8, quantization=scaled(UINT8, 1)),
            "int16 to uint8",
        ),
        (single("QUANTIZE", ((4,), INT8, per_axis(4, 0))), "per-axis"),
        (single("DEQUANTIZE", ((4,), INT32)), "int32 operands are not supported"),
        (single("DEQUANTIZE", ((4,), INT16, Quantization.per_tensor(1, 1))), "zero points must be 0"),
    ],
)
def test_refusal(graph, reason):
    assert_refused(graph, reason)
