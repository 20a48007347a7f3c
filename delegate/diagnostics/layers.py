"""The optimised graph as the tools show it: a layer for each workload, tied back to the model's nodes."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from litekiln.graph.model import ABSENT, Graph
from litekiln.graph.tensor import Shape, TensorInfo
from litekiln.kernels.backend import Workload

TFLITE = "TfLite"  # stands for the back end of what litekiln does not run
_NODES_NAMED = 6


@dataclass(frozen=True)
class Connection:
    source: int  # a layer's guid
    info: TensorInfo | None  # None for a partial result, which is no tensor of the model's


@dataclass(frozen=True)
class Layer:
    guid: int
    kind: str
    name: str
    backend: str
    inputs: tuple[Connection, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)


def node_name(graph: Graph, node: int) -> str:
    return f"{graph.operators[node].code}:{node}"


def workload_name(graph: Graph, workload: Workload) -> str:
    """The nodes that it computes, such as "CONV_2D:3 + ADD:4"."""
    names = [node_name(graph, node) for node in sorted(workload.origin)]
    if len(names) > _NODES_NAMED:
        names[_NODES_NAMED - 1 :] = [f"{len(names) - _NODES_NAMED + 1} more"]
    return " + ".join(names) or "copy"


def printable(text: str) -> str:
    """With line ends and terminal controls spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def shape_text(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"


class Diagram:
    """Collects layers in the order in which they run.

    A workload knows its source nodes but not its buffers, so connections follow the model's tensors.
    """

    def __init__(self, graph: Graph, shapes: Mapping[int, Shape], guids: Iterator[int] | None = None) -> None:
        self.layers: list[Layer] = []
        self._graph, self._shapes, self._guids = graph, shapes, guids or itertools.count()
        self._writers: dict[int, int] = {}  # the layer that each tensor comes from
        self._roots: dict[int, tuple[int, ...]] = {}  # the tensors that each view shows

    def add_inputs(self, tensors: Iterable[int], backend: str) -> None:
        for tensor in tensors:
            name = self._graph.tensors[tensor].name
            layer = self._add(Layer(0, "Input", name, backend, outputs=(self.info(tensor),)))
            self._writers[tensor] = layer.guid

    def add_outputs(self, tensors: Iterable[int], backend: str) -> None:
        for tensor in tensors:
            self._add(Layer(0, "Output", self._graph.tensors[tensor].name, backend, self._connect([tensor])))

    def add_node(self, node: int, backend: str, parameters: Mapping[str, str]) -> None:
        code, name = self._graph.operators[node].code, node_name(self._graph, node)
        self._add_fused(Layer(0, code, name, backend, parameters=parameters), [node], {})

    def add_program(self, nodes: Sequence[int], workloads: Sequence[Workload], backend: str) -> list[Layer]:
        """Gives the layer of each workload. `nodes` are the partition's, as they run."""
        computed = {node for workload in workloads for node in workload.origin}
        position = {node: place for place, node in enumerate(nodes)}
        self._look_through(node for node in nodes if node not in computed)
        latest: dict[int, tuple[int, set[int]]] = {}  # the last layer that worked on a node, and its nodes
        layers = []
        for workload in workloads:
            origin = sorted(position.keys() & workload.origin, key=position.__getitem__)
            whole = set(origin)
            begun = {node: latest[node][0] for node in origin if node in latest and latest[node][1] <= whole}
            codes = dict.fromkeys(self._graph.operators[node].code for node in origin)
            facts = {"Kernel": workload.name, "Multiplies": str(workload.multiplies)}
            name, kind = workload_name(self._graph, workload), "+".join(codes) or "Copy"
            layers.append(self._add_fused(Layer(0, kind, name, backend, parameters=facts), origin, begun))
            latest |= dict.fromkeys(origin, (layers[-1].guid, whole))
        return layers

    def info(self, tensor: int) -> TensorInfo:
        stored = self._graph.tensors[tensor].info
        return replace(stored, shape=self._shapes.get(tensor, stored.shape))

    def _look_through(self, nodes: Iterable[int]) -> None:
        """A node without a workload is a view or a constant: its outputs stand for its inputs."""
        for operator in map(self._graph.operators.__getitem__, nodes):
            inputs = () if operator.code in ("SHAPE", "RANK") else operator.inputs
            roots = dict.fromkeys(root for tensor in inputs for root in self._roots.get(tensor, (tensor,)))
            self._roots |= dict.fromkeys(operator.outputs, tuple(roots))

    def _add_fused(self, layer: Layer, nodes: Sequence[int], begun: Mapping[int, int]) -> Layer:
        """`begun` has the layer that did the first part of a node, for those that take several."""
        operators = self._graph.operators
        written = dict.fromkeys(i for node in nodes for i in operators[node].outputs if i != ABSENT)
        read = dict.fromkeys(i for node in nodes for i in operators[node].inputs)
        fresh = dict.fromkeys(i for node in nodes if node not in begun for i in operators[node].inputs)
        partial = tuple(Connection(guid, None) for guid in dict.fromkeys(begun.values()))
        inputs = partial + self._connect(fresh, written)
        outputs = tuple(self.info(tensor) for tensor in written if tensor not in read)
        layer = self._add(replace(layer, inputs=inputs, outputs=outputs))
        self._writers |= dict.fromkeys(written, layer.guid)
        return layer

    def _connect(self, tensors: Iterable[int], inner: Container[int] = ()) -> tuple[Connection, ...]:
        return tuple(
            Connection(self._writers[root], self.info(tensor))
            for tensor in tensors
            for root in self._roots.get(tensor, (tensor,))
            if root in self._writers and root not in inner
        )

    def _add(self, layer: Layer) -> Layer:
        self.layers.append(replace(layer, guid=next(self._guids)))
        return self.layers[-1]
