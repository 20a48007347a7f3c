import subprocess
import sys
from pathlib import Path

import pytest

from litekiln.diagnostics.manual import page
from litekiln.options import TABLE, parse_options
from litekiln.plugin import observe
from tests.delegate.diagnostics.support import chain
from tests.support import delegated, logged_warnings, model_bytes, run_steps, seeded_inputs
from tests.support.host import make_delegate

GRAPH = chain("NEG")
WORKING = {
    "backends": "CpuRef,GpuAcc",
    "logging-severity": "WARNING",
    "disable-tflite-runtime-fallback": "True",
    "serialize-to-dot": "graph.dot",
    "debug-data": "1",
    "reduce-fp32-to-fp16": "1",
    "enable-internal-profiling": "1",
    "internal-profiling-detail": "2",
    "number-of-threads": "64",
    "gpu-tuning-level": "3",
    "gpu-tuning-file": "tuning",
    "cached-network-filepath": "kernels.bin",
    "timeline-profiling": "true",
    "outgoing-capture-file": "out.json",
}
IGNORED = {
    "dynamic-backends-path": "plugins",
    "infer-output-shape": "true",
    "allow-expanded-dims": "false",
    "memory-import": "1",
    "enable-fast-math": "TRUE",
    "gpu-mlgo-tuning-file": "mlgo.bin",
    "gpu-kernel-profiling-enabled": "0",
    "gpu-enable-profiling": "1",
    "save-cached-network": "1",
    "enable-external-profiling": "1",
    "file-only-external-profiling": "1",
    "incoming-capture-file": "in.bin",
    "counter-capture-period": "10000",
    "profiling-file-format": "binary",
}


def test_all_of_arm_nns_keys_load_and_each_idle_one_warns_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(WORKING | IGNORED) == 28
    with logged_warnings() as warnings:
        run_steps(delegated(model_bytes(GRAPH), options=WORKING | IGNORED), seeded_inputs(GRAPH))
    assert sorted(warning.partition(" has no effect. ")[0] for warning in warnings) == sorted(IGNORED)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph.dot", "out.json"]


@pytest.mark.parametrize("key", ["gpu-tuning-level", "reduce-fp32-to-fp16", "outgoing-capture-file"])
def test_an_option_that_needs_another_says_so(key):
    with logged_warnings() as warnings:
        make_delegate("CpuRef", {key: "1"})
    assert [warning.split()[0] for warning in warnings] == [key]


@pytest.mark.parametrize(
    "key", ["enable-internal-profiling", "memory-import", "counter-capture-period", "profiling-file-format"]
)
def test_a_bad_value_fails_the_load(key):
    with pytest.raises(ValueError, match=f"{key} is 'perhaps'; it takes"):
        make_delegate("CpuRef", {key: "perhaps"})


def test_false_turns_a_flag_off():
    assert not parse_options({"enable-internal-profiling": "false"}).watches_inferences


def test_the_cached_network_lies_beside_arm_nns_own(tmp_path):
    theirs = tmp_path / "kernels.bin"
    theirs.write_bytes(b"Arm NN's")
    delegated(model_bytes(GRAPH), options={"cached-network-filepath": str(theirs)}).allocate_tensors()
    assert theirs.read_bytes() == b"Arm NN's"
    assert list(tmp_path.glob("kernels.bin.litekiln/*.entry"))
    assert parse_options({"cached-network-filepath": str(theirs), "cache-dir": "none"}).cache_dir is None


def test_inferences_stay_native_unless_an_option_must_see_them(tmp_path):
    for options, is_native in [
        ({}, True),
        ({"serialize-to-dot": tmp_path / "g"}, True),
        ({"dump-dir": tmp_path}, False),
    ]:
        with observe() as observation:
            interpreter = delegated(model_bytes(GRAPH), options=options)
        interpreter.allocate_tensors()
        assert (observation.partitions[0].variant.fast_path is not None) == is_native


def test_the_delegate_imports_no_diagnostics():
    code = "import re, sys, litekiln.plugin\n"
    code += "print([*filter(re.compile('diagnostics|analysis').search, sys.modules)])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_page_of_options_is_current():
    stored = (Path(__file__).parents[3] / "docs/options.md").read_text()
    assert stored == page(), "run: uv run python -m litekiln.diagnostics.manual > docs/options.md"
    assert all(f"| `{key}` |" in stored for key in TABLE)
