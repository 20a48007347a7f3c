"""GpuAcc. The compiler is imported only when the cache has nothing for a computation."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from litekiln.graph.errors import BackendUnavailableError, ClRuntimeUnavailableError, ExecutionError
from litekiln.kernels.backend import Backend
from litekiln.kernels.cache import Artifact, Cache
from litekiln.opencl.binding import cl
from litekiln.opencl.blueprint import Blueprint
from litekiln.opencl.device import DOTS, Device
from litekiln.opencl.driver import Driver, open_driver
from litekiln.opencl.program import GpuProgram
from litekiln.opencl.replay import replay_address
from litekiln.opencl.tuning import Tuning, TuningFile, tune

if TYPE_CHECKING:
    from litekiln.kernels.ir.primitives import Computation

_PROBED = ("obeys_contraction_pragma", "rounds_division", "has_float64")
_logger = logging.getLogger("litekiln")
_devices: dict[Driver, Device] = {}


class GpuBackend(Backend):
    name = "GpuAcc"

    def __init__(
        self,
        cache: Cache,
        device: str | None = None,
        tuning_level: int = 0,
        tuning_file: Path | None = None,
        reduce_fp32_to_fp16: bool = False,
    ) -> None:
        self._cache, self._tuning_level, self._halves = cache, tuning_level, reduce_fp32_to_fp16
        self._tuning_file = TuningFile(tuning_file) if tuning_file else None
        self.driver = open_driver(device)
        self._replay = replay_address(cache)
        if self.driver not in _devices:
            _devices[self.driver] = self._probed_device()
        self.device = _devices[self.driver]
        _logger.info("GpuAcc runs on %s: %s", self.driver.name, self.device)

    def compile(self, computation: Computation, key: str | None = None) -> GpuProgram:
        key = key and f"{key} on {self.driver.identity}{' in float16' * self._halves}"
        tuning = self._tuning(computation, key)
        if key is None:
            return self._uncached(computation, self.device, tuning)
        fresh: list[cl.Program | None] = []

        def build() -> Artifact:
            blueprint, built = self._build(computation, self.device, tuning)
            fresh.append(built)
            binary = self.driver.binary(built) if built and self._cache.directory else b""
            blobs = [np.frombuffer(data, np.uint8) for data in (blueprint.source.encode(), binary)]
            return Artifact(blueprint.metadata(), [*blobs, blueprint.constants])

        artifact = self._cache.fetch(f"opencl program {key} {self.device} {tuning}", build)
        source, binary, constants = artifact.blobs
        blueprint = Blueprint.restore(artifact.metadata, source.tobytes().decode(), constants)
        built = fresh[0] if fresh else self._kernels(blueprint, self.device, binary.tobytes())
        return GpuProgram(self.driver, self.device, blueprint, built, self._replay)

    def _uncached(self, computation: Computation, device: Device, tuning: Tuning | None = None) -> GpuProgram:
        blueprint, built = self._build(computation, device, tuning or Tuning())
        return GpuProgram(self.driver, device, blueprint, built, self._replay)

    def _kernels(self, blueprint: Blueprint, device: Device, binary: bytes = b"") -> cl.Program | None:
        if not blueprint.launches:
            return None
        return self.driver.build(blueprint.source, device.build_options, binary)

    def _build(
        self, computation: Computation, device: Device, tuning: Tuning
    ) -> tuple[Blueprint, cl.Program | None]:
        """Only a built kernel can say how large its work-groups may be, so some are scheduled twice."""
        from litekiln.opencl.compiler import Compiler

        compiler = Compiler(computation, device, halves=self._halves, launch_weight=tuning.launch_weight)
        assumed = tuning.devices(device, len(compiler.chains))
        while True:
            blueprint = compiler.blueprint(assumed)
            built = self._kernels(blueprint, device)
            limits = [self.driver.group_limit(built, launch.kernel) for launch in blueprint.launches if built]
            refused = [
                number for number, limit in enumerate(limits) if limit < blueprint.launches[number].group_size
            ]
            if not refused:
                return blueprint, built
            for number in refused:
                assumed[number] = replace(assumed[number], largest_group=limits[number])

    def _tuning(self, computation: Computation, key: str | None) -> Tuning:
        if self._tuning_file and key in self._tuning_file.results:
            return self._tuning_file.results[key]
        if not self._tuning_level:
            return Tuning()

        def search() -> Artifact:
            try:
                build = partial(self._uncached, computation, self.device)
                found = tune(computation, self._tuning_level, build)
            except ExecutionError as error:  # it is timed on zeros, which a check may refuse
                _logger.info("a partition stays untuned: %s", error)
                found = Tuning()
            return Artifact(vars(found))

        if key is None:
            return Tuning.of(search().metadata)
        tuning = Tuning.of(self._cache.fetch(f"opencl tuning {key} {self._tuning_level}", search).metadata)
        if self._tuning_file:
            self._tuning_file.add(key, tuning)
        return tuning

    def _probed_device(self) -> Device:
        advertised = self.driver.advertised

        def probe() -> Artifact:
            from litekiln.opencl.probes import probed

            found = probed(advertised, self.driver.extensions, self._uncached)
            return Artifact(
                {"dot": found.dot and found.dot.name} | {name: getattr(found, name) for name in _PROBED}
            )

        try:
            facts = self._cache.fetch(f"opencl device {self.driver.identity} {advertised}", probe).metadata
        except BackendUnavailableError as error:
            raise ClRuntimeUnavailableError(f"GpuAcc cannot use {self.driver.name}: {error}") from error
        dot = next((dot for dot in DOTS if dot.name == facts["dot"]), None)
        return replace(advertised, dot=dot, **{name: facts[name] for name in _PROBED})
