"""The layers of SSD detectors."""

from __future__ import annotations

import math

import numpy as np

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.arithmetic import top_k
from litekiln.parsers.builder.boxes import corners, suppress
from litekiln.parsers.builder.extents import fixed
from litekiln.parsers.builder.indexing import counting, gather
from litekiln.parsers.builder.movement import concatenate, expand, reshape, transpose, unsqueeze
from litekiln.parsers.builder.slicing import split
from litekiln.parsers.builder.value import Value, apply
from litekiln.parsers.source import Node, Translator

_LOWEST = float(np.finfo(np.float32).min)  # the score of a row that holds no detection


def _prior_sizes(node: Node) -> list[tuple[float, float]]:
    """The width and the height of each box around a cell, in pixels."""
    ratios, flips = [1.0], node.get("flip", True)
    for ratio in node.get("aspect_ratio", []):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flips else [ratio]
    smallest, largest = node.get("min_size"), node.get("max_size", [])
    check(len(largest) in (0, len(smallest)), "there must be a max_size for each min_size, or none")
    sizes = []
    for place, side in enumerate(smallest):
        squares = [side, math.sqrt(side * largest[place])] if largest else [side]
        sizes += [(square, square) for square in squares]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def _prior_box(node: Node) -> Value:
    """Gives [1, 2, boxes * 4]: the corners as shares of the image, and then their variances."""
    rows, columns = fixed(node.input(0).shape[2:])
    height, width = fixed(node.input(1).shape[2:])
    image = np.array(
        [
            node.get(f"img_{side}", node.get("img_size", 0)) or size
            for side, size in (("w", width), ("h", height))
        ]
    )
    stated = np.array([node.get(f"step_{side}", node.get("step", 0)) for side in "wh"])
    steps = stated if stated.all() else image / [columns, rows]
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1)
    centres, halves = (cells[:, :, None] + node.get("offset", 0.5)) * steps, np.array(_prior_sizes(node)) / 2
    boxes = np.concatenate([(centres - halves) / image, (centres + halves) / image], -1)
    boxes = boxes.clip(0, 1) if node.get("clip", False) else boxes
    variances = node.get("variance", [0.1])
    check(len(variances) in (1, 4), f"there must be 1 or 4 variances, not {len(variances)}")
    return node.constant(
        np.stack([boxes, np.broadcast_to(variances, boxes.shape)]).reshape(1, 2, -1), DType.FLOAT32
    )


def _decoded(node: Node, offsets: Value, priors: Value, variances: Value) -> Value:
    """The corners of boxes, from their offsets against the priors. All are [boxes, 4]."""
    code = node.get("code_type", "CORNER")
    offsets = offsets if node.get("variance_encoded_in_target", False) else offsets * variances
    first, second = split(priors, 1, 2)
    sizes = second - first
    if code == "CENTER_SIZE":
        shifts, growth = split(offsets, 1, 2)
        return corners((first + second) / 2 + shifts * sizes, apply("EXP", growth) * sizes)
    return priors + (offsets if code == "CORNER" else offsets * concatenate([sizes, sizes], 1))


def _class_rows(node: Node, boxes: Value, scores: Value, image: int, label: int) -> Value:
    """The detections of one class from the best down, and then rows with the lowest score."""
    settings, count = node.get("nms_param"), int(scores.shape[0])
    check(settings.get("eta", 1) == 1, "adaptive suppression, with an eta under 1, is not supported")
    if 0 < settings.get("top_k", -1) < count:
        count = settings["top_k"]
        scores, best = top_k(scores, count, 0)
        boxes = gather(boxes, best, 0)
    limits = settings.get("nms_threshold", 0.3), node.get("confidence_threshold", _LOWEST)
    kept, valid = suppress(boxes, scores, count, *map(scores.like, limits))
    scores = apply(
        "SELECT_V2",
        apply("LESS", counting(node.draft, count), valid),
        gather(scores, kept, 0),
        scores.like(_LOWEST),
    )
    return concatenate(
        [expand(scores.like([image, label]), (count, 2)), unsqueeze(scores, [1]), gather(boxes, kept, 0)], 1
    )


def _best_rows(rows: Value, most: int) -> Value:
    """The rows from the highest score down, and then rows of zeros."""
    total = int(rows.shape[0])
    scores, positions = top_k(
        gather(rows, Value.constant(rows.draft, 2), 1), min(most, total) if most > 0 else total, 0
    )
    is_found = unsqueeze(apply("GREATER", scores, _LOWEST), [1])
    return apply("SELECT_V2", is_found, gather(rows, positions, 0), rows.like(0))


def _detection_output(node: Node) -> Value:
    """Gives rows of image, class, score, left, top, right and bottom."""
    node.ignore("save_output_param", "visualize", "visualize_threshold", "save_file")
    classes, background = node.get("num_classes"), node.get("background_label_id", 0)
    shares_location, images = node.get("share_location", True), int(node.input().shape[0])
    priors, variances = (
        reshape(part, (-1, 4)) for part in split(gather(node.input(2), node.constant(0), 0), 0, 2)
    )
    offsets = reshape(node.input(0), (images, priors.shape[0], 1 if shares_location else classes, 4))
    scores = transpose(reshape(node.input(1), (images, priors.shape[0], classes)), [0, 2, 1])
    results = []
    for image in range(images):
        own_offsets, own_scores = (gather(value, node.constant(image), 0) for value in (offsets, scores))
        boxes = [
            _decoded(node, gather(own_offsets, node.constant(place), 1), priors, variances)
            for place in range(own_offsets.shape[1])
        ]
        rows = [
            _class_rows(
                node,
                boxes[0 if shares_location else label],
                gather(own_scores, node.constant(label), 0),
                image,
                label,
            )
            for label in range(classes)
            if label != background
        ]
        results.append(_best_rows(concatenate(rows, 0), node.get("keep_top_k", -1)))
    return unsqueeze(concatenate(results, 0), [0, 1])


TRANSLATORS: dict[str, Translator] = {"DetectionOutput": _detection_output, "PriorBox": _prior_box}
