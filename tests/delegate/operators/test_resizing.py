import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.graph.writer import write_model
from litekiln.operators.resizing import BILINEAR_TYPES, NEAREST_TYPES
from tests.delegate.operators.uses import Use, assert_uses_conform, graph_of, tensor
from tests.support import assert_conforms, assert_refused, delegated, run_steps

SIZES = [
    ((2, 3, 5, 3), [7, 11]),
    ((1, 4, 3, 17), [8, 6]),
    ((1, 3, 9, 1), [12, 36]),
    ((1, 8, 13, 2), [4, 5]),
    ((1, 9, 2, 8), [1, 7]),
    ((1, 1, 1, 33), [3, 2]),
    ((1, 3, 4, 2), [3, 4]),
    ((1, 3, 5, 21), [33, 17]),
    ((0, 2, 2, 1), [3, 3]),
]
SAMPLINGS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


def uses(options):
    return [Use(*operands, **options) for operands in SIZES]


@pytest.mark.parametrize("options", SAMPLINGS, ids=str)
@pytest.mark.parametrize("dtype", sorted(BILINEAR_TYPES), ids=str)
def test_bilinear_matches_the_reference(backend, dtype, options):
    assert_conforms(backend, graph_of("RESIZE_BILINEAR", uses(options), [dtype]))


@pytest.mark.parametrize("options", [*SAMPLINGS, SAMPLINGS[1] | SAMPLINGS[2]], ids=str)
def test_nearest_neighbor_matches_the_reference(backend, options):
    dtypes = [DType.INT8] if options else NEAREST_TYPES
    assert_uses_conform(backend, "RESIZE_NEAREST_NEIGHBOR", uses(options), dtypes)


def test_bilinear_repeats_the_edge_where_the_reference_leaves_the_image(backend):
    graph = graph_of("RESIZE_BILINEAR", [Use((1, 1, 33, 1), [1, 513])], [DType.INT8])
    ramp = np.arange(33, dtype=np.int8).reshape(1, 1, 33, 1)
    [[resized]] = run_steps(delegated(write_model(graph), backend), [[ramp]])
    assert resized.ravel()[-8:].tolist() == [32] * 8


@pytest.mark.parametrize(
    ("code", "use", "reason"),
    [
        ("RESIZE_BILINEAR", Use(tensor((1, 2, 2, 1), DType.INT32), [3, 3]), "int32 operands"),
        ("RESIZE_BILINEAR", Use((1, 2, 2, 1), np.array([3, 3], np.int64)), "int64 sizes"),
        ("RESIZE_BILINEAR", Use((0, 2, 2, 1), [2**30, 3]), "sides over"),
        ("RESIZE_NEAREST_NEIGHBOR", Use(tensor((1, 2, 2, 1), DType.INT64), [3, 3]), "int64 operands"),
    ],
)
def test_refusal(code, use, reason):
    assert_refused(graph_of(code, [use]), reason)
