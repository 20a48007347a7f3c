"""ONNX's NonMaxSuppression."""

from __future__ import annotations

import itertools

import numpy as np

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.boxes import centred_to_corners, suppress
from litekiln.parsers.builder.extents import maximum, minimum
from litekiln.parsers.builder.indexing import counting, gather, true_positions
from litekiln.parsers.builder.movement import concatenate, squeeze, unsqueeze
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator


def _non_max_suppression(node: Node) -> Value:
    """Gives a row of (image, class, box) for each box that is kept."""
    boxes, scores = node.input(0), node.input(1)
    check(boxes.rank == scores.rank == 3, f"boxes {boxes.shape} and scores {scores.shape} must have 3 axes")
    boxes = centred_to_corners(boxes) if node.get("center_point_box", 0) else boxes
    most = minimum(maximum(node.extent(2), 0), boxes.shape[1]) if node.optional(2) else 0
    overlap, threshold = node.optional(3) or boxes.like(0), node.optional(4) or boxes.like(-np.inf)
    if most == 0:
        return node.constant(np.empty((0, 3), np.int64))
    rows, flags = [], []
    for image, label in itertools.product(range(scores.shape[0]), range(scores.shape[1])):
        own_boxes, own_scores = (gather(value, node.constant(image), 0) for value in (boxes, scores))
        kept, count = suppress(
            own_boxes, gather(own_scores, node.constant(label), 0), most, overlap, threshold
        )
        rows.append(unsqueeze(kept, [1]) * kept.like([0, 0, 1]) + kept.like([image, label, 0]))
        flags.append(apply("LESS", counting(node.draft, most), count))
    return cast(
        gather(concatenate(rows, 0), squeeze(true_positions(concatenate(flags, 0)), [1]), 0), DType.INT64
    )


TRANSLATORS: dict[str, Translator] = {"NonMaxSuppression": _non_max_suppression}
