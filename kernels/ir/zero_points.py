"""The correction that lets a dot product multiply the stored inputs, zero point and all."""

from __future__ import annotations

import numpy as np

from litekiln.graph.tensor import Array


def input_zero_offsets(centred_weights: Array, input_zero: int, axis: int | tuple[int, ...]) -> Array:
    """What to add to each channel's sum of x * w to make it that of (x - input_zero) * w.

    The weights are less their own zero point, and `axis` runs over each channel's.
    """
    return np.asarray(-input_zero * centred_weights.sum(axis, dtype=np.int64))
