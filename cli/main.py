"""Parses the command line. Only the chosen command's module is imported, so that `--help` is quick."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from litekiln.graph.errors import LitekilnError

# Each is a module here with `add_arguments(parser)` and `run(arguments) -> exit code`.
COMMANDS = {
    "inspect": "show where each node runs or why it stays with TfLite, and what is fused",
    "compare": "check the outputs against the reference kernels, and find the node that differs",
    "profile": "time each workload",
    "bench": "time models with and without litekiln",
    "run": "run a model on arrays, images, audio or text files",
    "exec": "run an unchanged Python app with the delegate added to its interpreters",
    "compile": "fill the cache ahead of time",
    "convert": "write an ONNX, TensorFlow or Caffe model as a .tflite file",
    "info": "show versions, devices and the cache",
}
BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which lists every delegate option."""
        self.exit(BAD_INPUT, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _one_line(error: Exception) -> str:
    from litekiln.diagnostics.layers import printable

    text = (
        f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    )
    return printable(" ".join(text.split())) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="litekiln", description="A compiling delegate for TensorFlow Lite.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(f"litekiln.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except BrokenPipeError:  # such as `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (LitekilnError, OSError, MemoryError) as error:
        print(f"litekiln: {_one_line(error)}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
