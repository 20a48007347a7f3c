import random

import pytest

from tests.delegate.random_graphs import random_sample
from tests.opencl.devices import DEVICES
from tests.opencl.support import posing_as


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_random_graphs_match_the_reference_on_each_kind_of_device(device, seed):
    sample = random_sample(random.Random(f"{device} {seed}"))
    with posing_as(device):
        sample.check("GpuAcc")
