"""Adds the delegate to every interpreter that an app creates, in this process and in the Pythons below it.

Each of those imports this module as it starts, so it imports nothing heavy.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.machinery
import inspect
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

from litekiln import library_path

RUNTIMES = ("ai_edge_litert.interpreter", "tflite_runtime.interpreter", "tensorflow.lite.python.interpreter")
_REQUEST_VARIABLE = "_LITEKILN_EXEC"
_START_UP_FOLDER = os.path.join(os.path.dirname(__file__), "children")


@dataclass(frozen=True)
class Request:
    options: dict[str, str]  # the delegate's
    marker: str | None  # a file that any process deletes when it creates an interpreter


def intercept_here_and_below(request: Request) -> None:
    """A forked child inherits the patches. A new Python finds `sitecustomize`, which makes them again."""
    os.environ[_REQUEST_VARIABLE] = json.dumps(asdict(request))
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = _START_UP_FOLDER + os.pathsep + inherited if inherited else _START_UP_FOLDER
    _intercept(request)


def intercept_as_parent_asks() -> None:
    if encoded := os.environ.get(_REQUEST_VARIABLE):
        _intercept(Request(**json.loads(encoded)))


def _intercept(request: Request) -> None:
    sys.meta_path.insert(0, _RuntimeFinder(request))
    for name in sys.modules.keys() & RUNTIMES:
        _add_delegate(sys.modules[name], request)


class _RuntimeFinder(importlib.abc.MetaPathFinder):
    """Patches a runtime when the app imports it. Two runtimes cannot always share a process."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in RUNTIMES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _add_delegate(module, self._request)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _add_delegate(runtime: ModuleType, request: Request) -> None:
    """The delegate goes behind the app's own, and takes what they leave."""
    create = runtime.Interpreter.__init__

    @functools.cache
    def delegate() -> Any:
        if request.marker:
            with contextlib.suppress(OSError):  # another process was first
                os.unlink(request.marker)
        return runtime.load_delegate(library_path(), request.options)

    @functools.wraps(create)
    def create_with_delegate(*positional: Any, **named: Any) -> None:
        call = inspect.signature(create).bind(*positional, **named)
        own = call.arguments.get("experimental_delegates") or ()
        call.arguments["experimental_delegates"] = [*own, delegate()]
        create(*call.args, **call.kwargs)

    runtime.Interpreter.__init__ = create_with_delegate
