"""Each operation, as machine code for each target, against the NumPy function that defines it."""

import numpy as np
import pytest

from litekiln.graph.errors import ExecutionError
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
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
    equal,
    load,
    multiply_add,
    select,
)
from litekiln.kernels.ir.operations import COMPARISONS, Op
from litekiln.kernels.ir.requantize import Requantization, Rounding, requantize
from litekiln.kernels.ir.traversal import walk
from tests.kernels.support import Sketch, denormals_as_zero
from tests.opencl.operands import assert_same_bits, edges, operand_pairs

FLOAT64 = DType.FLOAT64
TYPES = {INT32: FLOAT32, INT64: FLOAT64, FLOAT32: INT32, FLOAT64: INT64}  # each, and its twin in size
every_target = pytest.mark.parametrize("target", runnable_targets())


def expressions(a, b):
    binary = [Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM, *sorted(COMPARISONS)]
    found = [*(apply(op, a, b) for op in binary), -a, abs(a), select(a < b, a, b), bitcast(a, TYPES[a.dtype])]
    found += [cast(a, other) for other in (BOOL, DType.INT8, *TYPES) if other is not a.dtype]
    if a.dtype.is_float:
        unary = [Op.FLOOR, Op.CEILING, Op.TRUNCATE, Op.ROUND_EVEN, Op.SQUARE_ROOT]
        found += [a / b, apply(Op.REMAINDER, a, b), *(apply(op, a) for op in unary)]
        # The product is exact, so one rounding and two agree.
        return [*found, a * b + a, multiply_add(a, select(a < b, -1.0, cast(a < 0, a.dtype)), b)]
    count, small = b & (8 * a.dtype.size - 1), a & 0xFFFF
    found += [select(equal(b, 0), 0, a / b), a // 7, a % 7, small // 7, small % 7, a // 8, a % 8]
    found += [a & b, a | b, a ^ b, a << count, a >> count]
    return found + ([apply(Op.MULTIPLY_HIGH, a, b), apply(Op.LEADING_ZEROS, a)] if a.dtype is INT32 else [])


def bits_of(array):
    return array.view(f"u{array.itemsize}")


def operands(sketch, dtype):
    """An odd count leaves a remainder at every vector width."""
    sources = [sketch.given(values[: (len(values) - 1) | 1]) for values in operand_pairs(dtype, 200)]
    return sources[0].shape, [load(source, axes(source.shape)) for source in sources]


def test_the_cases_cover_every_operation():
    roots = [value for dtype in TYPES for value in expressions(*operands(Sketch(), dtype)[1])]
    assert set(Op) - {part.op for part in walk(*roots)} == {Op.SIZE, Op.TOTAL, Op.REQUANTIZE, Op.CHECK}


@every_target
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_operation_gives_the_defined_bits(target, dtype):
    sketch = Sketch()
    shape, pair = operands(sketch, dtype)
    values = expressions(*pair)
    sketch.finish([sketch.map(shape, value.dtype, lambda _, value=value: value) for value in values])
    actual = sketch.outputs(sketch.compile(target))
    with denormals_as_zero():
        flushed = sketch.expected()
    for value, got, exact, wanted in zip(values, actual, sketch.expected(), flushed, strict=True):
        if wanted.dtype.kind == "f":  # NumPy only selects the extrema, so those are still denormal
            wanted = np.where(np.abs(wanted) < np.finfo(wanted.dtype).tiny, np.copysign(0, wanted), wanted)
        # An operation that is not an instruction, here or in NumPy, may still see a denormal.
        assert_same_bits(got, np.where(bits_of(got) == bits_of(exact), exact, wanted), repr(value))


@every_target
def test_requantization_is_exact_in_every_rounding(target):
    sketch = Sketch()
    source = sketch.given(np.append(np.arange(-300, 300, dtype=np.int32), edges(INT32) // 2))
    multipliers = [0.5, 0.1, 0.3, 0.7, 1 / 6, 2.0**-20 / 3, 1.75]
    outputs = [
        sketch.map((source.size, 7), dtype, lambda at, by=by: requantize(load(source, at[:1]), by, at[1]))
        for dtype in (INT32, DType.INT8)
        for by in (Requantization.of(multipliers, rounding, 3, dtype.limits) for rounding in Rounding)
    ]
    sketch.finish(outputs).checked(target)


@every_target
def test_a_wild_index_is_reported_and_the_next_inference_is_right(target):
    sketch = Sketch()
    table, indices = sketch.input((5, 19)), sketch.given(edges(INT32))

    def element(at):
        index = load(indices, at[:1])
        return check((index >= 0) & (index < 5), load(table, (index, at[1])), "bad index")

    program = sketch.finish([sketch.map((indices.size, 19), FLOAT32, element)]).compile(target)
    with pytest.raises(ExecutionError, match="bad index"):
        sketch.outputs(program)
    sketch.values[indices] %= 5
    np.testing.assert_array_equal(sketch.outputs(program)[0], sketch.values[table][sketch.values[indices]])
