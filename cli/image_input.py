"""Reads an image at the size and in the layout that an input has."""

from __future__ import annotations

import io
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.tensor import Array, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

RESIZINGS = ("stretch", "crop", "pad")
WHITE = 255
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BGR_ORDER = (2, 1, 0, 3)
_WHITE_IN_16_BITS = 65535


def has_pillow() -> bool:
    return find_spec("PIL") is not None


def channel_axis(shape: Shape) -> int:
    """Counted from the back: -1 for NHWC and -3 for NCHW, with or without the batch."""
    if len(shape) >= 3 and all(shape) and set(shape[:-3]) <= {1}:
        for axis in (-1, -3):
            if shape[axis] in _MODES:
                return axis
    raise InvalidArgumentError(f"an input of shape {list(shape)} is not one image of 1, 3 or 4 channels")


def decode_image(content: bytes, path: Path) -> Image | None:
    """The upright image, or None if Pillow finds none and the file's name promises none."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(content))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError as error:
        raise InvalidArgumentError(f"cannot read the image {path}: {error}") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # each decoder has its own
        # Text may start as an image does: a column called BMI looks like a bitmap.
        if path.suffix.lower() not in Image.registered_extensions():
            return None
        cause = "it is damaged, or no image" if isinstance(error, UnidentifiedImageError) else error
        raise InvalidArgumentError(f"cannot read the image {path}: {cause}") from error
    return image


def read_photo(path: Path) -> Image:
    """Any image as 8-bit RGB, as a viewer shows it."""
    from PIL import Image

    image = decode_image(path.read_bytes(), path)
    if image is None:
        raise InvalidArgumentError(f"{path} is not an image")
    shape = (image.height, image.width, 3)
    return Image.fromarray(np.rint(pixels_of(image, shape)).astype(np.uint8))


def pixels_of(
    image: Image, shape: Shape, resizing: str = "stretch", is_bgr: bool = False, is_any_range: bool = False
) -> Array:
    """Values from 0 to 255, in this shape. With `is_any_range`, those of no known scale stay as they are."""
    axis = channel_axis(shape)
    sizes = list(shape[-3:])
    channels = sizes.pop(axis)
    height, width = sizes
    if image.mode.startswith(("I", "F")):  # grey with more than 8 bits, which converting would clip
        grey = _resized(_scaled_to_255(image, is_any_range), (width, height), resizing)
        pixels = np.full((height, width, channels), WHITE, np.float64)
        pixels[..., :3] = grey
    else:
        pixels = _resized(_converted(image, _MODES[channels]), (width, height), resizing)
    if is_bgr and channels > 1:
        pixels = pixels[..., _BGR_ORDER[:channels]]
    return np.moveaxis(pixels, -1, axis).reshape(shape)


def _resized(image: Image, size: tuple[int, int], resizing: str) -> Array:
    """[height, width, channels]"""
    from PIL import Image, ImageOps

    method = Image.Resampling.BILINEAR
    if resizing == "crop":
        image = ImageOps.fit(image, size, method)
    elif resizing == "pad":
        image = ImageOps.pad(image, size, method)
    else:
        image = image.resize(size, method)
    return np.atleast_3d(np.asarray(image, np.float64))


def _converted(image: Image, mode: str) -> Image:
    if image.mode == "LAB":
        image = image.convert("RGB")  # the only conversion that Pillow has for it
    if mode != "RGBA" and image.has_transparency_data:
        image = _on_paper(image.convert("RGBA"))
    return image.convert(mode)


def _on_paper(image: Image) -> Image:
    """Transparent pixels hide any colour, usually black. The paper is white, unless all the ink is too."""
    from PIL import Image

    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    is_blank = np.asarray(on_white).min() == WHITE
    has_ink = np.asarray(image.getchannel("A")).any()
    if is_blank and has_ink:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return on_white


def _scaled_to_255(image: Image, is_any_range: bool) -> Image:
    """A file of floats or 32-bit integers names no white, so it is the first usual one that covers them."""
    from PIL import Image

    values = np.asarray(image, np.float64)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        whites = [_WHITE_IN_16_BITS]
    else:
        whites = [1, WHITE] if image.mode == "F" else [WHITE, _WHITE_IN_16_BITS]
    low, high = values.min(), values.max()
    fitting = [white for white in whites if low >= 0 and high <= white]
    if fitting:
        values = values * WHITE / fitting[0]
    elif not is_any_range:
        raise InvalidArgumentError(
            f"the image's values run from {low:g} to {high:g}, so its black and white are unknown; "
            "scale them with --mean and --std, or give a .npy file"
        )
    return Image.fromarray(values.astype(np.float32))
