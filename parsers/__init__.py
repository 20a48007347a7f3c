"""Read TensorFlow, ONNX, Caffe and TfLite models as a `Network`, which is a standard .tflite model.

Each name is imported on first use, so that a format's libraries are needed only for that format.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from litekiln.graph.errors import MissingDependencyError

if TYPE_CHECKING:
    from litekiln.parsers.caffe.reader import CaffeParser
    from litekiln.parsers.formats import load_as_tflite, load_network
    from litekiln.parsers.network import BindingInfo, Network
    from litekiln.parsers.onnx.reader import OnnxParser
    from litekiln.parsers.tensorflow.reader import TfParser
    from litekiln.parsers.tflite import TfLiteParser

__all__ = [
    "BindingInfo",
    "CaffeParser",
    "Network",
    "OnnxParser",
    "TfLiteParser",
    "TfParser",
    "load_as_tflite",
    "load_network",
]

_MODULES = {
    "BindingInfo": "network",
    "CaffeParser": "caffe.reader",
    "Network": "network",
    "OnnxParser": "onnx.reader",
    "TfLiteParser": "tflite",
    "TfParser": "tensorflow.reader",
    "load_as_tflite": "formats",
    "load_network": "formats",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(f"{name} needs {error.name}: install litekiln[parsers]") from error
