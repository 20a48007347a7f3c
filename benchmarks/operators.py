"""Time each operator alone beside stock TfLite, and print the ratios, worst first."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.operator_cases import CASES, float_graph
from examples.quantization import quantize
from litekiln.analysis.noise import noise
from litekiln.analysis.session import Session, Subject
from litekiln.analysis.timing import race
from litekiln.cli.flags import add_delegate_options, delegate_options
from litekiln.graph.errors import ExecutionError
from litekiln.graph.model import Graph
from litekiln.graph.tensor import Array, DType
from litekiln.graph.writer import write_model

SIZES = {"small": (8, 16), "large": (112, 64)}  # an image's side and depth
REAL_RANGE = (0.0, 4.0)  # of every int8 tensor: equal scales and no negative value suit all operators
# These have no quantized kernel, or one that needs more than a scale for each tensor.
FLOAT_ONLY = """
    ADD_N ATAN2 CAST CEIL CONV_3D COS CUMSUM DEQUANTIZE FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LSTM POW ROUND SIGN SIN SQUARE UNIDIRECTIONAL_SEQUENCE_LSTM ZEROS_LIKE
""".split()  # noqa: SIM905


class Case(NamedTuple):
    label: str
    graph: Graph
    side: int


class Timing(NamedTuple):
    ratio: float
    label: str
    stock: float
    ours: float


def cases(pattern: str = "") -> Iterator[Case]:
    """Those whose label, such as "CONV_2D 3x3, int8, large", the regular expression finds."""
    for name in CASES:
        for size, (side, depth) in SIZES.items():
            graph = float_graph(name, side, depth)
            ranges = {
                index: np.array(REAL_RANGE)
                for index, tensor in enumerate(graph.tensors)
                if tensor.info.dtype.is_float
            }
            versions = {"float32" if ranges else "bool": graph}
            if ranges and name.split()[0] not in FLOAT_ONLY:
                versions["int8"] = quantize(graph, ranges)
            for dtype, version in versions.items():
                if re.search(pattern, label := f"{name}, {dtype}, {size}", re.IGNORECASE):
                    yield Case(label, version, side)


def _inputs(case: Case) -> list[Array]:
    """No value is zero, which could not be divided by, and every index is within the image."""
    limits = {DType.FLOAT32: (0.5, 1.5), DType.INT8: (-127, 127), DType.INT32: (0, case.side - 1)}
    infos = [case.graph.tensors[index].info for index in case.graph.inputs]
    return [noise(info.dtype, info.shape, seed, limits.get(info.dtype)) for seed, info in enumerate(infos)]


def contenders(case: Case, options: Mapping[str, str]) -> list[Session]:
    """Stock TfLite and litekiln, each run once. litekiln must claim the operator."""
    subject = Subject(write_model(case.graph))
    strict = {"disable-tflite-runtime-fallback": "true", **options}
    sessions = [Session(subject, None), Session(subject, strict)]
    for session in sessions:
        session.infer(_inputs(case))
    return sessions


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help='a regular expression, such as "resize.*int8, large"'
    )
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to time each for (default: 0.2)")
    add_delegate_options(parser)
    arguments = parser.parse_args()
    timings = []
    has_failed = False
    for case in cases(arguments.filter):
        try:
            sessions = contenders(case, delegate_options(arguments))
            stock, ours = (timing.median for timing in race(sessions, _inputs(case), arguments.seconds))
            timings.append(Timing(stock / ours, case.label, stock, ours))
        except ExecutionError as error:
            has_failed = True
            print(f"{case.label}: {error}", file=sys.stderr)
    if not timings and not has_failed:
        parser.error(f"no case matches {arguments.filter!r}")
    print(f"{'operator':56} {'stock us':>10} {'litekiln us':>12} {'ratio':>8}")
    for timing in sorted(timings):
        print(f"{timing.label:56} {timing.stock * 1e6:10.1f} {timing.ours * 1e6:12.1f} {timing.ratio:7.2f}x")
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
