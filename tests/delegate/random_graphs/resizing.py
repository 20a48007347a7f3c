"""Gives a sample other input shapes to run at, with the oracle's values for each."""

import contextlib
import math
from dataclasses import replace

from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.lowering.graph_lowering import Lowering
from tests.delegate.random_graphs.arithmetic import LONGEST_SOFTMAX
from tests.delegate.random_graphs.grower import Grower, MisfitError, insist
from tests.delegate.random_graphs.movement import LONGEST_RESIZED, diagonal_shape
from tests.delegate.random_graphs.sample import STEPS, UNCLAIMED, Values

# 1, and either side of the edges of tiles, vectors and blocks.
SIZES = (1, 1, *range(2, 19), 23, 24, 25, 27, 28, 29, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129, 257)
DRAWS = 6  # of sizes, before an operator that takes none of them is dropped


class RigidOperatorError(Exception):
    """The operator at this position cannot run at the new shapes."""


def with_resizes(sample, random, count, largest=20_000):
    """The sample with up to `count` resizes, less the operators that were in the way."""
    if not sample.inputs:
        return sample
    shape = sample.graph.tensors[min(sample.inputs)].info.shape
    axes = [axis for axis in range(len(shape)) if random.random() < (0.75 if axis < len(shape) - 1 else 0.1)]
    moving = {axis - len(shape): shape[axis] for axis in axes or range(len(shape))[:1]}
    all_sizes = []
    for _ in range(count):
        sample, sizes = _find_sizes(sample, random, moving, largest)
        all_sizes += [sizes] if sizes else []
    resizes = []
    for sizes in all_sizes:
        with contextlib.suppress(MisfitError, RigidOperatorError):
            resizes.append(_evaluate(sample, _shapes_at(sample, sizes, largest), random))
    sample = replace(sample, resizes=tuple(resizes))
    return _marked_as_free(sample) if random.random() < 0.5 else sample


def _find_sizes(sample, random, moving, largest):
    """The sample, perhaps with fewer operators, and the new size for each (axis from the end, old size)."""
    while True:
        rigid = []
        for draw in range(DRAWS):
            most = 300 if draw == 0 else 8
            sizes = {
                (axis, old): random.choice([size for size in SIZES if size <= 2 * old + most])
                for axis, old in moving.items()
            }
            try:
                _shapes_at(sample, sizes, largest)
                return sample, sizes
            except RigidOperatorError as error:
                rigid += error.args
            except MisfitError:
                pass
        if not rigid or len(sample.graph.operators) == 1:
            return sample, None
        operators = sample.graph.operators
        sample = sample.with_operators(operators[: max(rigid)] + operators[max(rigid) + 1 :])


def _shapes_at(sample, sizes, largest):
    """The shape of every tensor, once the inputs have the new sizes."""
    graph, shapes = sample.graph, {}
    for index in sample.inputs:
        shape = graph.tensors[index].info.shape
        shapes[index] = tuple(sizes.get((axis - len(shape), old), old) for axis, old in enumerate(shape))
        insist(math.prod(shapes[index]) <= 3 * largest)
    lowering = Lowering(graph, shapes)
    shapes = lowering.shapes
    for position, operator in enumerate(graph.operators):
        if operator.code == UNCLAIMED:
            source, diagonal = operator.inputs
            shapes[operator.outputs[0]], shapes[diagonal] = shapes[source], diagonal_shape(shapes[source])
            continue
        try:
            lowering.add(position)
        except (LayerValidationError, UnsupportedError):
            raise RigidOperatorError(position) from None
        insist(all(0 < lowering.buffer(index).size <= 3 * largest for index in operator.outputs))
        insist(_suits_the_oracle(operator, [shapes.get(index) for index in operator.inputs]))
    return shapes


def _suits_the_oracle(operator, shapes):
    """Whether it keeps to the limits at which the recipes stop."""
    if operator.code == "SOFTMAX":
        return not shapes[0] or shapes[0][-1] < LONGEST_SOFTMAX
    if operator.code.startswith("RESIZE"):
        return not shapes[0] or max(shapes[0][1:3]) < LONGEST_RESIZED
    return not operator.options.get("pot_scale_int16") or None in shapes or shapes[0] == shapes[1]


def _evaluate(sample, shapes, random):
    """The values of every tensor at these shapes. An input draws its elements from those that it had."""
    grower = Grower(random, largest=0)
    tensors = [
        replace(tensor, info=replace(tensor.info, shape=shapes.get(index, tensor.info.shape)))
        for index, tensor in enumerate(sample.graph.tensors)
    ]
    grower.builder.graph.tensors[:] = tensors
    for index in sample.inputs:
        old = sample.values[index]
        picks = grower.generator.integers(old.exact.size, size=(STEPS, *shapes[index]))
        shaken = None if old.shaken is None else old.shaken.ravel()[picks]
        grower.values[index] = Values(old.exact.ravel()[picks], shaken)
    for operator in sample.graph.operators:
        results = grower.evaluate(grower.sample.with_operators([operator]), may_be_constant=True)
        grower.values.update(zip(operator.outputs, results, strict=True))
    return grower.values


def _marked_as_free(sample):
    """The sample with a file that marks each axis that changes as free."""
    tensors = list(sample.graph.tensors)
    for index in sample.resizes[0] if sample.resizes else ():
        shapes = [values[index].exact.shape[1:] for values in (sample.values, *sample.resizes)]
        if len(set(map(len, shapes))) == 1:
            signature = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))
            tensors[index] = replace(tensors[index], signature=signature or None)
    return replace(sample, graph=replace(sample.graph, tensors=tensors))
