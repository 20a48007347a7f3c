"""Which kind of kernel computes each step."""

from __future__ import annotations

from dataclasses import dataclass

from litekiln.graph.extents import exact_quotient
from litekiln.kernels.cpu.contraction.winograd import Winograd, choose_winograd
from litekiln.kernels.cpu.planning.operands import is_depthwise, is_free_product
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.primitives import Contract, Primitive

_REGISTERS_FOR_TWO_ROWS = 32


@dataclass(frozen=True)
class Method:
    name: str  # map, reduce, scatter, product, dense, depthwise or winograd
    rows: int = 1  # how many output rows its kernel computes together; a band is a multiple of it
    winograd: Winograd | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.winograd}" if self.winograd else self.name


def choose_method(step: Primitive, target: Target) -> Method:
    if not isinstance(step, Contract):
        return Method(type(step).__name__.lower())
    if is_free_product(step):
        return Method("product")
    if is_depthwise(step):
        return Method("depthwise", 2 if _pairs_rows(step, target) else 1)
    winograd = choose_winograd(step, target)
    return Method("dense") if winograd is None else Method("winograd", winograd.outputs, winograd)


def _pairs_rows(step: Contract, target: Target) -> bool:
    """Whether two rows of outputs share enough of their inputs to be worth one tile."""
    overlap = step.window.stride[0] < step.taps[0] and step.window.dilation[0] == 1
    return (
        overlap
        and target.registers >= _REGISTERS_FOR_TWO_ROWS
        and exact_quotient(step.output.shape[1], 2) is not None
    )
