"""Elementwise operators on arrays of extents, which keep a model's shape arithmetic out of the graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.extents import Extent, FreeAxisError, maximum, minimum

_EXACT: dict[str, Callable[..., Any]] = {
    "ADD": operator.add,
    "FLOOR_DIV": operator.floordiv,
    "FLOOR_MOD": operator.mod,
    "MAXIMUM": maximum,
    "MINIMUM": minimum,
    "MUL": operator.mul,
    "NEG": operator.neg,
    "SELECT_V2": lambda condition, chosen, other: chosen if condition else other,
    "SUB": operator.sub,
}


def _require(is_known: bool) -> None:
    if not is_known:
        raise FreeAxisError("only a run can tell")


def _is_less(draft: Draft, left: Extent, right: Extent) -> bool:
    if draft.is_natural(right - left - 1):
        return True
    _require(draft.is_natural(left - right))
    return False


def _is_equal(draft: Draft, left: Extent, right: Extent) -> bool:
    _require(left == right or draft.is_natural(left - right - 1) or draft.is_natural(right - left - 1))
    return left == right


def _natural(draft: Draft, extent: Extent) -> Extent:
    _require(draft.is_natural(extent))
    return extent


_BY_SIGN: dict[str, Callable[..., Any]] = {
    "ABS": _natural,
    "DIV": lambda draft, left, right: _natural(draft, left) // _natural(draft, right),
    "EQUAL": _is_equal,
    "GREATER": lambda draft, left, right: _is_less(draft, right, left),
    "GREATER_EQUAL": lambda draft, left, right: not _is_less(draft, left, right),
    "LESS": _is_less,
    "LESS_EQUAL": lambda draft, left, right: not _is_less(draft, right, left),
    "NOT_EQUAL": lambda draft, left, right: not _is_equal(draft, left, right),
}


def fold_sizes(draft: Draft, code: str, operands: Sequence[Array]) -> Array | None:
    """The operator's result as an array of extents, if it can be told without a run."""
    if code not in _EXACT and code not in _BY_SIGN:
        return None
    function = _EXACT.get(code) or (lambda *items: _BY_SIGN[code](draft, *items))
    try:
        results = np.frompyfunc(function, len(operands), 1)(*[item.astype(object) for item in operands])
    except FreeAxisError:
        return None
    return np.asarray(results, object)
