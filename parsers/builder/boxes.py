"""Non-maximum suppression of bounding boxes."""

from __future__ import annotations

import numpy as np

from litekiln.graph.tensor import DType
from litekiln.parsers.builder.arithmetic import clip
from litekiln.parsers.builder.extents import Extent
from litekiln.parsers.builder.movement import concatenate, reshape
from litekiln.parsers.builder.slicing import split
from litekiln.parsers.builder.value import Value

_EPSILON = float(np.finfo(np.float32).eps)


def corners(centres: Value, sizes: Value) -> Value:
    return concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def centred_to_corners(boxes: Value) -> Value:
    """Boxes of a centre and two sizes along the last axis, as two opposite corners."""
    return corners(*split(boxes, -1, 2))


def suppress(
    boxes: Value, scores: Value, most: Extent, overlap: Value, threshold: Value
) -> tuple[Value, Value]:
    """The int32 positions of the best boxes, padded with zeros to `most`, and how many of them count.

    A box must score over the threshold, and overlap no better one by more than `overlap` of their union.
    """
    draft = boxes.draft
    # TfLite drops a box whose overlap equals the limit too.
    limit = clip(overlap * (1 + _EPSILON) + _EPSILON**3, None, 1)
    limits = [draft.sizes.scalar(most), reshape(limit, ()).stored(), reshape(threshold, ()).stored()]
    positions, count = draft.emit_many(
        "NON_MAX_SUPPRESSION_V4",
        [boxes.stored(), scores.stored(), *limits],
        shapes=[(most,), ()],
        dtype=DType.INT32,
    )
    return Value.tensor(draft, positions), Value.tensor(draft, count)
