"""How TfLite lays a constant's values out as bytes."""

from __future__ import annotations

import itertools
import struct

import numpy as np

from litekiln.graph.tensor import Array, DType


def unpack_int4(packed: bytes | memoryview | Array, count: int) -> Array:
    """The first `count` values, one to an int8. Each byte holds two, the earlier in its low half."""
    pairs = np.frombuffer(packed, np.int8)
    return np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).reshape(-1)[:count]


def as_stored(values: Array, dtype: DType) -> Array:
    """An array whose elements, in C order, are the stored bytes. Plain types are not copied."""
    if dtype is DType.STRING:
        strings = [bytes(item) for item in values.flat]
        offsets = itertools.accumulate(map(len, strings), initial=4 * (len(strings) + 2))
        header = struct.pack(f"<{len(strings) + 2}i", len(strings), *offsets)
        return np.frombuffer(header + b"".join(strings), np.uint8)
    values = values.astype(dtype.numpy, copy=False)
    if dtype is DType.INT4:
        halves = np.pad(values.reshape(-1), (0, values.size % 2)).view(np.uint8) & 15
        values = halves[::2] | halves[1::2] << 4
    return values


def from_bytes(data: Array, dtype: DType, count: int | None) -> Array:
    """The flat values that the bytes `data` hold: `count` of them, or all if that is None."""
    if dtype is DType.STRING:
        offsets = np.frombuffer(data, np.int32, int(np.frombuffer(data, np.int32, 1)[0]) + 1, 4)
        return np.array([data[start:end].tobytes() for start, end in itertools.pairwise(offsets)], object)
    if dtype is DType.INT4:
        return unpack_int4(data, 2 * len(data) if count is None else count)
    return np.frombuffer(data, dtype.numpy, -1 if count is None else count)
