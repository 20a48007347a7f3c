"""Large constants that are gathered from, which programs read where they lie in the model."""

import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from litekiln.lowering.graph_lowering import lower_graph
from tests.support import model_bytes, random_array
from tests.support.host import STRICT, delegated, oracle, run_steps

ROWS, WIDTH = 4100, 65
STEPS = [[np.array([3, ROWS - 1, 0], np.int32)], [np.array([7, 7, 4000, 1, 2], np.int32)]]


def gathers(seed):
    """Each of the three operators, on a table of its own."""
    builder = GraphBuilder()
    rows = builder.input("rows", TensorInfo((3,), DType.INT32), (-1,))
    images = random_array((ROWS, 2, 3, 11), np.float32, seed)
    matrix = random_array((ROWS, WIDTH), np.float32, seed)
    quantized = builder.constant(random_array((ROWS, WIDTH), np.int8, seed), Quantization.per_tensor(0.5))
    column = builder.add("EXPAND_DIMS", [rows, np.array(1, np.int32)])
    return builder.finish(
        [
            builder.add("GATHER", [images, rows]),
            builder.add("GATHER_ND", [matrix, column]),
            builder.add("EMBEDDING_LOOKUP", [rows, quantized], dtype=DType.FLOAT32),
        ]
    )


def tied_embedding(seed):
    """The same constant is a table, and the weights of a layer. Small whole numbers keep the sums exact."""
    builder = GraphBuilder()
    rows = builder.input("rows", TensorInfo((3,), DType.INT32), (-1,))
    table = builder.constant(random_array((ROWS, WIDTH), np.int8, seed).astype(np.float32))
    embedded = builder.add("GATHER", [table, rows])
    return builder.finish([builder.add("FULLY_CONNECTED", [embedded, table, np.zeros(ROWS, np.float32)])])


def assert_right(graph, backend, options):
    model = model_bytes(graph)
    actual = run_steps(delegated(model, backend, STRICT | options), STEPS)
    np.testing.assert_equal(actual, run_steps(oracle(model), STEPS))


@pytest.mark.parametrize("make_graph", [gathers, tied_embedding])
def test_models_that_differ_only_in_their_tables_each_get_their_own_rows(backend, make_graph, tmp_path):
    for seed in (0, 1):
        assert_right(make_graph(seed), backend, {"cache-dir": str(tmp_path)})


def test_a_table_is_neither_in_the_cache_nor_in_its_key(tmp_path):
    def cached_sizes(seed):
        assert_right(gathers(seed), "CpuAcc", {"cache-dir": str(tmp_path)})
        return {path: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}

    first = cached_sizes(2)
    assert 0 < sum(first.values()) < ROWS * WIDTH
    assert cached_sizes(3) == first


def test_a_table_that_a_layer_reads_too_stays_a_constant_there():
    computation = lower_graph(tied_embedding(0))
    (table,) = computation.tables
    gather, *_ = computation.primitives
    assert table in gather.reads
    assert all(table not in primitive.reads for primitive in computation.primitives[1:])


def test_a_watched_program_dumps_its_input_and_outputs_but_no_table(tmp_path):
    (outputs,) = run_steps(delegated(model_bytes(gathers(0)), options={"dump-dir": str(tmp_path)}), STEPS[:1])
    assert len(list(tmp_path.glob("*Input*.npy"))) == 1
    np.testing.assert_equal([np.load(path) for path in sorted(tmp_path.glob("*Output*.npy"))], outputs)
