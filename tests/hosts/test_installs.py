"""litekiln as users install it, outside the checkout: other runtimes, Pythons and processors."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.delegate.models import split_network
from tests.hosts.commands import PROJECT, run
from tests.support import model_bytes
from tests.support.programs import require_programs

pytestmark = pytest.mark.slow
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates on an x86-64 machine")
REPLAY = ("-m", "tests.support.replay")
SAMPLE = "60"
# That runtime offers the subgraph again at each resize. This prints whether general programs then serve.
RESIZE_BESIDE_XNNPACK = """
import sys, litekiln
from litekiln.plugin import observe
from tflite_runtime.interpreter import Interpreter, load_delegate

with observe() as observation:
    interpreter = Interpreter(sys.argv[1], experimental_delegates=[load_delegate(litekiln.library_path())])
    for height in (6, 7, 12):
        interpreter.resize_tensor_input(0, (1, height, 9, 8))
        interpreter.allocate_tensors()
        interpreter.invoke()
        assert list(interpreter.get_output_details()[0]["shape"]) == [height, 72]
        print(observation.partitions[-1].variant.pattern is not None)
"""


def find_python(version):
    """Where uv finds it, or pyenv keeps it."""
    found = subprocess.run(["uv", "python", "find", "--no-project", version], capture_output=True, text=True)
    kept = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    if found.returncode and not kept:
        pytest.skip(f"Python {version} is not installed")
    return kept[-1] if found.returncode else found.stdout.strip()


def install(folder, *requirements, version=None):
    require_programs("uv")
    run("uv", "venv", "--no-project", "--python", find_python(version) if version else sys.executable, folder)
    run("uv", "pip", "install", "--no-config", "--python", folder / "bin/python", *requirements)
    return folder / "bin/python"


@pytest.fixture
def environment(tmp_path):
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path)


def test_the_wheel_is_for_every_python(wheel):
    assert wheel.name.endswith(f"-cp310-abi3-linux_{platform.machine()}.whl")


def test_tflite_runtime_with_numpy_1_gives_the_oracles_results(environment, wheel, recorded, outside):
    python = install(environment, f"{wheel}[tflite-runtime]", version="3.11")
    run("uv", "pip", "uninstall", "--python", python, "ai-edge-litert")
    run(python, *REPLAY, recorded, cwd=outside)
    (environment / "split.tflite").write_bytes(model_bytes(split_network()))
    assert run(python, "-c", RESIZE_BESIDE_XNNPACK, environment / "split.tflite") == "False\nTrue\nTrue\n"


@pytest.mark.parametrize(
    ("version", "requirements"),
    [("3.10", ["ai-edge-litert==1.0.1", "numpy==1.23.5"]), ("3.13", [])],
    ids=["oldest", "newest"],
)
def test_python_and_litert(environment, wheel, recorded, outside, version, requirements):
    python = install(environment, "--only-binary=:all:", wheel, *requirements, version=version)
    run(python, *REPLAY, recorded, SAMPLE, cwd=outside)
    assert "bench" in run(python.with_name("litekiln"), "--help")


@on_x86
def test_tensorflow(environment, wheel, recorded, outside):
    python = install(environment, wheel, "tensorflow-cpu")
    run("uv", "pip", "uninstall", "--python", python, "ai-edge-litert")
    run(python, *REPLAY, recorded, SAMPLE, cwd=outside)


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_install_from_source(environment, distributions, recorded, outside, source):
    requirement = next(distributions.glob("*.tar.gz")) if source == "sdist" else f"git+{PROJECT.as_uri()}"
    run(install(environment, requirement), *REPLAY, recorded, "10", cwd=outside)


def test_a_c_program_needs_only_the_path(environment, wheel):
    python, host = install(environment, wheel), environment / "host"
    library = run(python, "-c", "import litekiln; print(litekiln.library_path())", cwd=environment).strip()
    run("cc", Path(__file__).with_name("host.c"), "-o", host, "-ldl", "-pthread")
    assert run(host, library, variables={"PATH": "/nowhere"}) == "0 11 22\n" * 2
    done = subprocess.run(
        [host, library], env={"LITEKILN_PYTHON": "/nowhere"}, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "cannot start Python" in done.stderr


@on_x86
def test_x86_without_avx(environment, wheel, recorded, outside):
    python = install(environment, wheel)
    variables = {"OPENBLAS_CORETYPE": "Nehalem"}  # NumPy's library takes the emulator for a newer processor
    run(
        "qemu-x86_64-static",
        "-cpu",
        "Nehalem",
        python,
        *REPLAY,
        recorded,
        "20",
        cwd=outside,
        variables=variables,
    )


@pytest.fixture(scope="module")
def aarch64():
    require_programs("qemu-aarch64-static", "aarch64-linux-gnu-gcc", "apt-get")
    run(PROJECT / ".ci/aarch64")
    return PROJECT / ".ci/aarch64"


@on_x86
@pytest.mark.parametrize(
    ("processor", "target"), [("cortex-a53", "neon"), ("cortex-a76", "neon-dot"), ("max", "neon-i8mm")]
)
def test_aarch64(aarch64, recorded, outside, processor, target):
    detect = "from litekiln.kernels.cpu.targets.catalogue import *; print(runnable_targets()[0])"
    assert run(aarch64, processor, "-c", detect, cwd=outside).strip() == target
    run(aarch64, processor, *REPLAY, recorded, SAMPLE, cwd=outside)
