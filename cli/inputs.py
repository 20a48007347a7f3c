"""Turns the files that `--input` names into the values of a model's inputs."""

from __future__ import annotations

import argparse
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING

import numpy as np

from litekiln.analysis.session import NOT_NUMBERS, Subject
from litekiln.cli import audio_input, image_input
from litekiln.cli.flags import add_delegate_options, add_json, add_threads, numbers, positive
from litekiln.cli.models import add_model, by_position
from litekiln.cli.stored_values import cast, is_quantized, quantized
from litekiln.cli.text_input import decode_text, parse_numbers
from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.model import Tensor
from litekiln.graph.tensor import Array, DType, Shape, TensorInfo

if TYPE_CHECKING:
    from PIL.Image import Image

_COARSEST_AUDIO_STEP = 1 / 32  # 8 bits then span -4 to 4
_MIDDLE = 127.5  # as both mean and deviation, it puts pixels between -1 and 1


def add_inference(parser: argparse.ArgumentParser) -> None:
    """What every command takes that runs one model."""
    for add in (add_threads, add_json, add_model, add_inputs, add_delegate_options):
        add(parser)


def add_inputs(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument(
        "--input",
        nargs="+",
        action="extend",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy file, an image, a .wav file or a text file of numbers for each input, "
        "or one .npz for all (default: seeded noise)",
    )
    group.add_argument(
        "--quantize-input", action="store_true", help="the files hold real values, for a quantized input"
    )
    group.add_argument(
        "--resize",
        choices=image_input.RESIZINGS,
        default="stretch",
        help="how an image gets the input's proportions (default: stretch)",
    )
    group.add_argument(
        "--mean",
        type=numbers,
        metavar="R,G,B",
        help="an image becomes (pixel - mean) / std, quantized if need be; give one number, or one a channel",
    )
    group.add_argument(
        "--std",
        type=numbers,
        metavar="R,G,B",
        help="with neither, pixels span -1 to 1 for a float input, and the whole type for an 8-bit one",
    )
    group.add_argument("--bgr", action="store_true", help="put an image's blue channel first")
    group.add_argument(
        "--trim-or-pad", action="store_true", help="cut a recording to the input's length, or add silence"
    )
    group.add_argument(
        "--full-scale",
        type=positive,
        metavar="N",
        help="the value of the loudest possible sample (default: 1, or an unquantized integer type's limit)",
    )


def read_inputs(subject: Subject, arguments: argparse.Namespace) -> tuple[Subject, list[Array]]:
    """The values, and the subject resized to them."""
    if not arguments.input:
        return subject, subject.random_inputs()
    sources = by_position(subject, [item for text in arguments.input for item in _open(text)], "--input")
    arrays = []
    for position, (tensor, shape) in enumerate(zip(subject.inputs, subject.input_shapes, strict=True)):
        name = subject.name(subject.graph.inputs[position])
        if position not in sources:
            raise InvalidArgumentError(f"--input gives no values for input {name!r}")
        free = None if position in subject.resized else tensor.signature
        try:
            arrays.append(_read(sources[position], replace(tensor, signature=free), shape, arguments))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {name!r}: {error}") from error
    return replace(subject, resized={place: array.shape for place, array in enumerate(arrays)}), arrays


def _open(text: str) -> Iterator[tuple[str, Path | Array]]:
    """Each input that an argument gives: any name, and its array or a file to be read to size."""
    is_named = "=" in text and not Path(text).exists()
    name, file = text.split("=", 1) if is_named else ("", text)
    path = Path(file)
    if path.suffix.lower() not in (".npy", ".npz"):
        yield name, path
        return
    try:
        with path.open("rb") as stream:
            loaded = np.load(stream)
            arrays = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidArgumentError(f"{path} is not a sound NumPy file of numbers or strings") from error
    if name and len(arrays) != 1:
        raise InvalidArgumentError(f"{path} has {len(arrays)} arrays, so it cannot be input {name!r}")
    for key, array in arrays.items():
        own_name = "" if re.fullmatch(r"arr_\d+", key) else key  # NumPy numbers arrays that have no name
        yield name or own_name, np.asarray(array)


def _read(source: Path | Array, tensor: Tensor, shape: Shape, arguments: argparse.Namespace) -> Array:
    info = replace(tensor.info, shape=shape)
    if not isinstance(source, Path):
        return _from_numbers(_shaped(source, shape, tensor.signature), info, arguments)
    if source.suffix.lower() in audio_input.SUFFIXES:
        samples = audio_input.read_samples(source, shape, tensor.signature, arguments.trim_or_pad)
        return _from_audio(samples, info, arguments.full_scale)
    content = source.read_bytes()  # once, since it may be a pipe
    if image_input.has_pillow() and (image := image_input.decode_image(content, source)):
        return _from_image(image, info, arguments)
    text = decode_text(content)
    if "\0" in text:
        hint = "" if image_input.has_pillow() else "; images need Pillow: install litekiln[images]"
        raise InvalidArgumentError(f"cannot read {source} as text, an image, audio or a NumPy file{hint}")
    return _from_numbers(parse_numbers(text, source, info.size).reshape(shape), info, arguments)


def _from_numbers(values: Array, info: TensorInfo, arguments: argparse.Namespace) -> Array:
    if info.dtype in NOT_NUMBERS:
        return values  # TfLite checks their type
    if values.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"it takes numbers, not {values.dtype}")
    if arguments.quantize_input and is_quantized(info):
        return quantized(values, info)
    return cast(values, info)


def _shaped(values: Array, shape: Shape, signature: Shape | None) -> Array:
    """An array may size a free axis, be flat, or lack axes of extent 1. It is never reordered."""
    sizes = signature or shape
    pairs = zip(sizes, values.shape, strict=False)
    if values.ndim == len(sizes) and all(size in (-1, got) for size, got in pairs):
        return values
    squeezed = tuple(size for size in shape if size != 1)
    flat = (math.prod(shape),)
    if values.squeeze().shape in (squeezed, flat):
        return values.reshape(shape)
    raise InvalidArgumentError(
        f"its shape is {list(sizes)}, not {list(values.shape)}; --input-shape resizes it"
    )


def _from_image(image: Image, info: TensorInfo, arguments: argparse.Namespace) -> Array:
    is_scale_given = bool(arguments.mean or arguments.std)
    pixels = image_input.pixels_of(image, info.shape, arguments.resize, arguments.bgr, is_scale_given)
    if info.dtype.is_integer and not is_quantized(info):
        pixels = np.rint(pixels)  # a deep image has fractions
    if is_scale_given:
        values = _normalized(pixels, arguments.mean or [0.0], arguments.std or [1.0])
    elif info.dtype in (DType.INT8, DType.UINT8):
        return cast(np.rint(pixels) + info.dtype.limits[0], info)
    elif info.dtype.is_float or is_quantized(info):
        values = _normalized(pixels, [_MIDDLE], [_MIDDLE])
    else:
        values = pixels
    return quantized(values, info) if is_quantized(info) else cast(values, info)


def _normalized(pixels: Array, mean: list[float], deviation: list[float]) -> Array:
    axis = image_input.channel_axis(pixels.shape)
    channels = pixels.shape[axis]
    if not {len(mean), len(deviation)} <= {1, channels} or 0 in deviation:
        raise InvalidArgumentError(f"--mean and --std take 1 or {channels} numbers, and --std no zero")
    channels_last = np.moveaxis(pixels, axis, -1)
    return np.moveaxis((channels_last - mean) / deviation, -1, axis)


def _from_audio(samples: Array, info: TensorInfo, full_scale: float | None) -> Array:
    """`samples` run from -1 to 1."""
    if info.dtype.is_float:
        return cast(samples * (full_scale or 1), info)
    if not info.dtype.is_integer:
        raise InvalidArgumentError(f"an input of type {info.dtype} cannot take audio")
    if is_quantized(info):
        assert info.quantization is not None
        step = float(info.quantization.scales.max())
        if full_scale is None and step > _COARSEST_AUDIO_STEP:
            raise InvalidArgumentError(
                f"its steps of {step:g} are too coarse for samples from -1 to 1; it takes features, "
                "or samples in a unit that --full-scale must give, such as 32768"
            )
        return quantized(samples * (full_scale or 1), info)
    if full_scale is None and info.dtype.size > 2:
        raise InvalidArgumentError(
            f"samples of type {info.dtype} have no usual unit; give it with --full-scale, such as 32768"
        )
    low, high = info.dtype.limits
    silence = (low + high + 1) // 2  # zero, or the middle of an unsigned type
    levels = np.rint(samples * (full_scale or silence - low)) + silence
    return cast(np.clip(levels, low, high), info)
