"""Layers for sketches, and random chains of them."""

import random

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.expression import clamp, load, select
from litekiln.kernels.ir.indexing import load_padded
from litekiln.kernels.ir.primitives import Fold
from tests.kernels.support import Sketch

FLOAT32, INT8 = DType.FLOAT32, DType.INT8


def max_pool(sketch, source, size, stride):
    batch, height, width, channels = source.shape
    shape = (batch, (height - 1) // stride + 1, (width - 1) // stride + 1, channels)

    def element(at, tap):
        y, x = (at[axis] * stride + tap[axis - 1] - size // 2 for axis in (1, 2))
        return load_padded(source, (at[0], y, x, at[3]), -100)

    return sketch.reduce(shape, source.dtype, Fold.MAXIMUM, (size, size), element)


def padded(sketch, source, rows):
    batch, height, width, channels = source.shape
    shape = (batch, height + 2 * rows, width, channels)
    return sketch.map(shape, source.dtype, lambda at: load_padded(source, (at[0], at[1] - rows, *at[2:]), 3))


def concatenated(sketch, parts, axis):
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)

    def element(at):
        start, value = shape[axis], None
        for part in reversed(parts):
            stop, start = start, start - part.shape[axis]
            own = load(part, (*at[:axis], at[axis] - start, *at[axis + 1 :]))
            value = own if value is None else select(at[axis] < stop, own, value)
        return value

    return sketch.map(tuple(shape), parts[0].dtype, element)


def sliced(sketch, source, axis, start, stop):
    shape = (*source.shape[:axis], stop - start, *source.shape[axis + 1 :])
    return sketch.map(
        shape, source.dtype, lambda at: load(source, (*at[:axis], at[axis] + start, *at[axis + 1 :]))
    )


def random_layer(sketch, source, choose):
    channels = choose.choice([None, None, 2, 7, 16, 24, 32])
    size, kind = choose.choice([1, 3, 3, 3, 5]), choose.random()
    if kind < 0.55:
        border = choose.choice([None, None, size // 2, size])
        result = sketch.convolution(source, channels, size, border, stride=choose.choice([1, 1, 1, 2]))
    elif kind < 0.7:
        result = sketch.each(
            lambda a, b: (a + b) / 2, source, sketch.convolution(source, None, size, size // 2)
        )
    elif kind < 0.8:
        result = max_pool(sketch, source, size, choose.choice([1, 2]))
    elif kind < 0.87:
        result = padded(sketch, source, size)
    else:
        wide = sketch.convolution(source, 32, size, size // 2)
        half = sliced(sketch, wide, 3, 16, 32)
        result = concatenated(sketch, [wide, sketch.convolution(half, 16, 3, 1), source], 3)
    # Floats stay small and alike, so that one tolerance suits every output.
    return sketch.each(lambda value: clamp(value / 16, -4, 4), result) if result.dtype.is_float else result


def random_chain(seed, pixels=None):
    """`pixels` is its (batch, height, width). The layers are the same for any."""
    choose, sketch = random.Random(seed), Sketch()
    drawn = choose.choice([1, 1, 2, 5]), choose.randint(6, 45), choose.randint(3, 22)
    image = sketch.input((*(pixels or drawn), choose.choice([1, 3, 16, 20])), choose.choice([FLOAT32, INT8]))
    for _ in range(choose.randint(2, 5)):
        image = random_layer(sketch, image, choose)
    return sketch.finish([image])
