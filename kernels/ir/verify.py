"""Checks what every pass assumes of a list of primitives, and must leave true."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from litekiln.graph.extents import same
from litekiln.graph.tensor import Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.control import While, blocks_of
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.operations import Op, arithmetic_type
from litekiln.kernels.ir.primitives import Computation, Contract, Map, Primitive, Reduce, Scan, Scatter, View
from litekiln.kernels.ir.printing import Printer
from litekiln.kernels.ir.traversal import walk


def verify(computation: Computation, stage: str) -> None:
    """Raise an AssertionError that names `stage` and shows the first primitive that is malformed."""
    defined = set(computation.inputs)
    for primitive, problem in _problems(computation.primitives, defined):
        raise AssertionError(f"after {stage}, {problem}:\n{Printer().listing([primitive])}")
    for result in (*computation.outputs, *(value for _, value in computation.updates)):
        if not (result in defined or result.is_constant):
            raise AssertionError(f"after {stage}, nothing writes the result {result}")


def _problems(primitives: Iterable[Primitive], defined: set[Buffer]) -> Iterator[tuple[Primitive, str]]:
    """Adds what the primitives write to `defined`."""
    for primitive in primitives:
        for buffer in primitive.reads:
            if not (buffer in defined or buffer.is_constant):
                yield primitive, f"{buffer} is read before it is written"
        if isinstance(primitive, Scan):
            states = {primitive.counter, *(carry.current for carry in primitive.carries)}
            yield from _problems(primitive.body, defined | states)
        for block in blocks_of(primitive):
            carries = primitive.carries if isinstance(primitive, While) else ()
            yield from _problems(block.primitives, defined | {carry.current for carry in carries})
        yield from ((primitive, problem) for problem in _own_problems(primitive))
        for buffer in primitive.writes:
            if buffer in defined or buffer.is_constant:
                yield primitive, f"{buffer} is written twice"
            defined.add(buffer)


def _own_problems(primitive: Primitive) -> Iterator[str]:
    if isinstance(primitive, View):
        source, output = primitive.source, primitive.output
        if source.size != output.size or source.dtype is not output.dtype:
            yield "a view differs from its source in size or type"
    elif isinstance(primitive, Map):
        yield from _stored(primitive.value, primitive.output, primitive.output.shape)
    elif isinstance(primitive, Reduce):
        yield from _expression_problems(primitive.value, primitive.output.shape + primitive.extents)
        yield from _stored(primitive.epilogue, primitive.output, primitive.output.shape, has_total=True)
    elif isinstance(primitive, Contract):
        if primitive.input.rank != 4 or primitive.input.shape[0] != primitive.output.shape[0]:
            yield "the input is not a batch of images like the output"
        if not any(same(primitive.weights.shape[0], count) for count in (1, primitive.output.shape[0])):
            yield "the weights serve neither the whole batch nor one image each"
        yield from _stored(primitive.epilogue, primitive.output, primitive.output.shape, has_total=True)
    elif isinstance(primitive, Scatter):
        yield from _expression_problems(primitive.position, primitive.extents)
        yield from _stored(primitive.value, primitive.output, primitive.extents)


def _stored(value: Expr, output: Buffer, extents: Shape, has_total: bool = False) -> Iterator[str]:
    if value.dtype is not arithmetic_type(output.dtype):
        yield f"a {value.dtype} is stored in {output}"
    yield from _expression_problems(value, extents, has_total)


def _expression_problems(root: Expr, extents: Shape, has_total: bool = False) -> Iterator[str]:
    for part in walk(root):
        if part.op is Op.AXIS and not (
            part.detail < len(extents) and same(extents[part.detail], part.extent)
        ):
            yield f"axis {part} runs to {part.extent - 1}, among extents {list(extents)}"
        elif part.op is Op.TOTAL and not has_total:
            yield "a total is used outside an epilogue"
        elif part.op is Op.LOAD and len(part.args) != part.detail.rank:
            yield f"{part.detail} is read with {len(part.args)} indices"
