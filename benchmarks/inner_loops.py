"""The assembly of a convolution's inner loop, cross-compiled in the middle of a MobileNet block."""

from __future__ import annotations

import re
from dataclasses import dataclass

from benchmarks.zoo import in_int8
from benchmarks.zoo.network import Network
from litekiln.graph.model import Graph
from litekiln.kernels.cpu.compiler import emit_kernels, schedule
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.primitives import Contract
from litekiln.kernels.llvm.jit import compile_assembly
from litekiln.lowering.graph_lowering import lower_graph

_NODES = {"depthwise": 1, "pointwise": 2}
_MULTIPLY = re.compile(r"fmla|fmul|s?dot|smmla|sml[al]l|smull|vfmadd|vpdp|v?pmaddwd|v?mulps|v?pmul")
_SINGLE_BLOCK_LOOP = re.compile(r"^(\.LBB\w+):\n((?:(?:\t.*)?\n)*?\t(?:b\.|j|cb).*\s\1\n)", re.MULTILINE)


@dataclass(frozen=True)
class InnerLoop:
    instructions: list[str]
    element_bytes: int  # of the layer's output, as it is stored

    @property
    def multiplies(self) -> list[str]:
        return [line for line in self.instructions if _MULTIPLY.match(line)]

    @property
    def spills(self) -> list[str]:
        """Reloads count too."""
        return [line for line in self.instructions if re.search(r"\[sp\b|\(%rsp\)", line)]


def inner_loops(target: Target, is_float: bool) -> dict[str, InnerLoop]:
    """Of a 3x3 "depthwise" convolution, with its epilogue, and of a "pointwise" one."""
    kernels = emit_kernels(schedule(lower_graph(_block(is_float)), target))
    assembly = compile_assembly(kernels.context.module, target.processor).replace("{vex}\t", "")
    loops = {}
    for run, calls in kernels.calls.items():
        step = run.step
        for kind, node in _NODES.items():
            if isinstance(step, Contract) and node in step.origin:
                found = [
                    InnerLoop(body, step.output.dtype.size)
                    for call in calls
                    for body in _loops_of(call.task.kernel, assembly)
                ]
                loops[kind] = max(found, key=lambda loop: len(loop.multiplies))
    return loops


def _block(is_float: bool) -> Graph:
    """With a layer on each side, the two work on the back end's own layout."""
    network = Network()
    image = network.source("image", 1, 24, 24, 16)
    for channels, size in ((192, 1), (None, 3), (96, 1), (16, 1)):
        image = network.convolution(image, channels, size, activation="RELU6")
    graph = network.finish([image])
    return graph if is_float else in_int8(graph)


def _loops_of(kernel: str, assembly: str) -> list[list[str]]:
    text = assembly.partition(f"\n{kernel}:\n")[2].partition(".Lfunc_end")[0]
    return [
        [line.strip() for line in body.splitlines() if re.match(r"\t\w", line)]
        for _, body in _SINGLE_BLOCK_LOOP.findall(text)
    ]
