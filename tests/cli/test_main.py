import subprocess
import sys
from pathlib import Path

import pytest

from litekiln.cli.main import COMMANDS
from tests.delegate.diagnostics.support import AWKWARD, awkward_network, chain, render
from tests.delegate.models import quantized_network
from tests.support import model_bytes
from tests.support.host import EAGER

EAGER_FLAGS = [f"--{key}={value}" for key, value in EAGER.items()]
READERS = ["inspect", "compare", "profile", "bench", "run", "compile"]
CONTENT = model_bytes(quantized_network())


def test_the_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "litekiln.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert [name for name in ("numpy", "rich", "llvmlite", "ai_edge_litert") if name in done.stderr] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(litekiln, command):
    outcome = litekiln(command, "--help")
    assert outcome.code == 0 and f"usage: litekiln {command}" in outcome.out


@pytest.mark.parametrize("command", READERS)
def test_a_bad_model_is_one_line_that_names_it(litekiln, command):
    files = {
        "empty.tflite": b"",
        "cut.tflite": CONTENT[:900],
        "a.png": b"\x89PNG\r\n" * 9,
        "a.onnx": b"\xff" * 9,
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    Path("folder").mkdir()
    for name in (*files, "missing.tflite", "folder"):
        assert name in litekiln(command, name, "--cache-dir", "cache").error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--backends", "Npu"], "CpuAcc, GpuAcc, CpuRef"),
        (["run", "--threads", "0"], "from 1 to 64"),
        (["run", "--signature", "other"], "no signature 'other'"),
        (["run", "--input-shape", "1x2"], "not a shape"),
        (["run", "--input-shape", "y=2,3"], "no input 'y'; the model has 'x'"),
        (["run", "--input-shape", "x=1", "--input-shape", "2"], "gives 2 inputs, but the model has 1"),
        (["profile", "--seconds", "nan"], "not a number"),
        (["bench", "--side-by-side", "CpuAcc,Npu"], "backends is 'Npu'"),
        (["inspect", "--dot", "model1.tflite"], "name of a model"),
        (["inspect", "--dot", "missing/graph.dot"], "cannot write missing/graph.dot"),
    ],
)
def test_a_bad_argument_is_one_line(litekiln, arguments, message):
    assert message in litekiln(arguments[0], chain("NEG"), *arguments[1:]).error


@pytest.mark.parametrize("command", ["compare", "run"])
def test_names_reach_the_terminal_as_text(litekiln, command):
    assert (
        ascii(AWKWARD)[1:-1].replace("\\\\", "\\").replace("\\xe9", "é")
        in litekiln(command, awkward_network()).out
    )
    assert litekiln(command, awkward_network(), "--json").json["outputs"][0]["name"] == f"../{AWKWARD}"


@pytest.mark.needs("dot")
def test_inspect_prints_reasons_fusions_and_a_drawing(litekiln):
    arguments = "inspect", quantized_network(), "--exclude-operators", "MAX_POOL_2D"
    printed = litekiln(*arguments, "--dot", "graph.dot").out
    for part in (
        "CONV_2D:0 + ADD:1",
        "claimed 2 of 3 nodes",
        "keeps 1 MAX_POOL_2D node: an option excludes it",
    ):
        assert part in printed
    assert render(Path("graph.dot").read_text())[1]
    report = litekiln(*arguments, "--json", "--input-shape", "2,8,8,16").json
    assert [node["backend"] for node in report["nodes"]] == ["CpuAcc", "CpuAcc", "TfLite"]
    assert max(each["multiplies"] for each in report["partitions"][0]["workloads"]) == 2 * 8 * 8 * 16 * 9 * 16


def test_a_summary_is_a_few_lines_for_any_model(litekiln):
    kept = ["FLOOR", "CEIL", "ROUND", "SIN", "COS", "SQUARE", "SQUARE"]
    graph = chain(*[code for each in kept * 3 for code in ("NEG", "ABS", each)])
    flags = "--exclude-operators", ",".join(kept), "--backends", "CpuRef", *EAGER_FLAGS
    lines = litekiln("inspect", graph, "--summary", *flags).out.splitlines()
    assert lines[0] == "claimed 42 of 63 nodes" and lines[1].startswith("21 partitions: 42 nodes on CpuRef")
    assert lines[2] == "TfLite keeps 6 SQUARE nodes: an option excludes it"
    assert lines[6:] == ["TfLite keeps 6 other nodes; leave out --summary to list them"]
    assert "partition 20: 2 nodes" in litekiln("inspect", graph, *flags).out


def test_info_reports_and_clears_the_cache(litekiln):
    assert litekiln("compile", chain("NEG"), "--cache-dir", "cache").code == 0
    Path("cache/mine.txt").touch()
    facts = litekiln("info", "--cache-dir", "cache", "--json").json
    assert facts["cache"]["bytes"] > 0 and Path(facts["library"]).is_file()
    assert facts["cpu"]["target"] in facts["cpu"]["targets"] and "ai-edge-litert" in facts["runtimes"]
    assert "cache, 0.0 kB" in litekiln("info", "--cache-dir", "cache", "--clear-cache").out
    assert [path.name for path in Path("cache").iterdir()] == ["mine.txt"]


def test_info_says_why_there_is_no_opencl():
    code = "import sys; sys.modules['pyopencl'] = None; from litekiln.cli.main import main; main(['info'])"
    assert "litekiln[opencl]" in subprocess.check_output([sys.executable, "-c", code], text=True)
