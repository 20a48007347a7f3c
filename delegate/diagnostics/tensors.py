"""A tensor's values as text."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from litekiln.diagnostics.layers import shape_text
from litekiln.graph.tensor import Array


def _numbers(values: Array) -> Array:
    return values.astype(np.uint8) if values.dtype == bool else values


def json_values(values: Array) -> Any:
    """Nested lists. JSON has no number for "nan", "inf" and "-inf", so they are strings."""
    if values.dtype.kind in "SO":
        return np.char.decode(values.astype(bytes), errors="replace").tolist()
    if values.dtype.kind != "f":
        return _numbers(values).tolist()
    texts = values.astype(str)  # the shortest that reads back as the same float32
    return np.where(np.isfinite(values), texts.astype(float).astype(object), texts.astype(object)).tolist()


def debug_line(guid: int, name: str, slot: int, values: Array) -> str:
    least, greatest = (json_values(np.asarray(fold.reduce(values, axis=None))) for fold in (np.fmin, np.fmax))
    head = {"layerGuid": guid, "layerName": name, "outputSlot": slot, "shape": values.shape}
    return f"{{ {json.dumps(head | {'min': least, 'max': greatest, 'data': json_values(values)})[1:-1]} }}"


def dump_text(values: Array) -> str:
    lines = [f"# Number of elements {values.size}", f"# Shape {shape_text(values.shape)}"]
    if values.ndim:
        rows = _numbers(values).reshape(len(values) if values.ndim > 1 else 1, -1) if values.size else ()
        body = ("".join(f"{text} " for text in row.astype(str)) for row in rows)
        lines += ["# Each line holds the elements at one index of dimension 0", "", *body, ""]
    return "".join(f"{line}\n" for line in lines)
