"""Turns a graph's operators into primitives, working out shapes and constants on the way."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import ABSENT, Graph, Operator, Tensor
from litekiln.graph.sparsity import densify
from litekiln.graph.specs import infer_shapes
from litekiln.graph.tensor import Array, DType, Shape, TensorInfo
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.derived import known_values
from litekiln.kernels.ir.digest import digest_primitives
from litekiln.kernels.ir.expression import axes, load
from litekiln.kernels.ir.primitives import Computation, Map, Primitive
from litekiln.lowering.calls import lower_callee
from litekiln.lowering.limits import check_options, checked_info
from litekiln.lowering.node import Input, Node, Operand, Support, require
from litekiln.lowering.registry import definition_of

# A lazy constant computes its operands recursively, so a long chain of them is cut into short ones.
LONGEST_LAZY_CHAIN = 16
SMALLEST_TABLE_BYTES = 1 << 18  # a smaller constant costs next to nothing to hash and to keep in the cache


class Lowering:
    """Collects the primitives of a graph's nodes, which are added in an order in which they can run.

    A tensor that none of them writes has its shape from `shapes` or else from the graph. It is an input of
    the computation unless it is a constant, is in `values`, or is empty.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[int, Shape] | None = None,
        values: Mapping[int, Array] | None = None,
    ) -> None:
        self.graph = graph
        self.shapes = dict(shapes or {})  # gains each output for which the shape rule passes
        self.inputs: dict[int, Buffer] = {}
        self.tables: dict[int, Buffer] = {}  # the constants that are read in place, as further inputs
        self.primitives: list[Primitive] = []
        self.fingerprints: list[str] = []  # of what each user-defined operator built, for the cache key
        self.origin: tuple[int, ...] | None = None  # in a called subgraph, the model's node that calls it
        self._values = values or {}
        self._tensors: dict[int, Input] = {}
        self._compiled_in: set[int] = set()  # the tensors that some node reads other than as a table
        self._chain_lengths: dict[int, int] = {}
        self._shared: dict[Hashable, object] = {}

    def add(self, index: int, *, is_claimed: bool = False) -> None:
        """Lower one node, or raise UnsupportedError or LayerValidationError with the reason."""
        operator = self.graph.operators[index]
        support = definition_of(operator).support
        if support.finds_shapes:
            self._add_without_shape_rule(index, support, is_claimed)
            return
        require(operator.outputs and ABSENT not in operator.outputs, "an output is missing")
        check_options(operator)
        operands = [None if tensor == ABSENT else self._read(tensor) for tensor in operator.inputs]
        self._infer_shapes(operator, [operand.info if operand else None for operand in operands])
        outputs = [Operand(checked_info(self.graph.tensors[i], self.shapes[i])) for i in operator.outputs]
        if is_claimed and not any(output.info.size for output in outputs):
            self._define(operator, outputs, [_empty(output.info) for output in outputs])
            return
        intermediates = [Operand(self.graph.tensors[tensor].info) for tensor in operator.intermediates]
        shared = ChainMap[Hashable, object]({}, self._shared)  # a refused node must leave nothing in it
        node = Node(
            operator, operands, outputs, Builder(self.origin or (index,)), intermediates, shared=shared
        )
        result = support.validate(node)
        results = [result] if isinstance(result, Buffer) else result
        self._define(operator, outputs, results)
        if support.is_user_defined:
            sources = [operand.buffer for operand in operands if operand]
            self.fingerprints.append(digest_primitives(sources, node.build.primitives, results))
        self.primitives += node.build.primitives
        self._note_tables(node)
        self._shared.update(shared.maps[0])
        for position, value in node.updates.items():
            variable = node.input(position)
            require(variable.is_variable, f"input {position} must be a variable")
            self._tensors[operator.inputs[position]] = Input(variable.info, value, is_variable=True)

    def _add_without_shape_rule(self, index: int, support: Support, is_claimed: bool) -> None:
        operator, tensors = self.graph.operators[index], self.graph.tensors
        require(ABSENT not in (*operator.inputs, *operator.outputs), "an operand is missing")
        operands = [self._read(tensor) for tensor in operator.inputs]
        build, call = Builder(self.origin or (index,)), partial(self._call, is_claimed=is_claimed)
        node = Node(operator, operands, [], build, call=call, is_claimed=is_claimed)
        result = support.validate(node)
        results = [result] if isinstance(result, Buffer) else result
        require(len(results) == len(operator.outputs), f"it gives {len(results)} outputs")
        pairs = zip(operator.outputs, results, strict=True)
        outputs = [Operand(checked_info(tensors[tensor], buffer.shape)) for tensor, buffer in pairs]
        self._define(operator, outputs, [_not_constant(build, buffer) for buffer in results])
        self.shapes.update(zip(operator.outputs, (output.shape for output in outputs), strict=True))
        self.primitives += build.primitives
        self._note_tables(node)

    def _call(
        self, graph: Graph, arguments: Sequence[Buffer], build: Builder, is_claimed: bool
    ) -> list[Buffer]:
        callee = Lowering(graph)
        callee.origin = build.origin
        results = lower_callee(callee, arguments, is_claimed)
        build.primitives += callee.primitives
        self.fingerprints += callee.fingerprints
        return results

    def bind(self, tensor: int, buffer: Buffer) -> None:
        """Give a tensor its value, and that value's shape."""
        info = checked_info(self.graph.tensors[tensor], buffer.shape)
        require(info.dtype is buffer.dtype, f"a tensor of {info.dtype} is given {buffer.dtype}")
        self.shapes[tensor], self._tensors[tensor] = buffer.shape, Input(info, buffer)

    def operand(self, tensor: int) -> Input:
        return self._read(tensor)

    def pass_over(self, index: int) -> bool:
        """Work out the shapes that a node of TfLite's gives. False if they cannot be known."""
        operator = self.graph.operators[index]
        infos = [None if tensor == ABSENT else self._info(tensor) for tensor in operator.inputs]
        try:
            self._infer_shapes(operator, infos)
        except (UnsupportedError, LayerValidationError):
            return False
        return True

    @property
    def arguments(self) -> dict[int, Buffer]:
        """The inputs of the computation, in order, by their tensors."""
        return self.inputs | self.tables

    @property
    def only_gathered(self) -> frozenset[int]:
        """The constants on whose values nothing in the computation depends until it runs."""
        return frozenset(self.tables.keys() - self._compiled_in)

    def buffer(self, tensor: int) -> Buffer:
        return self._read(tensor).buffer

    def known_values(self, tensor: int) -> Array | None:
        """The values of a constant, or of a small tensor made from shapes, as objects with Extents."""
        return known_values(self.buffer(tensor))

    def forget(self, tensor: int) -> None:
        """Treat a tensor from now on as one that arrives from outside."""
        self._tensors.pop(tensor, None)

    def computation(self, outputs: Sequence[int]) -> Computation:
        """The computation that gives these tensors. Its inputs are `self.arguments`."""
        results = tuple(self.buffer(tensor) for tensor in outputs)
        states = self.graph.states
        latest = ((buffer, self.buffer(states.get(tensor, tensor))) for tensor, buffer in self.inputs.items())
        updates = tuple((first, last) for first, last in latest if first is not last)
        tables = {table: _stored_values(self.graph.tensors[i]) for i, table in self.tables.items()}
        return Computation(
            tuple(self.arguments.values()), results, tuple(self.primitives), updates, tables=tables
        )

    def _note_tables(self, node: Node) -> None:
        for tensor, operand in zip(node.operator.inputs, node.operands, strict=True):
            if operand is None or operand.table is None:
                continue
            if any(operand.table in primitive.reads for primitive in node.build.primitives):
                self.tables[tensor] = operand.table
            else:
                self._compiled_in.add(tensor)

    def _read(self, index: int) -> Input:
        if index not in self._tensors:
            tensor = self.graph.tensors[index]
            info = checked_info(tensor, self.shapes.get(index, tensor.info.shape))
            if tensor.data is not None:
                dtype = DType.INT8 if info.dtype is DType.INT4 else info.dtype
                buffer = Buffer(info.shape, dtype, lambda: densify(tensor))
                if tensor.sparsity is not None:
                    buffer.value  # noqa: B018 (a malformed one must be refused now, not after the claim)
            elif index in self._values:
                build = Builder()
                buffer = build.literal(self._values[index], info.dtype)
                self.primitives += build.primitives
            elif info.size == 0:
                buffer = _empty(info)
            else:
                buffer = self.inputs[index] = Buffer(info.shape, info.dtype)
            is_sparse = tensor.sparsity is not None
            table = None if self.origin else _table(tensor, info)  # a program's inputs are its own subgraph's
            self._tensors[index] = Input(info, buffer, tensor.is_variable, is_sparse, table)
        return self._tensors[index]

    def _info(self, index: int) -> TensorInfo:
        info = self.graph.tensors[index].info
        return replace(info, shape=self.shapes.get(index, info.shape))

    def _infer_shapes(self, operator: Operator, infos: Sequence[TensorInfo | None]) -> None:
        def constant(position: int) -> Array:
            operand = self._read(operator.inputs[position]) if infos[position] else None
            if operand is None or not operand.buffer.is_known:
                raise UnsupportedError(f"the output's shape depends on the values of input {position}")
            return operand.sizes("sizes")

        require(operator.outputs, "an output is missing")
        self.shapes.update(zip(operator.outputs, infer_shapes(operator, infos, constant), strict=True))

    def _define(self, operator: Operator, outputs: Sequence[Operand], buffers: Sequence[Buffer]) -> None:
        for output, buffer in zip(outputs, buffers, strict=True):
            assert buffer.shape == output.shape, f"{operator.code} gave {buffer}, not {output.shape}"
            require(buffer.dtype is output.dtype, f"the output must be {buffer.dtype}, not {output.dtype}")
        length = 1 + max((self._chain_lengths.get(tensor, 0) for tensor in operator.inputs), default=0)
        for tensor, output, buffer in zip(operator.outputs, outputs, buffers, strict=True):
            self._tensors[tensor] = Input(output.info, buffer)
            if buffer.is_constant and length < LONGEST_LAZY_CHAIN:
                self._chain_lengths[tensor] = length
            elif buffer.is_constant:
                buffer.value  # noqa: B018


def _table(tensor: Tensor, info: TensorInfo) -> Buffer | None:
    """An input that can stand for the tensor, if that is a large constant that needs no unpacking."""
    is_plain = tensor.data is not None and tensor.sparsity is None and info.dtype is not DType.INT4
    is_table = is_plain and info.size * info.dtype.size >= SMALLEST_TABLE_BYTES
    return Buffer(info.shape, info.dtype) if is_table else None


def _stored_values(tensor: Tensor) -> Array:
    assert tensor.data is not None
    return tensor.data


def _not_constant(build: Builder, buffer: Buffer) -> Buffer:
    """Readers must not rely on a value that happens to be known: in another partition it would not be."""
    if not buffer.is_known or not buffer.size:
        return buffer
    copy = Map(Buffer(buffer.shape, buffer.dtype), load(buffer, axes(buffer.shape)), origin=build.origin)
    build.primitives.append(copy)
    return copy.output


def _empty(info: TensorInfo) -> Buffer:
    return Buffer.constant(np.zeros(info.shape, info.dtype.numpy))


def lower_graph(graph: Graph, shapes: Mapping[int, Shape] | None = None) -> Computation:
    """Lower a whole graph. The computation has its inputs in the order in which they are first read."""
    lowering = Lowering(graph, shapes)
    for index in range(len(graph.operators)):
        lowering.add(index)
    return lowering.computation(graph.outputs)
