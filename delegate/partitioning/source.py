"""The nodes of a partition, from which each of its programs is compiled."""

from __future__ import annotations

from collections.abc import Mapping

from litekiln.graph.model import ABSENT
from litekiln.lowering.graph_lowering import Lowering
from litekiln.partitioning.cache_key import digest_nodes
from litekiln.partitioning.claim import Claim, Fragment
from litekiln.tflite.fast_invoke import KnownTensor


class PartitionSource:
    def __init__(self, claim: Claim, fragment: Fragment) -> None:
        self.claim, self._fragment = claim, fragment
        self._digests: dict[frozenset[int], str] = {}  # of the nodes, by the constants that each leaves out
        # No reader of a static tensor takes it from TfLite's memory, unless it is the application.
        unread = claim.static.intersection(fragment.outputs).difference(claim.graph.outputs)
        self.outputs = [tensor for tensor in fragment.outputs if tensor not in unread]
        self.unread_outputs = sorted(unread)
        self.nodes = self._needed_nodes()
        self.inputs = [
            tensor
            for tensor in fragment.inputs
            if tensor != ABSENT and claim.graph.tensors[tensor].data is None and tensor not in claim.static
        ]

    def lower(self, inputs: Mapping[int, KnownTensor]) -> Lowering:
        tensors = self.claim.graph.tensors
        shapes = {tensor: known.shape for tensor, known in inputs.items()}
        values = {tensor: known.values for tensor, known in inputs.items() if known.values is not None}
        # Claiming lowered the whole subgraph at the file's shapes. That can serve once, for the first shape.
        from_claim, self.claim.lowering = self.claim.lowering, None
        is_whole = len(self._fragment.nodes) == len(self.claim.subgraph.order)
        if from_claim and is_whole and all(shape == tensors[i].info.shape for i, shape in shapes.items()):
            return from_claim
        lowering = Lowering(self.claim.graph, shapes, values)
        for node in self.nodes:
            lowering.add(node, is_claimed=True)
        return lowering

    def known_outputs(self, lowering: Lowering) -> dict[int, KnownTensor]:
        """What follows for each output from the known inputs."""
        outputs = {}
        for tensor in self.outputs:
            buffer = lowering.buffer(tensor)
            values = lowering.known_values(tensor) if tensor in self.claim.shape_values else None
            if values is not None and values.dtype == object and buffer.dtype.is_float:
                values = None  # native code computes only integers from the free sizes
            outputs[tensor] = KnownTensor(buffer.shape, buffer.dtype, values)
        return outputs

    def digest(self, lowering: Lowering) -> str:
        left_out = lowering.only_gathered
        if left_out not in self._digests:
            self._digests[left_out] = digest_nodes(self.claim.graph, self.nodes, left_out)
        return self._digests[left_out]

    def _needed_nodes(self) -> list[int]:
        """The nodes to lower: those that give its static tensors, whoever claimed them, and then its own."""
        claim, operators = self.claim, self.claim.graph.operators
        own = [node for node in self._fragment.nodes if not claim.is_static(node)]
        pending = [*self.outputs, *(tensor for node in own for tensor in operators[node].inputs)]
        static_nodes = set()
        while pending:
            tensor = pending.pop()
            if tensor in claim.static and (node := claim.subgraph.writers[tensor]) not in static_nodes:
                static_nodes.add(node)
                pending += operators[node].inputs
        return sorted(static_nodes, key=claim.subgraph.positions.__getitem__) + own
