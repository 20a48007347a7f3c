"""pyopencl, for the modules that need it. Importing it loads no driver."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from litekiln.graph.errors import ClRuntimeUnavailableError

# pyopencl's own cache is in a folder that the user did not choose, and fails where that is read-only.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
try:
    import pyopencl as cl
except ImportError as error:
    raise ClRuntimeUnavailableError(f"GpuAcc needs pyopencl ({error}): install litekiln[opencl]") from error

__all__ = ["cl", "error_name", "function_address"]


@cache
def function_address(name: str) -> int:
    """The OpenCL function that pyopencl calls: the process's, such as a debugger's, or else its loader's."""
    function = getattr(ctypes.CDLL(None), name, None) or ctypes.CDLL(cl._cl.__file__)[name]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def error_name(code: int) -> str:
    """The name of an OpenCL error code, or the number itself if the code is a vendor's own."""
    names = {value: name for name, value in vars(cl.status_code).items() if isinstance(value, int)}
    return names.get(code, str(code))
