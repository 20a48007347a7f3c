import functools
import os
import zlib

import pytest

from litekiln.graph.errors import BackendUnavailableError
from litekiln.kernels.cache import Cache
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from litekiln.options import Options
from litekiln.partitioning.backends import create_backend

pytest.register_assert_rewrite("tests.support")

# A list such as CpuRef,CpuAcc:avx2, or "all". By default, the less common back ends get a sample.
CHOSEN = os.environ.get("LITEKILN_TEST_BACKENDS")
SAMPLE_ONE_IN = 6


@functools.cache
def backends():
    if CHOSEN and CHOSEN != "all":
        return CHOSEN.split(",")
    names = ["CpuRef", *(f"CpuAcc:{target}" for target in runnable_targets())]
    try:
        create_backend("GpuAcc", Options(), Cache(None))
    except BackendUnavailableError:
        if os.environ.get("CI"):
            raise
        return names
    return [*names, "GpuAcc"]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends())


def pytest_collection_modifyitems(config, items):
    def is_kept(item):
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if CHOSEN or backend is None or backend not in backends()[2:] or backend == "CpuAcc:avx2":
            return True
        return zlib.crc32(item.nodeid.encode()) % SAMPLE_ONE_IN == 0

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, and compile afresh unless they name a directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LITEKILN_CACHE_DIR", "none")
        yield
