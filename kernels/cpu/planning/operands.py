"""What a Contract needs of its operands on a CPU."""

from __future__ import annotations

import math

from litekiln.graph.extents import at_most, greatest, is_fixed
from litekiln.graph.integers import ceil_divide
from litekiln.kernels.cpu.planning.layout import Halo
from litekiln.kernels.cpu.targets.microkernels import Tile
from litekiln.kernels.cpu.targets.target import FLOAT_DOT, Dot, Target
from litekiln.kernels.ir.primitives import Contract

_WIDEST_FREE_HALO = 2**16
_FREE_PRODUCT_ROWS = 6


def is_depthwise(contract: Contract) -> bool:
    return contract.groups > 1 and contract.weights.shape[4] == 1


def has_fixed_weights(contract: Contract) -> bool:
    """Whether they can be packed, and their zeros skipped, while compiling."""
    return contract.weights.is_constant and contract.weights.shape[0] == 1


def dot_for(contract: Contract, target: Target) -> Dot:
    """That of the target's fastest microkernel that holds the operands."""
    if contract.accumulator.is_float:
        return FLOAT_DOT
    fits_bytes = contract.input.dtype.size == contract.weights.dtype.size == 1 and has_fixed_weights(contract)
    return next(
        microkernel.dot
        for microkernel in target.microkernels
        if microkernel.dot is not FLOAT_DOT
        and (fits_bytes or microkernel.dot.weights.size > 1)
        and (microkernel.has_lane_dot or not is_depthwise(contract))
    )


def halo_for(contract: Contract) -> Halo:
    window, sides = contract.window, list[int]()
    for dimension in (0, 1):
        reach = (contract.taps[dimension] - 1) * window.dilation[dimension] - window.before[dimension]
        last = (contract.output.shape[1 + dimension] - 1) * window.stride[dimension] + reach
        sides += map(_side, (window.before[dimension], last + 1 - contract.input.shape[1 + dimension]))
    return Halo(sides[0], sides[1], sides[2], sides[3], contract.input_zero)


def _side(overhang: int) -> int:
    """The width of halo that serves at every shape. One that grows with the image fixes the shape."""
    return max(greatest(overhang) if at_most(overhang, _WIDEST_FREE_HALO) else int(overhang), 0)


def is_free_product(contract: Contract) -> bool:
    """Whether the depth or the width of its weights arrives at run time."""
    return not is_fixed(*contract.weights.shape[1:])


def free_product_tile(contract: Contract, target: Target) -> Tile:
    """Its rows each take a general register, which x86 is short of."""
    planes, columns = target.registers // 8, contract.output.shape[3]
    if is_fixed(columns):
        planes = math.gcd(planes, ceil_divide(columns, target.lanes))
    return Tile(_FREE_PRODUCT_ROWS, planes)


class PackedContract(Contract):
    """A Contract whose weights arrive at run time, and are packed by a map before it.

    They are [batch, planes, height, width, units, lanes, dot depth], less their zero point.
    """

    @property
    def groups(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return math.prod(self.taps) * self.input.shape[3]
