"""Runs computations on the OpenCL device, and compares them with the NumPy evaluator."""

import contextlib
from unittest import mock

import numpy as np

from litekiln.graph.tensor import DType
from litekiln.kernels.buffer import Buffer
from litekiln.kernels.builder import Builder
from litekiln.kernels.cache import Cache
from litekiln.kernels.primitives import Computation
from litekiln.kernels.reference import ReferenceProgram
from litekiln.opencl import backend
from litekiln.opencl.probes import run_on_arrays
from tests.opencl.devices import DEVICES


@contextlib.contextmanager
def posing_as(name):
    """Back ends made inside compile for one of DEVICES, or for the real one if `name` is "actual"."""
    actual = backend.GpuBackend(Cache(None))
    with mock.patch.dict(backend._devices, {actual.driver: DEVICES.get(name, actual.device)}):
        yield


class Sketch(Builder):
    """A computation together with values for its inputs."""

    def __init__(self):
        super().__init__()
        self.values = {}
        self._random = np.random.default_rng(0)

    def array(self, shape, dtype):
        """Floats are small whole numbers, so that sums in any order are exact."""
        low, high = (-4, 4) if dtype.is_float else dtype.limits
        return self._random.integers(low, high, shape, endpoint=True).astype(dtype.numpy)

    def given(self, array):
        buffer = Buffer(array.shape, DType.of(array))
        self.values[buffer] = np.ascontiguousarray(array)
        return buffer

    def input(self, shape, dtype=DType.FLOAT32):
        return self.given(self.array(shape, dtype))

    def weights(self, shape, dtype=DType.FLOAT32):
        return Buffer.constant(self.array(shape, dtype))

    def finish(self, outputs, updates=()):
        self.computation = Computation(tuple(self.values), tuple(outputs), tuple(self.primitives), updates)
        return self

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
