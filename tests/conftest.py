import functools
import os

import pytest

from litekiln.graph.errors import BackendUnavailableError

pytest.register_assert_rewrite("tests.support")


@functools.cache
def backends():
    """Every back end that can run here, unless narrowed as in LITEKILN_TEST_BACKENDS=CpuRef,CpuAcc:avx2."""
    if chosen := os.environ.get("LITEKILN_TEST_BACKENDS"):
        return chosen.split(",")
    from litekiln.backends import create_backend
    from litekiln.kernels.cache import Cache
    from litekiln.kernels.cpu.targets import runnable_targets
    from litekiln.options import Options

    names = ["CpuRef", *(f"CpuAcc:{target}" for target in runnable_targets())]
    try:
        create_backend("GpuAcc", Options(), Cache(None))
    except BackendUnavailableError:
        return names
    return [*names, "GpuAcc"]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends())


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, and compile afresh unless they name a directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LITEKILN_CACHE_DIR", "none")
        yield
