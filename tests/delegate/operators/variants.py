"""Many variants of an operator side by side in one graph, as each graph costs a compilation."""

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from tests.support import seeded_inputs

BOOL, FLOAT16, FLOAT32 = DType.BOOL, DType.FLOAT16, DType.FLOAT32
INT8, UINT8, INT16, INT32, INT64 = DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64
ACTIVATIONS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH"]
SHAPES = [(), (1,), (0, 3), (3, 17), (2, 1, 3, 1, 2, 33)]
SPECIAL_FLOATS = np.array([0, -0.0, 0.1, 0.5, -0.5, 1, -1, 2, -3, 2.5, np.inf, -np.inf, np.nan], np.float32)


def scaled(dtype, step, offset=0):
    """8 bits with this step and the zero point this far from the middle, or int16 over the same range."""
    if dtype is INT16:
        return Quantization.per_tensor(step / 256)
    return Quantization.per_tensor(step, offset + 128 * (dtype is UINT8)) if dtype in (INT8, UINT8) else None


def every_value(dtype):
    return np.arange(dtype.limits[0], dtype.limits[1] + 1).astype(dtype.numpy)


def axes(*values):
    return np.array(values, np.int32)


class Variants:
    def __init__(self):
        self.builder, self.outputs, self.given = GraphBuilder(), [], {}

    def random(self, shape, dtype=FLOAT32, quantization=None):
        return self.builder.input(
            f"x{len(self.builder.graph.inputs)}", TensorInfo(shape, dtype, quantization)
        )

    def holding(self, values, quantization=None):
        """An input that has these values at every step."""
        self.given[len(self.builder.graph.inputs)] = values
        return self.random(values.shape, DType.of(values), quantization)

    def add(self, code, *inputs, **arguments):
        self.outputs.append(self.builder.add(code, inputs, **arguments))
        return self

    @property
    def graph(self):
        return self.builder.finish(self.outputs)

    def case(self, limits=None):
        """The graph and its steps, for `assert_conforms`."""
        is_random = len(self.given) < len(self.graph.inputs)
        steps = seeded_inputs(self.graph, limits, count=3 if is_random else 1)
        return self.graph, [[self.given.get(*item) for item in enumerate(step)] for step in steps]


def single(code, *operands, **arguments):
    """A graph of one operator. An operand is a constant array, or (shape, dtype[, quantization])."""
    variants = Variants()
    inputs = [variants.random(*item) if isinstance(item, tuple) else item for item in operands]
    return variants.add(code, *inputs, **arguments).graph
