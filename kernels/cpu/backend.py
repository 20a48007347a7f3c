"""The CpuAcc back end."""

from __future__ import annotations

from litekiln.kernels.backend import Backend, Program
from litekiln.kernels.cache import Artifact, Cache
from litekiln.kernels.cpu.runtime.image import ProgramImage
from litekiln.kernels.cpu.runtime.program import CpuProgram, Runtime, resize_function
from litekiln.kernels.cpu.targets.catalogue import TARGETS, runnable_targets
from litekiln.kernels.ir.primitives import Computation
from litekiln.kernels.progress import report_progress


class CpuBackend(Backend):
    name = "CpuAcc"
    takes_free_sizes = True

    def __init__(self, target: str | None, cache: Cache) -> None:
        """A target that this processor cannot run is good for filling a cache, and nothing else."""
        self.target, self._cache = TARGETS[target or runnable_targets()[0]], cache

    def compile(
        self, computation: Computation, key: str | None = None, tuning_key: str | None = None
    ) -> Program:
        def build() -> Artifact:
            from litekiln.kernels.cpu.compiler import compile_computation  # a warm start needs no generator

            return compile_computation(computation, self.target).as_artifact()

        artifact = (
            build() if key is None else self._cache.fetch(f"{self.name} {self.target.name} {key}", build)
        )
        report_progress("")
        resize = resize_function(self._cache) if computation.sizes and computation.sizes.free else 0
        return CpuProgram(ProgramImage.from_artifact(artifact), Runtime.shared(self._cache), resize)
