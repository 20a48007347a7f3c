"""litekiln exec: runs an unchanged app, with the delegate added to every interpreter that it creates."""

from __future__ import annotations

import argparse
import atexit
import importlib.util
import os
import runpy
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

from litekiln.cli.flags import add_delegate_options, delegate_options
from litekiln.cli.interception import Request, intercept_here_and_below
from litekiln.graph.errors import InvalidArgumentError

_NO_INTERPRETER = (
    "litekiln: warning: the delegate was not used, as the app created no Interpreter of ai_edge_litert, "
    "tflite_runtime or tensorflow in any Python that has litekiln"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DELEGATE OPTIONS] (APP.py | -m MODULE) [ARGS...]"
    parser.epilog = "It exits with the app's own code."
    parser.add_argument(
        "app", nargs=argparse.REMAINDER, metavar="APP.py ARGS", help="a Python script, here or on PATH"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, as `python -m` does"
    )
    add_delegate_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = delegate_options(arguments)
    is_module = arguments.module is not None
    command = [*(arguments.module or ()), *arguments.app]
    if not command:
        raise InvalidArgumentError("give a script, or -m and a module")
    if is_module:
        app = command[0]
        sys.path[0] = os.getcwd()
        _require_module(app)
    else:
        app = _find_script(command[0])
        sys.path[0] = os.path.dirname(os.path.realpath(app))
    sys.argv = [app, *command[1:]]
    intercept_here_and_below(Request(options, _watch_for_an_interpreter()))
    try:
        if is_module:
            runpy.run_module(app, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(app, run_name="__main__")
    except Exception:  # the app's own, which must not be shortened to a line as litekiln's are
        traceback.print_exc()
        return 1
    return 0


def _require_module(name: str) -> None:
    package = name.lstrip(".").partition(".")[0]
    if not importlib.util.find_spec(package):
        raise InvalidArgumentError(f"there is no module {name!r}")


def _find_script(name: str) -> str:
    """What `python NAME` would run, or else the Python script that a shell would find on PATH."""
    if os.path.exists(os.path.join(name, "__main__.py") if os.path.isdir(name) else name):
        return name
    found = shutil.which(name)
    if found is None:
        raise InvalidArgumentError(f"{name}: no such script, here or on PATH")
    try:
        compile(Path(found).read_bytes(), found, "exec")
    except (SyntaxError, ValueError):
        raise InvalidArgumentError(f"{found} is not a Python script; give the one that it runs") from None
    return found


def _watch_for_an_interpreter() -> str | None:
    """Make the request's marker, and warn at exit if no process has deleted it.

    This handler is registered before the app's own, so it runs after multiprocessing has joined its workers.
    """
    try:
        descriptor, marker = tempfile.mkstemp(prefix="litekiln-exec-")
    except OSError:  # the app must run on a read-only file system too
        return None
    os.close(descriptor)
    atexit.register(_warn_if_still_there, marker, os.getpid())
    return marker


def _warn_if_still_there(marker: str, owner: int) -> None:
    if os.getpid() == owner and os.path.exists(marker):  # a forked child inherits this handler
        os.unlink(marker)
        print(_NO_INTERPRETER, file=sys.stderr)
