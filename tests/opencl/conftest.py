import pytest

from tests.conftest import backends

pytest.register_assert_rewrite("tests.opencl.support")


def pytest_ignore_collect(collection_path):
    """All but the emulation's tests need pyopencl and a device. In CI, `backends` fails without them."""
    needs_device = collection_path.match("test_*.py") and collection_path.name != "test_soft_float.py"
    return True if needs_device and "GpuAcc" not in backends() else None
