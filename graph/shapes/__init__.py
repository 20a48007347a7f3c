"""The shapes of operators' outputs, as TfLite's kernels work them out, and the geometry behind them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import Operator
from litekiln.graph.shapes import elementwise, products, rearranging, slicing, sliding, spectral
from litekiln.graph.shapes.elementwise import broadcast_shape, reduction_axes
from litekiln.graph.shapes.operands import Operands, resolve_axis, with_size
from litekiln.graph.shapes.rearranging import permutation, reshaped
from litekiln.graph.shapes.slicing import Slicing, gather_axes, slice_ranges, split_sizes, strided_slice
from litekiln.graph.shapes.sliding import Window, window, windows
from litekiln.graph.tensor import Array, Shape, TensorInfo

__all__ = [
    "Slicing",
    "Window",
    "broadcast_shape",
    "gather_axes",
    "infer_shapes",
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

RULES = elementwise.RULES | products.RULES | rearranging.RULES | slicing.RULES | sliding.RULES
_MAX_SIZE = 2**31 - 1  # TfLite keeps sizes in ints


def infer_shapes(
    operator: Operator, inputs: Sequence[TensorInfo | None], constant: Callable[[int], Array]
) -> list[Shape]:
    """The shape of each output, or a LayerValidationError where TfLite would reject the operands.

    `inputs` has None for an input that is left out. `constant(position)` gives an input's value, and is
    called only for inputs that decide a shape. The options must be complete. An operator that names no
    outputs yet gets as many as it needs.
    """
    rule = RULES.get(operator.code) or spectral.RULES.get(operator.code)
    if rule is None:
        raise UnsupportedError(f"the output shapes of {operator.code} are not known")
    inferred = rule(Operands(operator, inputs, constant))
    shapes = inferred if isinstance(inferred, list) else [inferred]
    if operator.outputs and len(operator.outputs) != len(shapes):
        raise LayerValidationError(f"expected {len(shapes)} outputs, got {len(operator.outputs)}")
    for shape in shapes:
        if shape and not 0 <= min(shape) <= max(shape) <= _MAX_SIZE:
            raise LayerValidationError(f"the output would have the impossible shape {shape}")
    return shapes
