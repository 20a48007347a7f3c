"""Reads a recording in the layout that an input has. A model states no sample rate, so none is converted."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from litekiln.diagnostics.layers import printable
from litekiln.graph.errors import InvalidArgumentError, MissingDependencyError
from litekiln.graph.tensor import Array, Shape

SUFFIXES = (".aif", ".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav", ".wave")
_MOST_CHANNELS = 8  # a longer axis is time, or features


@dataclass(frozen=True)
class _Layout:
    time_axis: int
    channel_axis: int | None
    has_free_length: bool


def read_samples(path: Path, shape: Shape, signature: Shape | None, may_trim_or_pad: bool) -> Array:
    """Values from -1 to 1, in this shape. A free axis takes the recording's length."""
    layout = _layout_of(shape, signature or shape)
    samples, rate = _decode(path)
    samples = _with_channels(samples, 1 if layout.channel_axis is None else shape[layout.channel_axis], path)
    length = len(samples) if layout.has_free_length else shape[layout.time_axis]
    facts = f"{path} has {len(samples)} samples at {rate} Hz"
    if len(samples) != length and not may_trim_or_pad:
        raise InvalidArgumentError(
            f"{facts}, but the input takes {length}. If it takes a waveform, not features, "
            "convert the file to the model's rate, and if only its length is wrong, add --trim-or-pad"
        )
    if len(samples) != length or layout.has_free_length:  # nothing then confirms the rate
        print(printable(f"litekiln: {facts}; check that the model expects this rate"), file=sys.stderr)
    silence = max(length - len(samples), 0)
    samples = np.pad(samples[:length], ((0, silence), (0, 0)))
    if layout.channel_axis is not None and layout.channel_axis < layout.time_axis:
        samples = samples.T
    return samples.reshape([length if axis == layout.time_axis else size for axis, size in enumerate(shape)])


def _decode(path: Path) -> tuple[Array, int]:
    """The samples as [time, channels], and their rate."""
    try:
        import soundfile
    except ImportError as error:
        raise MissingDependencyError("audio needs soundfile: install litekiln[audio]") from error
    try:
        with path.open("rb") as stream:
            samples, rate = soundfile.read(stream, always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InvalidArgumentError(f"cannot read the recording {path}: {error.error_string}") from error
    if not len(samples):
        raise InvalidArgumentError(f"{path} has no samples")
    return samples, rate


def _layout_of(shape: Shape, signature: Shape) -> _Layout:
    """Time is the last free axis, unless that is only the batch of a fixed length; or else the longest."""
    free = [axis for axis, size in enumerate(signature) if size == -1]
    fixed = [axis for axis, size in enumerate(signature) if size > 1]
    has_long_axis = any(shape[axis] > _MOST_CHANNELS for axis in fixed)
    has_free_length = bool(free) and not (free == [0] and has_long_axis)
    times = free[-1:] if has_free_length else sorted(fixed, key=lambda axis: shape[axis])[-1:]
    others = [axis for axis, size in enumerate(shape) if size != 1 and axis not in times]
    if not times or len(others) > 1 or any(shape[axis] > _MOST_CHANNELS for axis in others):
        raise InvalidArgumentError(
            f"an input of shape {list(signature)} is not one waveform; "
            "if it takes features, such as a spectrogram, compute them and give a .npy file"
        )
    return _Layout(times[0], others[0] if others else None, has_free_length)


def _with_channels(samples: Array, channels: int, path: Path) -> Array:
    stored = samples.shape[1]
    if channels == 1:
        return np.asarray(samples.mean(axis=1, keepdims=True))
    if stored not in (1, channels):
        raise InvalidArgumentError(f"{path} has {stored} channels, but the input takes {channels}")
    return np.broadcast_to(samples, (len(samples), channels))
