from dataclasses import replace

import numpy as np
import pytest

from litekiln.analysis import comparison
from litekiln.lowering.graph_lowering import Lowering
from litekiln.lowering.registry import DEFINITIONS
from tests.delegate.diagnostics.support import chain, loop, two_signatures
from tests.delegate.models import convolve, quantized_network, split_network, start
from tests.delegate.operators.test_lstm import Lstm
from tests.support import random_array

STEPS = chain("NEG", "ABS", "NEG", "FLOOR", "NEG", "SQUARE")


@pytest.fixture
def broken_floor(monkeypatch):
    monkeypatch.setitem(DEFINITIONS, "FLOOR", DEFINITIONS["CEIL"])


@pytest.mark.parametrize(
    "graph", [quantized_network(), split_network(), loop(3)], ids=["int8", "split", "loop"]
)
def test_a_sound_model_agrees(litekiln, graph):
    outcome = litekiln("compare", graph, "--json")
    report = outcome.json
    assert (outcome.code, report["agrees"], report["culprit"]) == (0, True, None)
    assert report["claimed"] >= 3 and report["outputs"][0]["stock"] is not None


@pytest.mark.usefixtures("broken_floor")
def test_it_names_the_node_whose_lowering_is_broken(litekiln, backend):
    flags = ["--backends", backend.partition(":")[0]]
    outcome = litekiln("compare", STEPS, *flags)
    assert outcome.code == 1
    assert "The first to differ is node 3 (FLOOR), in 'floor': 6 of 6 differ, by up to 1." in outcome.out
    assert "exclude-nodes=3" in outcome.out
    assert litekiln("compare", STEPS, "--exclude-nodes", "3", *flags).code == 0


@pytest.mark.usefixtures("broken_floor")
def test_it_searches_the_chosen_signature_and_bench_fails_too(litekiln):
    assert litekiln("compare", two_signatures()).code == 0
    assert litekiln("compare", two_signatures(), "--signature", "size", "--json").json["culprit"]["node"] == 1
    assert litekiln("bench", STEPS, "--skip-load", "--seconds", "0").code == 1


def test_it_finds_a_fault_that_shows_only_in_fusion(litekiln, monkeypatch):
    computation, (_, second, third, *_) = Lowering.computation, [op.outputs[0] for op in STEPS.operators]

    def wrong_if_fused(lowering, outputs):
        is_fused = third in lowering.shapes and second not in outputs
        return computation(lowering, [second] if is_fused else outputs)

    monkeypatch.setattr(Lowering, "computation", wrong_if_fused)
    culprit = litekiln("compare", STEPS, "--backends", "CpuRef", "--json").json["culprit"]
    assert (culprit["node"], culprit["is_fused"]) == (2, True)


def test_a_large_value_hides_no_wrong_one(litekiln, broken_floor):
    builder, x = start((1, 64))
    large = builder.add("FULLY_CONNECTED", [x, random_array((512, 64), np.float32) * np.float32(1e9), None])
    graph = builder.finish([builder.add("CONCATENATION", [large, builder.add("FLOOR", [x])], axis=1)])
    outcome = litekiln("compare", graph, "--json")
    assert (outcome.code, outcome.json["culprit"]["operator"]) == (1, "FLOOR")


def test_the_default_kernels_local_response_normalization_is_right(litekiln):
    builder, x = start((1, 4, 4, 16))
    normal = builder.add("LOCAL_RESPONSE_NORMALIZATION", [x], radius=2, bias=1.0, alpha=1.0, beta=0.75)
    graph = builder.finish([convolve(builder, normal)])
    report = litekiln("compare", graph, "--json").json
    assert (report["agrees"], report["claimed"]) == (True, 2)
    assert report["outputs"][0]["litekiln"]["largest"] > 0.01
    assert litekiln("bench", graph, "--skip-load", "--seconds", "0").code == 0


def test_it_says_when_a_node_may_only_magnify_rounding(litekiln, monkeypatch):
    monkeypatch.setitem(DEFINITIONS, "SIN", DEFINITIONS["ABS"])  # near 0, they differ only in the last digits
    builder, x = start((2,))
    graph = builder.finish([builder.add("SUB", [builder.add("SIN", [x]), x])])
    np.save("x.npy", np.full(2, 0.1, np.float32))
    printed = litekiln("compare", graph, "--input", "x.npy", "--tolerance", "1.2e-3").out
    assert "node 1 (SUB)" in printed and "float rounding" in printed


def test_it_says_when_the_host_is_not_the_oracle(litekiln, monkeypatch):
    monkeypatch.setattr(comparison, "version", lambda _: "1.0.1")
    assert "are not the oracle (LiteRT 2.5.1 on x86_64)" in litekiln("compare", chain("NEG")).out


def test_a_model_that_nothing_can_run_is_an_error(litekiln):
    graph = chain("NEG")
    graph.operators[0] = replace(graph.operators[0], code="Mystery", is_custom=True)
    assert "unresolved custom op" in litekiln("compare", graph).error


def test_a_dynamic_range_lstm_and_its_state_agree(litekiln):
    report = litekiln("compare", Lstm("dynamic", (2, 5, 17), 33).graph(), "--json").json
    assert report["agrees"] and all(output["litekiln"]["count"] for output in report["outputs"])


def test_an_overflow_may_give_infinity_as_in_stock_tflite(litekiln):
    builder, x = start((64,))
    np.save("x.npy", np.full(64, 1e30, np.float32))
    report = litekiln(
        "compare", builder.finish([builder.add("MUL", [x, x])]), "--input", "x.npy", "--json"
    ).json
    assert (report["agrees"], report["claimed"]) == (True, 1)
