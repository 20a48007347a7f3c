"""A conformance case: a model, its inputs and the oracle's outputs. It can be saved for another host."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np

from tests.support.host import EAGER, RESET, STRICT, delegated, logged_warnings, partition_count, run_steps

# How far a float may be from the oracle's: (times its own size, times the largest finite size in its tensor).
# Integers and bools are always equal.
TOLERANCES = {
    "exact": (0.0, 0.0),
    "function": (2e-6, 5e-7),  # exp, tanh and the like, which no two libraries round alike
    "sum": (0.0, 2e-5),  # sums in another order, and whatever is computed from rounded values
}


@dataclass
class Case:
    name: str
    model: bytes
    steps: list
    expected: list
    tolerance: str
    is_whole: bool  # every node must be claimed

    def check(self, backend, options=None):
        with logged_warnings() as warnings:
            interpreter = delegated(
                self.model, backend, (STRICT if self.is_whole else EAGER) | (options or {})
            )
            actual = run_steps(interpreter, self.steps)
        assert not warnings, "\n".join(warnings)
        assert not self.is_whole or partition_count(interpreter), "the delegate claimed nothing"
        assert_matches(actual, self.expected, self.tolerance)

    def save(self, directory):
        arrays = {"model": np.frombuffer(self.model, np.uint8)}
        for kind, rows in (("steps", self.steps), ("expected", self.expected)):
            for row, items in enumerate(rows):
                if items is not RESET:
                    arrays |= {f"{kind} {row} {column}": item for column, item in enumerate(items)}
        digest = hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays.values()))
        lengths = {
            "steps": [None if step is RESET else len(step) for step in self.steps],
            "expected": list(map(len, self.expected)),
        }
        facts = json.dumps([self.name, self.tolerance, self.is_whole, lengths])
        np.savez(directory / f"{digest.hexdigest()[:16]}.npz", facts=facts, **arrays)

    @staticmethod
    def load(path):
        with np.load(path) as arrays:
            name, tolerance, is_whole, lengths = json.loads(str(arrays["facts"]))
            steps, expected = (
                [
                    RESET
                    if length is None
                    else [arrays[f"{kind} {row} {column}"] for column in range(length)]
                    for row, length in enumerate(lengths[kind])
                ]
                for kind in ("steps", "expected")
            )
            return Case(name, arrays["model"].tobytes(), steps, expected, tolerance, is_whole)


def assert_matches(actual, expected, tolerance="exact"):
    """Compare two results of `run_steps`."""
    for step, (outputs, wanted) in enumerate(zip(actual, expected, strict=True)):
        for position, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
            where = f"output {position} of step {step}"
            assert (got.shape, got.dtype) == (want.shape, want.dtype), (
                f"{where} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            )
            wrong = ~_agree(got, want, tolerance)
            assert not wrong.any(), (
                f"{where}: {wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[:4].tolist()}: "
                f"got {got[wrong][:8].tolist()}, expected {want[wrong][:8].tolist()}"
            )


def _agree(got, want, tolerance):
    if want.dtype.kind != "f":
        return np.asarray(got == want)
    # The reference kernels give the largest float where stock TfLite, and so litekiln, gives infinity.
    is_saturated = np.abs(want) == np.finfo(want.dtype).max
    want = np.where(is_saturated & np.isinf(got), np.copysign(np.inf, want), want)
    of_element, of_tensor = TOLERANCES[tolerance]
    largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    denormal = float(np.finfo(np.float32).tiny)  # TfLite may flush these to zero
    return np.asarray(np.isclose(got, want, of_element, of_tensor * largest + denormal, equal_nan=True))
