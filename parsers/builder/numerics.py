"""Elementwise operators in NumPy: for folding constants, and for recognising activations however spelled.

Exporters write GELU or hard swish as a handful of operators, in many arrangements. Instead of matching each,
a chain of continuous operators on one tensor is evaluated at `PROBES` and compared with the known curves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from litekiln.graph.tensor import Array

_MAGNITUDES = np.concatenate([np.arange(1, 81) / 10, np.geomspace(1e-30, 1e37, 135)])
PROBES = np.concatenate([[-1, 0], _MAGNITUDES, -_MAGNITUDES]).astype(np.float32)
_TOLERANCE = 1e-6
_HALF_TOLERANCE = 3e-4  # float16 holds the square root of 2, or a sixth, no better


def _divide(left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    if not right.all():
        raise ZeroDivisionError("integer division by zero")
    return (left - np.fmod(left, right)) // right


def _gelu(x: Array, approximate: bool) -> Any:
    if approximate:
        return x * (0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * np.vectorize(math.erfc, otypes=[x.dtype])(-x / math.sqrt(2)) / 2


CONTINUOUS: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "ADD": np.add,
    "DIV": _divide,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "EXP": np.exp,
    "GELU": _gelu,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "LEAKY_RELU": lambda x, alpha: np.where(x > 0, x, x * alpha),
    "LOG": np.log,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "NEG": np.negative,
    "POW": np.power,
    "PRELU": lambda x, slope: np.where(x > 0, x, x * slope),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_N1_TO_1": lambda x: np.clip(x, -1, 1),
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "SQUARE": np.square,
    "SQUARED_DIFFERENCE": lambda left, right: np.square(left - right),
    "SUB": np.subtract,
    "TANH": np.tanh,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "CEIL": np.ceil,
    "COS": np.cos,
    "EQUAL": np.equal,
    "FLOOR": np.floor,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_NOT": np.logical_not,
    "LOGICAL_OR": np.logical_or,
    "NOT_EQUAL": np.not_equal,
    "ROUND": np.rint,
    "SELECT_V2": np.where,
    "SIGN": np.sign,
    "SIN": np.sin,
}

_ACTIVATIONS: list[tuple[str, dict[str, Any]]] = [
    *[(code, {}) for code in ("RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH", "SQUARE")],
    ("GELU", {"approximate": False}),
    ("GELU", {"approximate": True}),
]


def evaluate(code: str, operands: Sequence[Array], **options: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((CONTINUOUS.get(code) or _OTHERS[code])(*operands, **options))


@cache
def _known_curves() -> list[Array]:
    return [evaluate(code, [PROBES], **options) for code, options in _ACTIVATIONS]


def _agree(curve: Array, known: Array, tolerance: float = _TOLERANCE) -> bool:
    # The allowance shrinks with the probe, so that adding a tiny epsilon makes another curve.
    with np.errstate(all="ignore"):
        allowance = tolerance * (np.abs(known) + np.minimum(np.abs(PROBES), 4))
        return bool(((curve == known) | (np.abs(curve - known) <= allowance) & np.isfinite(known)).all())


def recognise(curve: Array, has_halves: bool) -> tuple[str, dict[str, Any]] | None:
    """The operator and options that give `curve` at the probes, or would but for float16 constants."""
    for activation, known in zip(_ACTIVATIONS, _known_curves(), strict=True):
        if _agree(curve, known):
            return activation
    for activation, known in zip(_ACTIVATIONS, _known_curves(), strict=True):
        if has_halves and activation[0] in ("GELU", "HARD_SWISH") and _agree(curve, known, _HALF_TOLERANCE):
            return activation
    slope = -float(curve[0])
    if 0 < slope < 0.999 and _agree(curve, evaluate("LEAKY_RELU", [PROBES], alpha=slope)):
        return "LEAKY_RELU", {"alpha": slope}
    return None
