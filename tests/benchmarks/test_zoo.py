import numpy as np
import pytest

from benchmarks.zoo import MODELS, in_int8, sample_inputs
from litekiln.graph.writer import write_model
from litekiln.kernels.ir.costs import multiplies
from litekiln.lowering.graph_lowering import lower_graph
from tests.support import assert_conforms, oracle, run_steps


@pytest.mark.parametrize(
    ("name", "published"), [("resnet18", 1.81e9), ("mobilenet_v3", 0.217e9), ("yolo", 4.37e9 / 4)]
)
def test_a_model_has_the_multiplies_of_the_one_that_it_stands_for(name, published):
    assert sum(map(multiplies, lower_graph(MODELS[name]()).primitives)) == pytest.approx(published, rel=0.02)


def test_the_streaming_model_matches_the_reference_in_both_types(backend):
    graph = MODELS["streaming_audio"]()
    assert_conforms(backend, graph, limits=(-1, 1))
    assert_conforms(backend, in_int8(graph))


def test_an_int8_model_follows_its_float_one():
    graph = MODELS["streaming_audio"]()
    quantized, inputs = in_int8(graph), sample_inputs(graph, seed=9)
    scalings = [quantized.tensors[index].info.quantization for index in quantized.inputs]
    stored = [
        np.rint(array / scaling.scales[0] + scaling.zero_points[0]).clip(-128, 127).astype(np.int8)
        for array, scaling in zip(inputs, scalings, strict=True)
    ]
    [[scores, *_]] = run_steps(oracle(write_model(graph)), [inputs])
    [[steps, *_]] = run_steps(oracle(write_model(quantized)), [stored])
    np.testing.assert_allclose((steps + 128.0) / 256, scores, atol=0.02)
