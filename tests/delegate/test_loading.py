"""`load_delegate` and its options."""

import logging
import platform

import pytest

import litekiln
from litekiln.graph.errors import BackendUnavailableError, CodeGenerationUnavailableError
from litekiln.partitioning import backends
from litekiln.plugin import observe
from tests.delegate.models import quantized_network, split_network
from tests.support import model_bytes, seeded_inputs
from tests.support.host import STRICT, load_delegate, logged_warnings, oracle, run_steps


def backend_used(options):
    graph = quantized_network()
    with observe() as observation:
        delegate = load_delegate(litekiln.library_path(), options)
        interpreter = oracle(model_bytes(graph), experimental_delegates=[delegate])
    run_steps(interpreter, seeded_inputs(graph))
    return observation.partitions[0].variant.backend


def test_no_options_give_the_fast_back_end_and_print_nothing(capfd):
    with logged_warnings() as warnings:
        assert backend_used(None) == "CpuAcc"
    assert (warnings, *capfd.readouterr()) == ([], "", "")


def test_an_option_may_come_from_the_environment_but_a_given_one_wins(monkeypatch):
    monkeypatch.setenv("LITEKILN_BACKENDS", " cpuref , CpuAcc")
    assert (backend_used({}), backend_used({"backends": "CpuAcc"})) == ("CpuRef", "CpuAcc")
    monkeypatch.setenv("LITEKILN_NUMBER_OF_THREADS", "many")
    with pytest.raises(ValueError, match="LITEKILN_NUMBER_OF_THREADS is 'many'"):
        backend_used({})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("backend", "CpuAcc", "unknown option 'backend'.* backends"),
        ("backends", "CpuAcc,Npu", "backends is 'CpuAcc,Npu'.* CpuAcc, GpuAcc, CpuRef"),
        ("backends", "", "backends is ''"),
        ("cpu-target", "z80", "cpu-target is 'z80'.* portable"),
        ("number-of-threads", "65", "number-of-threads is '65'.* 0 to 64"),
        ("logging-severity", "loud", "logging-severity is 'loud'.* warning"),
        ("disable-tflite-runtime-fallback", "maybe", "is 'maybe'.* true, false"),
    ],
)
def test_a_bad_option_is_named_with_what_is_valid(key, value, message):
    with pytest.raises(ValueError, match=message):
        load_delegate(litekiln.library_path(), {key: value})


@pytest.fixture
def no_gpu(monkeypatch):
    def create(name, *rest, original=backends.create_backend):
        if name == "GpuAcc":
            raise BackendUnavailableError("no device")
        return original(name, *rest)

    monkeypatch.setattr(backends, "create_backend", create)


def test_a_back_end_that_cannot_start_gives_way(no_gpu):
    with logged_warnings() as warnings:
        assert backend_used({"backends": "GpuAcc,CpuAcc"}) == "CpuAcc"
        assert backend_used({"backends": "GpuAcc,CpuRef"}) == "CpuRef"
    assert warnings == ["no device; using CpuAcc", "no device; using CpuRef"]


FOREIGN_TARGET = "avx2" if platform.machine() == "aarch64" else "neon"
IMPOSSIBLE = [
    ({"backends": "GpuAcc"}, "no device"),
    ({"cpu-target": FOREIGN_TARGET}, f"cpu-target is '{FOREIGN_TARGET}'; on this processor"),
]


@pytest.mark.parametrize(("options", "reason"), IMPOSSIBLE)
def test_options_that_this_machine_cannot_meet_fail_the_load(no_gpu, options, reason):
    with pytest.raises(ValueError, match=reason):
        load_delegate(litekiln.library_path(), options)


def test_where_no_code_can_be_generated_strict_loads_and_tools_fail(monkeypatch):
    def forbid():
        raise CodeGenerationUnavailableError("no executable memory")

    monkeypatch.setattr(backends, "require_executable_memory", forbid)
    with pytest.raises(ValueError, match="no executable memory"):
        load_delegate(litekiln.library_path(), STRICT)
    with pytest.raises(ValueError, match="no executable memory"), observe():
        load_delegate(litekiln.library_path(), {})
    assert backend_used({"backends": "CpuAcc,CpuRef"} | STRICT) == "CpuRef"


def test_the_log_says_why_each_node_stayed(caplog):
    with caplog.at_level(logging.NOTSET, "litekiln"):  # which puts the logger's level back afterwards
        delegate = load_delegate(litekiln.library_path(), {"logging-severity": "INFO"})
        oracle(model_bytes(split_network()), experimental_delegates=[delegate])
    assert "node 5 ('BITCAST') stays with TfLite: BITCAST is not an operator" in caplog.text
    assert "claimed 7 of 9 nodes" in caplog.text
