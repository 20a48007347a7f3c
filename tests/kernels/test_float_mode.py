"""Kernels treat denormals as zero on every thread, and leave the caller's mode as it was."""

import ctypes
import platform

import numpy as np

from tests.kernels.support import Sketch

DENORMAL = np.float32(1e-40)
ROUND_UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}


def test_every_thread_flushes_denormals_and_the_caller_does_not():
    sketch = Sketch()
    sketch.finish([sketch.each(lambda value: value * 2, sketch.given(np.full(2_000_000, DENORMAL)))])
    program = sketch.compile()
    for threads in (1, 2, 2, 2, 4):
        assert not sketch.outputs(program, threads)[0].view(np.int32).any()
        assert (DENORMAL * np.float32(2)).view(np.int32) == 2 * DENORMAL.view(np.int32)


def test_the_callers_rounding_mode_is_neither_used_nor_lost():
    sketch, libm = Sketch(), ctypes.CDLL("libm.so.6")
    sketch.finish([sketch.each(lambda value: value + 1, sketch.given(np.full(100, 1e-10, np.float32)))])
    program, upward = sketch.compile(), ROUND_UPWARD[platform.machine()]
    libm.fesetround(upward)
    try:
        (result,), mode = sketch.outputs(program), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert (result == 1).all() and mode == upward
