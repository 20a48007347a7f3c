import numpy as np
import pytest

from litekiln.graph.tensor import DType, Quantization, TensorInfo
from litekiln.lowering.data_movement import ANY, USUAL
from tests.delegate.operators.uses import Use, assert_uses_conform, graph_of, tensor
from tests.support import assert_conforms, assert_refused

IMAGE_BORDER = [[0, 0], [1, 2], [2, 0], [0, 0]]
USES = {
    "PAD": (
        USUAL,
        [
            Use((2, 3, 4, 5), IMAGE_BORDER),
            Use((1, 2, 3, 17), [[0, 0], [0, 0], [0, 0], [3, 20]]),
            Use((2, 1, 2, 3, 1), np.array([[1, 0], [0, 1], [1, 1], [0, 0], [2, 2]], np.int64)),
            Use((35,), np.array([[1, 33]], np.int8)),
            Use((3, 2), [[0, 0], [0, 0]]),
            Use((0, 3), [[1, 1], [0, 2]]),
            Use((0, 3), [[0, 0], [1, 2]]),
        ],
    ),
    "PADV2": (
        USUAL,
        [
            Use((2, 3, 4, 5), IMAGE_BORDER, ...),
            Use((3, 18), [[1, 1], [2, 3]], (1,)),
            Use((2,), [[1, 1]], None),
        ],
    ),
    "MIRROR_PAD": (
        ANY,
        [
            *(Use((2, 3, 4, 5), IMAGE_BORDER, mode=mode) for mode in ("REFLECT", "SYMMETRIC")),
            Use((3, 19), [[2, 2], [18, 18]], mode="REFLECT"),
            Use((1, 19), np.array([[1, 1], [19, 19]], np.int64), mode="SYMMETRIC"),
            Use((2, 2, 1, 3, 2, 2), [[1, 0], [0, 1], [0, 0], [2, 2], [0, 0], [1, 1]], mode="REFLECT"),
        ],
    ),
    "SPACE_TO_BATCH_ND": (
        ANY,
        [
            Use((2, 5, 4, 3), [2, 3], [[1, 0], [2, 3]]),
            Use((1, 4, 4, 17), [2, 2], [[0, 0], [0, 0]]),
            Use((3, 7, 1), [4], [[2, 3]]),
            Use((0, 2, 2, 1), [2, 2], [[0, 0], [0, 0]]),
        ],
    ),
    "BATCH_TO_SPACE_ND": (
        ANY,
        [
            Use((12, 3, 3, 3), [2, 3], [[1, 0], [2, 3]]),
            Use((4, 2, 2, 17), [2, 2], [[0, 0], [0, 0]]),
            Use((12, 3, 1), [4], [[5, 3]]),
            Use((4, 1, 1, 2), [2, 2], [[1, 1], [0, 0]]),
        ],
    ),
}


@pytest.mark.parametrize("code", USES)
def test_matches_the_reference(backend, code):
    dtypes, uses = USES[code]
    assert_uses_conform(backend, code, uses, dtypes)


def test_the_border_is_the_zero_point_of_the_output_if_the_input_is_quantized(backend):
    output = Quantization.per_tensor(0.5, 9)
    infos = [
        make((3,), dtype) for make in (tensor, TensorInfo) for dtype in (DType.INT8, DType.UINT8, DType.INT32)
    ]
    assert_conforms(backend, graph_of("PAD", [Use(info, [[1, 2]], quantization=output) for info in infos]))


@pytest.mark.parametrize(
    ("code", "use", "reason"),
    [
        ("PAD", Use((1,) * 6, [[0, 1]] * 6), "ranks above 5"),
        ("PAD", Use(tensor((2,), DType.FLOAT64), [[0, 1]]), "float64 operands"),
        ("PAD", Use((2,), [[-1, 1]], shapes=[(2,)]), "negative"),
        ("PADV2", Use((2,), [[0, 1]], 0), "operand types differ"),
        ("PADV2", Use(tensor((2,), DType.INT8), [[0, 1]], tensor((), DType.INT8, 2.0)), "differ in scale"),
        ("MIRROR_PAD", Use((2,), [[2, 0]], shapes=[(4,)]), "can mirror"),
        ("MIRROR_PAD", Use(tensor((2,), DType.INT16, 0.5, 1), [[1, 0]]), "zero points must be 0"),
        ("SPACE_TO_BATCH_ND", Use((1, 2, 1), np.array([2], np.int64), [[0, 0]]), "int64 block sizes"),
    ],
)
def test_refusal(code, use, reason):
    assert_refused(graph_of(code, [use]), reason)
