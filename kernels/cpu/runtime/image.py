"""The program image: all that a compiled partition is, with no address in it."""

from __future__ import annotations

import itertools
from dataclasses import astuple, dataclass

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Workload
from litekiln.kernels.cache import Artifact

# Symbols are numbered: these two, then the constants, and then the kernels.
RECORDS, ARENA, FIRST_CONSTANT = range(3)


@dataclass(frozen=True)
class ProgramImage:
    objects: list[bytes]  # relocatable machine code
    kernels: list[str]  # the functions of the objects that the records call
    constants: list[Array]  # blobs: the tables that depend on shapes, and each tensor of packed weights
    records: Array  # int64: the structs of abi.h, the Program first
    relocations: Array  # int64 [count, 2]: a position in `records`, and the symbol whose address it gains
    shared_bytes: int  # of the arena; with free sizes, 0
    thread_bytes: int  # and each thread's, after those
    messages: list[str]  # of a StatusTable
    workloads: list[Workload]

    def as_artifact(self) -> Artifact:
        metadata = {
            "object_ends": list(itertools.accumulate(map(len, self.objects))),
            "kernels": self.kernels,
            "record_count": len(self.records),
            "shared_bytes": self.shared_bytes,
            "thread_bytes": self.thread_bytes,
            "messages": self.messages,
            "workloads": list(map(astuple, self.workloads)),
        }
        code = np.frombuffer(b"".join(self.objects), np.uint8)
        schedule = np.concatenate([self.records, self.relocations.ravel()]).view(np.uint8)
        return Artifact(metadata, [code, schedule, *self.constants])

    @staticmethod
    def from_artifact(artifact: Artifact) -> ProgramImage:
        metadata, (code, schedule, *constants) = artifact.metadata, artifact.blobs
        records, relocations = np.split(schedule.view(np.int64), [metadata["record_count"]])
        return ProgramImage(
            objects=[part.tobytes() for part in np.split(code, metadata["object_ends"][:-1])],
            kernels=metadata["kernels"],
            constants=constants,
            records=records,
            relocations=relocations.reshape(-1, 2),
            shared_bytes=metadata["shared_bytes"],
            thread_bytes=metadata["thread_bytes"],
            messages=metadata["messages"],
            workloads=[
                Workload(name, tuple(origin), *costs) for name, origin, *costs in metadata["workloads"]
            ],
        )
