"""Packs weights in a `WeightFormat`, once for each tensor however many shapes and nodes read it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels import blobs
from litekiln.kernels.cancellation import check_cancelled
from litekiln.kernels.cpu.contraction.units import Units
from litekiln.kernels.cpu.contraction.weight_format import WeightFormat
from litekiln.kernels.cpu.planning.layout import CACHE_LINE
from litekiln.kernels.cpu.targets.target import Dot

# Panels that are a multiple of this apart would meet in the same sets of the first-level cache.
_ALIASING_BYTES = 1024


@dataclass(frozen=True)
class RoundIndex:
    """What the stored rounds of a packed tensor hold.

    The first are the filter's own, in order. Weights that did not fit have their remainders after those.
    """

    sources: Array  # [rounds]: which round of the filter each one belongs to
    is_live: Array  # [panels, stored units]: whether any weight there is not zero


@dataclass(frozen=True)
class Packed:
    contents: Array
    panel_bytes: int
    index: RoundIndex


# By (the digest of the weights, their format). An entry lasts as long as its blob.
_known: dict[Hashable, tuple[str, RoundIndex | None]] = {}


def pack_once(
    weights: Array, weight_format: Hashable, build: Callable[[], tuple[Array, RoundIndex | None]]
) -> tuple[Array, RoundIndex | None]:
    """What `build` gives for these weights, as a blob. It is not called if the process has that already."""
    key = blobs.digest(blobs.as_bytes(weights)), weights.shape, weight_format
    name, index = _known.get(key, ("", None))
    contents = blobs.find(name)
    if contents is None:
        check_cancelled()
        packed, index = build()
        contents = blobs.intern(packed)
        _known[key] = blobs.name_of(contents), index
        weakref.finalize(contents, _known.pop, key, None).atexit = False
    return contents, index


def pack(matrix: Array, weight_format: WeightFormat) -> Packed:
    """`matrix` is [channels, taps], less the zero point."""
    lanes, planes = weight_format.microkernel.target.lanes, weight_format.planes
    own = matrix[planes.start * lanes : planes.stop * lanes]
    contents, index = pack_once(own, weight_format, lambda: _pack(own, weight_format))
    assert index is not None
    return Packed(contents, len(contents) // len(index.is_live), index)


def _pack(matrix: Array, weight_format: WeightFormat) -> tuple[Array, RoundIndex]:
    microkernel, span = weight_format.microkernel, weight_format.span
    by_group = np.split(split_weights(matrix, microkernel.dot), len(weight_format.groups), axis=1)
    pairs = zip(by_group, weight_format.groups, strict=True)
    groups = [_as_units(parts, units, weight_format) for parts, units in pairs]
    units = groups[0] if len(groups) == 1 else np.concatenate(groups)
    panels, channels = len(units), units.shape[-1]
    rounds, own_rounds = units.reshape(panels, -1, span, channels), weight_format.unit_count // span
    # Zero times infinity is NaN, so no round of floats is idle.
    is_live = np.ones(rounds.shape[:3], bool) if matrix.dtype.kind == "f" else np.asarray(rounds.any(3))
    stored = np.flatnonzero(is_live.any((0, 2)) | (np.arange(rounds.shape[1]) < own_rounds))
    if len(stored) < rounds.shape[1]:
        rounds, is_live = rounds[:, stored], is_live[:, stored]
    contents = blobs.as_bytes(microkernel.arranged(rounds.reshape(-1, span, channels))).reshape(panels, -1)
    if panels > 1 and contents.shape[1] % _ALIASING_BYTES == 0:
        contents = np.pad(contents, [(0, 0), (0, CACHE_LINE)])
    return contents, RoundIndex(stored % own_rounds, is_live.reshape(panels, -1))


def _as_units(parts: Array, units: Units, weight_format: WeightFormat) -> Array:
    """From [parts, channels, taps] to [panels, parts, units, channels], with each unit as one number."""
    count, channels = weight_format.unit_count, weight_format.panel * weight_format.microkernel.target.lanes
    taps = np.pad(units.taps, [(0, count - len(units)), (0, 0)], constant_values=-1)
    with_zeros = np.pad(parts, [(0, 0), (0, -parts.shape[1] % channels), (0, 1)])
    ordered = with_zeros.take(taps.ravel(), axis=2)
    whole = ordered.view(f"u{ordered.itemsize * taps.shape[1]}")  # moving these is several times as fast
    return np.ascontiguousarray(whole.reshape(len(parts), -1, channels, count).transpose(1, 0, 3, 2))


def split_weights(weights: Array, dot: Dot) -> Array:
    """[parts, ...] that add up to the weights, and fit the dot product.

    uint8 weights less their zero point need 9 bits. What does not fit is nearly all zeros, and runs as
    a few more rounds.
    """
    parts = []
    while (
        dot.weights.size == 1 and weights.size and (weights.min() < dot.least_weight or weights.max() > 127)
    ):
        parts.append(weights.clip(dot.least_weight, 127))
        weights = weights - parts[-1]
    return np.asarray(np.stack([*parts, weights]) if parts else weights[None], dot.weights.numpy)
