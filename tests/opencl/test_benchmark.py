import re
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import DType, TensorInfo
from litekiln.graph.writer import write_model


@pytest.fixture
def path(tmp_path):
    builder = GraphBuilder()
    value = builder.add("NEG", [builder.input("x", TensorInfo((250,), DType.FLOAT32))])
    (path := tmp_path / "small.tflite").write_bytes(
        write_model(builder.finish([builder.add("ABS", [value])]))
    )
    return path


def test_the_plan_counts_launches_and_bytes(path, capsys):
    gpu.main(["plan", str(path)])
    assert capsys.readouterr().out.splitlines()[-1] == "| small | 2 | 1 | 0.00 | 1 | 0.00 | 2.0 |"


def test_the_comparison_drives_litert_through_its_buffers(path, capsys, monkeypatch):
    """LiteRT's CPU accelerator stands in for its GPU one, which needs a real GPU."""
    processor = gpu.HardwareAccelerator.CPU
    monkeypatch.setattr(gpu, "HardwareAccelerator", SimpleNamespace(GPU=processor, CPU=processor))
    gpu.main(["compare", str(path), "--runs", "1"])
    row = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(r"\| small \| [\d.]+ \| [\d.]+ \(partly on the CPU\) \| [\d.]+ \| 0.0e\+00 \|", row)


def test_the_comparison_says_when_litert_does_not_start(path, capsys, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("No adapters found")

    monkeypatch.setattr(gpu.CompiledModel, "from_file", refuse)
    gpu.main(["compare", str(path), "--runs", "1"])
    output = capsys.readouterr()
    assert "| did not start |" in output.out and "No adapters found" in output.err
