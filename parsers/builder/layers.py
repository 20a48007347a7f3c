"""Matrix products and convolutions. Images have their channels last, and one to three spatial axes.

Filters are laid out [outputs, *window, inputs of one group]. Each operator gets a bias of zeros, into which
`fusion` folds the additions that follow it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.builder import Input
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import Array
from litekiln.parsers.builder.draft import check_size
from litekiln.parsers.builder.extents import Extent, Size
from litekiln.parsers.builder.geometry import Sweep, margins, stride_options, swept_shape
from litekiln.parsers.builder.movement import (
    concatenate,
    merge_axes,
    move_axis,
    reshape,
    squeeze,
    unsqueeze,
)
from litekiln.parsers.builder.slicing import pad, reverse, split
from litekiln.parsers.builder.value import Value, check_same_type


def swap_last_axes(value: Value, swap: object = True) -> Value:
    return move_axis(value, -1, -2) if swap else value


def matmul(left: Value, right: Value) -> Value:
    """NumPy's matmul."""
    check_same_type([left, right])
    check(left.rank and right.rank, "a scalar is not a matrix")
    if left.rank == 1:
        product = matmul(unsqueeze(left, [0]), right)
        return squeeze(product, [-2 if right.rank > 1 else -1])
    if right.rank == 1:
        return squeeze(matmul(left, unsqueeze(right, [1])), [-1])
    agree = left.draft.may_be_equal(left.shape[-1:], right.shape[-2:-1])
    check(agree, f"shapes {left.shape} and {right.shape} cannot be multiplied")
    shape = (*left.draft.broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    check_size(shape)
    if left.data is not None and right.data is not None:
        return left.like(left.data @ right.data)
    if right.data is not None and right.rank == 2:
        return _fully_connected(left, right.data.T)
    if left.data is not None and left.rank == 2:
        return swap_last_axes(_fully_connected(swap_last_axes(right), left.data))
    adjoint = right.order.index(right.rank - 1) < right.order.index(right.rank - 2)
    inputs = [left.stored(), swap_last_axes(right, adjoint).stored()]
    return left.emit("BATCH_MATMUL", inputs, shape, adj_y=adjoint)


def _zeros(count: Extent) -> Array:
    return np.zeros(int(count), np.float32)


def _fully_connected(rows: Value, weights: Array) -> Value:
    stored = rows.draft.filter(weights, 0)
    return dense(rows, stored, len(weights), asymmetric_quantize_inputs=stored is not weights)


def dense(rows: Value, weights: Input, units: int, **options: bool) -> Value:
    """A FULLY_CONNECTED along the last axis, with weights of [units, inputs] in any form that it takes."""
    order = [*[axis for axis in rows.order if axis != rows.rank - 1], rows.rank - 1]
    inputs, shape = [rows.stored(order), weights, _zeros(units)], (*rows.shape[:-1], units)
    return rows.emit("FULLY_CONNECTED", inputs, shape, order, keep_num_dims=rows.rank != 2, **options)


def _check_operands(image: Value, weights: Value, axes: Sequence[Sweep], groups: int) -> None:
    check_same_type([image, weights])
    check(
        image.rank == weights.rank == len(axes) + 2 <= 5
        and weights.shape[1:-1] == tuple(axis.size for axis in axes),
        f"a window of {[axis.size for axis in axes]} does not suit an image of rank {image.rank} "
        f"and a filter of {list(weights.shape[1:-1])}",
    )
    check(
        groups > 0
        and image.draft.may_be_equal(image.shape[-1:], [weights.shape[-1] * groups])
        and not weights.shape[0] % groups,
        f"the image has {image.shape[-1]} channels, but the filter has {weights.shape[-1]} inputs "
        f"in each of {groups} groups, and {weights.shape[0]} outputs",
    )


def convolve(image: Value, weights: Value, axes: Sequence[Sweep], groups: int = 1) -> Value:
    _check_operands(image, weights, axes, groups)
    if len(axes) == 1:
        return squeeze(
            convolve(unsqueeze(image, [1]), unsqueeze(weights, [1]), [Sweep(1), *axes], groups), [1]
        )
    outputs = weights.shape[0]
    if len(axes) == 3 and groups > 1:
        images = split(image, -1, [weights.shape[-1]] * groups)
        pieces = split(weights, 0, groups)
        return concatenate([convolve(*pair, axes) for pair in zip(images, pieces, strict=True)], -1)
    if len(axes) == 3:
        code, weights = "CONV_3D", move_axis(weights, 0, -1)
    elif weights.shape[-1] == 1 and groups > 1:
        code, weights = "DEPTHWISE_CONV_2D", move_axis(move_axis(weights, 0, -1), -2, 0)
    else:
        code = "CONV_2D"
    shape = swept_shape(image.shape, axes, outputs)
    same = all(axis.is_same(extent) for axis, extent in zip(axes, image.shape[1:-1], strict=True))
    if not same:
        image = pad(image.arranged(range(image.rank)), margins(axes))
    dilations = {
        f"dilation_{name}_factor": axis.dilation for name, axis in zip("whd", axes[::-1], strict=False)
    }
    filters = weights.stored()
    if code == "DEPTHWISE_CONV_2D" or (code == "CONV_2D" and groups == 1):  # these have dynamic-range kernels
        filters = image.draft.filter(filters, 0 if code == "CONV_2D" else 3)
    options = {"padding": "SAME" if same else "VALID", **stride_options(axes), **dilations}
    return image.emit(code, [image.stored(), filters, _zeros(outputs)], shape, None, **options)


def convolve_transposed(image: Value, weights: Value, axes: Sequence[Sweep], groups: int = 1) -> Value:
    """Each input element adds a scaled filter to the output. The sweeps' padding is cut off that; where it
    is negative, zeros are added."""
    _check_operands(image, weights, axes, groups)
    if len(axes) == 1:
        planar = convolve_transposed(
            unsqueeze(image, [1]), unsqueeze(weights, [1]), [Sweep(1), *axes], groups
        )
        return squeeze(planar, [1])
    if len(axes) == 3 or groups > 1 or any(axis.dilation > 1 for axis in axes):
        return _convolve_spread(image, weights, axes, groups)
    inner = image.shape[1:-1]
    whole = [(extent - 1) * axis.stride + axis.size for axis, extent in zip(axes, inner, strict=True)]
    cut = [extent - axis.before - axis.after for axis, extent in zip(axes, whole, strict=True)]
    check(
        all(isinstance(extent, Size) or extent > 0 for extent in cut),
        f"the padding leaves nothing of an output of {whole}",
    )
    same = all(axis.is_same(extent) for axis, extent in zip(axes, cut, strict=True))
    shape = [image.shape[0], *(cut if same else whole), weights.shape[0]]
    source = image.stored()
    inputs = [image.draft.sizes.vector(shape), weights.stored(), source, _zeros(weights.shape[0])]
    padding = "SAME" if same else "VALID"
    result = image.emit("TRANSPOSE_CONV", inputs, shape, None, padding=padding, **stride_options(axes))
    return result if same else pad(result, [(-before, -after) for before, after in margins(axes)])


def _convolve_spread(image: Value, weights: Value, axes: Sequence[Sweep], groups: int) -> Value:
    """A transposed convolution as a plain one: a flipped filter over the image spaced out with zeros."""
    for place, axis in enumerate(axes, 1):
        image, weights = _spaced_out(image, place, axis.stride), reverse(weights, place)
    plain = [
        Sweep(axis.size, 1, axis.dilation, axis.span - 1 - axis.before, axis.span - axis.stride - axis.after)
        for axis in axes
    ]
    return convolve(image, weights, plain, groups)


def _spaced_out(image: Value, axis: int, stride: int) -> Value:
    """Follow each element along an axis with `stride - 1` zeros."""
    if stride == 1:
        return image
    rows = unsqueeze(merge_axes(merge_axes(image, axis + 1, image.rank), 0, axis + 1), [1])
    spaced = pad(rows, [(0, 0), (0, stride - 1), (0, 0)])
    return reshape(spaced, (*image.shape[:axis], image.shape[axis] * stride, *image.shape[axis + 1 :]))
