"""Operators that run other subgraphs, and those of resource variables.

`partitioning/linking.py` has given each node its subgraphs, and has turned variables into plain values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import Graph
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.control import Block, Carried, If, While
from litekiln.kernels.ir.indexing import flatten, load_padded
from litekiln.lowering.limits import MAX_NODES, UNSTEADY_SHAPE
from litekiln.lowering.node import Node, Support, Validator, require


def _subgraphs(node: Node) -> Sequence[Graph]:
    require(node.operator.subgraphs, "its subgraphs are not known")
    return node.operator.subgraphs


def _block(node: Node, graph: Graph, arguments: Sequence[Buffer]) -> Block:
    build = Builder(node.build.origin)
    results = node.call(graph, arguments, build)
    return Block(tuple(build.primitives), tuple(results))


def _inlined(node: Node, block: Block) -> list[Buffer]:
    node.build.primitives += block.primitives
    return list(block.results)


def _require_condition(buffer: Buffer) -> None:
    require(buffer.dtype is DType.BOOL and buffer.size == 1, "the condition is not one bool")


def _have_same_shapes(first: Sequence[Buffer], second: Sequence[Buffer]) -> bool:
    require([one.dtype for one in first] == [other.dtype for other in second], "the results differ in type")
    return all(one.shape == other.shape for one, other in zip(first, second, strict=True))


def _like(buffer: Buffer) -> Buffer:
    return Buffer(buffer.shape, buffer.dtype)


def validate_if_operator(node: Node) -> list[Buffer]:
    condition, *arguments = (operand.buffer for operand in node.inputs)
    _require_condition(condition)
    if node.is_claimed and condition.is_constant:
        return _inlined(node, _block(node, _subgraphs(node)[0 if condition.value.item() else 1], arguments))
    then, otherwise = (_block(node, graph, arguments) for graph in _subgraphs(node))
    are_alike = _have_same_shapes(then.results, otherwise.results)
    if condition.is_constant:  # at other shapes it may choose the other branch, so that had to lower too
        return _inlined(node, then if condition.value.item() else otherwise)
    require(are_alike, f"{UNSTEADY_SHAPE} from branch to branch")
    pairs = enumerate(zip(then.results, otherwise.results, strict=True))
    chosen = {at: _like(first) for at, (first, second) in pairs if first is not second and first.size}
    blocks = (
        replace(block, results=tuple(block.results[at] for at in chosen)) for block in (then, otherwise)
    )
    node.build.primitives.append(
        If(condition, next(blocks), next(blocks), tuple(chosen.values()), origin=node.build.origin)
    )
    return [chosen.get(at, result) for at, result in enumerate(then.results)]


def validate_while_operator(node: Node) -> list[Buffer]:
    values = [operand.buffer for operand in node.inputs]
    for _ in range(MAX_NODES):
        enters = _test(node, values, node.build)
        if node.is_claimed and enters.is_constant and not enters.value.item():
            return values
        if (results := _steady_loop(node, enters, values)) is not None:
            return results
        # A resize has brought this about, and TfLite cannot take the node back. So the round is written out.
        require(node.is_claimed and enters.is_constant, f"{UNSTEADY_SHAPE} from round to round")
        values = list(map(_settled, node.call(_subgraphs(node)[1], values, node.build)))
    raise UnsupportedError(f"{UNSTEADY_SHAPE} in more than {MAX_NODES} rounds")


def _settled(buffer: Buffer) -> Buffer:
    """A lazy constant would otherwise recur through all the rounds."""
    return Buffer.constant(buffer.value) if buffer.is_constant else buffer


def _test(node: Node, values: Sequence[Buffer], build: Builder) -> Buffer:
    results = node.call(_subgraphs(node)[0], values, build)
    require(len(results) == 1, "the condition is not one bool")
    _require_condition(results[0])
    return results[0]


def _steady_loop(node: Node, enters: Buffer, values: Sequence[Buffer]) -> list[Buffer] | None:
    """Add a While, and give its results. None if a round changes a shape."""
    body, build = _subgraphs(node)[1], Builder(node.build.origin)
    require(len(body.inputs) == len(body.outputs) == len(values), "its body has other operands")
    # What the body only passes on is read where it lies, so constants stay constants.
    changed = [at for at, value in enumerate(values) if body.outputs[at] != body.inputs[at] and value.size]
    currents = [_like(value) if at in changed else value for at, value in enumerate(values)]
    updates = node.call(body, currents, build)
    if not _have_same_shapes(values, updates):
        return None
    repeats = _test(node, updates, build)
    carries = {at: Carried(values[at], currents[at], updates[at], _like(values[at])) for at in changed}
    loop = While(enters, tuple(carries.values()), tuple(build.primitives), repeats, origin=build.origin)
    node.build.primitives.append(loop)
    return [carries[at].state if at in carries else value for at, value in enumerate(values)]


def validate_stablehlo_composite_operator(node: Node) -> list[Buffer]:
    return node.call(_subgraphs(node)[0], [operand.buffer for operand in node.inputs], node.build)


def validate_read_variable_operator(node: Node) -> Buffer:
    return node.input(0).buffer


def validate_assign_variable_operator(node: Node) -> Buffer:
    """TfLite's reads keep the file's shape, and copy as many elements as that has. A scalar's do not."""
    old, new = node.input(0).buffer, node.input(1).buffer
    if _have_same_shapes([old], [new]):
        return new
    require(old.rank, f"{UNSTEADY_SHAPE} when the variable is assigned")
    flat = node.build.view(new, (new.size,))
    return node.build.map(old.shape, old.dtype, lambda at: load_padded(flat, [flatten(at, old.shape)], 0))


def validate_var_handle_operator(node: Node) -> list[Buffer]:
    return []


def validate_call_once_operator(node: Node) -> list[Buffer]:
    """The variables got their first values when they were claimed."""
    _subgraphs(node)
    return []


def _support(validate: Validator, limits: str) -> Support:
    return Support(validate, "any but int4", limits, finds_shapes=True)


_VARIABLE_LIMITS = "see [Control flow and state](deployment.md#control-flow-and-state)"

OPERATORS = {
    "ASSIGN_VARIABLE": _support(validate_assign_variable_operator, _VARIABLE_LIMITS),
    "CALL_ONCE": _support(validate_call_once_operator, "it only gives constants to claimed variables"),
    "IF": _support(validate_if_operator, "both branches are supported, and give the same shapes"),
    "READ_VARIABLE": _support(validate_read_variable_operator, _VARIABLE_LIMITS),
    "STABLEHLO_COMPOSITE": _support(validate_stablehlo_composite_operator, "its decomposition is supported"),
    "VAR_HANDLE": _support(validate_var_handle_operator, _VARIABLE_LIMITS),
    "WHILE": _support(validate_while_operator, "its subgraphs are supported, and no round changes a shape"),
}
