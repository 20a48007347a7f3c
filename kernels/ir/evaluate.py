"""What the primitives mean, in NumPy. This folds constants, and is the CpuRef back end."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from litekiln.graph.errors import ExecutionError
from litekiln.graph.tensor import Array, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.control import If, While
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.operations import Op, compute
from litekiln.kernels.ir.primitives import (
    Contract,
    Fold,
    Map,
    Primitive,
    Producer,
    Reduce,
    Scan,
    Scatter,
    View,
)
from litekiln.kernels.ir.requantize import expand
from litekiln.kernels.ir.traversal import walk

Memory = Mapping[Buffer, Array]
POINTS_AT_ONCE = 1 << 22  # bounds the temporaries of a reduction


def evaluate(root: Expr, known: Mapping[Expr, Array], memory: Memory, grid: Sequence[Array] = ()) -> Array:
    """`root`, given arrays for some of its nodes and for each axis. They broadcast together."""
    values = dict(known)
    order = walk(root, known=known)
    readers = Counter(arg for part in order for arg in part.args)
    for part in order:
        if part.op is Op.AXIS:
            values[part] = grid[part.detail]
            continue
        values[part] = _evaluate_node(part, [values[arg] for arg in part.args], memory, grid)
        for arg in part.args:
            readers[arg] -= 1
            if not readers[arg]:
                del values[arg]
    return values[root]


def _evaluate_node(part: Expr, args: list[Array], memory: Memory, grid: Sequence[Array]) -> Array:
    if part.op is Op.CONSTANT:
        return np.array(part.detail, part.dtype.numpy)
    if part.op is Op.LOAD:
        return _gather(read(part.detail, memory), args).astype(part.dtype.numpy, copy=False)
    if part.op is Op.REQUANTIZE:
        return evaluate(expand(part), dict(zip(part.args, args, strict=True)), memory, grid)
    if part.op is Op.CHECK:
        if not args[0].all():
            raise ExecutionError(part.detail)
        return args[1]
    return compute(part.op, part.dtype, *args)


def _gather(array: Array, indices: list[Array]) -> Array:
    pairs = zip(indices, array.shape, strict=True)
    return np.asarray(array[tuple(index.clip(0, extent - 1) for index, extent in pairs)])


def read(buffer: Buffer, memory: Memory) -> Array:
    return buffer.value if buffer.is_constant else memory[buffer]


def _grid(shape: Shape) -> list[Array]:
    return list(np.indices(shape, np.int32, sparse=True))


def _evaluate_over(root: Expr, shape: Shape, memory: Memory, total: Array | None = None) -> Array:
    known = {} if total is None else {part: total for part in walk(root) if part.op is Op.TOTAL}
    return np.broadcast_to(evaluate(root, known, memory, _grid(shape)), shape)


_FOLDS: dict[Fold, np.ufunc] = {
    Fold.SUM: np.add,
    Fold.PRODUCT: np.multiply,
    Fold.MAXIMUM: np.fmax,
    Fold.MINIMUM: np.fmin,
}


def _fold(reduce: Reduce, memory: Memory) -> Array:
    shape = reduce.output.shape
    dtype = reduce.value.dtype
    function = _FOLDS[reduce.fold]
    working = np.dtype(np.float64) if dtype.is_float and not reduce.is_ordered else dtype.numpy
    result = np.full(shape, reduce.fold.identity(dtype).detail, working)
    count = math.prod(reduce.extents)
    chunk = max(POINTS_AT_ONCE // reduce.output.size, 1)
    outer = [index[..., None] for index in _grid(shape)]
    for start in range(0, count, chunk):
        points = np.arange(start, min(start + chunk, count))
        inner = [index.astype(np.int32) for index in np.unravel_index(points, reduce.extents or (1,))]
        inner = [index.reshape((1,) * len(shape) + (-1,)) for index in inner]
        values = evaluate(reduce.value, {}, memory, outer + inner)
        values = np.concatenate([result[..., None], np.broadcast_to(values, (*shape, len(points)))], -1)
        if reduce.is_ordered:
            result = function.accumulate(values, -1, working)[..., -1]
        else:
            result = function.reduce(values, -1, working)
    return np.asarray(result).astype(dtype.numpy)


def _convolve(contract: Contract, memory: Memory) -> Array:
    """A Contract's totals, by a matrix product for each tap in float64, which holds integers exactly."""
    batch, height, width, outputs = contract.output.shape
    groups = contract.groups
    window = contract.window
    source = read(contract.input, memory).astype(np.float64) - contract.input_zero
    weights = read(contract.weights, memory).astype(np.float64) - contract.weight_zero
    source = np.pad(source, [(0, 0), (0, 1), (0, 1), (0, 0)])  # what every position outside reads
    depth = weights.shape[4]
    result = np.zeros((batch, groups, height * width, outputs // groups))
    for tap in itertools.product(*map(range, contract.taps)):
        patch = source
        for dimension, extent in enumerate((height, width)):
            offset = tap[dimension] * window.dilation[dimension] - window.before[dimension]
            where = np.arange(extent) * window.stride[dimension] + offset
            patch = patch.take(where.clip(-1, source.shape[1 + dimension] - 1), 1 + dimension)
        left = patch.reshape(batch, height * width, groups, depth).transpose(0, 2, 1, 3)
        right = weights[:, :, tap[0], tap[1]].reshape(len(weights), groups, outputs // groups, depth)
        result += left * right.swapaxes(2, 3) if depth == 1 else left @ right.swapaxes(2, 3)
    totals = result.transpose(0, 2, 1, 3).reshape(contract.output.shape)
    if not contract.accumulator.is_float:
        totals = totals.astype(np.int64)  # from which a total that overflows int32 wraps around
    return totals.astype(contract.accumulator.numpy)


def _scatter(scatter: Scatter, memory: Memory) -> Array:
    assert scatter.initial is not None
    result = _evaluate_over(scatter.initial, scatter.output.shape, memory).flatten()
    if math.prod(scatter.extents):
        positions = _evaluate_over(scatter.position, scatter.extents, memory).ravel()
        values = _evaluate_over(scatter.value, scatter.extents, memory).ravel()
        inside = (positions >= 0) & (positions < len(result))
        if scatter.accumulates:
            np.add.at(result, positions[inside], values[inside])
        else:
            result[positions[inside]] = values[inside]
    return result


def _compute(primitive: Producer, memory: Memory) -> Array:
    shape = primitive.output.shape
    if isinstance(primitive, View):
        return read(primitive.source, memory)
    if isinstance(primitive, Map) and (order := primitive.transposition()) is not None:
        return read(primitive.value.detail, memory).squeeze().transpose(order)
    if isinstance(primitive, Map):
        return _evaluate_over(primitive.value, shape, memory)
    if isinstance(primitive, Reduce):
        return _evaluate_over(primitive.epilogue, shape, memory, _fold(primitive, memory))
    if isinstance(primitive, Contract):
        return _evaluate_over(primitive.epilogue, shape, memory, _convolve(primitive, memory))
    assert isinstance(primitive, Scatter)
    return _scatter(primitive, memory)


def evaluate_producer(primitive: Producer, memory: Memory) -> Array:
    output = primitive.output
    if output.size == 0:
        return np.zeros(output.shape, output.dtype.numpy)
    with np.errstate(all="ignore"):
        values = _compute(primitive, memory)
        return values.astype(output.dtype.numpy, order="C", copy=False).reshape(output.shape)


def _scan(scan: Scan, memory: dict[Buffer, Array]) -> None:
    for carry in scan.carries:
        memory[carry.state] = memory[carry.current] = read(carry.initial, memory)
        memory[carry.history] = np.zeros(carry.history.shape, carry.history.dtype.numpy)
    for step in range(scan.steps):
        memory[scan.counter] = np.array(step, np.int32)
        run_primitives(scan.body, memory)
        updates = [read(carry.update, memory) for carry in scan.carries]
        for carry, update in zip(scan.carries, updates, strict=True):
            memory[carry.state] = memory[carry.current] = memory[carry.history][step] = update


def _while(loop: While, memory: dict[Buffer, Array]) -> None:
    values = [read(carry.initial, memory) for carry in loop.carries]
    goes_on = read(loop.enters, memory).item()
    while goes_on:
        memory.update(zip((carry.current for carry in loop.carries), values, strict=True))
        run_primitives(loop.body, memory)
        values = [read(carry.update, memory) for carry in loop.carries]
        goes_on = read(loop.repeats, memory).item()
    memory.update(zip(loop.writes, values, strict=True))


def _if(choice: If, memory: dict[Buffer, Array]) -> None:
    block = choice.then if read(choice.condition, memory).item() else choice.otherwise
    run_primitives(block.primitives, memory)
    memory.update(zip(choice.outputs, [read(result, memory) for result in block.results], strict=True))


def run_primitives(primitives: Iterable[Primitive], memory: dict[Buffer, Array]) -> None:
    """Add each primitive's results to `memory`."""
    for primitive in primitives:
        if isinstance(primitive, Scan):
            _scan(primitive, memory)
        elif isinstance(primitive, While):
            _while(primitive, memory)
        elif isinstance(primitive, If):
            _if(primitive, memory)
        else:
            assert isinstance(primitive, Producer)
            memory[primitive.output] = evaluate_producer(primitive, memory)
