from dataclasses import replace

import pytest

import litekiln
from litekiln.diagnostics.dot import COLOURS
from litekiln.graph.errors import InvalidArgumentError, ModelNotFoundError, ParseError
from tests.delegate.diagnostics.support import awkward_network, chain, loop, render, two_signatures
from tests.delegate.models import convolve, integers, quantized_network, split_network, start
from tests.support import model_bytes
from tests.support.host import EAGER, backend_options


def test_it_reports_nodes_partitions_fusions_and_memory(tmp_path):
    (tmp_path / "model.tflite").write_bytes(model_bytes(quantized_network()))
    report = litekiln.inspect(tmp_path / "model.tflite", {"exclude-nodes": 2})
    assert [(node.operator, node.backend, node.partition, node.reason) for node in report.nodes] == [
        ("CONV_2D", "CpuAcc", 0, None),
        ("ADD", "CpuAcc", 0, None),
        ("MAX_POOL_2D", "TfLite", None, "an option excludes it"),
    ]
    (partition,) = report.partitions
    assert "CONV_2D:0 + ADD:1" in [workload.name for workload in partition.workloads]
    assert sum(workload.multiplies for workload in partition.workloads) == 8 * 8 * 16 * 3 * 3 * 16
    assert partition.arena_bytes > 0 and partition.constant_bytes >= 16 * 3 * 3 * 16


@pytest.mark.parametrize("graph", [split_network(), awkward_network()], ids=["split", "awkward"])
@pytest.mark.needs("dot")
def test_the_drawing_is_connected_and_coloured_by_back_end(backend, graph):
    report = litekiln.inspect(model_bytes(graph), backend_options(backend) | EAGER)
    boxes, edges = render(report.dot)
    inner = {box["BackendID"]: box["colour"] for box in boxes.values() if box["colour"] != "white"}
    assert inner == {name: COLOURS[name] for name in ("TfLite", backend.partition(":")[0])}
    reached = {0}
    for source, target in sorted(edges):
        reached |= {target} if source in reached else set()
    assert len(boxes) - 1 in reached


@pytest.mark.needs("dot")
def test_edges_pass_through_views_and_show_residuals():
    builder, x = start((1, 4, 4, 8))
    first = convolve(builder, x)
    view = builder.add("RESHAPE", [convolve(builder, first), integers(1, 4, 4, 8)])
    graph = builder.finish([builder.add("ADD", [view, first])])
    boxes, edges = render(litekiln.inspect(model_bytes(graph), {"exclude-operators": "ADD"}).dot)
    names = {number: box["LayerName"].split(" + ")[0] for number, box in boxes.items()}
    assert {names[source] for source, target in edges if names[target] == "ADD:3"} <= {
        "CONV_2D:0",
        "CONV_2D:1",
        "RESHAPE:2",
    }
    assert len([target for _, target in edges if names[target] == "ADD:3"]) == 2


def test_every_subgraph_is_reported():
    report = litekiln.inspect(model_bytes(two_signatures()), {"backends": "CpuRef"})
    assert [(each.subgraph, each.nodes, each.is_compiled) for each in report.partitions] == [
        (0, (0,), True),
        (1, (0, 1), True),
    ]
    report = litekiln.inspect(model_bytes(loop(3)), {"backends": "CpuRef"})
    assert [(node.subgraph, node.partition) for node in report.claimed] == [(0, 0), (1, 0), (2, 0), (2, 0)]
    report = litekiln.inspect(model_bytes(loop(3)), {"backends": "CpuRef", "exclude-operators": "WHILE"})
    assert [node.operator for node in report.unclaimed] == ["WHILE"]
    assert [node.subgraph for node in report.claimed] == [1, 2, 2]


@pytest.mark.needs("dot")
def test_a_model_that_tflite_cannot_prepare_is_still_explained():
    graph = chain("NEG", "ABS", "NEG")
    graph.operators[1] = replace(graph.operators[1], code="Mystery{}", is_custom=True)
    report = litekiln.inspect(model_bytes(graph), {"backends": "CpuRef"})
    assert [node.index for node in report.unclaimed] == [1]
    assert "unresolved custom op" in report.problems[0]
    assert "Mystery{}" in [box["LayerType"] for box in render(report.dot)[0].values()]


def test_bad_arguments_raise_litekilns_errors(tmp_path):
    with pytest.raises(ModelNotFoundError):
        litekiln.inspect(tmp_path / "missing.tflite")
    with pytest.raises(ParseError):
        litekiln.inspect(b"not a model")
    with pytest.raises(InvalidArgumentError):
        litekiln.inspect(model_bytes(chain("NEG")), {"backends": "Npu"})
