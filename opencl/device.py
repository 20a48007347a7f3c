"""What the compiler knows of a device. These are plain records, so any device can be planned for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Dot:
    """An instruction that adds four products of signed bytes to an int32."""

    name: str
    requires: str  # an extension that hints at it; a probe decides
    statement: str  # sets {result} from the 32-bit words {left} and {right}, and from {total}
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
    """The cost model's picture of a core. The figures are estimates, and none was measured on a GPU."""

    lanes: int  # instructions that a core issues in a cycle, over all its work-items
    resident_items: int  # work-items that a core keeps in flight
    group_size: int  # the largest that is worth using
    largest_tile: int  # totals that a work-item keeps in registers
    launch_cycles: int  # what one more launch costs
    units_per_core: int = 1  # Intel counts each execution unit as a compute unit
    flush_interval: int = 0  # launches between flushes, for drivers that start nothing until then


# By a part of the vendor's name.
ARCHITECTURES = {
    "nvidia": Architecture(
        lanes=128, resident_items=1024, group_size=256, largest_tile=32, launch_cycles=6_000
    ),
    "advanced micro devices": Architecture(
        lanes=64, resident_items=1024, group_size=256, largest_tile=16, launch_cycles=8_000
    ),
    "intel": Architecture(
        lanes=64, resident_items=512, group_size=128, largest_tile=16, launch_cycles=10_000, units_per_core=8
    ),
    "qualcomm": Architecture(
        lanes=128, resident_items=1024, group_size=128, largest_tile=16, launch_cycles=12_000
    ),
    "arm": Architecture(
        lanes=32, resident_items=512, group_size=128, largest_tile=16, launch_cycles=16_000, flush_interval=24
    ),
}
OTHER_GPU = Architecture(lanes=32, resident_items=512, group_size=64, largest_tile=16, launch_cycles=12_000)
PROCESSOR = Architecture(lanes=1, resident_items=64, group_size=64, largest_tile=8, launch_cycles=20_000)


@dataclass(frozen=True)
class Device:
    """What a device offers. The defaults promise no more than plain OpenCL 1.2 does."""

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
        """The largest power of two that the device allows, and that is worth using, as a work-group."""
        limit = min(self.largest_group, self.architecture.group_size)
        return 1 << (limit.bit_length() - 1)

    @property
    def build_options(self) -> list[str]:
        options = ["-w"]
        if self.rounds_division:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        return options

    @property
    def preamble(self) -> str:
        """The pragmas that start every program's source."""
        extensions = ["cl_khr_fp64"] if self.has_float64 else []
        if self.dot and self.dot.is_enabled_by_pragma:
            extensions.append(self.dot.requires)
        pragmas = ["FP_CONTRACT OFF", *(f"EXTENSION {name} : enable" for name in extensions)]
        return "".join(f"#pragma OPENCL {pragma}\n" for pragma in pragmas)
