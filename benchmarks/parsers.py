"""Converted ONNX models against ONNX Runtime on one thread, and what converting them costs.

uv run --with onnxruntime python -m benchmarks.parsers
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from litekiln.graph.tensor import Array
from litekiln.parsers import load_network

RUNS = 30
TOKENS = 128

# Run in a process of its own. VmHWM is the peak of the resident memory, in kB.
_CONVERSION = """
import re, sys, time
from pathlib import Path
start = time.perf_counter()
from litekiln.cli.main import main
assert main(sys.argv[1:]) == 0
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def resnet18(folder: Path) -> tuple[Path, dict[str, Array]]:
    """timm's ResNet-18 as an ONNX file with its batch norms unfolded, and an input for it."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{operator}_{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def layer(source: str, convolution: str, norm: str, stride: int = 1) -> str:
        pads = [weights[f"{convolution}.weight"].shape[-1] // 2] * 4
        result = add("Conv", source, f"{convolution}.weight", strides=[stride] * 2, pads=pads)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", result, *[f"{norm}.{part}" for part in parts])

    features = add("Relu", layer("image", "conv1", "bn1", 2))
    features = add("MaxPool", features, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in [f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)]:
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        inner = add("Relu", layer(features, f"{name}.conv1", f"{name}.bn1", stride))
        if stride > 1:
            features = layer(features, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        features = add("Relu", add("Add", layer(inner, f"{name}.conv2", f"{name}.bn2"), features))
    scores = add("Gemm", add("Flatten", add("GlobalAveragePool", features)), "fc.weight", "fc.bias", transB=1)

    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, image.shape)],
        [helper.make_tensor_value_info(scores, TensorProto.FLOAT, (1, 1000))],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim],
    )
    path = folder / "resnet18.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path, {"image": image}


def minilm() -> tuple[Path, dict[str, Array]]:
    """all-MiniLM-L6-v2 as its publisher exported it, and a padded sentence for it."""
    mask = (np.arange(TOKENS) < TOKENS - 20).astype(np.int64)[None]
    tokens = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return path, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": mask * 0}


def onnx_runtime(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def conversion_cost(path: Path, inputs: Mapping[str, Array], folder: Path) -> tuple[float, float]:
    """The seconds and the peak bytes of `litekiln convert`, imports included."""
    shapes = [f"--input-shape={name}={','.join(map(str, array.shape))}" for name, array in inputs.items()]
    command = [sys.executable, "-c", _CONVERSION, "convert", str(path), str(folder / "out.tflite"), *shapes]
    seconds, kilobytes = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-2:]
    return float(seconds), int(kilobytes) * 1024


def _milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def report(name: str, path: Path, inputs: dict[str, Array], folder: Path) -> None:
    session = onnx_runtime(path)
    network = load_network(path, {key: array.shape for key, array in inputs.items()})
    claim_all = {"disable-tflite-runtime-fallback": "true"}
    rivals = (
        lambda: session.run(None, inputs),
        lambda: [*network.run(inputs, claim_all, num_threads=1).values()],
    )
    expected, actual = (rival()[0] for rival in rivals)
    runs = [[_milliseconds(rival) for rival in rivals] for _ in range(RUNS)]
    theirs, ours = map(statistics.median, zip(*runs, strict=True))
    seconds, peak = conversion_cost(path, inputs, folder)
    size, error = path.stat().st_size, np.abs(actual - expected).max() / np.ptp(expected)
    print(
        f"| {name} | {size / 1e6:.0f} MB | {theirs:.1f} ms | {ours:.1f} ms | {theirs / ours:.2f}x "
        f"| {error:.0e} | {seconds:.1f} s | {peak / 1e6:.0f} MB |"
    )


def main() -> None:
    print(
        "| Model | File | ONNX Runtime | litekiln | Speed-up | Error / range | Conversion | Its peak memory |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report("ResNet-18", *resnet18(folder), folder)
        report(f"MiniLM, {TOKENS} tokens", *minilm(), folder)


if __name__ == "__main__":
    main()
