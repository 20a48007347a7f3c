"""The order of the passes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from litekiln.kernels.backend import TRACE
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Computation, Primitive
from litekiln.kernels.passes.cleanup import drop_unused, see_through_views
from litekiln.kernels.passes.fusion import fuse_epilogues, inline_elementwise, inline_maps
from litekiln.kernels.passes.loops import open_scans
from litekiln.kernels.passes.windows import absorb_padding, unroll_small_reductions

# A pass takes the primitives and the buffers that must still be there afterwards.
Pass = Callable[[list[Primitive], set[Buffer]], list[Primitive]]

SIMPLIFY: tuple[Pass, ...] = (open_scans, see_through_views, absorb_padding, unroll_small_reductions)
# Elementwise work goes to the producer, where it is free, before other maps can draw it away.
FUSE: tuple[Pass, ...] = (inline_elementwise, fuse_epilogues, see_through_views, inline_maps, fuse_epilogues)

_logger = logging.getLogger("litekiln.passes")


def run_passes(computation: Computation, passes: Iterable[Pass]) -> Computation:
    kept = {*computation.outputs, *(value for _, value in computation.updates)}
    primitives = list(computation.primitives)
    for apply in passes:
        primitives = drop_unused(apply(primitives, kept), kept)
        if _logger.isEnabledFor(TRACE):
            _logger.log(TRACE, "after %s:\n%s", getattr(apply, "__name__", apply), listing(primitives))
    return replace(computation, primitives=tuple(primitives))


def listing(primitives: Iterable[Primitive]) -> str:
    names: dict[Buffer, str] = {}

    def named(buffers: list[Buffer]) -> str:
        return ", ".join(names.setdefault(buffer, f"%{len(names)}") + f" {buffer}" for buffer in buffers)

    return "\n".join(
        f"  {named(step.writes)} = {type(step).__name__}({named(step.reads)}) from nodes {list(step.origin)}"
        for step in primitives
    )
