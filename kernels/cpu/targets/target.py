"""The records that describe an instruction set. The emitters are written once, over these."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from litekiln.graph.extents import is_fixed
from litekiln.graph.tensor import DType
from litekiln.kernels.llvm.jit import Processor

if TYPE_CHECKING:
    from litekiln.kernels.cpu.targets.microkernels import Microkernel


@dataclass(frozen=True)
class Dot:
    """How to add `depth` products into each 32-bit lane."""

    inputs: DType
    weights: DType
    depth: int
    intrinsic: str | None = None  # None multiplies with plain LLVM instructions
    accumulates: bool = False  # the intrinsic takes the running sums as its first operand
    least_weight: int = -128  # of byte weights; a weight below it is split in two


FLOAT_DOT = Dot(DType.FLOAT32, DType.FLOAT32, 1)


@dataclass(frozen=True)
class Caches:
    """How much data one core can count on keeping, on the least of a target's common processors."""

    near_bytes: int  # in the second level
    far_bytes: int  # in the last level, which other cores use too


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    processor: Processor
    needs: frozenset[str]  # features, as LLVM names them
    lanes: int  # of 32 bits
    registers: int
    products: tuple[tuple[type[Microkernel], Dot], ...]  # its microkernels, the fastest first
    caches: Caches
    has_fused_multiply_add: bool = True
    has_masks: bool = False  # loads and stores of any lanes at full speed
    permutes_bytes: bool = False  # looks 128 bytes up in one instruction
    prefetches_weights: bool = False  # its multiplies outrun the hardware's own prefetching
    # Only this folder reads these two.
    x86_prefix: str | None = None  # of its x86 intrinsics, with {} for the instruction
    is_neon: bool = False

    @cached_property
    def microkernels(self) -> list[Microkernel]:
        return [kind(self, dot) for kind, dot in self.products]

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def is_thin(self, channels: int) -> bool:
        """Whether this many channels leave room in a vector for another pixel's."""
        return is_fixed(channels) and 0 < 2 * channels <= self.lanes

    @property
    def converts_halves(self) -> bool:
        """Whether it converts float16 itself. LLVM would call a function that the process may not have."""
        return self.is_neon or "f16c" in self.needs
