"""Parses the command line. Only the chosen command's module is imported, so that `--help` is quick."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from litekiln.graph.errors import LitekilnError

# Each is a module here with `add_arguments(parser)` and `run(arguments) -> exit code`.
COMMANDS = {
    "bench": "time a model with and without litekiln, and compare the outputs",
    "compile": "fill the cache ahead of time",
    "convert": "write an ONNX, TensorFlow or Caffe model as a .tflite file",
}
BAD_INPUT, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="litekiln", description="A compiling delegate for TensorFlow Lite.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            module = importlib.import_module(f"litekiln.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (LitekilnError, OSError) as error:
        print(f"litekiln: {' '.join(str(error).split())}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
