"""Devices to compile for. Whatever runs the tests can run their kernels, and so checks a GPU's schedules."""

from litekiln.opencl.device import ARCHITECTURES, Device, Dot

_PRODUCTS = " + ".join(f"as_char4({{left}}).s{lane} * as_char4({{right}}).s{lane}" for lane in range(4))
PORTABLE_DOT = Dot("portable", "", f"{{result}} = as_int(as_uint({_PRODUCTS}) + as_uint({{total}}));")

DEVICES = {
    "discrete": Device(
        ARCHITECTURES["nvidia"],
        cores=132,
        largest_group=256,
        local_bytes=32_768,
        has_fast_local_memory=True,
        has_fused_multiply_add=True,
        dot=PORTABLE_DOT,
    ),
    "mobile": Device(ARCHITECTURES["arm"], cores=4, largest_group=128, shares_host_memory=True),
    "tiny": Device(cores=2, largest_group=3, local_bytes=1024, obeys_contraction_pragma=False),
}
