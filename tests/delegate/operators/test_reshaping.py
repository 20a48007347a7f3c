import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.model import Tensor
from litekiln.graph.sparsity import sparsify
from litekiln.graph.tensor import DType, Quantization
from litekiln.lowering.data_movement import ANY, USUAL
from litekiln.operators.reshaping import BLOCK_TYPES, SPARSE_TYPES
from tests.delegate.operators.uses import Use, assert_uses_conform, graph_of, tensor
from tests.support import assert_conforms, assert_refused, random_array

USES = {
    "RESHAPE": (
        ANY,
        [
            Use((2, 3, 4), [4, -1]),
            Use((6,), new_shape=(1, 2, 1, 3, 1, 1)),
            Use((1, 1), []),
            Use((), [1]),
            Use((2, 0, 3), [0, 6]),
        ],
    ),
    "SQUEEZE": (ANY, [Use((1, 3, 1, 2)), Use((1, 3, 1, 2), squeeze_dims=(-2,)), Use((1, 1)), Use((1, 0))]),
    "EXPAND_DIMS": (ANY, [Use((2, 3), 1), Use((2, 3), [-1]), Use((), np.array(0)), Use((0, 2), -3)]),
    "TRANSPOSE": (
        ANY,
        [
            Use((3, 5, 7), [2, 0, 1]),
            Use((33, 17), [1, 0]),
            Use((1, 19, 6, 3), [0, 3, 1, 2]),
            Use((2, 5, 3, 18), [0, -2, 1, -1]),
            Use((2, 3, 1, 4, 2, 3), [4, 1, 5, 0, 3, 2]),
            Use((1, 5, 1), [2, 1, 0]),
            Use((9,), [0]),
            Use((2, 0, 3), [2, 0, 1]),
        ],
    ),
    "DEPTH_TO_SPACE": (
        BLOCK_TYPES,
        [
            Use((2, 3, 5, 12), block_size=2),
            Use((1, 2, 19, 9), block_size=3),
            Use((1, 1, 1, 68), block_size=2),
            Use((1, 2, 3, 4), block_size=1),
            Use((0, 2, 2, 4), block_size=2),
        ],
    ),
    "SPACE_TO_DEPTH": (
        BLOCK_TYPES,
        [
            Use((2, 6, 10, 3), block_size=2),
            Use((1, 6, 57, 1), block_size=3),
            Use((1, 2, 4, 17), block_size=2),
            Use((1, 2, 3, 4), block_size=1),
            Use((0, 2, 2, 4), block_size=2),
        ],
    ),
    "REVERSE_V2": (
        USUAL,
        [
            Use((3, 35), [-1]),
            Use((3, 4, 17), [1, 0]),
            Use((2, 3, 1, 2, 3, 2), [2, 3, 4]),
            Use((1,), [0]),
            Use((0, 3), [1]),
        ],
    ),
}


@pytest.mark.parametrize("code", USES)
def test_matches_the_reference(backend, code):
    dtypes, uses = USES[code]
    assert_uses_conform(backend, code, uses, dtypes)


@pytest.mark.parametrize("block", [(), (1, 4)])
def test_densify_fills_in_zeros(backend, block):
    builder, outputs = GraphBuilder(), []
    for dtype in sorted(SPARSE_TYPES):
        dense = random_array((6, 8), dtype) * random_array((6, 2), np.bool_).repeat(4, 1)
        values, sparsity = sparsify(dense, block)
        sparse = builder.tensor(Tensor("", tensor((6, 8), dtype), values, sparsity=sparsity))
        rows = [builder.add("DENSIFY", [sparse]), builder.input("", tensor((1, 8), dtype))]
        outputs.append(builder.add("CONCATENATION", rows))
    assert_conforms(backend, builder.finish(outputs))


@pytest.mark.parametrize(
    ("code", "use", "reason"),
    [
        ("RESHAPE", Use((4,), [2, 2], dtype=DType.INT32), "operand types differ"),
        ("DENSIFY", Use((4,)), "must be constant"),
        ("DEPTH_TO_SPACE", Use(tensor((1, 1, 1, 4), DType.INT16), block_size=2), "int16 operands"),
        (
            "EXPAND_DIMS",
            Use(tensor((2,), DType.INT8), 0, quantization=Quantization.per_tensor(1)),
            "in scale",
        ),
        ("EXPAND_DIMS", Use(tensor((2,), DType.INT16, 0.5, 3), 0), "zero points must be 0"),
        ("TRANSPOSE", Use((2, 3), np.array([1, 0], np.int64)), "int64 axes"),
        ("REVERSE_V2", Use((2, 3, 4), [0, 2]), "not adjacent"),
        ("REVERSE_V2", Use((2, 3), [2]), "out of range"),
    ],
)
def test_refusal(code, use, reason):
    assert_refused(graph_of(code, [use]), reason)
