"""One of a partition's programs, with what it assumes of the inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from litekiln.graph.tensor import Shape
from litekiln.kernels.backend import Program
from litekiln.tflite.fast_invoke import FastPath, KnownTensor

if TYPE_CHECKING:
    from litekiln.partitioning.pattern import Pattern


class KnownInput(NamedTuple):
    """One input as it has arrived: its shape, and its values if they were computed from shapes."""

    shape: Shape
    values: bytes | None


Inputs = Mapping[int, KnownInput]  # by tensor


@dataclass(frozen=True, eq=False)
class Variant:
    """A partition, compiled for one set of known inputs. A general one serves all that fit its pattern."""

    backend: str
    program: Program
    key: str  # in the cache
    inputs: Inputs  # that it was compiled for
    arguments: tuple[int, ...]  # the tensors that the program takes: inputs, and then outputs
    outputs: dict[int, KnownTensor]
    fast_path: FastPath | None  # None if the program can only run through Python
    all_shapes: dict[int, Shape]  # of every tensor that the partition reads or computes, at `inputs`
    pattern: Pattern | None = None

    @property
    def last_use(self) -> int:
        """Grows each time that native code selects one of the partition's variants."""
        return int(self.fast_path.record.last_use) if self.fast_path else 0
