"""The measurements of benchmarks.models. Each needs a fresh process."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.cpuid import hold_to_avx2
from benchmarks.zoo.network import Network
from litekiln.analysis.memory import peak_resident_bytes, reset_peak
from litekiln.analysis.session import Session, Subject
from litekiln.analysis.timing import race
from litekiln.graph.tensor import Array
from litekiln.graph.writer import write_model

OURS, STOCK, OPENVINO = "litekiln", "XNNPACK", "OpenVINO"


@dataclass(frozen=True)
class Contest:
    model: Path
    threads: int
    options: Mapping[str, str]
    is_avx2: bool

    def latencies(self, seconds: float) -> dict[str, float]:
        """Each runtime's median, in seconds."""
        subject = self._begin()
        runners: dict[str, Any] = {name: self._session(name, subject) for name in (OURS, STOCK)}
        if find_spec("openvino"):
            try:
                runners[OPENVINO] = _OpenVino(self.model, self.threads)
                runners[OPENVINO].infer(subject.random_inputs())
            except Exception as error:  # its front end's errors derive from nothing narrower
                runners.pop(OPENVINO, None)
                print(f"{self.model.name}: OpenVINO fails: {type(error).__name__}", file=sys.stderr)
        timings = race(list(runners.values()), subject.random_inputs(), seconds)
        return {name: timing.median for name, timing in zip(runners, timings, strict=True)}

    def added_bytes(self, name: str) -> int:
        """How far loading and running the model raise the peak of resident memory, the file aside.

        A tiny model has paid the runtime's fixed cost already.
        """
        subject = self._begin()
        tiny = Subject(_tiny_model())
        inputs = subject.random_inputs()
        first = self._session(name, tiny)
        first.infer(tiny.random_inputs())
        ctypes.CDLL(None).malloc_trim(0)  # or the model would get freed memory for nothing
        reset_peak()
        before = peak_resident_bytes()
        self._session(name, subject).infer(inputs)
        return peak_resident_bytes() - before

    def _begin(self) -> Subject:
        if self.is_avx2:
            os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
            hold_to_avx2()
        return Subject(self.model.read_bytes())

    def _session(self, name: str, subject: Subject) -> Session:
        return Session(subject, self.options if name == OURS else None, self.threads)


class _OpenVino:
    """As much of a `Session` as `race` uses."""

    def __init__(self, model: Path, threads: int) -> None:
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it sends telemetry
        import openvino

        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
        }
        self._request = openvino.Core().compile_model(str(model), "CPU", settings).create_infer_request()
        self.invoke = partial(self._request.infer, share_outputs=True)

    def infer(self, inputs: Sequence[Array]) -> None:
        self._request.infer(list(inputs))


def _tiny_model() -> bytes:
    network = Network()
    return write_model(network.finish([network.convolution(network.source("image", 1, 8, 8, 8), 8, 3)]))
