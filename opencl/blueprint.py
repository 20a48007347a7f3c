"""A compiled computation as plain data: all that a driver needs, and what the cache keeps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any, NamedTuple

from litekiln.graph.integers import round_up
from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Workload
from litekiln.kernels.status import StatusTable

ALIGNMENT = 128  # a cache line, so that neighbouring work-items' loads make as few transactions as can be
FLOAT16_OVERFLOW = "an activation is too large for float16"  # the message of the check on such a store


class Pool(str, Enum):
    """The allocations that hold every buffer."""

    ARENA = "arena"
    CONSTANTS = "constants"
    EXCHANGE = "exchange"
    TABLES = "tables"


Argument = Pool | int


def table_offsets(byte_counts: Iterable[int]) -> list[int]:
    """Where tables of these sizes start in their pool, and last where the pool ends."""
    return list(itertools.accumulate((round_up(count, ALIGNMENT) for count in byte_counts), initial=0))


class Float16Storage(Enum):
    """Which of the float contractions' operands a program stores as float16."""

    NONE = "none"
    WEIGHTS = "weights"
    WEIGHTS_AND_ACTIVATIONS = "weights and activations"


class Copy(NamedTuple):
    """One of the caller's tensors, and its place in the exchange buffer."""

    tensor: int  # its position among the program's tensors
    offset: int
    byte_count: int


@dataclass
class Exchange:
    """The caller's tensors, in an order that takes one upload and one download.

    First come the inputs, ending with those that are updated, then the `Report` of `replay.h`, and then
    the outputs.
    """

    copies_in: list[Copy]
    copies_out: list[Copy]
    report_offset: int
    byte_count: int


@dataclass(frozen=True)
class Launch:
    kernel: str
    groups: int
    group_size: int
    arguments: list[Argument]
    workload: Workload


@dataclass(frozen=True)
class Blueprint:
    source: str
    launches: list[Launch]
    order: list[int]  # the launches of one inference; those of a loop come up again and again
    exchange: Exchange
    arena_bytes: int
    statuses: StatusTable
    constants: Array

    @property
    def overflow_status(self) -> int | None:
        """The status that says that float16 could not hold an activation, if any is stored so."""
        can_overflow = FLOAT16_OVERFLOW in self.statuses.messages
        return self.statuses.status_of(FLOAT16_OVERFLOW) if can_overflow else None

    def metadata(self) -> dict[str, Any]:
        """All but the source and the constants, for JSON."""
        return {
            "launches": [asdict(launch) for launch in self.launches],
            "order": self.order,
            "exchange": asdict(self.exchange),
            "arena_bytes": self.arena_bytes,
            "messages": self.statuses.messages,
        }

    @staticmethod
    def restore(metadata: dict[str, Any], source: str, constants: Array) -> Blueprint:
        """The blueprint whose `metadata()` this is."""
        return Blueprint(
            source=source,
            launches=[_restore_launch(fields) for fields in metadata["launches"]],
            order=metadata["order"],
            exchange=_restore_exchange(metadata["exchange"]),
            arena_bytes=metadata["arena_bytes"],
            statuses=StatusTable(metadata["messages"]),
            constants=constants,
        )


def _restore_exchange(fields: dict[str, Any]) -> Exchange:
    copies_in = [Copy(*copy) for copy in fields["copies_in"]]
    copies_out = [Copy(*copy) for copy in fields["copies_out"]]
    return Exchange(copies_in, copies_out, fields["report_offset"], fields["byte_count"])


def _restore_launch(fields: dict[str, Any]) -> Launch:
    arguments = [Pool(item) if isinstance(item, str) else item for item in fields["arguments"]]
    workload = Workload(**(fields["workload"] | {"origin": tuple(fields["workload"]["origin"])}))
    return Launch(fields["kernel"], fields["groups"], fields["group_size"], arguments, workload)
