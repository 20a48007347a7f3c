"""The declarations of `abi.h`: its types through `ffi`, and its enums through `constants`."""

from litekiln.tflite.abi_h import ffi

__all__ = ["constants", "ffi"]

constants = ffi.dlopen(None)
