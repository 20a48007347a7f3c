import numpy as np
import pytest

from litekiln.graph.tensor import DType, Quantization
from litekiln.lowering.data_movement import ANY
from litekiln.operators.joining import CONCATENATION_TYPES, PACK_TYPES
from tests.delegate.operators.uses import Use, assert_uses_conform, graph_of, tensor
from tests.support import assert_conforms, assert_refused

USES = {
    "CONCATENATION": (
        CONCATENATION_TYPES,
        [
            Use((2, 3, 5), (2, 3, 17), (2, 3, 1), axis=-1),
            Use((2, 1, 33), (2, 4, 33), axis=1),
            Use(*[(size,) for size in (3, 1, 0, 16, 2, 35, 1)]),
            Use((2, 1, 2, 1, 2, 3), (2, 1, 2, 2, 2, 3), axis=3),
            Use((3, 2)),
            Use((0, 2), (0, 3), axis=1),
            Use((2, 0), (2, 0), axis=1),
            Use(..., ...),
        ],
    ),
    "PACK": (
        PACK_TYPES,
        [
            Use((3, 17), (3, 17), (3, 17), axis=1),
            Use((2, 19), (2, 19), axis=-1),
            Use((), ..., (), (), ()),
            Use((2, 1, 2, 3, 2), (2, 1, 2, 3, 2), axis=-3),
            Use((4,), axis=1),
            Use((0, 2), (0, 2)),
        ],
    ),
    "TILE": (
        ANY,
        [
            Use((2, 3), [3, 7]),
            Use((1, 17, 1), np.array([2, 1, 18], np.int64)),
            Use((2, 1, 2, 1, 3, 2), [1, 2, 2, 1, 1, 2]),
            Use((2, 3), [0, 2]),
            Use((0, 3), [2, 2]),
        ],
    ),
    "BROADCAST_TO": (
        ANY,
        [
            Use((3, 1), [2, 3, 17]),
            Use((), np.array([2, 5], np.int64)),
            Use((2, 1, 1, 19), [2, 1, 2, 3, 1, 19]),
            Use((4,), [4]),
            Use((1, 2), [0, 2]),
        ],
    ),
}


@pytest.mark.parametrize("code", USES)
def test_matches_the_reference(backend, code):
    dtypes, uses = USES[code]
    assert_uses_conform(backend, code, uses, dtypes)


def test_concatenation_rescales_every_uint8_value(backend):
    inputs = [(0.1, 128), (0.1, 3), (0.05, 128), (0.0371, 255), (0.25, 0), (1e-6, 7), (3e7, 100)]
    infos = [tensor((256,), DType.UINT8, *quantization) for quantization in inputs]
    graph = graph_of("CONCATENATION", [Use(*infos, quantization=Quantization.per_tensor(0.1, 128))])
    assert_conforms(backend, graph, [[np.arange(256, dtype=np.uint8)] * len(infos)])


def test_concatenation_copies_int16_whatever_the_scales(backend):
    infos = [tensor((5,), DType.INT16, scale) for scale in (0.5, 0.01)]
    assert_conforms(backend, graph_of("CONCATENATION", [Use(*infos)]))


@pytest.mark.parametrize(
    ("code", "use", "reason"),
    [
        ("CONCATENATION", Use((2,), (2,), fused_activation_function="RELU"), "fused activation"),
        ("CONCATENATION", Use((2,), [1, 2]), "operand types differ"),
        ("CONCATENATION", Use((), ()), "scalar inputs must be constant"),
        ("CONCATENATION", Use(tensor((2,), DType.INT8), tensor((2,), DType.INT8, 2.0)), "differ in scale"),
        ("CONCATENATION", Use(tensor((2,), DType.INT16, 0.5, 1)), "zero points must be 0"),
        ("PACK", Use(tensor((2,), DType.BOOL)), "bool operands"),
        ("PACK", Use(tensor((2,), DType.UINT8), tensor((2,), DType.UINT8, 2.0)), "differ in scale"),
        ("TILE", Use((2,), np.array([2], np.int16)), "int16 multiples"),
    ],
)
def test_refusal(code, use, reason):
    assert_refused(graph_of(code, [use]), reason)
