import numpy as np
import pytest

from litekiln.graph.tensor import DType, Quantization
from litekiln.lowering.data_movement import ANY, NUMBERS
from litekiln.operators.slicing import UNPACK_TYPES
from tests.delegate.operators.uses import Use, assert_uses_conform, graph_of, tensor
from tests.support import assert_refused

USES = {
    "SLICE": (
        ANY,
        [
            Use((3, 4, 21), [1, 0, 2], [2, -1, 17]),
            Use((5, 6), np.array([4, 1], np.int64), np.array([1, 1], np.int64)),
            Use((2, 3, 1, 3, 2, 4), [0, 1, 0, 1, 1, 0], [2, 2, 1, -1, 1, 3]),
            Use((2, 3), [0, 0], [-1, -1]),
            Use((2, 3), [2, 1], [0, 2]),
        ],
    ),
    "STRIDED_SLICE": (
        ANY,
        [
            Use((4, 5, 37), [1, -1, 2], [9, 0, -1], [2, -2, 1]),
            Use((3, 70), [0, 1], [0, 0], [1, 2], begin_mask=1, end_mask=3),
            Use((3, 35), [0, 0], [0, 0], [-1, -1], begin_mask=3, end_mask=3),
            Use((3, 4, 5), [-1, 1], [0, 3], [1, 1], shrink_axis_mask=1),
            Use((5,), [2], [3], [1], shrink_axis_mask=1),
            Use((2, 3, 4), [0, 0, 1], [0, 0, 3], [1, 1, 1], new_axis_mask=1, ellipsis_mask=2),
            Use((2, 2, 3, 1, 2, 5), [1, 0, 4], [2, 0, -9], [1, 1, -3], ellipsis_mask=2),
            Use((6, 7), [1, 5], [3, -4], [1, -2], offset=True),
            Use((6,), [1], [2**31 - 1], [2**30]),
            Use((4, 3), [3], [1], [1]),
            Use((0, 3), [0, 1], [0, 3], [1, 1]),
        ],
    ),
    "SPLIT": (
        NUMBERS,
        [
            Use(-1, (2, 3, 34), num_splits=2),
            Use([1], (2, 6, 5), num_splits=3),
            Use(4, (1, 2, 1, 2, 2, 3), num_splits=2),
            Use(0, (3,), num_splits=1),
            Use(1, (0, 4), num_splits=2),
        ],
    ),
    "SPLIT_V": (
        NUMBERS,
        [Use((3, 23), [4, -1, 1], -1), Use((5, 2), np.array([2, 0, 3], np.int64), 0), Use((4,), [-1], [0])],
    ),
    "UNPACK": (
        UNPACK_TYPES,
        [Use((2, 3, 17), axis=1), Use((19, 2), axis=-1), Use((3,)), Use((2, 1, 2, 1, 2, 3), axis=3)],
    ),
}


@pytest.mark.parametrize("code", USES)
def test_matches_the_reference(backend, code):
    dtypes, uses = USES[code]
    assert_uses_conform(backend, code, uses, dtypes)


@pytest.mark.parametrize(
    ("code", "use", "reason"),
    [
        ("SLICE", Use((3,), [2], [2], shapes=[(2,)]), "leaves an axis"),
        ("STRIDED_SLICE", Use((3,), np.array([0], np.int64), [2], [1]), "int64 bounds"),
        ("STRIDED_SLICE", Use((3,), [0], [2], [0], shapes=[(2,)]), "stride is zero"),
        ("STRIDED_SLICE", Use((3,), [0, 1], [0, 2], [1, 1], ellipsis_mask=1), "covers no axis"),
        ("SPLIT", Use(0, tensor((2,), DType.BOOL), num_splits=2), "bool operands"),
        ("UNPACK", Use(tensor((2,), DType.INT64)), "int64 operands"),
        ("UNPACK", Use(tensor((2,), DType.INT8), quantization=Quantization.per_tensor(1)), "differ in scale"),
    ],
)
def test_refusal(code, use, reason):
    assert_refused(graph_of(code, [use]), reason)
