"""litekiln exec: runs an unchanged app, with the delegate added to every interpreter that it creates."""

from __future__ import annotations

import argparse
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from litekiln import library_path
from litekiln.cli.flags import add_delegate_options, delegate_options
from litekiln.graph.errors import InvalidArgumentError

RUNTIMES = ("ai_edge_litert.interpreter", "tflite_runtime.interpreter", "tensorflow.lite.python.interpreter")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DELEGATE OPTIONS] (APP.py | -m MODULE) [ARGS...]"
    parser.epilog = "It exits with the app's own code."
    parser.add_argument("app", nargs=argparse.REMAINDER, metavar="APP.py ARGS", help="a script to run")
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, as `python -m` does"
    )
    add_delegate_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options, is_module = delegate_options(arguments), arguments.module is not None
    command = [*(arguments.module or ()), *arguments.app]
    if not command:
        raise InvalidArgumentError("give a script, or -m and a module")
    if not is_module and not os.path.exists(command[0]):
        raise InvalidArgumentError(f"{command[0]}: no such file")
    sys.argv = command
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    if is_module and not importlib.util.find_spec(command[0].lstrip(".").partition(".")[0]):
        raise InvalidArgumentError(f"there is no module {command[0]!r}")
    sys.meta_path.insert(0, _RuntimeFinder(options))
    for name in sys.modules.keys() & RUNTIMES:
        _add_delegate(sys.modules[name], options)
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except Exception:  # the app's own, which must not be shortened to a line as litekiln's are
        traceback.print_exc()
        return 1
    return 0


class _RuntimeFinder(importlib.abc.MetaPathFinder):
    """Patches a runtime when the app imports it. Two runtimes cannot always share a process."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = options

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in RUNTIMES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _add_delegate(module, self._options)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _add_delegate(runtime: ModuleType, options: Mapping[str, str]) -> None:
    """It goes behind the app's own delegates, and takes what they leave."""
    create = runtime.Interpreter.__init__
    delegate = functools.cache(lambda: runtime.load_delegate(library_path(), dict(options)))

    @functools.wraps(create)
    def create_with_delegate(*positional: Any, **named: Any) -> None:
        call = inspect.signature(create).bind(*positional, **named)
        own = call.arguments.get("experimental_delegates") or ()
        call.arguments["experimental_delegates"] = [*own, delegate()]
        create(*call.args, **call.kwargs)

    runtime.Interpreter.__init__ = create_with_delegate
