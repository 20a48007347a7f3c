import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, TensorInfo
from tests.support import delegated, model_bytes, run_steps

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def one_node(name="Own", dtype=DType.FLOAT32, **options):
    """A graph whose only node is of an operator that is already defined."""
    builder = GraphBuilder()
    x = builder.input("x", TensorInfo(VALUES.shape, DType.FLOAT32))
    return builder.finish([builder.add(name, [x], shapes=[VALUES.shape], dtype=dtype, **options)])


def result_of(graph, backend="CpuRef", options=None):
    return run_steps(delegated(model_bytes(graph), backend, options), [[VALUES]])[0][0]
