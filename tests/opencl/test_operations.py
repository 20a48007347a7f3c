"""Each operation, as OpenCL C, against the NumPy function that defines it."""

import numpy as np
import pytest

from litekiln.graph.errors import ExecutionError
from litekiln.graph.tensor import DType
from litekiln.kernels.cache import Cache
from litekiln.kernels.ir.expression import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    apply,
    axes,
    bitcast,
    cast,
    check,
    constant,
    equal,
    load,
    select,
)
from litekiln.kernels.ir.operations import COMPARISONS, Op
from litekiln.kernels.ir.requantize import Requantization, Rounding, requantize
from litekiln.kernels.reference import ReferenceProgram
from litekiln.opencl.backend import GpuBackend
from tests.opencl.operands import assert_same_bits, edges, operand_pairs
from tests.opencl.support import Sketch

FLOAT64 = DType.FLOAT64
SHARED = [Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM, *sorted(COMPARISONS)]


def expressions(a, b):
    dtype = a.dtype
    found = [*(apply(op, a, b) for op in SHARED), -a, abs(a), a * b + a, select(a < b, a, b)]
    found += [cast(a, other) for other in (BOOL, INT32, INT64, FLOAT32)]
    found += [select(a < b, constant(value.item(), dtype), b) for value in edges(dtype)[[0, 1, -3, -2, -1]]]
    if dtype.is_float:
        unary = [Op.FLOOR, Op.TRUNCATE, *[Op.CEILING, Op.ROUND_EVEN, Op.SQUARE_ROOT] * (dtype is FLOAT32)]
        found += [a / b, *(apply(op, a) for op in unary), bitcast(a, INT32 if dtype is FLOAT32 else INT64)]
        return found + [apply(Op.REMAINDER, a, b), cast(a, FLOAT64)] * (dtype is FLOAT32)
    count, small = b & (8 * dtype.size - 1), a & 0xFFFF
    found += [select(equal(b, 0), 0, a / b), a // 7, a % 7, small // 7, small % 7, a & b, a | b, ~a]
    found += [a << count, a >> count, cast(a, FLOAT64), cast(a, DType.INT8)]
    return found + ([apply(Op.MULTIPLY_HIGH, a, b), apply(Op.LEADING_ZEROS, a)] if dtype is INT32 else [])


@pytest.mark.parametrize("device", ["actual", "tiny"])
@pytest.mark.parametrize("dtype", [INT32, INT64, FLOAT32, FLOAT64], ids=str)
def test_every_operation_gives_the_defined_bits(device, dtype):
    sketch = Sketch()
    left, right = (sketch.given(values[1:]) for values in operand_pairs(dtype, 200))
    (index,) = axes(left.shape)
    values = expressions(load(left, [index]), load(right, [index]))
    sketch.finish([sketch.map(left.shape, value.dtype, lambda _, value=value: value) for value in values])
    actual, expected = sketch.run(sketch.check(device)), sketch.run(ReferenceProgram(sketch.computation))
    for value, got, wanted in zip(values, actual, expected, strict=False):
        assert_same_bits(got, wanted, repr(value))


@pytest.mark.parametrize("device", ["actual", "mobile"])
def test_requantization_is_exact_with_and_without_float64(device):
    sketch = Sketch()
    # 0.1 * 5 and its like round up to a half in float64, though the exact product is below one.
    multipliers = [0.5, 0.1, 0.3, 0.7, 1 / 6, 2.0**-20 / 3, 1.75]
    source = sketch.given(np.append(np.arange(-300, 300, dtype=np.int32), edges(INT32) // 2))
    scalings = [Requantization.of(multipliers, rounding, zero_point=3) for rounding in Rounding]
    outputs = [
        sketch.map((source.size, 7), INT32, lambda at, by=by: requantize(load(source, at[:1]), by, at[1]))
        for by in scalings
    ]
    sketch.finish(outputs).check(device)


def test_every_stored_type_is_copied_as_scalars_and_as_vectors():
    sketch, outputs = Sketch(), []
    for dtype in set(DType) - {DType.INT4, DType.RESOURCE, DType.STRING, DType.OTHER}:
        source = sketch.input((4096, 8), dtype)
        outputs += [
            sketch.map(shape, dtype, lambda at, source=source: load(source, at))
            for shape in ((4096, 4), (3, 3))
        ]
    sketch.finish(outputs).check("mobile")


def test_a_wild_index_reads_safely_and_a_check_reports_it():
    sketch = Sketch()
    table, indices = sketch.input((5, 4)), sketch.given(edges(INT32))

    def element(at):
        index = load(indices, at[:1])
        return check((index >= 0) & (index < 5), load(table, (index, at[1])), 'bad "index" */ \\')

    sketch.finish([sketch.map((indices.size, 4), FLOAT32, element)])
    program = GpuBackend(Cache(None)).compile(sketch.computation)
    with pytest.raises(ExecutionError, match=r'^bad "index" \*/ \\$'):
        sketch.run(program)
    sketch.values[indices] %= 5
    sketch.assert_right(program)
