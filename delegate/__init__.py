"""A TensorFlow Lite delegate that compiles each model for the processor that runs it.

delegate = load_delegate(litekiln.library_path())
interpreter = Interpreter("model.tflite", experimental_delegates=[delegate])
"""

import os

from litekiln.graph.errors import LitekilnError

__all__ = ["LitekilnError", "library_path"]


def library_path() -> str:
    """The shared library to give to `load_delegate`, or to any other host of TfLite's external delegates."""
    return os.path.join(os.path.dirname(__file__), "_loader.abi3.so")
