"""GPU tuning files outlive releases, so their keys must."""

from unittest import mock

import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from litekiln.partitioning.backends import Backends
from tests.delegate.models import integers, left_to_tflite, start
from tests.support import model_bytes
from tests.support.host import EAGER, delegated


def quantized_convolution():
    builder, x = start((1, 4, 4, 2), dtype=DType.INT8, quantization=Quantization.per_tensor(0.5, -3))
    weights = builder.constant(
        np.arange(54, dtype=np.int8).reshape(3, 3, 3, 2), Quantization.per_tensor(0.25)
    )
    bias = builder.constant(integers(1, 2, 3), Quantization.per_tensor(0.125))
    return builder.finish([builder.add("CONV_2D", [x, weights, bias], fused_activation_function="RELU")])


def large_table():
    builder = GraphBuilder()
    rows = builder.input("rows", TensorInfo((3,), DType.INT32))
    return builder.finish([builder.add("GATHER", [np.ones((4096, 64), np.float32), rows])])


def shape_across_partitions():
    builder, x = start((2, 3))
    shape = builder.add("SHAPE", [x])
    middle = left_to_tflite(builder, builder.add("ABS", [x]))
    return builder.finish([builder.add("RESHAPE", [builder.add("NEG", [middle]), shape], shapes=[(2, 3)])])


def tuning_keys(graph, options):
    with mock.patch.object(Backends, "compile", autospec=True, side_effect=Backends.compile) as spy:
        delegated(model_bytes(graph), "CpuRef", EAGER | options).allocate_tensors()
    return [call.args[3] for call in spy.call_args_list]


# Version 0.1.0 gave these keys.
KEYS = {
    quantized_convolution: ["7dc0d584ca756dfdf39930f7bd1de8766bb3d3200166f84d7e91e57e9b5b6390"],
    large_table: ["32fb53c22aadf4ddc0ca5b6ef8e7bcfdcd5d781b6c38b032c4c5b2c7e67979bb"],
    shape_across_partitions: [
        "4f41ed5bad3bb51a85a10f1b9ab88988548cc7c00660559609d6a15d8a976386",
        "031dffa77aa61fe39a99906be21ddce5afc81fea0a2ab4ea16ddf4e87e7d83cc",
    ],
}


@pytest.mark.parametrize("make_graph", KEYS)
def test_keys_are_those_of_the_first_release(make_graph, tmp_path):
    assert tuning_keys(make_graph(), {"gpu-tuning-file": str(tmp_path / "tuning.json")}) == KEYS[make_graph]


def test_no_key_is_computed_without_a_tuning_file():
    assert tuning_keys(large_table(), {}) == [None]
