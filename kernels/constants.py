"""Lays a program's constants out in one block of memory."""

from __future__ import annotations

import numpy as np

from litekiln.graph.integers import round_up
from litekiln.graph.tensor import Array
from litekiln.kernels.ir.buffer import Buffer


class ConstantPool:
    """Constant buffers end to end, each at a multiple of `alignment`.

    `slack_bytes`, a multiple of the alignment, stay free at both ends for vector loads that overrun.
    """

    def __init__(self, alignment: int, slack_bytes: int = 0) -> None:
        self._alignment = alignment
        self._slack_bytes = slack_bytes
        self._offsets: dict[Buffer, int] = {}
        self._end = slack_bytes

    def offset_of(self, constant: Buffer) -> int:
        """Where `constant` lies in the pool, which gives it a place if it has none yet."""
        if constant not in self._offsets:
            self._offsets[constant] = self._end
            self._end += round_up(constant.byte_count, self._alignment)
        return self._offsets[constant]

    def contents(self) -> Array:
        """The pool's bytes, with zeros between the constants."""
        contents = np.zeros(self._end + self._slack_bytes, np.uint8)
        for constant, offset in self._offsets.items():
            contents[offset : offset + constant.byte_count] = constant.value.reshape(-1).view(np.uint8)
        return contents
