from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from benchmarks.parsers import conversion_cost, minilm, onnx_runtime, resnet18
from litekiln.parsers import load_network
from tests.parsers.onnx_cases import CASES, COMPOSED, each
from tests.parsers.support import assert_close, codes, onnx_model, run_claimed, run_stock

pytestmark = pytest.mark.slow

# ONNX's reference implementation lacks these, or gets them wrong.
BEYOND_THE_REFERENCE = {
    "rounded averages": each(
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(i)",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(i)",
        "MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[1,1,1,1], ceil_mode=1>(i)",
        "LRN<size=3, alpha=0.5>(i)",
        opset=19,
    ),
    "opset 10": each(
        "Resize(i, s)", 'Resize<mode="linear">(i, s)', "Softmax(i)", opset=10, s=[1.0, 1.0, 2.0, 1.5]
    ),
    "opset 7": each(
        "Upsample<scales=[1.0,1.0,2.0,3.0]>(i)",
        'Upsample<scales=[1.0,1.0,2.0,2.0], mode="linear">(i)',
        opset=7,
    ),
}


@pytest.fixture(autouse=True)
def _needs_onnx_runtime():
    pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", CASES | COMPOSED | BEYOND_THE_REFERENCE)
def test_operators(tmp_path, name):
    case, path = (CASES | COMPOSED | BEYOND_THE_REFERENCE)[name], tmp_path / "model.onnx"
    path.write_bytes(onnx_model(*case).SerializeToString())
    assert_close(run_stock(load_network(path), case[1]), onnx_runtime(path).run(None, case[1]))


@pytest.mark.parametrize(("name", "transposes", "gelus"), [("resnet18", 1, 0), ("minilm", 24, 6)])
def test_real_models(tmp_path, name, transposes, gelus):
    path, inputs = resnet18(tmp_path) if name == "resnet18" else minilm()
    network = load_network(path, {key: array.shape for key, array in inputs.items()})
    assert (codes(network).count("TRANSPOSE"), codes(network).count("GELU")) == (transposes, gelus)
    expected = onnx_runtime(path).run(None, inputs)
    assert_close(run_stock(network, inputs), expected, 1e-4)
    assert_close(run_claimed(network, inputs, "CpuAcc"), expected, 1e-4)


def test_converting_takes_under_four_times_the_file_in_memory(tmp_path):
    path, inputs = minilm()
    assert conversion_cost(path, inputs, tmp_path)[1] < 4 * path.stat().st_size


def test_minilm_takes_any_length_and_its_quantized_file_is_as_accurate_as_in_onnx_runtime():
    path, padded = minilm()
    quantized = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    networks, sessions = ([load(item) for item in (path, quantized)] for load in (load_network, onnx_runtime))
    for length in (5, 40):
        inputs = {name: array[:, :length] for name, array in padded.items()}
        exact, theirs = (session.run(None, inputs)[0] for session in sessions)
        assert_close(run_claimed(networks[0], inputs, "CpuAcc"), [exact], 1e-4)
        assert (run_stock(networks[1], inputs)[0] - exact).std() < 1.1 * (theirs - exact).std()
