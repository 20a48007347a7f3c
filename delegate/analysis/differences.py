"""How far one tensor is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from litekiln.graph.tensor import Array

FLOAT_TOLERANCE = 1e-4  # of a tensor's largest value
_NEGLIGIBLE = 1e-7  # far down a logistic's tail, rounding in the logits changes the leading digits


@dataclass(frozen=True)
class Difference:
    """`largest` is None if the shapes differ, or only one has a NaN or an infinity."""

    count: int  # of the elements that are not equal
    size: int
    largest: float | None
    agrees: bool  # integers must be equal, and floats within the tolerance

    def __str__(self) -> str:
        if self.largest is None:
            return "the shapes, or the NaNs and infinities, differ"
        return f"{self.count} of {self.size} differ, by up to {self.largest:.3g}" if self.count else "equal"


def difference(got: Array, want: Array, tolerance: float = FLOAT_TOLERANCE) -> Difference:
    if got.shape != want.shape:
        return Difference(want.size, want.size, None, agrees=False)
    got, want, is_float = got.ravel(), want.ravel(), want.dtype.kind == "f"
    unequal = (got != want) & ~(np.isnan(got) & np.isnan(want)) if is_float else got != want
    count = int(unequal.sum())
    if want.dtype.kind not in "biuf":
        return Difference(count, want.size, float(count > 0), agrees=not count)
    largest = float(np.abs(got[unequal].astype(np.float64) - want[unequal]).max(initial=0))
    if not math.isfinite(largest):
        return Difference(count, want.size, None, agrees=False)
    if not is_float:
        return Difference(count, want.size, largest, agrees=not count)
    scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    return Difference(count, want.size, largest, agrees=largest <= tolerance * scale + _NEGLIGIBLE)
