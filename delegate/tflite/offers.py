"""Answers TfLite's offer of a subgraph, with the rest of the model in view."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import Tensor
from litekiln.graph.tensor import Array, DType, TensorInfo
from litekiln.partitioning.claim import Claim, Fragment, Subgraph
from litekiln.partitioning.linking import VARIABLE_PREFIX, Linker, variable_name
from litekiln.partitioning.variables import (
    Initializer,
    initializer_number,
    names_in,
    read_initializer,
    stranded_variables,
)
from litekiln.tflite.context import Context
from litekiln.tflite.subgraphs import Subgraphs

Identity = tuple[int, Hashable]  # of a subgraph, from one offer to another
Preview = Callable[[Sequence[int]], list[Fragment]]


class Offer:
    """Claimed variables lie in tensors that are added to the interpreter when its first subgraph is offered.

    So they live as long as it does, and later offers, even repeated ones, find there what was decided.
    """

    def __init__(self, context: Context, decide: Callable[[Subgraph, Preview], Claim]) -> None:
        self._context, self._decide = context, decide
        self.subgraph = context.read()
        self.identity = _identity(context, self.subgraph)
        self._others = Subgraphs(context, self.subgraph)

    def claim(self) -> Claim:
        homes = _homes(self._context, self.subgraph)
        initializer = self._initializer()
        if initializer and not homes:
            with contextlib.suppress(UnsupportedError):
                return self._claim_with_variables(initializer)
        return self._link_and_decide(self._context, self.subgraph, homes, initializer)[1]

    def callees(self, claim: Claim) -> tuple[set[Identity], set[Identity]]:
        """The subgraphs that only the claimed nodes run, and those that TfLite must still run."""
        absorbed = self._others.reached_from(claim.subgraph, claim.nodes)
        needed = self._others.reached_from(claim.subgraph, list(claim.refusals))
        if absorbed and self._others.file:
            absorbed -= self._others.file.entry_points()
        return self._identities(absorbed - needed), self._identities(needed)

    def _identities(self, numbers: set[int]) -> set[Identity]:
        identities = set()
        for number in numbers:
            with contextlib.suppress(UnsupportedError), self._context.other(number) as context:
                identities.add(_identity(context, self._others.read(number)))
        return identities

    def _initializer(self) -> Initializer | None:
        for operator in self.subgraph.graph.operators:
            if (number := initializer_number(operator)) is not None:
                with contextlib.suppress(UnsupportedError):
                    return read_initializer(number, self._others.read)
        return None

    def _link_and_decide(
        self, context: Context, subgraph: Subgraph, homes: Mapping[str, int], initializer: Initializer | None
    ) -> tuple[Linker, Claim]:
        variables = {name: subgraph.graph.tensors[tensor].info for name, tensor in homes.items()}
        settled = [initializer.number] if initializer and homes and initializer.is_settled_by(homes) else []
        linker = Linker(subgraph, self._others.read, variables, settled)
        return linker, self._decide(linker.link(homes), context.preview)

    def _claim_with_variables(self, initializer: Initializer) -> Claim:
        """Leaving one variable to TfLite may split a partition, and so strand another."""
        file = self._others.file
        if file is None or not self._is_first_offer(file.subgraph_count):
            raise UnsupportedError("TfLite may be using the variables")
        entries = sorted(file.entry_points())
        values = initializer.values
        while values:
            claims, stranded = self._try_variables(entries, values, initializer)
            for number in self._left_to_tflite(claims, file.subgraph_count) - {initializer.number}:
                stranded |= names_in(self._others.read(number))
            if stranded.isdisjoint(values):
                self._add_homes(entries, values)
                return claims[0]
            values = {name: value for name, value in values.items() if name not in stranded}
        raise UnsupportedError("no variable can be claimed")

    def _is_first_offer(self, subgraph_count: int) -> bool:
        """Whether this is the first subgraph, no delegate has a node, and TfLite has prepared no handle."""
        for number in range(subgraph_count):
            subgraph = self._others.read(number)
            operators = subgraph.graph.operators
            handles = [tensor for one in operators if variable_name(one) for tensor in one.outputs]
            with self._context.other(number) as context:
                is_in_use = context.plan() != tuple(subgraph.order) or any(map(context.data, handles))
                if is_in_use or (number == 0 and context.address != self._context.address):
                    return False
        return True

    def _try_variables(
        self, entries: list[int], values: Mapping[str, Array], initializer: Initializer
    ) -> tuple[dict[int, Claim], set[str]]:
        """Each entry point's claim if these variables had homes, and the variables that it could not keep."""
        claims, stranded = {}, set[str]()
        added = [Tensor(name, TensorInfo(value.shape, DType.of(value))) for name, value in values.items()]
        for number in entries:
            subgraph = self._others.read(number)
            tensors = subgraph.graph.tensors
            homes = {name: tensor for tensor, name in enumerate(values, len(tensors))}
            housed = replace(subgraph, graph=replace(subgraph.graph, tensors=[*tensors, *added]))
            with self._context.other(number) as context:
                linker, claims[number] = self._link_and_decide(context, housed, homes, initializer)
                fragments = context.preview(claims[number].nodes)
            stranded.update(stranded_variables(linker, claims[number], fragments, initializer.number))
        return claims, stranded

    def _left_to_tflite(self, claims: Mapping[int, Claim], subgraph_count: int) -> set[int]:
        """The subgraphs that its nodes call, and those that something unknown may call."""
        reach = self._others.reached_from
        absorbed = {number for claim in claims.values() for number in reach(claim.subgraph, claim.nodes)}
        unknown = set(range(subgraph_count)).difference(absorbed, claims)
        callers = [(claim.subgraph, list(claim.refusals)) for claim in claims.values()]
        callers += [(subgraph, list(subgraph.order)) for subgraph in map(self._others.read, unknown)]
        return unknown.union(*(reach(subgraph, nodes) for subgraph, nodes in callers))

    def _add_homes(self, entries: list[int], values: Mapping[str, Array]) -> None:
        """The first subgraph owns the memory, and the other entry points share it."""
        for name, value in values.items():
            address = self._context.data(self._context.add_tensor(name, value))
            for number in entries[1:]:
                with self._context.other(number) as context:
                    context.add_tensor(name, value, shared_address=address)


def _homes(context: Context, subgraph: Subgraph) -> dict[str, int]:
    tensors = enumerate(subgraph.graph.tensors)
    return {
        tensor.name: index
        for index, tensor in tensors
        if tensor.name.startswith(VARIABLE_PREFIX) and context.is_added(index)
    }


def _identity(context: Context, subgraph: Subgraph) -> Identity:
    """A freed interpreter's address may be used again, so the wiring counts too."""
    return context.address, tuple((one.code, one.inputs) for one in subgraph.graph.operators)
