import pytest

from tests.conftest import backends

if "GpuAcc" not in backends():
    collect_ignore_glob = [
        "test_backend.py",
        "test_graphs.py",
        "test_operations.py",
        "test_schedules.py",
        "test_simulator.py",
    ]

pytest.register_assert_rewrite("tests.opencl.support")
