"""The shape rules that `graph.specs` names, as TfLite's kernels have them, and the geometry behind them."""

from __future__ import annotations

from litekiln.graph.shapes.elementwise import broadcast_shape, reduction_axes
from litekiln.graph.shapes.operands import resolve_axis, with_size
from litekiln.graph.shapes.rearranging import permutation, reshaped
from litekiln.graph.shapes.slicing import (
    IndexRange,
    Slicing,
    gather_axes,
    slice_ranges,
    split_sizes,
    strided_slice,
)
from litekiln.graph.shapes.sliding import Window, window, windows

__all__ = [
    "IndexRange",
    "Slicing",
    "Window",
    "broadcast_shape",
    "gather_axes",
    "permutation",
    "reduction_axes",
    "reshaped",
    "resolve_axis",
    "slice_ranges",
    "split_sizes",
    "strided_slice",
    "window",
    "windows",
    "with_size",
]
