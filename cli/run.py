"""litekiln run: runs a model on files, and prints or saves its outputs."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import numpy as np

from litekiln.analysis.session import Session
from litekiln.cli.flags import delegate_options
from litekiln.cli.inputs import add_inference, read_inputs
from litekiln.cli.models import read_subject
from litekiln.cli.stored_values import dequantized
from litekiln.cli.terminal import print_json, print_line, progress
from litekiln.diagnostics.tensors import dump_text, json_values
from litekiln.graph.tensor import Array

_LONGEST_NAME = 80
_PRINTED_WHOLE = 100  # elements
_LARGEST_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="save each output as DIR/POSITION_NAME.npy"
    )
    parser.add_argument(
        "--format", choices=("npy", "txt"), default="npy", help="of those files (default: npy)"
    )
    parser.add_argument("--dequantize-output", action="store_true", help="give real values, not stored ones")
    add_inference(parser)


def run(arguments: argparse.Namespace) -> int:
    options = delegate_options(arguments)
    subject, inputs = read_inputs(read_subject(arguments.model, arguments), arguments)
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
    with progress(f"running {arguments.model}"):
        results = Session(subject, options, arguments.threads).infer(inputs)
    reports = []
    for position, (index, stored) in enumerate(zip(subject.graph.outputs, results, strict=True)):
        name, info = subject.name(index), subject.graph.tensors[index].info
        values = dequantized(stored, info) if arguments.dequantize_output else stored
        path = arguments.output and arguments.output / f"{position}_{_file_name(name)}.{arguments.format}"
        if path:
            _save(path, values)
        if arguments.json:
            where = {"file": str(path)} if path else {"data": json_values(values)}
            reports.append({"name": name, "dtype": values.dtype.name, "shape": values.shape, **where})
        else:
            print_line(f"{name}: {values.dtype}{list(values.shape)}{f' in {path}' if path else ''}")
            if not path:
                _print_values(values)
    if arguments.json:
        print_json({"outputs": reports})
    return 0


def _file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[-_LONGEST_NAME:].strip("_") or "output"


def _save(path: Path, values: Array) -> None:
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        path.write_text(dump_text(np.atleast_1d(values)), encoding="utf-8")


def _print_values(values: Array) -> None:
    print(np.array2string(values, threshold=_PRINTED_WHOLE, max_line_width=110))
    if values.size > _PRINTED_WHOLE and values.dtype.kind in "iuf":
        flat = values.ravel()
        best = np.argsort(-flat.astype(np.float64), kind="stable")[:_LARGEST_SHOWN]
        print(f"largest, by flat index: {', '.join(f'{index}: {flat[index]:.6g}' for index in best)}")
