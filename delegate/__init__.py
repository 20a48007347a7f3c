"""A TensorFlow Lite delegate that compiles each model for the processor that runs it.

delegate = load_delegate(litekiln.library_path())
interpreter = Interpreter("model.tflite", experimental_delegates=[delegate])
"""

import logging  # noqa: F401 (the loader cannot hold forks back while it imports this one module)
import os
from typing import TYPE_CHECKING, Any

from litekiln.graph.errors import LitekilnError

if TYPE_CHECKING:
    from litekiln.analysis.inspection import inspect

__version__ = "0.1.0"
__all__ = ["LitekilnError", "inspect", "library_path"]


def library_path() -> str:
    """The shared library to give to `load_delegate`, or to any other host of TfLite's external delegates."""
    return os.path.join(os.path.dirname(__file__), "_loader.abi3.so")


def __getattr__(name: str) -> Any:
    """`inspect` imports the runtime and NumPy, which `library_path` must not wait for."""
    if name != "inspect":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from litekiln.analysis.inspection import inspect

    return inspect
