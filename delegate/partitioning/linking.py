"""Gives control-flow nodes their subgraphs, and turns claimed resource variables into plain values.

A variable's value at each point is a tensor. READ_VARIABLE takes that, ASSIGN_VARIABLE gives a new one,
and a call passes the variables that its subgraphs use as further inputs and outputs. Handles disappear.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import ABSENT, Graph, Operator, Tensor
from litekiln.graph.tensor import TensorInfo
from litekiln.lowering.limits import MAX_CALL_DEPTH, MAX_NODES
from litekiln.lowering.node import require
from litekiln.partitioning.claim import Subgraph

ReadSubgraph = Callable[[int], Subgraph]  # by its number, with its inputs and outputs in order

_CALLEE_OPTIONS = {
    "CALL_ONCE": ("init_subgraph_index",),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph_index",),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
}
VARIABLE_PREFIX = "litekiln variable "
_LEFT = "its variable stays with TfLite"


def callee_numbers(operator: Operator) -> list[int]:
    names = () if operator.is_custom else _CALLEE_OPTIONS.get(operator.code, ())
    return [operator.options[name] for name in names if name in operator.options]


def variable_name(operator: Operator) -> str | None:
    """That of the variable whose handle the operator gives. All subgraphs know a variable by it."""
    if operator.is_custom or operator.code != "VAR_HANDLE" or not operator.options:
        return None
    return f"{VARIABLE_PREFIX}{operator.options['container']!a} {operator.options['shared_name']!a}"


class Linker:
    """Rewrites a copy of one subgraph. `variables` are the claimed ones, and `settled` their initialisers."""

    def __init__(
        self,
        subgraph: Subgraph,
        read: ReadSubgraph,
        variables: Mapping[str, TensorInfo],
        settled: Container[int] = (),
        depth: int = 0,
    ) -> None:
        source = subgraph.graph
        self.graph = Graph(list(source.tensors), list(source.operators), source.inputs, source.outputs)
        self.handles: dict[int, str] = {}  # the variable that each of these tensors stands for
        self.users: defaultdict[str, list[int]] = defaultdict(list)  # the nodes that name each variable
        self._subgraph, self._read, self._depth = subgraph, read, depth
        self._variables, self._settled = variables, settled
        self._first: dict[str, int] = {}  # each variable's tensor when the subgraph starts
        self._latest: dict[str, int] = {}
        self._size = len(subgraph.order)  # in nodes, with every call written out

    def link(self, homes: Mapping[str, int]) -> Subgraph:
        """`homes` has the tensor in which each variable lies between inferences."""
        self._first, self._latest = dict(homes), dict(homes)
        unreadable = dict(self._subgraph.unreadable)
        for node in self._subgraph.order:
            try:
                self._link_node(node)
            except UnsupportedError as error:
                unreadable.setdefault(node, str(error))
        self.graph.states = {homes[name]: self._latest[name] for name in self.users}
        return Subgraph(self.graph, self._subgraph.order, unreadable)

    def _link_node(self, node: int) -> None:
        operator = self.graph.operators[node]
        for tensor in self.handles.keys() & operator.inputs:
            self.users[self.handles[tensor]].append(node)
        if node in self._subgraph.unreadable:
            raise UnsupportedError(self._subgraph.unreadable[node])
        if name := variable_name(operator):
            operator = self._link_handle(node, name)
        elif operator.code in ("READ_VARIABLE", "ASSIGN_VARIABLE") and not operator.is_custom:
            operator = self._link_access(operator)
        elif operator.code == "CALL_ONCE" and (numbers := callee_numbers(operator)):
            require(numbers[0] in self._settled, "it initialises something that stays with TfLite")
            operator = replace(operator, subgraphs=(Graph(),))  # nothing of it is left to run
        elif callee_numbers(operator):
            operator = self._link_call(node)
        self.graph.operators[node] = operator

    def _link_handle(self, node: int, name: str) -> Operator:
        operator = self.graph.operators[node]
        require(name in self._variables and len(operator.outputs) == 1, _LEFT)
        self.handles[operator.outputs[0]] = name
        self.users[name].append(node)
        return replace(operator, outputs=())

    def _link_access(self, operator: Operator) -> Operator:
        require(operator.inputs and operator.inputs[0] in self.handles, _LEFT)
        name = self.handles[operator.inputs[0]]
        inputs = (self._value_of(name), *operator.inputs[1:])
        if operator.code == "READ_VARIABLE":
            shapes = [
                self.graph.tensors[tensor].info.shape for tensor in operator.outputs if tensor != ABSENT
            ]
            require(
                shapes == [self._variables[name].shape], "the file gives it another shape than its variable's"
            )
            return replace(operator, inputs=inputs)
        self._latest[name] = self._new_value(name)
        return replace(operator, inputs=inputs, outputs=(self._latest[name],))

    def _link_call(self, node: int) -> Operator:
        operator = self.graph.operators[node]
        arguments = operator.inputs[1:] if operator.code == "IF" else operator.inputs
        passed = [self.handles.get(tensor) for tensor in arguments]
        callees = [self._callee(number, passed) for number in callee_numbers(operator)]
        names = list(dict.fromkeys(name for callee in callees for name in callee.users))
        assigned = {name for callee in callees for name in callee._assigned()}
        is_loop = operator.code == "WHILE"
        require(not (is_loop and callees[0]._assigned()), "its condition assigns a variable")
        givers = callees[1:] if is_loop else callees
        returned = [[callee.handles.get(tensor) for tensor in callee.graph.outputs] for callee in givers]
        expected = passed if is_loop else returned[0]
        require(all(handles == expected for handles in returned), "its subgraphs give other results")
        require(len(expected) == len(operator.outputs), "its subgraphs give other results")
        for callee in callees:
            callee._pass_values(names, gives_them=callee in givers)
        inputs = (*self._without_handles(operator.inputs), *map(self._value_of, names))
        self.handles |= {
            tensor: name for tensor, name in zip(operator.outputs, expected, strict=True) if name
        }
        results = {name: self._new_value(name) for name in names}
        self._latest |= {name: results[name] for name in assigned}
        for name in names:
            self.users[name].append(node)
        outputs = (*self._without_handles(operator.outputs), *results.values())
        subgraphs = tuple(callee.graph for callee in callees)
        return replace(operator, inputs=inputs, outputs=outputs, subgraphs=subgraphs)

    def _callee(self, number: int, passed: Sequence[str | None]) -> Linker:
        require(self._depth < MAX_CALL_DEPTH, f"calls are nested deeper than the limit of {MAX_CALL_DEPTH}")
        callee = Linker(self._read(number), self._read, self._variables, depth=self._depth + 1)
        inputs = callee.graph.inputs
        require(len(inputs) == len(passed), "its subgraph takes another number of inputs")
        require(
            ABSENT not in (*inputs, *callee.graph.outputs), "its subgraph leaves out an input or an output"
        )
        callee.handles = {tensor: name for tensor, name in zip(inputs, passed, strict=True) if name}
        for node in callee._subgraph.order:
            callee._link_node(node)
            require(callee._size <= MAX_NODES, f"its subgraphs are over the limit of {MAX_NODES} nodes")
        self._size += callee._size
        return callee

    def _assigned(self) -> list[str]:
        return [name for name, tensor in self._latest.items() if tensor != self._first[name]]

    def _pass_values(self, names: Sequence[str], gives_them: bool) -> None:
        """Make the subgraph take these variables' values, and perhaps give them, in place of any handles."""
        latest = list(map(self._value_of, names))
        self.graph.inputs = [*self._without_handles(self.graph.inputs), *map(self._first.__getitem__, names)]
        self.graph.outputs = [*self._without_handles(self.graph.outputs), *(latest if gives_them else ())]

    def _without_handles(self, tensors: Sequence[int]) -> list[int]:
        return [tensor for tensor in tensors if tensor not in self.handles]

    def _value_of(self, name: str) -> int:
        if name not in self._first:
            self._first[name] = self._latest[name] = self._new_value(name)
        return self._latest[name]

    def _new_value(self, name: str) -> int:
        self.graph.tensors.append(Tensor(name, self._variables[name]))
        return len(self.graph.tensors) - 1
