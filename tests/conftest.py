import functools
import os
import shutil
import zlib
from pathlib import Path
from unittest import mock

import pytest

from litekiln.graph.errors import BackendUnavailableError
from litekiln.graph.specs import SPECS
from litekiln.kernels.cache import Cache
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from litekiln.kernels.passes import pipeline
from litekiln.lowering import registry
from litekiln.options import Options
from litekiln.partitioning.backends import create_backend

pytest.register_assert_rewrite("tests.support")
pipeline.VERIFIES = True

from tests.support.programs import IS_EVERYTHING_REQUIRED, require_programs  # noqa: E402

# A list such as CpuRef,CpuAcc:avx2, or "all". By default, the less common back ends get a sample.
CHOSEN = os.environ.get("LITEKILN_TEST_BACKENDS")
SAMPLE_ONE_IN = 6
OPENCL_TESTS = Path(__file__).parent / "opencl"
NEED_NO_DEVICE = {"test_soft_float.py"}


@functools.cache
def backends():
    if CHOSEN and CHOSEN != "all":
        return CHOSEN.split(",")
    names = ["CpuRef", *(f"CpuAcc:{target}" for target in runnable_targets())]
    return [*names, "GpuAcc"] if has_opencl() else names


def has_opencl():
    try:
        if not shutil.which("ld"):
            raise BackendUnavailableError("PoCL links each kernel with ld, and aborts if that is not on PATH")
        create_backend("GpuAcc", Options(), Cache(None))
    except BackendUnavailableError:
        if IS_EVERYTHING_REQUIRED:
            raise
        return False
    return True


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends())


def is_opencl_test(path):
    """Whether the tests in this file need pyopencl and a device."""
    return OPENCL_TESTS in path.parents and path.match("test_*.py") and path.name not in NEED_NO_DEVICE


def pytest_ignore_collect(collection_path):
    if is_opencl_test(collection_path) and "GpuAcc" not in backends():
        return True
    return None  # False would overrule --ignore


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def pytest_itemcollected(item):
    if backend_of(item) == "GpuAcc" or is_opencl_test(item.path):
        item.add_marker(pytest.mark.needs)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        require_programs(*mark.args)


def is_in_sample(item):
    backend = backend_of(item)
    is_sampled = backend in backends()[2:] and backend != "CpuAcc:avx2"
    if CHOSEN or not is_sampled:
        return True
    return zlib.crc32(item.nodeid.encode()) % SAMPLE_ONE_IN == 0


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_in_sample(item)])
    items[:] = filter(is_in_sample, items)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, and compile afresh unless they name a directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LITEKILN_CACHE_DIR", "none")
        yield


@pytest.fixture
def private_operators():
    """What a test defines is forgotten after it."""
    with mock.patch.dict(registry.DEFINITIONS), mock.patch.dict(SPECS):
        yield
