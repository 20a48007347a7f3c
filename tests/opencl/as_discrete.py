"""A pytest plugin: with `-p tests.opencl.as_discrete`, GpuAcc compiles as it would for a large GPU."""

import pytest


@pytest.fixture(autouse=True)
def as_discrete():
    from tests.opencl.support import posing_as

    with posing_as("discrete"):
        yield
