"""Fusing maps into the primitives that read them, and into those that feed them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from litekiln.graph.extents import same, same_shape, typical
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import USES_AXES, USES_SIZE, Expr, axes
from litekiln.kernels.ir.indexing import flatten, is_same_position, reshape_indices
from litekiln.kernels.ir.operations import COMPARISONS, Op
from litekiln.kernels.ir.primitives import Contract, Map, Primitive, Reduce, Scatter, View
from litekiln.kernels.ir.traversal import at_indices, loads, substitute, walk
from litekiln.kernels.passes.cleanup import count_divisions, has_check, redirect_loads
from litekiln.kernels.passes.regions import reads_of

# These bound compile time, and keep fusion linear in the size of the graph.
LARGEST_EXPRESSION = 300
LARGEST_EPILOGUE = 120


def _size(primitive: Primitive) -> int:
    return len(walk(*primitive.expressions))


def is_in_step(read: Expr, reader: Map) -> bool:
    """Whether the reader takes each element at the position where it writes its own."""
    shape = reader.output.shape
    if not same(read.detail.size, reader.output.size):
        return False
    return is_same_position(flatten(read.args, read.detail.shape), flatten(axes(shape), shape))


def _is_plain_read(producer: Map) -> bool:
    """A slice or a broadcast, which costs nothing to do again in each reader."""
    value = producer.value
    if value.op is not Op.LOAD:
        return value.is_constant
    last = axes(producer.output.shape)[-1:]
    keeps_rows = all(not index.uses & last[0].uses for index in value.args[:-1]) if last else True
    return keeps_rows and len(loads(value)) == 1 and not count_divisions(value)


def _tests_indices(value: Expr) -> bool:
    """A pad or a concatenation, which is cheap only where its tests can split a loop."""
    return any(
        part.op in COMPARISONS
        and part.uses & USES_AXES
        and not part.uses & ~(USES_AXES | USES_SIZE)
        and not loads(part)
        for part in walk(value)
    )


def _visits(reader: Primitive, read: Expr) -> int:
    """How many times the reader evaluates this load."""
    if isinstance(reader, Reduce) and read in loads(reader.value):
        return reader.output.size * math.prod(reader.extents)
    if isinstance(reader, Scatter):
        return max(reader.output.size, math.prod(reader.extents), key=typical)
    return reader.writes[0].size


def _is_read_once(producer: Map, reader: Primitive, read: Expr) -> bool:
    return typical(_visits(reader, read)) <= typical(producer.output.size)


def _is_elementwise_fit(producer: Map, readers: list[Primitive]) -> bool:
    if _is_plain_read(producer):
        return True
    reads = reads_of(readers[0], producer.output)
    if len(readers) > 1 or len(reads) > 1 or not isinstance(readers[0], Map):
        return False
    is_light = len(loads(producer.value)) <= 4 and not count_divisions(producer.value)
    return is_light and is_in_step(reads[0], readers[0])


def _is_any_fit(producer: Map, readers: list[Primitive]) -> bool:
    if _is_plain_read(producer):
        return True
    reader, reads = readers[0], reads_of(readers[0], producer.output)
    if len(readers) > 1 or len(reads) > 1:
        return False
    (read,) = reads
    is_direct = all(index.op is Op.AXIS or index.is_constant for index in read.args)
    if isinstance(reader, Contract):
        is_light = _size(producer) + _size(reader) <= LARGEST_EPILOGUE
        return (
            is_light
            and is_direct
            and not count_divisions(producer.value)
            and _is_read_once(producer, reader, read)
        )
    if producer.transposition() and any(part.detail.rank == 0 for part in loads(*read.args)):
        return False  # a loop reads this at its counter, and each round then reads one run of memory
    if _tests_indices(producer.value) and not (isinstance(reader, Map) and is_direct):
        return False
    if len(loads(producer.value)) > 1 and not _follows_rows(read, reader):
        return False
    return _is_read_once(producer, reader, read) or _selects_part(reader)


def _follows_rows(read: Expr, reader: Primitive) -> bool:
    """Whether the reader runs along the last axis, so that the producer's loads stay contiguous."""
    if not isinstance(reader, Map) or not read.args or not reader.output.shape:
        return True
    last = axes(reader.output.shape)[-1]
    return not any(index.uses & last.uses for index in read.args[:-1])


def _selects_part(reader: Primitive) -> bool:
    """A pad or a concatenation evaluates each operand only over its own part."""
    return (
        isinstance(reader, Map)
        and reader.value.op is Op.SELECT
        and _tests_indices(reader.value.args[0])
        and not count_divisions(reader.value)
    )


def _inline(
    primitives: list[Primitive], kept: set[Buffer], fits: Callable[[Map, list[Primitive]], bool]
) -> list[Primitive]:
    """Go from the last primitive back, so that the branches of a diamond have joined by its fork."""
    result = list(primitives)
    readers: defaultdict[Buffer, set[int]] = defaultdict(set)
    for position in reversed(range(len(result))):
        producer = result[position]
        places = {position}
        if isinstance(producer, Map) and producer.output not in kept:
            users = sorted(readers[producer.output])
            steps = [result[user] for user in users]
            if steps and _can_inline(producer, steps) and fits(producer, steps):
                places = set(users)
                for user in users:
                    result[user] = _with_inlined(result[user], producer)
        for buffer in producer.reads:
            readers[buffer].update(place for place in places if buffer in result[place].reads)
    return result


def _can_inline(producer: Map, readers: list[Primitive]) -> bool:
    rounds_on_store = producer.output.dtype is DType.FLOAT16
    room = LARGEST_EXPRESSION - _size(producer)
    return not (rounds_on_store or has_check(producer)) and all(
        producer.output not in reader.whole_reads
        and _size(reader) <= room
        and reads_of(reader, producer.output)
        for reader in readers
    )


def _with_inlined(reader: Primitive, producer: Map) -> Primitive:
    fused = redirect_loads(reader, {producer.output}, lambda read: at_indices(producer.value, read.args))
    return replace(fused, origin=_joined(producer, reader))


def _joined(first: Primitive, second: Primitive) -> tuple[int, ...]:
    return tuple(sorted({*first.origin, *second.origin}))


def inline_elementwise(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return _inline(primitives, kept, _is_elementwise_fit)


def inline_maps(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return _inline(primitives, kept, _is_any_fit)


def fuse_epilogues(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    """A map that is the only reader of a Contract or a Reduce becomes part of its epilogue."""
    reader_count: defaultdict[Buffer, int] = defaultdict(int, dict.fromkeys(kept, 1))
    for primitive in primitives:
        for buffer in primitive.reads:
            reader_count[buffer] += 1
    candidates: dict[Buffer, Contract | Reduce] = {}
    result: list[Primitive] = []
    for primitive in primitives:
        steps = [primitive]
        if isinstance(primitive, Map) and not has_check(primitive):
            feeders = [candidates[buffer] for buffer in primitive.reads if buffer in candidates]
            steps = next(filter(None, (_as_epilogue(feeder, primitive) for feeder in feeders)), steps)
        for step in steps:
            if isinstance(step, Contract | Reduce) and reader_count[step.output] == 1 and not has_check(step):
                candidates[step.output] = step
        result += steps
    return result


def _as_epilogue(producer: Contract | Reduce, reader: Map) -> list[Primitive]:
    """What takes the reader's place, or nothing if the two cannot fuse."""
    reads, shape = reads_of(reader, producer.output), producer.output.shape
    if len(reads) > 1 or not is_in_step(reads[0], reader) or producer.output.dtype is DType.FLOAT16:
        return []
    indices = reshape_indices(axes(shape), shape, reader.output.shape)
    if (
        count_divisions(*indices[-1:])
        or count_divisions(reader.value)
        or _size(reader) + _size(producer) > LARGEST_EPILOGUE
    ):
        return []
    moved = {part: indices[part.detail] for part in walk(reader.value) if part.op is Op.AXIS}
    epilogue = substitute(reader.value, moved | {reads[0]: producer.epilogue})
    output = reader.output if same_shape(shape, reader.output.shape) else Buffer(shape, reader.output.dtype)
    fused = replace(producer, output=output, epilogue=epilogue, origin=_joined(producer, reader))
    return [fused] if output is reader.output else [fused, View(reader.output, output)]
