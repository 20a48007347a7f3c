"""What the compiler knows of a device. These are plain records, so any device can be planned for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Dot:
    """An instruction that adds four products of signed bytes to an int32."""

    name: str
    requires: str  # an extension that hints at it; a probe has the last word
    statement: str  # of {result}, the words {left} and {right}, and {total}
    is_enabled_by_pragma: bool = False


DOTS = (
    Dot(
        "dp4a",
        "cl_nv_device_attribute_query",
        '__asm__("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"({result}) : "r"({left}), "r"({right}), "r"({total}));',
    ),
    Dot(
        "arm_dot_acc",
        "cl_arm_integer_dot_product_accumulate_int8",
        "{result} = arm_dot_acc(as_char4({left}), as_char4({right}), {total});",
        is_enabled_by_pragma=True,
    ),
    Dot(
        "arm_dot",
        "cl_arm_integer_dot_product_int8",
        "{result} = as_int(as_uint(arm_dot(as_char4({left}), as_char4({right}))) + as_uint({total}));",
        is_enabled_by_pragma=True,
    ),
    Dot(
        "dot_4x8packed",
        "cl_khr_integer_dot_product",
        "{result} = as_int(as_uint(dot_4x8packed_ss_int(as_uint({left}), as_uint({right})))"
        " + as_uint({total}));",
    ),
)


@dataclass(frozen=True)
class Architecture:
    """The cost model's picture of a core. The figures are rough: they only rank schedules."""

    lanes: int  # instructions that a core issues in a cycle, over all its work-items
    resident_items: int  # work-items that a core keeps in flight
    group_size: int  # the largest that is worth using
    largest_tile: int  # totals that a work-item keeps in registers
    launch_cycles: int
    units_per_core: int = 1  # Intel counts each execution unit as a compute unit
    flush_interval: int = 0  # launches between flushes, for drivers that start nothing until then


# By a word of the vendor's name.
ARCHITECTURES = {
    "nvidia": Architecture(128, 1024, 256, 32, 6_000),
    "advanced micro devices": Architecture(64, 1024, 256, 16, 8_000),
    "intel": Architecture(64, 512, 128, 16, 10_000, units_per_core=8),
    "qualcomm": Architecture(128, 1024, 128, 16, 12_000),
    "arm": Architecture(32, 512, 128, 16, 16_000, flush_interval=24),
}
OTHER_GPU = Architecture(32, 512, 64, 16, 12_000)
PROCESSOR = Architecture(1, 64, 64, 8, 20_000)


@dataclass(frozen=True)
class Device:
    """The defaults promise no more than plain OpenCL 1.2 does."""

    architecture: Architecture = OTHER_GPU
    cores: int = 4
    largest_group: int = 64
    local_bytes: int = 16_384
    has_fast_local_memory: bool = False  # on Mali it is global memory under another name
    shares_host_memory: bool = False
    has_float64: bool = False
    has_fused_multiply_add: bool = False
    rounds_division: bool = False  # and square roots, correctly
    obeys_contraction_pragma: bool = True
    dot: Dot | None = None

    @property
    def group_size(self) -> int:
        """A power of two."""
        return 1 << (min(self.largest_group, self.architecture.group_size).bit_length() - 1)

    @property
    def build_options(self) -> list[str]:
        return ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.rounds_division]

    @property
    def preamble(self) -> str:
        extensions = ["cl_khr_fp64"] * self.has_float64
        if self.dot and self.dot.is_enabled_by_pragma:
            extensions.append(self.dot.requires)
        pragmas = ["FP_CONTRACT OFF", *(f"EXTENSION {name} : enable" for name in extensions)]
        return "".join(f"#pragma OPENCL {pragma}\n" for pragma in pragmas)
