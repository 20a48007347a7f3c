"""litekiln bench: stock TfLite and litekiln, interleaved in one run."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from litekiln.cli.session import (
    add_delegate_options,
    delegate_options,
    infer,
    load,
    read_tflite,
    sample_inputs,
)
from litekiln.graph.errors import ExecutionError
from litekiln.graph.tensor import Array
from litekiln.plugin import observe

ROUNDS = 10
FLOAT_TOLERANCE = 1e-4  # of an output's largest value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .tflite file")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time for (default: 2)")
    add_delegate_options(parser)


def run(arguments: argparse.Namespace) -> int:
    content, options = read_tflite(arguments.model), delegate_options(arguments)
    start = time.perf_counter()
    with observe() as observation:
        ours = load(content, options)
    load_seconds = time.perf_counter() - start
    stock = load(content, None)
    inputs = sample_inputs(stock)
    verdict = _verdict(content, options, inputs)
    for interpreter in (ours, stock):
        infer(interpreter, inputs)
    our_seconds, stock_seconds = _race([ours, stock], arguments.seconds)
    claimed = sum(len(claim.nodes) for claim in observation.claims)
    total = sum(len(claim.subgraph.order) for claim in observation.claims)
    print(f"claimed   {claimed} of {total} nodes ({claimed / max(total, 1):.0%})")
    print(f"load      {load_seconds:.2f} s")
    print(f"stock     {stock_seconds * 1e3:.3f} ms")
    print(f"litekiln  {our_seconds * 1e3:.3f} ms ({stock_seconds / our_seconds:.2f}x as fast)")
    print(f"outputs   {verdict}")
    return int(verdict.startswith("differ"))


def _race(interpreters: Sequence[Any], seconds: float) -> list[float]:
    """Each one's median latency. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in interpreters]
    for _ in range(ROUNDS):
        for interpreter, taken in zip(interpreters, times, strict=True):
            deadline = time.perf_counter() + seconds / ROUNDS / len(interpreters)
            while (start := time.perf_counter()) < deadline or not taken:
                interpreter.invoke()
                taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def _verdict(content: bytes, options: dict[str, str], inputs: Sequence[Array]) -> str:
    """Unclaimed nodes run on the reference kernels too, so that every difference is litekiln's."""
    resolver, peer = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF}, "the reference kernels"
    try:
        expected = infer(load(content, None, **resolver), inputs)
    except ExecutionError:  # a custom operator that only XNNPACK has
        resolver, peer = {}, "stock TfLite"
        expected = infer(load(content, None), inputs)
    pairs = list(zip(infer(load(content, options, **resolver), inputs), expected, strict=True))
    if all(np.array_equal(got, want) for got, want in pairs):
        return f"equal to those of {peer}"
    return (
        f"close to those of {peer}"
        if all(_is_close(*pair) for pair in pairs)
        else f"differ from those of {peer}"
    )


def _is_close(got: Array, want: Array) -> bool:
    if want.dtype.kind != "f" or got.shape != want.shape:
        return np.array_equal(got, want)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, rtol=0, atol=FLOAT_TOLERANCE * largest, equal_nan=True)
