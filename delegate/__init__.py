"""A TensorFlow Lite delegate that compiles each model for the processor that runs it.

delegate = load_delegate(litekiln.library_path())
interpreter = Interpreter("model.tflite", experimental_delegates=[delegate])
"""

import importlib
import logging  # noqa: F401 (the loader cannot hold forks back while it imports this one module)
import os
from typing import TYPE_CHECKING, Any

from litekiln.graph.errors import LitekilnError

if TYPE_CHECKING:
    from litekiln.analysis.inspection import inspect
    from litekiln.custom import operator

__version__ = "0.1.0"
__all__ = ["LitekilnError", "inspect", "library_path", "operator"]

# These import NumPy and the compiler, which `library_path` must not wait for.
_IMPORTED_ON_USE = {"inspect": "litekiln.analysis.inspection", "operator": "litekiln.custom"}


def library_path() -> str:
    """The shared library to give to `load_delegate`, or to any other host of TfLite's external delegates."""
    return os.path.join(os.path.dirname(__file__), "_loader.abi3.so")


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
