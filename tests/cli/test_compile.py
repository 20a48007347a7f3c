import platform

import pytest

from litekiln.cli import terminal
from litekiln.cli.main import main
from litekiln.kernels.cpu.targets.catalogue import TARGETS
from litekiln.kernels.llvm import jit
from tests.delegate.models import quantized_network, start
from tests.support import assert_conforms, model_bytes, seeded_inputs

GRAPH = quantized_network()


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.tflite").write_bytes(model_bytes(GRAPH))
    return str(tmp_path / "model.tflite")


@pytest.mark.parametrize(
    ("is_terminal", "quiet_seconds", "is_shown"), [("1", 0, True), ("1", 1000, False), ("0", 0, False)]
)
def test_a_terminal_shows_how_far_a_slow_compilation_is(
    model, tmp_path, monkeypatch, capsys, is_terminal, quiet_seconds, is_shown
):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "500")
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_DRAWINGS", 0)
    assert main(["compile", model, "--cache-dir", str(tmp_path / "cache")]) == 0
    assert ("writing kernel 1 of" in capsys.readouterr().err) == is_shown


def test_a_later_load_compiles_nothing(model, tmp_path, monkeypatch):
    cache, shapes = str(tmp_path / "cache"), ["--shapes", "1,8,8,16", "--shapes", "2,3,5,16"]
    assert main(["compile", model, "--cache-dir", cache, "--cpu-target", "portable", *shapes]) == 0
    monkeypatch.delattr(jit, "_verified")  # compiling would now fail, and warn
    steps = seeded_inputs(GRAPH) + seeded_inputs(GRAPH, shapes=[(2, 3, 5, 16)])
    assert_conforms("CpuAcc:portable", GRAPH, steps, options={"cache-dir": cache})


@pytest.mark.parametrize(
    "target",
    [name for name, target in TARGETS.items() if target.processor.architecture == platform.machine()],
)
def test_it_compiles_for_targets_that_this_processor_may_lack(model, tmp_path, target):
    assert main(["compile", model, "--cache-dir", str(tmp_path / "cache"), "--cpu-target", target]) == 0
    assert list(tmp_path.glob("cache/*.entry"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cache-dir", "none"], "the cache is turned off"),
        (["--cpu-target", "z80"], "cpu-target is 'z80'"),
        (["--shapes", "1,8,8,16:4"], "2 shapes for 1 inputs"),
        (["--shapes", "1,8,8,5"], "cannot compile"),
    ],
)
def test_bad_arguments_are_one_line(model, tmp_path, capsys, arguments, message):
    assert main(["compile", model, "--cache-dir", str(tmp_path / "cache"), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_two_shapes_cover_every_size(tmp_path, monkeypatch):
    builder, x = start((2, 3, 4))  # the file marks no axis as free
    graph, model, cache = (
        builder.finish([builder.add("NEG", [x])]),
        tmp_path / "model.tflite",
        tmp_path / "cache",
    )
    model.write_bytes(model_bytes(graph))
    assert (
        main(["compile", str(model), "--cache-dir", str(cache), "--shapes", "2,5,6", "--shapes", "2,7,9"])
        == 0
    )
    monkeypatch.delattr(jit, "_verified")
    for sizes in ([(2, 5, 6), (2, 5, 30), (2, 11, 3)], [(2, 7, 9), (2, 8, 9)]):
        steps = [seeded_inputs(graph, shapes=[shape], count=1)[0] for shape in sizes]
        assert_conforms("CpuAcc", graph, steps, options={"cache-dir": str(cache)})
