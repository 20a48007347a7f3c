"""Read-only blocks of bytes that are named after their contents. The process holds one copy of each.

That is how shapes, signatures, nodes and interpreters come to share packed weights.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from blake3 import blake3

from litekiln.graph.tensor import Array

ALIGNMENT = 64
SLACK_BYTES = 2048  # memory that litekiln owns may be read this far before its start and past its end

_live: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
_names: dict[int, str] = {}  # by the `id` of a live blob


def digest(data: Any) -> str:
    """A cryptographic hash of bytes, or of a flat array of them."""
    return str(blake3(data).hexdigest())


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def allocate(byte_count: int) -> Array:
    """Aligned memory with slack at both ends, to be filled and then given to `adopt`."""
    room = np.empty(byte_count + 2 * SLACK_BYTES + ALIGNMENT, np.uint8)
    start = SLACK_BYTES + -room.ctypes.data % ALIGNMENT
    return room[start : start + byte_count]


def adopt(name: str, contents: Array) -> Array:
    """The blob called `name`. Unless there is one already, `contents` becomes it."""
    contents.flags.writeable = False
    blob = _live.setdefault(name, contents)
    if blob is contents:
        _names[id(blob)] = name
        weakref.finalize(blob, _names.pop, id(blob)).atexit = False
    return blob


def find(name: str) -> Array | None:
    return _live.get(name)


def intern(array: Array) -> Array:
    """The blob that holds the bytes of `array`."""
    if id(array) in _names:
        return array
    contents = as_bytes(array)
    name = digest(contents)
    if (blob := find(name)) is not None:
        return blob
    copy = allocate(len(contents))
    copy[:] = contents
    return adopt(name, copy)


def name_of(blob: Array) -> str:
    return _names[id(blob)]
