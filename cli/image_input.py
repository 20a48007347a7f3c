"""Reads an image at the size and in the layout that an input has."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from litekiln.graph.errors import InvalidArgumentError, MissingDependencyError
from litekiln.graph.tensor import Array, Shape

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
RESIZINGS = ("stretch", "crop", "pad")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def channel_axis(shape: Shape) -> int:
    """Counted from the back: -1 for NHWC and -3 for NCHW, with or without the batch."""
    if len(shape) >= 3 and all(shape) and set(shape[:-3]) <= {1}:
        for axis in (-1, -3):
            if shape[axis] in _MODES:
                return axis
    raise InvalidArgumentError(f"an input of shape {list(shape)} is not one image of 1, 3 or 4 channels")


def read_pixels(path: Path, shape: Shape, resizing: str, is_bgr: bool) -> Array:
    """Values from 0 to 255, in this shape."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise MissingDependencyError("images need Pillow: install litekiln[images]") from error
    axis, sizes = channel_axis(shape), list(shape[-3:])
    mode, (height, width) = _MODES[sizes.pop(axis)], sizes
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise InvalidArgumentError(f"cannot read the image {path}: {error}") from error
    if image.mode.startswith("I"):  # 16 bits, which converting would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image, size, method = image.convert(mode), (width, height), Image.Resampling.BILINEAR
    if resizing == "stretch":
        image = image.resize(size, method)
    else:
        image = ImageOps.fit(image, size, method) if resizing == "crop" else ImageOps.pad(image, size, method)
    pixels = np.asarray(image).reshape(height, width, -1)
    if is_bgr and mode != "L":
        pixels = pixels[..., [2, 1, 0, 3][: len(mode)]]
    return np.moveaxis(pixels, -1, axis).reshape(shape)
