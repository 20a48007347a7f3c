"""Instruction sets as data. The emitters are written once, over these records."""

from __future__ import annotations

import ctypes
import platform
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from litekiln.graph.tensor import DType
from litekiln.kernels.llvm.jit import A53_WORKAROUND, Processor


@dataclass(frozen=True)
class Dot:
    """How to add `depth` products into each 32-bit lane."""

    inputs: DType
    weights: DType
    depth: int
    intrinsic: str | None = None  # None multiplies with plain LLVM instructions
    accumulates: bool = False  # the intrinsic takes the running sums as its first operand
    adds_in_words: bool = False  # two products are first added in 16 bits, so no weight may be -128


@dataclass(frozen=True)
class Target:
    name: str
    processor: Processor
    needs: frozenset[str]  # features, as LLVM names them
    lanes: int  # of 32 bits
    registers: int
    word_dot: Dot
    byte_dot: Dot | None = None
    x86_prefix: str | None = None  # of its x86 intrinsics, with {} for the instruction
    has_fused_multiply_add: bool = True
    has_masks: bool = False  # loads and stores of any lanes at full speed
    permutes_bytes: bool = False  # looks 128 bytes up in one instruction
    is_neon: bool = False  # multiplies by one lane of a register, and narrows as NEON does
    multiplies_matrices: bool = False  # of 2 x 8 bytes, at twice the rate of its byte dot product

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def is_thin(self, channels: int) -> bool:
        """Whether they leave room in a vector for another pixel's."""
        return 0 < 2 * channels <= self.lanes

    @property
    def converts_halves(self) -> bool:
        """Otherwise LLVM would call a function that the process may not have."""
        return self.is_neon or "f16c" in self.needs


FLOAT_DOT = Dot(DType.FLOAT32, DType.FLOAT32, 1)


def _words(depth: int, intrinsic: str | None, accumulates: bool = False) -> Dot:
    return Dot(DType.INT16, DType.INT16, depth, intrinsic, accumulates)


def _bytes(inputs: DType, intrinsic: str) -> Dot:
    return Dot(inputs, DType.INT8, 4, intrinsic, accumulates=True)


def _extended(base: Target, name: str, *features: str) -> Target:
    enabled = ",".join(filter(None, [base.processor.features, *(f"+{feature}" for feature in features)]))
    return replace(
        base, name=name, processor=replace(base.processor, features=enabled), needs=base.needs | set(features)
    )


PORTABLE = Target("portable", Processor(), frozenset(), 4, 16, _words(1, None), has_fused_multiply_add=False)

# vpmaddubsw would saturate, so without VNNI the operands are 16 bits wide.
AVX2 = Target(
    "avx2",
    Processor("x86_64", "x86-64-v3"),
    frozenset({"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}),
    lanes=8,
    registers=16,
    word_dot=_words(2, "x86.avx2.pmadd.wd"),
    x86_prefix="x86.avx2.{}",
)
AVX_VNNI = replace(
    _extended(AVX2, "avx-vnni", "avxvnni"),
    word_dot=_words(2, "x86.avx512.vpdpwssd.256", accumulates=True),
    byte_dot=_bytes(DType.UINT8, "x86.avx512.vpdpbusd.256"),
)
AVX512 = Target(
    "avx512",
    Processor("x86_64", "x86-64-v4"),
    AVX2.needs | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    lanes=16,
    registers=32,
    word_dot=_words(2, "x86.avx512.pmaddw.d.512"),
    x86_prefix="x86.avx512.{}.512",
    has_masks=True,
)
AVX512_CASCADE = replace(
    _extended(AVX512, "avx512-cascade", "avx512vnni"),
    word_dot=_words(2, "x86.avx512.vpdpwssd.512", accumulates=True),
    byte_dot=_bytes(DType.UINT8, "x86.avx512.vpdpbusd.512"),
)
AVX512_VNNI = replace(_extended(AVX512_CASCADE, "avx512-vnni", "avx512vbmi"), permutes_bytes=True)

NEON = Target(
    "neon",
    Processor("aarch64", "generic", A53_WORKAROUND),
    frozenset({"neon"}),
    lanes=4,
    registers=32,
    word_dot=_words(1, "aarch64.neon.smull.v4i32"),
    # Twice the rate of the words on a Cortex-A72, and half the memory on any core.
    byte_dot=Dot(DType.INT8, DType.INT8, 4, adds_in_words=True),
    is_neon=True,
)
NEON_DOT = replace(
    _extended(NEON, "neon-dot", "dotprod"),
    processor=Processor("aarch64", "cortex-a55"),  # the least core that has it, and in-order, so order counts
    byte_dot=_bytes(DType.INT8, "aarch64.neon.sdot.v4i32.v16i8"),
)
NEON_MATRIX = replace(_extended(NEON_DOT, "neon-i8mm", "i8mm"), multiplies_matrices=True)

# The fastest of each architecture comes first.
TARGETS = {
    target.name: target
    for target in (AVX512_VNNI, AVX512_CASCADE, AVX512, AVX_VNNI, AVX2, NEON_MATRIX, NEON_DOT, NEON, PORTABLE)
}

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_HWCAP_BITS = {"neon": (_AT_HWCAP, 1), "dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}


@cache
def _host_features() -> frozenset[str]:
    if platform.machine() == "aarch64":  # LLVM would read /proc/cpuinfo, which emulators get wrong
        read = ctypes.CDLL(None).getauxval
        return frozenset(name for name, (word, bit) in _HWCAP_BITS.items() if read(word) >> bit & 1)
    if platform.machine() == "x86_64":
        return frozenset(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)
    return frozenset()


def runnable_targets() -> list[str]:
    """The names of the targets that this processor can run, fastest first."""
    return [name for name, target in TARGETS.items() if target.needs <= _host_features()]
