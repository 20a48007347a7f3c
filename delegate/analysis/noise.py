"""Seeded random values, for a model that is run without input files."""

from __future__ import annotations

import numpy as np

from litekiln.graph.tensor import Array, DType, Shape


def noise(dtype: DType, shape: Shape, seed: int = 0, limits: tuple[float, float] | None = None) -> Array:
    """Uniform between `limits`, both of which an integer may reach.

    By default floats lie in [0, 1), and 8-bit and 16-bit integers span their type. Wider ones are 0 or 1,
    since they are usually indices.
    """
    generator = np.random.default_rng(seed)
    if dtype.is_float:
        low, high = limits or (0, 1)
        return np.array(generator.uniform(low, high, shape), dtype.numpy)
    low, high = limits or (dtype.limits if dtype.size <= 2 else (0, 1))
    return np.array(generator.integers(int(low), int(high), shape, endpoint=True), dtype.numpy)
