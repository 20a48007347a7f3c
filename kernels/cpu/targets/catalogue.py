"""Every instruction set that CpuAcc generates code for, and which of them this processor has."""

from __future__ import annotations

import platform
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from litekiln.graph.tensor import DType
from litekiln.kernels import host
from litekiln.kernels.cpu.targets.microkernels import Microkernel
from litekiln.kernels.cpu.targets.neon_microkernels import (
    LaneMicrokernel,
    MatrixMicrokernel,
    PairwiseMicrokernel,
)
from litekiln.kernels.cpu.targets.target import FLOAT_DOT, Caches, Dot, Target
from litekiln.kernels.llvm.jit import A53_WORKAROUND, Processor

_KIB, _MIB = 2**10, 2**20


def _shorts(depth: int, intrinsic: str | None, accumulates: bool = False) -> Dot:
    return Dot(DType.INT16, DType.INT16, depth, intrinsic, accumulates)


def _bytes(inputs: DType, intrinsic: str) -> Dot:
    return Dot(inputs, DType.INT8, 4, intrinsic, accumulates=True)


def _broadcasting(*integer_dots: Dot) -> tuple[tuple[type[Microkernel], Dot], ...]:
    return tuple((Microkernel, dot) for dot in (FLOAT_DOT, *integer_dots))


def _vnni(bits: int) -> tuple[tuple[type[Microkernel], Dot], ...]:
    return _broadcasting(
        _bytes(DType.UINT8, f"x86.avx512.vpdpbusd.{bits}"),
        _shorts(2, f"x86.avx512.vpdpwssd.{bits}", accumulates=True),
    )


def _extended(base: Target, name: str, *features: str) -> Target:
    enabled = ",".join(filter(None, [base.processor.features, *(f"+{feature}" for feature in features)]))
    return replace(
        base, name=name, processor=replace(base.processor, features=enabled), needs=base.needs | set(features)
    )


PORTABLE = Target(
    "portable",
    Processor(),
    frozenset(),
    lanes=4,
    registers=16,
    products=_broadcasting(_shorts(1, None)),
    caches=Caches(512 * _KIB, 2 * _MIB),
    has_fused_multiply_add=False,
)

AVX2 = Target(
    "avx2",
    Processor("x86_64", "x86-64-v3"),
    frozenset({"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}),
    lanes=8,
    registers=16,
    # vpmaddubsw would saturate, so without VNNI the operands are 16 bits wide.
    products=_broadcasting(_shorts(2, "x86.avx2.pmadd.wd")),
    caches=Caches(512 * _KIB, 4 * _MIB),
    x86_prefix="x86.avx2.{}",
)
AVX_VNNI = replace(_extended(AVX2, "avx-vnni", "avxvnni"), products=_vnni(256), caches=Caches(_MIB, 4 * _MIB))
AVX512 = Target(
    "avx512",
    Processor("x86_64", "x86-64-v4"),
    AVX2.needs | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    lanes=16,
    registers=32,
    products=_broadcasting(_shorts(2, "x86.avx512.pmaddw.d.512")),
    caches=Caches(_MIB, 4 * _MIB),
    has_masks=True,
    prefetches_weights=True,
    x86_prefix="x86.avx512.{}.512",
)
AVX512_CASCADE = replace(_extended(AVX512, "avx512-cascade", "avx512vnni"), products=_vnni(512))
AVX512_VNNI = replace(_extended(AVX512_CASCADE, "avx512-vnni", "avx512vbmi"), permutes_bytes=True)

_FMLA = LaneMicrokernel, FLOAT_DOT
_SMLAL = LaneMicrokernel, _shorts(1, "aarch64.neon.smull.v4i32")
_SDOT = _bytes(DType.INT8, "aarch64.neon.sdot.v4i32.v16i8")
NEON = Target(
    "neon",
    Processor("aarch64", "generic", A53_WORKAROUND),
    frozenset({"neon"}),
    lanes=4,
    registers=32,
    # Pairs of bytes have twice the rate of smlal on a Cortex-A72, and take half the memory on any core.
    # Two products of -128 and -128 would overflow their 16 bits.
    products=(_FMLA, (PairwiseMicrokernel, Dot(DType.INT8, DType.INT8, 4, least_weight=-127)), _SMLAL),
    caches=Caches(256 * _KIB, 512 * _KIB),  # a Raspberry Pi 4's four cores share 1 MiB
    is_neon=True,
)
NEON_DOT = replace(
    _extended(NEON, "neon-dot", "dotprod"),
    processor=Processor("aarch64", "cortex-a55"),  # the least core that has it, and in-order, so order counts
    products=(_FMLA, (LaneMicrokernel, _SDOT), _SMLAL),
    caches=Caches(512 * _KIB, _MIB),  # a Raspberry Pi 5's
)
NEON_MATRIX = replace(
    _extended(NEON_DOT, "neon-i8mm", "i8mm"), products=((MatrixMicrokernel, _SDOT), *NEON_DOT.products)
)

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
        bits = _HWCAP_BITS.items()
        return frozenset(name for name, (entry, bit) in bits if host.auxiliary_value(entry) & (1 << bit))
    if platform.machine() == "x86_64":
        return frozenset(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)
    return frozenset()


def runnable_targets() -> list[str]:
    """The names of the targets that this processor can run, fastest first."""
    return [name for name, target in TARGETS.items() if target.needs <= _host_features()]
