"""Runs computations on the OpenCL device, and compares them with the NumPy evaluator."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import numpy as np

from litekiln.kernels.cache import Cache
from litekiln.kernels.reference import ReferenceProgram
from litekiln.opencl import backend
from litekiln.opencl.probes import run_on_arrays
from tests.kernels import support
from tests.opencl.devices import DEVICES


@contextlib.contextmanager
def posing_as(name):
    """Back ends made inside compile for one of DEVICES, or for the real one if `name` is "actual"."""
    actual = backend.GpuBackend(Cache(None))
    with mock.patch.dict(backend._devices, {actual.driver: DEVICES.get(name, actual.device)}):
        yield


def run_python(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return result.stdout + result.stderr


class Sketch(support.Sketch):
    def run(self, program):
        """The outputs of two inferences, and then the inputs, which updates may have changed."""
        inputs = [array.copy() for array in self.values.values()]
        return [
            *(item for _ in range(2) for item in run_on_arrays(program, self.computation, inputs)),
            *inputs,
        ]

    def assert_right(self, program):
        wanted = self.run(ReferenceProgram(self.computation))
        for position, (actual, expected) in enumerate(zip(self.run(program), wanted, strict=True)):
            np.testing.assert_array_equal(actual, expected, f"result {position}")

    def check(self, device="actual", **options):
        with posing_as(device):
            program = backend.GpuBackend(Cache(None), **options).compile(self.computation)
        self.assert_right(program)
        return program
