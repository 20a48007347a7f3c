"""Recognises a subgraph that TfLite offers again.

Runtimes up to 2.14 undo and redo every delegate at each resize, if XNNPACK holds any node. They fail unless
the same nodes are claimed, which the tensors' shapes would not ensure: some are new by then, and some stale.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from litekiln.graph.tensor import Shape
from litekiln.partitioning.claim import Fragment
from litekiln.partitioning.history import Histories

SUBGRAPHS_KEPT = 256  # nothing tells that an interpreter is gone, as an undo frees its partitions too


@dataclass(frozen=True)
class FirstOffer:
    """What must outlast the partitions of one subgraph."""

    shapes: dict[tuple[int, str], Shape] = field(default_factory=dict)  # by a tensor's index and name
    histories: defaultdict[Fragment, Histories] = field(default_factory=lambda: defaultdict(Histories))


class FirstOffers:
    def __init__(self) -> None:
        self._by_context: OrderedDict[int, FirstOffer] = OrderedDict()  # the most recent comes last

    def recall(self, address: int, was_delegated: Callable[[], bool]) -> FirstOffer:
        """The first offer of the context at this address, which a new interpreter may have taken over."""
        offer = self._by_context.pop(address, None)
        if offer is None or not was_delegated():
            offer = FirstOffer()
        self._by_context[address] = offer
        if len(self._by_context) > SUBGRAPHS_KEPT:
            self._by_context.popitem(last=False)
        return offer
