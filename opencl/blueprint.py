"""A compiled computation as plain data: all that a driver needs, and what the cache keeps."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any

from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Workload
from litekiln.kernels.status import StatusTable


class Pool(str, Enum):
    """The allocations that hold every buffer."""

    ARENA = "arena"
    CONSTANTS = "constants"
    EXCHANGE = "exchange"


Argument = Pool | int


@dataclass
class Exchange:
    """The caller's tensors, in an order that takes one upload and one download.

    First come the inputs, ending with those that are updated, then the status, then the outputs. A copy is
    (the tensor's position, its offset, its bytes).
    """

    copies_in: list[tuple[int, int, int]]
    copies_out: list[tuple[int, int, int]]
    status_offset: int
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

    def metadata(self) -> dict[str, Any]:
        """All but the source and the constants, for JSON."""
        fields = asdict(replace(self, constants=self.constants[:0]))
        return {name: value for name, value in fields.items() if name not in ("source", "constants")}

    @staticmethod
    def restore(metadata: dict[str, Any], source: str, constants: Array) -> Blueprint:
        parts: dict[str, Any] = {
            "launches": list(map(_restore_launch, metadata["launches"])),
            "exchange": Exchange(**metadata["exchange"]),
            "statuses": StatusTable(**metadata["statuses"]),
        }
        return Blueprint(source=source, constants=constants, **(metadata | parts))


def _restore_launch(fields: dict[str, Any]) -> Launch:
    arguments = [Pool(item) if isinstance(item, str) else item for item in fields["arguments"]]
    workload = Workload(**(fields["workload"] | {"origin": tuple(fields["workload"]["origin"])}))
    return Launch(fields["kernel"], fields["groups"], fields["group_size"], arguments, workload)
