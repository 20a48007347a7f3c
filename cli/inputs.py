"""Turns the files that `--input` names into the values of a model's inputs."""

from __future__ import annotations

import argparse
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from litekiln.analysis.session import Subject
from litekiln.cli import image_input
from litekiln.cli.flags import add_delegate_options, add_json, add_threads, numbers
from litekiln.cli.models import add_model, by_position
from litekiln.cli.text_input import read_numbers
from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.model import Tensor
from litekiln.graph.tensor import Array, DType, Shape, TensorInfo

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
        help="a .npy file, an image or a text file of numbers for each input, or one .npz for all "
        "(default: seeded noise)",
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
    name, _, file = ("", "", text) if "=" not in text or Path(text).exists() else text.partition("=")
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
        yield name or ("" if re.fullmatch(r"arr_\d+", key) else key), np.asarray(array)


def _read(source: Path | Array, tensor: Tensor, shape: Shape, arguments: argparse.Namespace) -> Array:
    info = replace(tensor.info, shape=shape)
    if not isinstance(source, Path):
        values = _shaped(source, shape, tensor.signature)
    elif source.suffix.lower() in image_input.SUFFIXES:
        return _from_image(source, info, arguments)
    else:
        values = read_numbers(source, info.size).reshape(shape)
    if info.dtype in (DType.STRING, DType.OTHER, DType.RESOURCE):
        return values  # TfLite checks their type
    if values.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"it takes numbers, not {values.dtype}")
    return (
        _quantized(values, info) if arguments.quantize_input and _is_quantized(info) else _cast(values, info)
    )


def _shaped(values: Array, shape: Shape, signature: Shape | None) -> Array:
    """An array may size a free axis, be flat, or lack axes of extent 1. It is never reordered."""
    sizes = signature or shape
    if values.ndim == len(sizes) and all(
        size in (-1, got) for size, got in zip(sizes, values.shape, strict=True)
    ):
        return values
    if values.squeeze().shape in (tuple(size for size in shape if size != 1), (np.prod(shape),)):
        return values.reshape(shape)
    raise InvalidArgumentError(
        f"its shape is {list(sizes)}, not {list(values.shape)}; --input-shape resizes it"
    )


def _from_image(path: Path, info: TensorInfo, arguments: argparse.Namespace) -> Array:
    pixels = image_input.read_pixels(path, info.shape, arguments.resize, arguments.bgr).astype(np.float64)
    mean, deviation, axis = (
        arguments.mean or [0.0],
        arguments.std or [1.0],
        image_input.channel_axis(info.shape),
    )
    if not arguments.mean and not arguments.std:
        if info.dtype in (DType.INT8, DType.UINT8):
            return _cast(pixels + info.dtype.limits[0], info)
        if info.dtype.is_float or _is_quantized(info):
            mean = deviation = [_MIDDLE]
    if not {len(mean), len(deviation)} <= {1, info.shape[axis]} or 0 in deviation:
        raise InvalidArgumentError(
            f"--mean and --std take 1 or {info.shape[axis]} numbers, and --std no zero"
        )
    values = np.moveaxis((np.moveaxis(pixels, axis, -1) - mean) / deviation, -1, axis)
    return _quantized(values, info) if _is_quantized(info) else _cast(values, info)


def _is_quantized(info: TensorInfo) -> bool:
    return info.dtype.is_integer and info.quantization is not None and bool(info.quantization.scales.all())


def _parameters(info: TensorInfo, rank: int) -> tuple[Array, Array]:
    """The scales and zero points, shaped to broadcast."""
    assert info.quantization is not None
    shape = [-1 if axis == info.quantization.axis else 1 for axis in range(rank)]
    shape = shape if info.quantization.is_per_axis else []
    return info.quantization.scales.reshape(shape), info.quantization.zero_points.reshape(shape)


def _quantized(values: Array, info: TensorInfo) -> Array:
    """Rounds halves away from zero, and saturates, as TfLite's QUANTIZE does."""
    if np.isnan(values).any():
        raise InvalidArgumentError("NaN cannot be quantized")
    scales, zero_points = _parameters(info, values.ndim)
    steps = (values.astype(np.float32) / scales).astype(np.float64)
    rounded = np.trunc(steps + np.copysign(0.5, steps))
    return np.array(np.clip(rounded + zero_points, *info.dtype.limits), info.dtype.numpy, order="C")


def dequantized(values: Array, info: TensorInfo) -> Array:
    if not _is_quantized(info):
        return values
    scales, zero_points = _parameters(info, values.ndim)
    return np.array((values - zero_points) * scales, np.float32)


def _cast(values: Array, info: TensorInfo) -> Array:
    """Only a float input may round."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = np.array(values, info.dtype.numpy, order="C")
    lost = np.isinf(cast) & ~np.isinf(values) if info.dtype.is_float else cast != values
    if lost.any():
        hint = "; if the values are real ones, add --quantize-input" * _is_quantized(info)
        raise InvalidArgumentError(f"{info.dtype} cannot hold {values[lost][0]}{hint}")
    return cast
