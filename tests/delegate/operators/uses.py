"""Uses of an operator that moves data, written as tables and tried in each element type."""

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from tests.support import assert_conforms, random_array

QUANTIZATIONS = {
    DType.INT8: Quantization.per_tensor(0.05, -7),
    DType.UINT8: Quantization.per_tensor(0.05, 131),
    DType.INT16: Quantization.per_tensor(0.001),
}


def tensor(shape, dtype=DType.FLOAT32, scale=None, zero_point=0):
    """An input with its own type, and the type's usual quantization unless a scale is given."""
    quantization = Quantization.per_tensor(scale, zero_point) if scale else QUANTIZATIONS.get(dtype)
    return TensorInfo(shape, dtype, quantization)


class Use:
    """One use of an operator. An operand is an input's shape or TensorInfo, or a constant's values.

    A tuple is a shape, `...` a constant scalar of the type under test, and a list or an int is int32.
    """

    def __init__(self, *operands, **arguments):
        self.operands, self.arguments = operands, arguments

    def add_to(self, builder, code, dtype):
        operands = [_operand(builder, operand, dtype) for operand in self.operands]
        return builder.add_many(code, operands, **self.arguments)


def _operand(builder, operand, dtype):
    if isinstance(operand, tuple | TensorInfo):
        return builder.input("", operand if isinstance(operand, TensorInfo) else tensor(operand, dtype))
    if operand is ...:
        return builder.constant(random_array((), dtype, seed=3), QUANTIZATIONS.get(dtype))
    return np.array(operand, np.int32) if isinstance(operand, list | int) else operand


def graph_of(code, uses, dtypes=(DType.FLOAT32,)):
    builder = GraphBuilder()
    ordered = [dtype for dtype in DType if dtype in dtypes]
    return builder.finish(
        [output for dtype in ordered for use in uses for output in use.add_to(builder, code, dtype)]
    )


def assert_uses_conform(backend, code, uses, dtypes, **arguments):
    """Every use conforms in the widest and the narrowest common type, and the first in each of `dtypes`."""
    thorough = {DType.FLOAT32, DType.INT8} & set(dtypes)
    for some_uses, some_types in ((uses, thorough), (uses[:1], set(dtypes) - thorough)):
        if some_types:
            assert_conforms(backend, graph_of(code, some_uses, some_types), **arguments)
