"""How far one tensor is from another, and whether that is too far. Each element has a bound of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from litekiln.graph.tensor import Array

FLOAT_TOLERANCE = 1e-4  # of the element's own value
_UNDERFLOW = 1e-30  # denormals may count as zero, and so may what is computed from them
_MARGIN = 3  # a few trials show less than the most that rounding can do
_MOVED_PER_STRAY = 8


@dataclass(frozen=True)
class Difference:
    """`largest` is None if the shapes differ, or only one has a NaN or an infinity."""

    count: int  # of the elements that are not equal
    size: int
    largest: float | None
    agrees: bool

    def __str__(self) -> str:
        if self.largest is None:
            return "the shapes, or the NaNs and infinities, differ"
        return f"{self.count} of {self.size} differ, by up to {self.largest:.3g}" if self.count else "equal"


@dataclass(frozen=True, eq=False)
class Leeway:
    """What else counts as right, in a tensor that has no exact answer. Both have the tensor's shape."""

    stock: Array  # stock TfLite's values; an element may be as far off as these are
    spread: Array  # how far rounding was seen to move each element


def difference(
    got: Array, want: Array, tolerance: float = FLOAT_TOLERANCE, leeway: Leeway | None = None
) -> Difference:
    """Without `leeway`, integers must be equal, and each float within `tolerance` of its own value."""
    if got.shape != want.shape:
        return Difference(want.size, want.size, None, agrees=False)
    unequal = ~_same(got, want)
    count = int(unequal.sum())
    if not count:
        return Difference(0, want.size, 0.0, agrees=True)
    if not is_numeric(want):
        return Difference(count, want.size, 1.0, agrees=False)
    errors = _distances(got, want)
    largest = float(errors[unequal].max())
    if want.dtype.kind in "fc":
        agrees = _floats_agree(got, want, errors, tolerance, leeway)
    else:
        agrees = leeway is not None and _integers_agree(want, errors, leeway)
    return Difference(count, want.size, largest if math.isfinite(largest) else None, agrees)


def is_numeric(values: Array) -> bool:
    return values.dtype.kind in "biufc"


def finite_distances(first: Array, second: Array) -> Array:
    """The distance between each pair of elements, or zero where either is a NaN or an infinity."""
    return np.nan_to_num(_distances(first, second), nan=0, posinf=0)


def magnitudes(values: Array) -> Array:
    """Zero for a NaN or an infinity."""
    return finite_distances(values, np.zeros_like(values))


def typical(sizes: Array) -> float:
    """The median of those that are not zero, if there are any."""
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


def _distances(first: Array, second: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(first.astype(np.result_type(first, np.float64)) - second))


def _same(first: Array, second: Array) -> Array:
    if first.dtype.kind in "fc":
        return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))
    return np.asarray(first == second)


def _floats_agree(got: Array, want: Array, errors: Array, tolerance: float, leeway: Leeway | None) -> bool:
    if want.dtype == np.float16:
        tolerance = max(tolerance, float(np.finfo(np.float16).eps))
    sizes = magnitudes(want)
    bounds = tolerance * sizes + _UNDERFLOW
    is_right = _same(got, want)
    if leeway:
        is_zero = (want == 0) | (leeway.stock == 0)
        bounds = bounds + finite_distances(leeway.stock, want) + _MARGIN * leeway.spread
        bounds = bounds + np.where(is_zero, _bound_for_zeros(sizes, leeway.spread[is_zero], tolerance), 0)
        is_right = is_right | _same(got, leeway.stock)
    return bool((is_right | (errors <= bounds)).all())


def _bound_for_zeros(sizes: Array, spread_of_zeros: Array, tolerance: float) -> float:
    """A zero has no size to take a share of, and a ReLU hides how near it is to moving.

    So it may move as far as the tensor's other zeros did, or by a share of a typical value of at most 1.
    """
    return _MARGIN * typical(spread_of_zeros) + tolerance * min(typical(sizes), 1)


def _integers_agree(want: Array, errors: Array, leeway: Leeway) -> bool:
    """Integers made from inexact floats flip at near ties. Trials that found many also missed a few."""
    bounds = finite_distances(leeway.stock, want) + _MARGIN * leeway.spread
    strays = np.count_nonzero(errors > bounds)
    return bool(strays <= np.count_nonzero(leeway.spread) // _MOVED_PER_STRAY)
