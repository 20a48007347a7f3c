"""`profile` and `bench`. They check what is reported and how it adds up, never how long anything takes."""

import json
from pathlib import Path

import pytest

from tests.delegate.diagnostics.support import chain, loop, two_signatures
from tests.delegate.models import quantized_network, split_network

BRIEFLY = "--seconds", "0.01"


def test_a_profile_names_workloads_by_their_nodes(litekiln, backend):
    flags = "--backends", backend.partition(":")[0], "--trace", "trace.json", "--json"
    workloads = litekiln("profile", quantized_network(), *BRIEFLY, *flags).json["workloads"]
    assert {node for workload in workloads for node in workload["nodes"]} == {0, 1, 2}
    convolution = max(workloads, key=lambda workload: workload["giga_multiplies_per_second"])
    multiplies = convolution["giga_multiplies_per_second"] * 1e9 * convolution["seconds"]
    assert "CONV_2D:0" in convolution["name"] and multiplies == pytest.approx(8 * 8 * 16 * 9 * 16)
    traced = {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert traced == {"partition 0", *(workload["name"] for workload in workloads)}


@pytest.mark.parametrize(
    ("flags", "calls"), [((), {"WHILE": 1}), (("--exclude-operators", "WHILE"), {"LESS": 6, "ADD": 5})]
)
def test_a_profile_counts_a_claimed_loop_once_and_each_round_of_tflites(litekiln, flags, calls):
    workloads = litekiln("profile", loop(5), *BRIEFLY, *flags, "--json").json["workloads"]
    assert {workload["name"].split(":")[0]: workload["calls"] for workload in workloads} == calls


def test_a_printed_profile_accounts_for_tflites_nodes(litekiln):
    printed = litekiln("profile", split_network(), *BRIEFLY, "--slowest-first").out
    assert (
        "GMAC/s" in printed and "of an unprofiled inference" in printed and "2 nodes of TfLite's" in printed
    )
    assert "0 workloads" in litekiln("profile", chain("NEG"), *BRIEFLY, "--exclude-nodes", "0").out


def test_bench_sets_models_threads_and_back_ends_side_by_side(litekiln):
    flags = "--threads", "1,2", "--side-by-side", "CpuAcc:portable,CpuRef", "--skip-load", "--json"
    outcome = litekiln("bench", quantized_network(), chain("NEG"), *BRIEFLY, *flags)
    assert outcome.code == 0 and [model["nodes"] for model in outcome.json["models"]] == [3, 1]
    rows = outcome.json["models"][0]["rows"]
    runners = [("stock", 0, None), ("CpuAcc:portable", 3, "equal"), ("CpuRef", 3, "equal")]
    assert [(row["threads"], row["runner"], row["claimed"], row["outputs"]) for row in rows] == [
        (threads, *runner) for threads in (1, 2) for runner in runners
    ]
    stock, ours = (row["timing"] for row in rows[:2])
    assert rows[1]["speedup"] == stock["median"] / ours["median"]
    assert ours["median"] <= ours["percentile_90"] <= ours["percentile_99"]


def test_bench_loads_a_resized_signature_in_new_processes(litekiln):
    outcome = litekiln("bench", two_signatures(), "--signature", "size", "--input-shape", "c=9", *BRIEFLY)
    _, header, stock, ours = outcome.out.splitlines()
    assert header.split("  ")[-1].strip() == "memory" and "cold load" in header and "warm load" in header
    assert ours.split()[:4] == ["litekiln", "1", "3", "equal"] and stock.endswith("B") and ours.endswith("B")
