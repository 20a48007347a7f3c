"""Recipes of operators that move data."""

from dataclasses import replace

import numpy as np

from litekiln.graph.model import Tensor
from litekiln.graph.shapes import with_size
from litekiln.graph.tensor import DType, TensorInfo
from tests.delegate.random_graphs.grower import REAL, insist, integers
from tests.delegate.random_graphs.layers import depthwise
from tests.delegate.random_graphs.sample import STEPS, UNCLAIMED, Values

MOVED = (*REAL, DType.INT32, DType.INT64, DType.BOOL)
LONGEST_RESIZED = 400  # on a longer axis TfLite's int8 kernel may read outside the image


def _source_and_axis(grower):
    source = grower.pick(MOVED, range(1, 7))
    shape = grower.shape(source)
    return source, shape, len(shape) - 1 if grower.chance(0.3) else grower.random.randrange(len(shape))


def _amounts(grower, count, most=3):
    return integers(
        [[grower.random.randint(0, most) * grower.chance(0.4) for _ in "ab"] for _ in range(count)]
    )


def _indices(grower, shape, extent):
    """A constant or an input whose values are below `extent`."""
    values = grower.generator.integers(0, extent, (STEPS, *shape), np.int32)
    if grower.chance(0.5):
        return np.array(values[0])
    index = grower.builder.tensor(Tensor("", TensorInfo(shape, DType.INT32)))
    grower.values[index] = Values(values)
    return index


def reshape(grower):
    source = grower.pick(MOVED)
    sizes, rest = [], grower.info(source).size
    for _ in range(grower.random.choice([0, 1, 1, 2, 2, 3, 3, 3, 3, 4])):
        sizes.append(grower.random.choice([size for size in range(1, 97) if not rest % size]))
        rest //= sizes[-1]
    grower.add("RESHAPE", [source, integers([-1, *sizes] if grower.chance(0.5) else [*sizes, -1])])


def regroup(grower):
    """Merge two axes, add one or drop those of extent 1, as real models do."""
    source, shape, axis = _source_and_axis(grower)
    merged = integers([*shape[:axis], -1, *shape[axis + 2 :]])
    code, operands = grower.random.choice(
        [("RESHAPE", [merged]), ("EXPAND_DIMS", [integers(axis)]), ("SQUEEZE", [])]
    )
    grower.add(code, [source, *operands])


def reshape_by_arithmetic(grower):
    source = grower.pick(MOVED, range(1, 7), grower.is_exact)
    shape = grower.shape(source)
    first = grower.add("GATHER", [grower.add("SHAPE", [source]), integers(0)])
    sizes = grower.add("PACK", [first, integers(-1)])
    grower.add("RESHAPE", [source, integers([shape[0], -1])])  # run alone, it needs a constant
    operators = grower.builder.graph.operators
    operators[-1] = replace(operators[-1], inputs=(source, sizes))


def transpose(grower):
    source = grower.pick(MOVED, range(2, 7))
    rank = len(grower.shape(source))
    grower.add("TRANSPOSE", [source, integers(grower.random.sample(range(rank), rank))])


def reverse(grower):
    source, _, axis = _source_and_axis(grower)
    grower.add("REVERSE_V2", [source, integers([axis])])


def pad(grower):
    source, shape, _ = _source_and_axis(grower)
    code, amounts = grower.random.choice(["PAD", "PAD", "PADV2", "MIRROR_PAD"]), _amounts(grower, len(shape))
    if code == "MIRROR_PAD":
        amounts = np.minimum(amounts, integers(shape)[:, None] - 1)
        grower.add(code, [source, amounts], mode=grower.random.choice(["REFLECT", "SYMMETRIC"]))
    else:
        grower.add(code, [source, amounts, *([grower.like(source, (), True)] if code == "PADV2" else [])])


def concatenation(grower):
    source, shape, axis = _source_and_axis(grower)
    rescales = grower.info(source).dtype is DType.UINT8
    sizes = [grower.random.choice([shape[axis]] * 3 + [1, 3, 16]) for _ in range(grower.random.randint(1, 3))]
    parts = [source, *(grower.like(source, with_size(shape, axis, size), not rescales) for size in sizes)]
    grower.random.shuffle(parts)
    grower.add("CONCATENATION", parts, axis=axis)


def pack(grower):
    source, _, axis = _source_and_axis(grower)
    grower.add("PACK", [source, grower.like(source, same_scale=True)], axis=axis + grower.chance(0.5))


def split(grower):
    source, shape, axis = _source_and_axis(grower)
    insist(shape[axis] > 1)
    if shape[axis] <= 4 and grower.chance(0.5):
        grower.add("UNPACK", [source], axis=axis)
    elif shape[axis] % 2:
        grower.add(
            "SPLIT_V", [source, integers([grower.random.randrange(1, shape[axis]), -1]), integers(axis)]
        )
    else:
        grower.add("SPLIT", [integers(axis), source], num_splits=2)


def crop(grower):
    source, shape, axis = _source_and_axis(grower)
    starts = [grower.random.randrange(size) // 2 * grower.chance(0.5) for size in shape]
    ends = [size - grower.random.randrange(size) // 2 * grower.chance(0.5) for size in shape]
    if grower.chance(0.4):
        grower.add("SLICE", [source, integers(starts), integers(ends) - integers(starts)])
        return
    strides = [grower.random.choice([1, 1, 1, 1, 2, -1, 3]) for _ in shape]
    backward = sum(1 << position for position, stride in enumerate(strides) if stride < 0)
    masks = {"begin_mask": backward, "end_mask": backward, "shrink_axis_mask": grower.chance(0.2) << axis}
    grower.add("STRIDED_SLICE", [source, *map(integers, (starts, ends, strides))], **masks)


def repeat(grower):
    source, shape, axis = _source_and_axis(grower)
    copies = integers(with_size((1,) * len(shape), axis, grower.random.randint(2, 4)))
    if shape[axis] == 1:
        grower.add("BROADCAST_TO", [source, copies * integers(shape)])
    else:
        grower.add("TILE", [source, copies])


def resize(grower):
    source = grower.pick(ranks=[4])
    factor = grower.random.choice([2, 2, 2, 3, 4, 0.5, grower.random.uniform(0.3, 3)])
    sizes = integers([max(int(size * factor), 1) for size in grower.shape(source)[1:3]])
    insist(sizes.max() < LONGEST_RESIZED)
    options = grower.random.choice([{}, {"align_corners": True}, {"half_pixel_centers": True}])
    grower.add(
        grower.random.choice(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]), [source, sizes], **options
    )


def depth_blocks(grower):
    source, block = grower.pick(MOVED, [4]), grower.random.choice([2, 2, 3])
    fits_in_depth = not grower.shape(source)[3] % block**2 and grower.chance(0.7)
    grower.add("DEPTH_TO_SPACE" if fits_in_depth else "SPACE_TO_DEPTH", [source], block_size=block)


def batch_blocks(grower):
    """A dilated convolution as old converters wrote it."""
    source, block, margins = grower.pick(ranks=[4]), grower.random.choice([2, 2, 3]), _amounts(grower, 2)
    margins[:, 1] = -(integers(grower.shape(source)[1:3]) + margins[:, 0]) % block
    phases = grower.add("SPACE_TO_BATCH_ND", [source, integers([block, block]), margins])
    grower.add("BATCH_TO_SPACE_ND", [depthwise(grower, phases), integers([block, block]), margins])


def gather(grower):
    source, shape, axis = _source_and_axis(grower)
    count, code = (
        grower.random.randint(1, 9),
        grower.random.choice(["GATHER", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"]),
    )
    if code == "GATHER":
        grower.add(
            code,
            [source, _indices(grower, grower.random.choice([(), (count,), (2, count)]), shape[axis])],
            axis=axis,
        )
    elif code == "GATHER_ND":
        grower.add(code, [source, _indices(grower, (count, axis + 1), min(shape[: axis + 1]))])
    else:
        grower.add(code, [_indices(grower, (count,), shape[0]), source])


def scatter(grower):
    source, shape, axis = _source_and_axis(grower)
    if grower.chance(0.5):
        rows = grower.random.randint(1, 2 * shape[0])
        grower.add(
            "SCATTER_ND", [_indices(grower, (shape[0], 1), rows), source, integers([rows, *shape[1:]])]
        )
    else:
        update = grower.like(source, with_size(shape, axis, grower.random.randint(1, shape[axis])), True)
        grower.add("DYNAMIC_UPDATE_SLICE", [source, update, _indices(grower, (len(shape),), shape[axis] + 1)])


def generate(grower):
    source, code = grower.pick(MOVED), grower.random.choice(["FILL", "ZEROS_LIKE", "ONE_HOT"])
    operands = {
        "FILL": [integers(grower.shape(source)), grower.like(source, (), True)],
        "ZEROS_LIKE": [source],
        "ONE_HOT": [
            _indices(grower, grower.shape(source)[:2], 6),
            integers(5),
            np.array(2, np.float32),
            np.array(-1, np.float32),
        ],
    }
    grower.add(code, operands[code])


def diagonal_shape(shape):
    return (*shape[:-2], min(shape[-2:]))


def unclaimed(grower):
    source = grower.pick(ranks=range(2, 7))
    info = grower.info(source)
    diagonal = grower.input(
        diagonal_shape(info.shape), info.dtype, grower.magnitude(source), info.quantization
    )
    grower.add(UNCLAIMED, [source, diagonal], shapes=[info.shape])


RECIPES = {
    **dict.fromkeys([transpose, pad, concatenation, crop], 3),
    **dict.fromkeys([resize, depth_blocks], 6),
    **dict.fromkeys([reshape, regroup, split, gather, batch_blocks, unclaimed], 2),
    **dict.fromkeys([reshape_by_arithmetic, reverse, pack, repeat, scatter, generate], 1),
}
