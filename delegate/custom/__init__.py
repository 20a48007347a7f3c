"""All that a custom operator's author needs. docs/custom-operators.md describes it."""

from litekiln.custom.definition import operator
from litekiln.custom.elements import (
    cast,
    ceil,
    clamp,
    cos,
    equal,
    exp,
    floor,
    log,
    logistic,
    maximum,
    minimum,
    power,
    select,
    sin,
    sqrt,
    tanh,
)
from litekiln.custom.tensors import Build, Tensor
from litekiln.lowering.node import require

__all__ = [
    "Build",
    "Tensor",
    "cast",
    "ceil",
    "clamp",
    "cos",
    "equal",
    "exp",
    "floor",
    "log",
    "logistic",
    "maximum",
    "minimum",
    "operator",
    "power",
    "require",
    "select",
    "sin",
    "sqrt",
    "tanh",
]
