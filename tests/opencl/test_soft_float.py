import numpy as np
import pytest

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import FLOAT32, INT32, INT64, apply, cast
from litekiln.kernels.ir.operations import COMPARISONS, Op, compute
from litekiln.opencl.code import named
from litekiln.opencl.soft_float import emulate
from tests.opencl.operands import assert_same_bits, operand_pairs

FLOAT64 = DType.FLOAT64
UNARY = [Op.NEGATE, Op.ABSOLUTE, Op.TRUNCATE, Op.FLOOR]
BINARY = [Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.MAXIMUM, Op.MINIMUM, *sorted(COMPARISONS)]


def assert_emulated(part, *arrays):
    is_wide = part.args[0].dtype is FLOAT64
    operands = [named(arg.detail, INT64) if is_wide else arg for arg in part.args]
    known = {
        operand: array.view(operand.dtype.numpy) for operand, array in zip(operands, arrays, strict=True)
    }
    actual = evaluate(emulate(part, operands), known, {}).view(part.dtype.numpy)
    assert_same_bits(actual, compute(part.op, part.dtype, *arrays), part.op.value)


@pytest.mark.parametrize(("op", "dtype"), [*((op, FLOAT64) for op in BINARY), (Op.DIVIDE, FLOAT32)])
def test_binary_operations_are_correctly_rounded(op, dtype):
    assert_emulated(apply(op, named("a", dtype), named("b", dtype)), *operand_pairs(dtype, 50_000))


@pytest.mark.parametrize("op", UNARY)
def test_unary_operations(op):
    moderate = np.random.default_rng(0).normal(0, 3, 1000) * 2.0 ** np.arange(50).repeat(20)
    assert_emulated(apply(op, named("a", FLOAT64)), np.append(operand_pairs(FLOAT64, 1000)[0], moderate))


def test_square_roots_are_correctly_rounded():
    from_one_to_four = np.arange(0x3F800000, 0x40800000, 37, np.int32).view(np.float32)
    squares = np.arange(4096, dtype=np.float32) ** 2
    values = np.concatenate([operand_pairs(FLOAT32, 20_000)[0], from_one_to_four, squares])
    assert_emulated(apply(Op.SQUARE_ROOT, named("a", FLOAT32)), values)


@pytest.mark.parametrize("other", [FLOAT32, INT32, INT64], ids=str)
def test_conversions(other):
    values = operand_pairs(other, 20_000)[0]
    assert_emulated(cast(named("a", other), FLOAT64), values)
    with np.errstate(all="ignore"):
        wide = np.concatenate([operand_pairs(FLOAT64, 1000)[0], values.astype(np.float64) * 0.7])
    assert_emulated(cast(named("a", FLOAT64), other), wide)


def test_an_operation_with_no_emulation_is_named():
    with pytest.raises(UnsupportedError, match="no float64, which square_root needs"):
        emulate(apply(Op.SQUARE_ROOT, named("a", FLOAT64)), [named("a", INT64)])
