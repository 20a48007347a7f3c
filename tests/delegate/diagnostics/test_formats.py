import gc
import json
import re

import numpy as np
import pytest

from litekiln.diagnostics.layers import printable
from litekiln.diagnostics.tensors import debug_line, dump_text
from litekiln.graph.tensor import DType
from tests.delegate.diagnostics.support import AWKWARD, awkward_network, chain, render
from tests.delegate.models import integers, quantized_network, split_network, start
from tests.support import (
    assert_conforms,
    delegated,
    logged_warnings,
    model_bytes,
    oracle,
    run_steps,
    seeded_inputs,
)
from tests.support.host import EAGER


def run_and_destroy(graph, steps, options, backend="CpuAcc"):
    results = run_steps(delegated(model_bytes(graph), backend, EAGER | options), steps)
    gc.collect()
    return results


def events(tree):
    """Depth first."""
    for key, member in tree.items():
        if isinstance(member, dict) and member.get("type") == "Event":
            yield key, member
            yield from events(member)


def test_the_profile_has_arm_nns_layout(backend, capsys):
    graph = quantized_network()
    steps = seeded_inputs(graph) + seeded_inputs(graph, shapes=[(1, 4, 4, 16)], count=2)
    run_and_destroy(graph, steps, {"enable-internal-profiling": "1"}, backend)
    root = json.loads(capsys.readouterr().out)["ArmNN"]
    assert list(root) == [
        "Graph",
        "optimize_measurements_#1",
        "loaded_network_measurements_#2",
        "inference_measurements_#3",
    ]
    counts = {}
    for number, (key, event) in enumerate(events(root), 1):
        timer = event[f"Wall clock time_#{number}"]
        assert key.endswith(f"_#{number}") and (timer["type"], timer["unit"]) == ("Measurement", "us")
        counts.setdefault(key.partition("_#")[0], []).append(len(timer["raw"]))
    assert (counts["inference_measurements"], counts["Execute"]) == ([5], [3, 2])
    timed = [event["GUID"] for _, event in events(root) if "GUID" in event]
    assert timed == [layer["GUID"] for layer in root["Graph"]] and len(set(timed)) == len(timed)
    assert root["Graph"][0]["Input 0"] == {"Shape": "[1,8,8,16]", "DataType": "QAsymmS8", "Num Dims": "4"}
    assert any("CONV_2D:0" in layer["Name"] for layer in root["Graph"])


@pytest.mark.parametrize(("detail", "has_graph", "count"), [("2", True, 1), ("0", False, 3)])
def test_the_detail_chooses_layers_or_timings(capsys, detail, has_graph, count):
    graph, options = chain("NEG"), {"enable-internal-profiling": "on", "internal-profiling-detail": detail}
    run_and_destroy(graph, seeded_inputs(graph), options, "CpuRef")
    root = json.loads(capsys.readouterr().out)["ArmNN"]
    assert ("Graph" in root, len(root)) == (has_graph, count)


@pytest.mark.needs("dot")
def test_each_partition_has_its_own_files_and_names_stay_text(tmp_path):
    graph, dumps = awkward_network(), tmp_path / "new" / "dumps"
    options = {"dump-dir": dumps, "serialize-to-dot": tmp_path / "g.dot", "timeline-profiling": "1"}
    steps = [[np.array([[0.5, -1], [4.5, 2]], np.float32)]] * 2
    results = run_and_destroy(graph, steps, options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.1.dot", "g.dot", "new"]
    first, second = sorted(int(path.name.split("_")[0]) for path in dumps.glob("*.dot"))
    tensors = [
        f"{run}_{kind}0.{form}" for run in "01" for kind in ("Input", "Output") for form in ("dump", "npy")
    ]
    names = [*tensors, "networkgraph.dot", "profiling.json", "timeline.json"]
    assert {path.name for path in dumps.iterdir()} == {
        f"{n}_{name}" for n in (first, second) for name in names
    }
    np.testing.assert_array_equal(np.load(dumps / f"{first}_1_Input0.npy"), steps[0][0])
    np.testing.assert_array_equal(np.load(dumps / f"{second}_1_Output0.npy"), results[1][0])
    assert all(json.loads(path.read_text()) for path in dumps.glob("*.json"))
    boxes, edges = render((tmp_path / "g.dot").read_text("utf-8"))
    assert [box["LayerType"] for box in boxes.values()] == ["Input", "FLOOR", "Output"]
    assert (boxes[0]["LayerName"], edges) == (printable(AWKWARD), [(0, 1), (1, 2)])


def test_workloads_lie_within_their_run_in_the_timeline(tmp_path):
    graph, path = quantized_network(), tmp_path / "trace.json"
    run_and_destroy(
        graph, seeded_inputs(graph, count=1), {"timeline-profiling": "1", "outgoing-capture-file": path}
    )
    run, *workloads = json.loads(path.read_text())["traceEvents"]
    assert run["name"] == "partition 0" and workloads[0]["ts"] == run["ts"]
    assert sum(workload["dur"] for workload in workloads) <= run["dur"]


def test_debug_data_prints_every_nodes_output(backend, capsys):
    graph = quantized_network()
    steps = seeded_inputs(graph, count=1)
    assert_conforms(backend, graph, steps, options={"debug-data": "true"})
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    reference = oracle(model_bytes(graph), experimental_preserve_all_tensors=True)
    run_steps(reference, steps)
    assert [line["layerName"] for line in lines] == ["CONV_2D:0", "ADD:1", "MAX_POOL_2D:2"]
    for line, operator in zip(lines, graph.operators, strict=True):
        want = reference.get_tensor(operator.outputs[0])
        assert (line["data"], line["shape"], line["min"]) == (want.tolist(), list(want.shape), want.min())


def test_watching_changes_no_result_across_partitions_and_resizes(backend, tmp_path):
    graph, options = split_network(), {"debug-data": "1", "dump-dir": tmp_path}
    steps = seeded_inputs(graph, count=1) + seeded_inputs(graph, shapes=[(1, 4, 3, 8)], count=1)
    assert_conforms(backend, graph, steps, unclaimed=["BITCAST", "BITCAST"], options=options)


def test_a_failed_check_is_reported_after_its_inputs_are_dumped(tmp_path):
    builder, indices = start((1,), dtype=DType.INT32)
    graph = builder.finish([builder.add("GATHER", [np.ones(3, np.float32), indices])])
    with pytest.raises(RuntimeError, match=r"litekiln: .*ind"):
        run_and_destroy(graph, [[integers(7)]], {"dump-dir": tmp_path})
    assert [np.load(path).tolist() for path in tmp_path.glob("*.npy")] == [[7]]


def test_a_dump_that_cannot_be_written_is_logged_once(tmp_path):
    (tmp_path / "file").touch()
    graph, blocked = chain("NEG"), tmp_path / "file" / "below"
    steps, options = seeded_inputs(graph), {"dump-dir": blocked, "serialize-to-dot": blocked}
    with logged_warnings() as warnings:
        results = run_and_destroy(graph, steps, options, "CpuRef")
    np.testing.assert_array_equal(results, np.negative(steps))
    assert len(warnings) == 1 and "cannot write" in warnings[0]


@pytest.mark.parametrize(
    ("values", "head", "body"),
    [
        (np.arange(6, dtype=np.int8).reshape(2, 3, 1), "6\n# Shape [2,3,1]", "\n0 1 2 \n3 4 5 \n\n"),
        (np.array([0.1, np.inf], np.float32), "2\n# Shape [2]", "\n0.1 inf \n\n"),
        (np.array([True, False]), "2\n# Shape [2]", "\n1 0 \n\n"),
        (np.array(3), "1\n# Shape []", ""),
    ],
)
def test_a_dump_has_a_line_for_each_index_of_the_first_axis(values, head, body):
    assert re.sub("# Each line .*\n", "", dump_text(values)) == f"# Number of elements {head}\n{body}"


def test_a_debug_line_is_strict_json():
    line = debug_line(9, AWKWARD, 0, np.array([[np.nan, 0.1], [-np.inf, 2]], np.float32))
    assert json.loads(line, parse_constant=pytest.fail) == {
        "layerGuid": 9,
        "layerName": AWKWARD,
        "outputSlot": 0,
        "shape": [2, 2],
        "min": "-inf",
        "max": 2,
        "data": [["nan", 0.1], ["-inf", 2]],
    }
    assert json.loads(debug_line(0, "", 0, np.array(1.5, np.float16)))["data"] == 1.5
