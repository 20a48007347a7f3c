"""Which region of its inputs a region of a primitive's output needs."""

from __future__ import annotations

import math
from typing import NamedTuple

from litekiln.graph.extents import greatest, is_fixed, least, same
from litekiln.kernels.ir.bounds import Bounds
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axes, difference_range, linear_form
from litekiln.kernels.ir.indexing import flatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract, Primitive, Producer
from litekiln.kernels.ir.traversal import loads, walk


class RowWindow(NamedTuple):
    """Row y of the output needs rows y * stride + first to y * stride + last of an input."""

    stride: int
    first: int
    last: int


def reads_of(step: Primitive, buffer: Buffer) -> list[Expr]:
    return [part for part in loads(*step.expressions) if part.detail is buffer]


def _distance(position: Expr, origin: Expr) -> Bounds:
    """Bounds on position - origin, once the terms that they share have cancelled."""
    low, high = difference_range(position, origin)
    return least(low), greatest(high)


def reads_own_part(step: Producer, buffer: Buffer, parts: int) -> bool:
    """Whether each of `parts` equal runs of the output loads only from the same run of `buffer`."""
    shape = step.output.shape
    leading = next(shape[:rank] for rank in range(len(shape) + 1) if math.prod(shape[:rank]) == parts)
    length = buffer.size // parts
    start = flatten(axes(leading), leading) * length
    distances = [_distance(flatten(read.args, buffer.shape), start) for read in reads_of(step, buffer)]
    return all(low >= 0 and high < length for low, high in distances)


def rows_needed(step: Primitive, image: Buffer) -> RowWindow | None:
    """For a step that writes an image and reads `image`. None if its rows need no such window."""
    windows = [_rows_loaded(step, read) for read in reads_of(step, image)]
    if isinstance(step, Contract) and image is step.weights:
        return None
    if isinstance(step, Contract) and image is step.input:
        window, first = step.window, -step.window.before[0]
        last = first + (step.taps[0] - 1) * window.dilation[0]
        windows.append(RowWindow(window.stride[0], least(first), greatest(last)))
    known = [window for window in windows if window is not None]
    if len(known) < len(windows) or len({window.stride for window in known}) != 1:
        return None
    return RowWindow(known[0].stride, min(each.first for each in known), max(each.last for each in known))


def _rows_loaded(step: Primitive, read: Expr) -> RowWindow | None:
    _, y, _, channel = axes(step.writes[0].shape)
    _, row, column, _ = read.args
    stride = linear_form(row)[0].get(y, 0)
    if not is_fixed(stride) or stride < 1 or column.uses & channel.uses:
        return None
    first, last = _distance(row, y * stride)
    # An index out of range is clamped to the nearest row, which the window must hold too.
    last_start = (step.writes[0].shape[1] - 1) * stride
    return RowWindow(stride, min(first, least(read.detail.shape[1] - 1 - last_start)), max(last, 0))


def image_reads(step: Producer) -> tuple[set[Buffer], set[Buffer]] | None:
    """The buffers of which each image of the output needs only the same image, and those that all share.

    An image is one index of the first axis. None if that index has any other part in the result.
    """
    batch, image = step.output.shape[0], axes(step.output.shape)[0]
    own, shared = set[Buffer](), set[Buffer]()
    if isinstance(step, Contract):
        own.add(step.input)
        (shared if same(step.weights.shape[0], 1) else own).add(step.weights)
    if image in step.expressions:
        return None
    for part in walk(*step.expressions):
        is_own = part.op is Op.LOAD and part.args[:1] == (image,)
        if image in (part.args[1:] if is_own else part.args):
            return None
        if part.op is Op.LOAD:
            (own if is_own else shared).add(part.detail)
    if any(buffer.is_constant or not same(buffer.shape[0], batch) for buffer in own):
        return None
    return own, shared
