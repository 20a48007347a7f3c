"""What a Contract needs of its operands on a CPU."""

from __future__ import annotations

import math

from litekiln.kernels.cpu.planning.layout import Halo
from litekiln.kernels.cpu.targets.target import FLOAT_DOT, Dot, Target
from litekiln.kernels.ir.primitives import Contract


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
    window, sides = contract.window, []
    for dimension in (0, 1):
        reach = (contract.taps[dimension] - 1) * window.dilation[dimension] - window.before[dimension]
        last = (contract.output.shape[1 + dimension] - 1) * window.stride[dimension] + reach
        sides += [max(window.before[dimension], 0), max(last + 1 - contract.input.shape[1 + dimension], 0)]
    return Halo(sides[0], sides[1], sides[2], sides[3], contract.input_zero)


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
