"""Finds out what a device really does, by running small computations and checking them against NumPy."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litekiln.graph.errors import BackendUnavailableError
from litekiln.graph.tensor import Array, DType
from litekiln.kernels.backend import Program
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import Expr, apply, cast, load
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Computation
from litekiln.kernels.reference import ReferenceProgram
from litekiln.opencl.device import DOTS, Device

Compile = Callable[[Computation, Device], Program]
_POINTS = 1024


def run_on_arrays(program: Program, computation: Computation, inputs: Sequence[Array]) -> list[Array]:
    outputs = [np.zeros(buffer.shape, buffer.dtype.numpy) for buffer in computation.outputs]
    program.run([array.ctypes.data for array in (*inputs, *outputs)])
    return outputs


class _Probe(NamedTuple):
    computation: Computation
    values: Array  # of its one input


def _arithmetic(function: Callable[[Expr, Expr], Expr]) -> _Probe:
    """A probe of `function` on pairs of ordinary floats."""
    build = Builder()
    source = Buffer((2, _POINTS), DType.FLOAT32)

    def element(at: Sequence[Expr]) -> Expr:
        return function(load(source, (0, *at)), load(source, (1, *at)))

    result = build.map((_POINTS,), source.dtype, element)
    values = np.random.default_rng(0).uniform(0.5, 4, source.shape).astype(np.float32)
    return _Probe(Computation((source,), (result,), tuple(build.primitives)), values)


def _products() -> _Probe:
    """A probe of sums of 8-bit products, with -128 times -128 among them."""
    build = Builder()
    source = Buffer((1, 1, 64, 16), DType.INT8)
    values = np.random.default_rng(0).integers(-128, 128, source.shape, np.int8)
    values[..., 0, :] = -128
    weights = Buffer.constant(values.reshape(64, 1, 1, 16))
    result = build.contract((1, 1, 64, 64), DType.INT32, source, weights)
    return _Probe(Computation((source,), (result,), tuple(build.primitives)), values)


def _quotient_and_root(left: Expr, right: Expr) -> Expr:
    return left / right - apply(Op.SQUARE_ROOT, left)


def _in_float64(left: Expr, right: Expr) -> Expr:
    wide = cast(left, DType.FLOAT64)
    return (wide + 2.0**-40) / cast(right, DType.FLOAT64) - wide / cast(right, DType.FLOAT64)


def probed(device: Device, extensions: Container[str], compile_for: Compile) -> Device:
    """`device` without the claims that prove false, and with the first dot product that works."""

    def works(candidate: Device, probe: _Probe) -> bool:
        computation, values = probe
        actual = run_on_arrays(compile_for(computation, candidate), computation, [values])
        expected = run_on_arrays(ReferenceProgram(computation), computation, [values])
        return np.array_equal(actual, expected)

    def offers(candidate: Device, probe: _Probe) -> bool:
        try:
            return works(candidate, probe)
        except BackendUnavailableError:
            return False

    uncontracted = _arithmetic(lambda left, right: left * right - left)
    if not works(device, uncontracted):
        device = replace(device, obeys_contraction_pragma=False)
        if not works(device, uncontracted):
            raise BackendUnavailableError("it fails to multiply and subtract floats")
    device = replace(
        device,
        rounds_division=device.rounds_division and offers(device, _arithmetic(_quotient_and_root)),
        has_float64=device.has_float64 and offers(device, _arithmetic(_in_float64)),
    )
    candidates = (replace(device, dot=dot) for dot in DOTS if dot.requires in extensions)
    return next((candidate for candidate in candidates if offers(candidate, _products())), device)
