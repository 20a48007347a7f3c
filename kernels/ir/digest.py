"""Identifies what a lowering built, for a cache that cannot know the code that built it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from blake3 import blake3

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.primitives import Primitive
from litekiln.kernels.ir.traversal import walk


def digest_primitives(
    inputs: Sequence[Buffer], primitives: Sequence[Primitive], outputs: Sequence[Buffer]
) -> str:
    """A hash of every field, expression and constant. `inputs` count by position, and not by their values."""
    digest = _Digest()
    for position, buffer in enumerate(inputs):
        digest.buffers.setdefault(buffer, f"input {position}")
    return _hashed(digest.describe((*primitives, outputs)).encode())


def _hashed(data: bytes) -> str:
    return blake3(data).hexdigest()


class _Digest:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}
        self._expressions: dict[Expr, str] = {}

    def describe(self, item: object) -> str:
        """Text that differs wherever two items differ, and is the same in every process."""
        if isinstance(item, Expr):
            return self._describe_expression(item)
        if isinstance(item, Buffer):
            return self._describe_buffer(item)
        if isinstance(item, np.ndarray):
            return f"{item.dtype}{item.shape}{_hashed(item.tobytes())}"
        if isinstance(item, tuple | list):
            return f"({', '.join(map(self.describe, item))})"
        if dataclasses.is_dataclass(item):
            fields = [getattr(item, field.name) for field in dataclasses.fields(item)]
            return type(item).__name__ + self.describe(fields)
        return repr(item)

    def _describe_expression(self, root: Expr) -> str:
        """Each node is hashed once, since an expression that shares its parts is huge when written out."""
        for part in walk(root, known=self._expressions):
            fields = self.describe((part.op, part.dtype, part.bounds, part.detail))
            self._expressions[part] = _hashed(
                " ".join([fields, *(self._expressions[arg] for arg in part.args)]).encode()
            )
        return self._expressions[root]

    def _describe_buffer(self, buffer: Buffer) -> str:
        if buffer not in self.buffers:
            identity = self.describe(buffer.value) if buffer.is_constant else len(self.buffers)
            self.buffers[buffer] = f"{buffer.dtype}{buffer.shape} {buffer.bounds} {identity}"
        return self.buffers[buffer]
