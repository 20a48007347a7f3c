"""The constants of the cost model, apart from each vendor's in `device.py`.

All are estimates, from the instructions that the kernels print and from the usual order of a GPU's
latencies. None was measured on a GPU. They only rank schedules, and tuning can overrule them.
"""

from __future__ import annotations

import math

from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import walk

# In instructions of one work-item.
LOAD = 8  # a load that its neighbours' loads coalesce with
WINDOW_LOAD = 1.5 * LOAD  # the same under a window, with its bounds test
WEIGHT_BYTE = 1.5  # unlike the input, each work-item reads weights of its own
TILE_INDEX = 12  # working out where a tile is
FOLD = 2  # a reduction's trip, besides its element: the fold itself, and the loop's counter
COMBINE = 2  # taking in another work-item's total: a load from local memory, and the fold
UNPACK = 2  # an integer operand: widening it, and taking its zero point off
DOT = 2  # a dot product of four bytes, taken to issue at half the rate of an addition
TABLE_LOOKUP = 2 * LOAD  # neighbouring work-items read scattered entries, which do not coalesce

# In cycles of one work-item, when nothing else hides its latency.
INSTRUCTION_CYCLES = 2
WAIT_CYCLES = 120  # for a load in a loop, which unrolling partly overlaps
BATCH_CYCLES = 500  # for the first load, and the store
BARRIER_CYCLES = 60

RESIDENT_GROUPS = 2  # that must fit in a core's local memory, so that one runs while another waits


def expression_cost(value: Expr, height: int = 1) -> float:
    """The instructions that evaluate `value` at `height` neighbouring points, whose loads partly merge."""
    operations = [part.op for part in walk(value) if part.args]
    load_count = operations.count(Op.LOAD)
    arithmetic_count = len(operations) - load_count
    return arithmetic_count * height + LOAD * load_count * math.sqrt(height)
