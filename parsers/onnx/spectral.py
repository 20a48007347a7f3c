"""ONNX's STFT, as a product with the Fourier basis. TfLite's FFT takes only powers of two."""

from __future__ import annotations

import math

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.extents import Extent, is_fixed
from litekiln.parsers.builder.indexing import counting, gather
from litekiln.parsers.builder.layers import matmul
from litekiln.parsers.builder.movement import merge_axes, reshape, stack, unsqueeze
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator


def _basis(draft: Draft, length: Extent, bins: Extent, parts: int) -> Value:
    """What each part of each sample adds to each part of each bin: [length, parts, bins, 2]."""
    turns = apply("FLOOR_MOD", unsqueeze(counting(draft, length), [1]) * counting(draft, bins), length)
    exact = cast(turns, DType.FLOAT64 if is_fixed([length]) else DType.FLOAT32)
    angles = exact * (2 * math.pi) / length
    cosines, sines = apply("COS", angles), apply("SIN", angles)
    if angles.data is None:  # float32's sine of half a turn is far from 0
        sines = apply("SELECT_V2", apply("EQUAL", turns * 2, length), angles.like(0), sines)
    rows = [stack([cosines, sines * -1], -1), stack([sines, cosines], -1)]
    return cast(stack(rows[:parts], 1), DType.FLOAT32)


def _short_time_transform(node: Node) -> Value:
    signal, step, window = node.input(0), node.extent(1), node.optional(2)
    signal = unsqueeze(signal, [2]) if signal.rank == 2 else signal
    check(
        signal.rank == 3 and signal.shape[2] in (1, 2),
        f"a signal of shape {signal.shape} is not real or complex",
    )
    stated = node.extent(3) if node.optional(3) else signal.shape[1]
    length = window.shape[0] if window else stated
    bins = length // 2 + 1 if node.get("onesided", 1) else length
    starts = counting(node.draft, (signal.shape[1] - length) // step + 1) * step
    frames = gather(signal, unsqueeze(starts, [1]) + counting(node.draft, length), 1)
    basis = _basis(node.draft, length, bins, int(signal.shape[2]))
    basis = basis * unsqueeze(window, [1, 2, 3]) if window else basis
    spectra = matmul(merge_axes(frames, 2, 4), merge_axes(merge_axes(basis, 2, 4), 0, 2))
    return reshape(spectra, (*spectra.shape[:2], bins, 2))


TRANSLATORS: dict[str, Translator] = {"STFT": _short_time_transform}
