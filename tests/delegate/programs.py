"""Builds models whose subgraphs call one another."""

from dataclasses import replace

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.model import Model, Signature
from litekiln.graph.tensor import DType, TensorInfo
from tests.delegate.models import integers

HANDLE = TensorInfo((), DType.RESOURCE)


class Scope(GraphBuilder):
    """One subgraph. A body is a function of its own Scope and inputs, which returns its outputs."""

    def __init__(self, graphs=None):
        super().__init__()
        self.graphs = [] if graphs is None else graphs
        self.number = len(self.graphs)
        self.graphs.append(self.graph)

    def takes(self, shape, dtype=DType.FLOAT32, signature=None):
        return self.input(f"x{len(self.graph.inputs)}", TensorInfo(shape, dtype), signature)

    def model(self, *outputs, entries=()):
        """With `entries`, this and each of those scopes is a signature, which is named by its position."""
        self.finish(outputs)
        scopes = [self, *entries] if entries else []
        return Model(self.graphs, [scope._signature(str(key)) for key, scope in enumerate(scopes)])

    def _signature(self, key):
        inputs = {f"x{at}": tensor for at, tensor in enumerate(self.graph.inputs)}
        return Signature(key, self.number, inputs, {f"y{at}": y for at, y in enumerate(self.graph.outputs)})

    def subgraph(self, body, operands=()):
        inner = Scope(self.graphs)
        inner.finish(body(inner, *(inner.input("", self.info(tensor)) for tensor in operands)))
        return inner

    def loop(self, operands, condition, body):
        operands = [self._index(operand) for operand in operands]
        test = self.subgraph(lambda *inputs: [condition(*inputs)], operands)
        step = self.subgraph(body, operands)
        numbers = {"cond_subgraph_index": test.number, "body_subgraph_index": step.number}
        return self.call("WHILE", operands, map(self.info, operands), **numbers)

    def repeat(self, count, operands, body):
        """A loop whose body also gets the round's number. `count` is a number, as an array, or a tensor."""

        def counted(inner, counter, limit, *values):
            return [inner.following(counter), limit, *body(inner, counter, *values)]

        def condition(inner, counter, limit, *_):
            return inner.add("LESS", [counter, limit])

        return self.loop([np.int32(0), count, *operands], condition, counted)[2:]

    def branch(self, condition, operands, then, otherwise):
        first, second = self.subgraph(then, operands), self.subgraph(otherwise, operands)
        numbers = {"then_subgraph_index": first.number, "else_subgraph_index": second.number}
        return self.call("IF", [condition, *operands], map(first.info, first.graph.outputs), **numbers)

    def call(self, code, operands, results, **options):
        results = list(results)
        outputs = self.add_many(code, operands, shapes=[info.shape for info in results], **options)
        for tensor, info in zip(outputs, results, strict=True):
            self.graph.tensors[tensor] = replace(self.graph.tensors[tensor], info=info)
        return outputs

    def following(self, counter, stride=1):
        return self.add("ADD", [counter, np.int32(stride)])

    def spliced(self, whole, row, position, stride=1):
        """`whole` with `row` at `position`, as TensorFlow's converter writes a tensor list."""
        shape = self.info(whole).shape
        others = len(shape) - 1

        def vector(first, rest):
            one = self.add("RESHAPE", [first, integers(1)])
            return self.add("CONCATENATION", [one, integers(*[rest] * others)])

        def sliced(begin, size):
            return free(self.add("SLICE", [whole, begin, size], shapes=[(1,) * len(shape)]))

        def free(tensor):
            self.graph.tensors[tensor] = replace(self.graph.tensors[tensor], signature=(-1,) * len(shape))
            return tensor

        head = sliced(integers(*[0] * len(shape)), vector(position, -1))
        tail = sliced(vector(self.following(position, stride), 0), integers(*[-1] * len(shape)))
        rows = self.add("EXPAND_DIMS", [row, np.int32(0)])
        joined = free(self.add("CONCATENATION", [head, rows, tail], shapes=[shape]))
        return free(self.add("CAST", [joined]))

    def handle(self, name):
        return self.call("VAR_HANDLE", [], [HANDLE], shared_name=name)[0]

    def read(self, handle, like):
        return self.call("READ_VARIABLE", [handle], [self.info(like)])[0]

    def assign(self, handle, value):
        self.call("ASSIGN_VARIABLE", [handle, value], [])

    def initialize(self, **values):
        """Add a CALL_ONCE that gives variables these values, and return its subgraph's number."""

        def body(inner):
            for name, value in values.items():
                inner.assign(inner.handle(name), value)
            return []

        number = self.subgraph(body).number
        self.call("CALL_ONCE", [], [], init_subgraph_index=number)
        return number
