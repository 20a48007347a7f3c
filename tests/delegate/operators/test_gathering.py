import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from litekiln.lowering.data_movement import ANY, USUAL
from litekiln.operators.gathering import SCATTER_TYPES
from tests.delegate.operators.uses import Use, assert_uses_conform, graph_of, tensor
from tests.support import assert_conforms, assert_fails, assert_refused, random_array, seeded_inputs

INDEX_LIMITS = (0, 2)  # within every axis that the uses below index


def indices(*shape, dtype=DType.INT32):
    """Quantization marks the other integer inputs, so that only indices are kept in range."""
    return TensorInfo(shape, dtype)


USES = {
    "GATHER": (
        USUAL,
        [
            Use((3, 17), indices(2, 3)),
            Use((2, 3), indices(19, dtype=DType.INT64), axis=-1),
            Use((2, 3, 4, 2), indices(2, 5, dtype=DType.INT16), axis=2, batch_dims=1),
            Use((2, 3, 3), indices(2, 3), axis=2, batch_dims=2),
            Use((2, 3, 1, 2, 3, 2), indices(2, 2), axis=4, batch_dims=-1),
            Use((3,), indices()),
            Use((2, 9), [8, 6, 4], axis=1),
            Use((5, 2), [1, 1, 2, 2, 3]),
            Use((5, 2), [4, 0, 3]),
            Use((5, 2), [3]),
            Use((3, 2), []),
        ],
    ),
    "GATHER_ND": (
        USUAL,
        [
            Use((3, 4, 17), indices(2, 3, 2)),
            Use((3, 3, 3), indices(19, 3, dtype=DType.INT64)),
            Use((3, 2, 1, 2, 1, 2), indices(1, dtype=DType.INT16)),
            Use((3, 4), [[2, 3], [0, 1]]),
            Use((3, 4), indices(0, 2)),
        ],
    ),
    "EMBEDDING_LOOKUP": (ANY, [Use(indices(5), (3, 17)), Use([2, 0], (3, 2, 3)), Use(indices(0), (3, 2))]),
    "SCATTER_ND": (
        SCATTER_TYPES,
        [
            Use(indices(7, 1), (7, 17), [4, 17]),
            Use(indices(2, 19, 2), (2, 19), [3, 3]),
            Use([[1, 0], [0, 2]], (2, 2, 1, 2, 3), [2, 3, 2, 1, 2, 3]),
            Use(indices(0, 1), (0, 2), [3, 2]),
        ],
    ),
}


def assert_conforms_with_indices_within(backend, graph, limits):
    infos = [graph.tensors[index].info for index in graph.inputs]
    marked = {
        position: limits
        for position, info in enumerate(infos)
        if info.dtype.is_integer and not info.quantization
    }
    assert_conforms(backend, graph, limits=marked)


@pytest.mark.parametrize("code", USES)
def test_matches_the_reference(backend, code):
    dtypes, uses = USES[code]
    assert_conforms_with_indices_within(
        backend, graph_of(code, uses, [DType.FLOAT32, DType.INT8]), INDEX_LIMITS
    )
    assert_conforms_with_indices_within(backend, graph_of(code, uses[:1], dtypes), INDEX_LIMITS)


def test_dynamic_update_slice_moves_an_overhanging_update_inside(backend):
    uses = [
        Use((4, 21), (2, 17), indices(2)),
        Use((2, 6, 18), (2, 1, 18), indices(3, dtype=DType.INT64)),
        Use((4, 21), (2, 17), [9, 1]),
        Use((2, 1, 3, 2, 2, 3), (1, 1, 2, 2, 1, 2), indices(6)),
        Use((3, 2), (3, 2), indices(2)),
        Use((3, 2), (0, 1), indices(2)),
        Use((), (), []),
    ]
    graph = graph_of("DYNAMIC_UPDATE_SLICE", uses, [DType.FLOAT32, DType.INT8])
    assert_conforms_with_indices_within(backend, graph, (-2, 7))
    assert_uses_conform(backend, "DYNAMIC_UPDATE_SLICE", uses[:1], ANY)


def test_embedding_lookup_dequantizes_rows(backend):
    builder = GraphBuilder()
    rows = builder.input("", indices(7))
    by_row = Quantization(np.array([0.1, 0.003, 7], np.float32), np.zeros(3, np.int64))
    outputs = []
    for stored in (DType.INT4, DType.INT8, DType.UINT8):
        for quantization in (Quantization.per_tensor(0.37), by_row):
            table = builder.constant(
                random_array((3, 18), stored, limits=stored.limits), quantization, dtype=stored
            )
            outputs += [
                builder.add("EMBEDDING_LOOKUP", [rows, table], dtype=dtype)
                for dtype in (DType.FLOAT32, DType.FLOAT16)
            ]
    assert_conforms(backend, builder.finish(outputs), limits=INDEX_LIMITS)


@pytest.mark.parametrize("bad", [-1, 3, 2**31 - 1])
@pytest.mark.parametrize(
    ("code", "use", "position"),
    [
        ("GATHER", Use((3, 17), indices(4)), 1),
        ("GATHER", Use((2, 3), indices(19, dtype=DType.INT64), axis=1), 1),
        ("GATHER_ND", Use((3, 3, 2), indices(4, 2)), 1),
        ("EMBEDDING_LOOKUP", Use(indices(4), (3, 2)), 0),
        ("SCATTER_ND", Use(indices(4, 2), (4, 2), [3, 3, 2]), 0),
    ],
)
def test_an_index_out_of_range_fails_the_inference(backend, code, use, position, bad):
    graph = graph_of(code, [use])
    [inputs] = seeded_inputs(graph, {position: (0, 1)}, count=1)
    inputs[position].flat[-1] = bad
    assert_fails(backend, graph, inputs, "index out of bounds")


def test_an_int64_index_is_checked_before_it_is_narrowed(backend):
    graph = graph_of("GATHER", [Use((3,), indices(1, dtype=DType.INT64))])
    assert_fails(backend, graph, [np.zeros(3, np.float32), np.array([2**32 + 1])], "index out of bounds")


def test_a_constant_index_out_of_range_fails_the_inference(backend):
    graph = graph_of("GATHER", [Use((3,), [1, 2, 3])])
    assert_fails(backend, graph, [np.zeros(3, np.float32)], "index out of bounds")


@pytest.mark.parametrize(
    ("code", "use", "reason"),
    [
        ("GATHER", Use((3,), indices(2, dtype=DType.UINT8)), "uint8 indices"),
        (
            "EMBEDDING_LOOKUP",
            Use(indices(2), tensor((3, 2), DType.INT8), dtype=DType.FLOAT32),
            "zero point of 0",
        ),
        (
            "EMBEDDING_LOOKUP",
            Use(indices(2), tensor((3, 2), DType.INT16), dtype=DType.FLOAT32),
            "int16 tables",
        ),
        ("SCATTER_ND", Use(indices(2, 1, dtype=DType.INT64), (2,), [3]), "int64 indices"),
        ("SCATTER_ND", Use(indices(2, 1), tensor((2,), DType.INT16), [3]), "int16 operands"),
        ("DYNAMIC_UPDATE_SLICE", Use((3,), [1], [0]), "operand types differ"),
    ],
)
def test_refusal(code, use, reason):
    assert_refused(graph_of(code, [use]), reason)


def test_an_int4_table_with_rows_of_odd_length_is_refused():
    builder = GraphBuilder()
    table = builder.constant(np.ones((2, 3)), Quantization.per_tensor(1), dtype=DType.INT4)
    rows = builder.add("EMBEDDING_LOOKUP", [builder.input("", indices(2)), table], dtype=DType.FLOAT32)
    assert_refused(builder.finish([rows]), "even length")
