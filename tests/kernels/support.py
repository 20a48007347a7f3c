"""Builds computations, and compares CpuAcc with the NumPy evaluator."""

import contextlib
import ctypes
import platform

import numpy as np

from litekiln.graph.extents import is_fixed, maximum
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import DType
from litekiln.kernels.cache import Cache
from litekiln.kernels.cpu.backend import CpuBackend
from litekiln.kernels.cpu.compiler import schedule
from litekiln.kernels.cpu.planning.schedule import nodes_in
from litekiln.kernels.cpu.targets.catalogue import TARGETS, runnable_targets
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import load
from litekiln.kernels.ir.primitives import Computation, Window
from litekiln.kernels.ir.requantize import Requantization, requantize
from litekiln.kernels.reference import ReferenceBackend


class Sketch(Builder):
    """A computation together with values for its inputs."""

    def __init__(self):
        super().__init__()
        self.values = {}
        self._random = np.random.default_rng(0)

    def array(self, shape, dtype, random=None):
        """Floats are small whole numbers, so that sums in any order are exact."""
        low, high = (-4, 4) if dtype.is_float else dtype.limits
        return (random or self._random).integers(low, high, shape, endpoint=True).astype(dtype.numpy)

    def given(self, array):
        buffer = Buffer(array.shape, DType.of(array))
        self.values[buffer] = np.ascontiguousarray(array)
        return buffer

    def input(self, shape, dtype=DType.FLOAT32):
        """Its values draw on nothing that the weights do, so those are the same at every shape."""
        if not is_fixed(*shape):
            self.values[buffer := Buffer(shape, dtype)] = None
            return buffer
        return self.given(self.array(shape, dtype, np.random.default_rng(len(self.values) + 1)))

    def weights(self, shape, dtype=DType.FLOAT32):
        return Buffer.constant(self.array(shape, dtype))

    def each(self, function, *sources):
        """An elementwise map."""
        first = sources[0]
        return self.map(first.shape, first.dtype, lambda at: function(*(load(one, at) for one in sources)))

    def convolution(self, source, channels=None, size=1, border=0, stride=1):
        """Depthwise without `channels`. A border of None is TfLite's SAME. Integers fill their range."""
        batch, height, width, depth = source.shape
        weights = self.weights((channels or depth, size, size, depth if channels else 1), source.dtype)
        if border is None:
            sides = [ceil_divide(extent, stride) for extent in (height, width)]
            spans = [(side - 1) * stride + size for side in sides]
            before = tuple(
                maximum(span - extent, 0) // 2 for span, extent in zip(spans, (height, width), strict=True)
            )
        else:
            sides, before = (
                [(extent + 2 * border - size) // stride + 1 for extent in (height, width)],
                (border, border),
            )
        shape = (batch, *sides, channels or depth)

        def epilogue(total, _):
            if source.dtype.is_float:
                return total
            multiplier = 0.007 / (weights.size / shape[3]) ** 0.5
            return requantize(total, Requantization.of(multiplier, limits=source.dtype.limits))

        window = Window(stride=(stride, stride), before=before)
        return self.contract(shape, source.dtype, source, weights, epilogue, window=window)

    def finish(self, outputs, updates=()):
        self.computation = Computation(tuple(self.values), tuple(outputs), tuple(self.primitives), updates)
        return self

    def compile(self, target=None):
        return CpuBackend(target, Cache(None)).compile(self.computation)

    def schedule(self, target=None):
        return schedule(self.computation, TARGETS[target or runnable_targets()[0]])

    def nodes(self, kind, target=None):
        """The schedule's nodes of one kind."""
        return [node for node in nodes_in(self.schedule(target).root) if isinstance(node, kind)]

    def outputs(self, program, threads=1):
        results = [np.zeros(buffer.shape, buffer.dtype.numpy) for buffer in self.computation.outputs]
        program.run([array.ctypes.data for array in (*self.values.values(), *results)], threads)
        return results

    def expected(self):
        return self.outputs(ReferenceBackend().compile(self.computation))

    def checked(self, target=None):
        """The program, once it has given the evaluator's results."""
        program = self.compile(target)
        assert_all_equal(self.outputs(program), self.expected())
        return program


def assert_all_equal(actual, expected):
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_array_equal(got, wanted, f"output {position}")


@contextlib.contextmanager
def denormals_as_zero():
    """Puts this thread, and so NumPy, in the mode that kernels run in."""
    position, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]  # in `fenv_t`
    libm, before, flushing = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    libm.fegetenv(flushing)
    flushing[position] |= bits
    libm.fesetenv(flushing)
    try:
        yield
    finally:
        libm.fesetenv(before)
