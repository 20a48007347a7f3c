import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization
from litekiln.lowering.data_movement import ANY
from litekiln.operators.generating import ONE_HOT_TYPES, WIDE_TYPES
from tests.delegate.operators.uses import Use, assert_uses_conform, graph_of, tensor
from tests.support import assert_conforms, assert_refused, random_array

ONE_TYPE = [DType.FLOAT32]


def scalars(dtype, *values):
    return [np.array(value, dtype) for value in values]


USES = {
    "SHAPE": (ANY, [Use((2, 3)), Use((1, 2, 0, 4, 5, 6), out_type=DType.INT64), Use(())]),
    "RANK": (ANY, [Use((2, 3)), Use(())]),
    "FILL": (ANY, [Use([2, 17], ()), Use(np.array([3], np.int64), ...), Use([], ()), Use([2, 0], ())]),
    "ZEROS_LIKE": (WIDE_TYPES, [Use((2, 17)), Use(()), Use((0,))]),
    "RANGE": (
        ONE_TYPE,
        [
            Use(2, 20, 3),
            Use(5, 5, 1),
            Use(*scalars(np.int64, 2**40, 2**40 - 7, -2)),
            Use(*scalars(np.float32, 0.3, 20, 0.1)),
            Use(*scalars(np.float32, 1, -1, -0.25)),
        ],
    ),
    "BROADCAST_ARGS": (
        ONE_TYPE,
        [Use([2, 1, 3], [4, 1]), Use(np.array([1], np.int64), np.array([0, 5], np.int64))],
    ),
}


@pytest.mark.parametrize("code", USES)
def test_matches_the_reference(backend, code):
    dtypes, uses = USES[code]
    assert_uses_conform(backend, code, uses, dtypes)


def test_one_hot_leaves_a_row_off_for_an_index_out_of_range(backend):
    uses = [
        Use(tensor((2, 9), DType.INT32), 17, ..., ()),
        Use(tensor((2, 19), DType.INT64), [4], (), ..., axis=1),
        Use(tensor((), DType.INT32), 5, (), (), axis=0),
        Use(tensor((3,), DType.INT32), 0, (), ()),
    ]
    assert_uses_conform(backend, "ONE_HOT", uses, ONE_HOT_TYPES, limits={0: (-2, 18), 2: (-1, 4)})


def test_shape_arithmetic_follows_a_resize(backend):
    builder = GraphBuilder()
    source = builder.input("", tensor((1, 3, 4)), signature=(-1, 3, 4))
    first, one = np.array([0], np.int32), np.array([1], np.int32)
    batch = builder.add(
        "STRIDED_SLICE", [builder.add("SHAPE", [source]), first, one, one], shrink_axis_mask=1
    )
    shape = builder.add("PACK", [batch, np.array(-1, np.int32)])
    graph = builder.finish([builder.add("RESHAPE", [source, shape], shapes=[(1, 12)])])
    assert_conforms(backend, graph, [[random_array((size, 3, 4), np.float32, size)] for size in (1, 5, 1)])


@pytest.mark.parametrize(
    ("code", "use", "reason"),
    [
        ("SHAPE", Use((2,), out_type=DType.INT16), "int16 sizes"),
        (
            "FILL",
            Use([2], tensor((), DType.INT8), quantization=Quantization.per_tensor(1)),
            "differ in scale",
        ),
        ("ZEROS_LIKE", Use(tensor((2,), DType.INT8)), "int8 operands"),
        ("RANGE", Use(0, np.array(4, np.int64), 1), "operand types differ"),
        ("BROADCAST_ARGS", Use([2], [3]), "broadcast"),
        ("ONE_HOT", Use((2,), 3, ..., ...), "float32 indices"),
    ],
)
def test_refusal(code, use, reason):
    assert_refused(graph_of(code, [use]), reason)
