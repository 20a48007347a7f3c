"""Seeded inputs."""

import numpy as np

FLOAT_RANGE = (-4.0, 4.0)
WIDE_INTEGER_RANGE = (-1000, 1000)  # signed overflow is undefined in TfLite's kernels


def random_array(shape, dtype, seed=0, limits=None, *, extremes=False):
    """Uniform values within `limits`, both included. `dtype` is a DType or a NumPy type.

    With `extremes`, about half are the limits themselves, zero, or the halfway points between integers.
    """
    dtype, generator = np.dtype(getattr(dtype, "numpy", dtype)), np.random.default_rng(seed)
    low, high = limits or _default_limits(dtype)
    if dtype.kind == "f":
        values = generator.uniform(low, high, shape)
        special = [value for value in (0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5) if low <= value <= high]
    else:
        values = generator.integers(low, high, shape, endpoint=True)
        special = [value for value in (0, 1, -1, low + 1, high - 1) if low <= value <= high]
    if extremes:
        chosen = generator.choice([low, high] * 2 + special, shape)
        values = np.where(generator.random(shape) < 0.5, chosen, values)
    return np.array(values, dtype)


def _default_limits(dtype):
    if dtype.kind in "fb":
        return FLOAT_RANGE if dtype.kind == "f" else (0, 1)
    if dtype.itemsize > 2:
        return max(WIDE_INTEGER_RANGE[0], np.iinfo(dtype).min), WIDE_INTEGER_RANGE[1]
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def seeded_inputs(graph, limits=None, shapes=None, count=3):
    """`count` steps for the graph, the second with extremes.

    `limits` is one (low, high) for all inputs, or a dict of them by position. `shapes` replaces the graph's.
    """
    infos = [graph.tensors[index].info for index in graph.inputs]
    limits = limits if isinstance(limits, dict) else dict.fromkeys(range(len(infos)), limits)
    shapes = shapes or [info.shape for info in infos]
    return [
        [
            random_array(shape, info.dtype, (step, position), limits.get(position), extremes=step == 1)
            for position, (info, shape) in enumerate(zip(infos, shapes, strict=True))
        ]
        for step in range(count)
    ]
