"""Operands at the edges of each type."""

import numpy as np


def edges(dtype):
    if dtype.is_float:
        limits = np.finfo(dtype.numpy)
        small = [0, limits.smallest_subnormal, 3 * limits.smallest_subnormal, limits.tiny, limits.eps / 2]
        middling = [0.5 - limits.eps / 4, 0.5, 1 - limits.eps / 2, 1, 1 + limits.eps, 1.5, 2.5, 3, 255, 0.1]
        large = [1 / limits.eps, 2.0**31 - 128, 2.0**31, 2.0**62, 2.0**63, limits.max, np.inf, np.nan]
        values = np.array(small + middling + large, dtype.numpy)
        return np.concatenate([values, -values])
    least, greatest = dtype.limits
    values = [
        least,
        least + 1,
        least // 2,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        3,
        31,
        2**24 + 1,
        2**53 + 1,
        greatest - 1,
        greatest,
    ]
    return np.array([value for value in values if least <= value <= greatest], dtype.numpy)


def operand_pairs(dtype, count):
    """Every pair of edges, `count` pairs of random bits, and `count` pairs that share their leading bits."""
    random, whole = np.random.default_rng(0), np.dtype(f"i{dtype.size}")
    left, right, noise = np.frombuffer(random.bytes(3 * count * dtype.size), whole).reshape(3, count)
    near = (
        left
        ^ (noise >> random.integers(1, 8 * dtype.size, count).astype(whole))
        ^ (noise >> (8 * dtype.size - 1))
    )
    near ^= right & np.iinfo(whole).min
    grid = np.meshgrid(edges(dtype), edges(dtype))
    return tuple(
        np.concatenate([edge.ravel(), *(bits.view(dtype.numpy) for bits in rest)])
        for edge, rest in zip(grid, ((left, left), (right, near)), strict=True)
    )


def assert_same_bits(actual, expected, label):
    """Any NaN stands for any other, but the sign of a zero counts."""
    np.testing.assert_array_equal(actual, expected, label)
    if expected.dtype.kind == "f":
        is_number = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual)[is_number], np.signbit(expected)[is_number], label)
