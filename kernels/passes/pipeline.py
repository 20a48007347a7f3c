"""The order of the passes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from litekiln.kernels.backend import TRACE
from litekiln.kernels.cancellation import check_cancelled
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Computation, Primitive
from litekiln.kernels.ir.printing import Printer
from litekiln.kernels.ir.verify import verify
from litekiln.kernels.passes.cleanup import drop_unused, see_through_views
from litekiln.kernels.passes.control import open_control_flow
from litekiln.kernels.passes.counting import simplify_loops
from litekiln.kernels.passes.fusion import fuse_epilogues, inline_elementwise, inline_maps
from litekiln.kernels.passes.loops import open_scans
from litekiln.kernels.passes.windows import absorb_padding, unroll_small_reductions

# A pass takes the primitives and the buffers that must still be there afterwards.
Pass = Callable[[list[Primitive], set[Buffer]], list[Primitive]]

SIMPLIFY: tuple[Pass, ...] = (
    simplify_loops,
    open_control_flow,
    open_scans,
    see_through_views,
    absorb_padding,
    unroll_small_reductions,
)
# Elementwise work goes to the producer, where it is free, before other maps can draw it away.
FUSE: tuple[Pass, ...] = (inline_elementwise, fuse_epilogues, see_through_views, inline_maps, fuse_epilogues)

VERIFIES = False  # the tests turn this on
_logger = logging.getLogger("litekiln.passes")


def run_passes(
    computation: Computation, passes: Iterable[Pass], printer: Printer | None = None
) -> Computation:
    printer = printer or Printer()
    kept = {*computation.outputs, *(value for _, value in computation.updates)}
    _inspect(computation, "lowering", printer)
    for apply in passes:
        check_cancelled()
        primitives = tuple(drop_unused(apply(list(computation.primitives), kept), kept))
        if primitives != computation.primitives:
            computation = replace(computation, primitives=primitives)
            _inspect(computation, getattr(apply, "func", apply).__name__, printer)
    return computation


def _inspect(computation: Computation, stage: str, printer: Printer) -> None:
    if _logger.isEnabledFor(TRACE):
        _logger.log(TRACE, "after %s:\n%s", stage, printer.listing(computation.primitives))
    if VERIFIES:
        verify(computation, stage)
