"""GpuAcc. The compiler is imported only when the cache has nothing for a computation."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litekiln.graph.errors import BackendUnavailableError, ClRuntimeUnavailableError, ExecutionError
from litekiln.kernels.backend import Backend
from litekiln.kernels.cache import Artifact, Cache
from litekiln.kernels.progress import report_progress
from litekiln.opencl.binding import cl
from litekiln.opencl.blueprint import Blueprint, Float16Storage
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


class _Recipe(NamedTuple):
    """All that settles a program, besides its computation."""

    device: Device
    tuning: Tuning
    storage: Float16Storage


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
        self._cache = cache
        self._storage = Float16Storage.WEIGHTS_AND_ACTIVATIONS if reduce_fp32_to_fp16 else Float16Storage.NONE
        self._tuning_level = tuning_level
        self._tuning_file = TuningFile(tuning_file) if tuning_file else None
        self.driver = open_driver(device)
        self._replay = replay_address(cache)
        if self.driver not in _devices:
            _devices[self.driver] = self._probed_device()
        self.device = _devices[self.driver]
        _logger.info("GpuAcc runs on %s: %s", self.driver.name, self.device)

    def compile(
        self, computation: Computation, key: str | None = None, tuning_key: str | None = None
    ) -> GpuProgram:
        key = self._on_this_device(key)
        tuning = self._tuning(computation, key, self._on_this_device(tuning_key))
        program = self._program(computation, key, _Recipe(self.device, tuning, self._storage))
        if status := program.blueprint.overflow_status:  # built now, since an inference must not wait for it
            wider = self._program(computation, key, _Recipe(self.device, tuning, Float16Storage.WEIGHTS))
            program.hand_over_on(status, wider)
        report_progress("")
        return program

    def _on_this_device(self, key: str | None) -> str | None:
        """The key, with the device and the storage. Tuning files hold keys of this form."""
        storage = "" if self._storage is Float16Storage.NONE else " in float16"
        return None if key is None else f"{key} on {self.driver.identity}{storage}"

    def _program(self, computation: Computation, key: str | None, recipe: _Recipe) -> GpuProgram:
        """The program from the cache if there is a key, and else a fresh one."""
        if key is None:
            blueprint, built = self._build(computation, recipe)
        else:
            blueprint, built = self._fetch(computation, key, recipe)
        tables = list(computation.tables.values())
        return GpuProgram(self.driver, recipe.device, blueprint, built, self._replay, tables)

    def _fetch(
        self, computation: Computation, key: str, recipe: _Recipe
    ) -> tuple[Blueprint, cl.Program | None]:
        built = None

        def build() -> Artifact:
            nonlocal built
            blueprint, built = self._build(computation, recipe)
            binary = self.driver.binary(built) if built and self._cache.directory else b""
            blobs = [np.frombuffer(data, np.uint8) for data in (blueprint.source.encode(), binary)]
            return Artifact(blueprint.metadata(), [*blobs, blueprint.constants])

        artifact = self._cache.fetch(f"opencl program {key} {recipe}", build)
        source, binary, constants = artifact.blobs
        blueprint = Blueprint.restore(artifact.metadata, source.tobytes().decode(), constants)
        return blueprint, built or self._kernels(blueprint, recipe.device, binary.tobytes())

    def _probe_program(self, computation: Computation, device: Device) -> GpuProgram:
        return self._program(computation, None, _Recipe(device, Tuning(), Float16Storage.NONE))

    def _kernels(self, blueprint: Blueprint, device: Device, binary: bytes = b"") -> cl.Program | None:
        if not blueprint.launches:
            return None
        return self.driver.build(blueprint.source, device.build_options, binary)

    def _build(self, computation: Computation, recipe: _Recipe) -> tuple[Blueprint, cl.Program | None]:
        """Compile and build, again with smaller work-groups for any kernel that turns out to need them."""
        from litekiln.opencl.compiler import Compiler

        device, tuning, storage = recipe
        report_progress("writing OpenCL kernels")
        compiler = Compiler(computation, device, storage=storage, launch_weight=tuning.launch_weight)
        assumed = tuning.devices(device, len(compiler.chains))
        while True:
            blueprint = compiler.blueprint(assumed)
            report_progress(f"the driver is building {len(blueprint.launches)} kernels")
            built = self._kernels(blueprint, device)
            limits = self._exceeded_limits(blueprint, built) if built else {}
            if not limits:
                return blueprint, built
            for number, limit in limits.items():
                assumed[number] = replace(assumed[number], largest_group=limit)

    def _exceeded_limits(self, blueprint: Blueprint, built: cl.Program) -> dict[int, int]:
        """The largest work-group that its kernel allows, for each launch whose own is larger."""
        exceeded = {}
        for number, launch in enumerate(blueprint.launches):
            limit = self.driver.group_limit(built, launch.kernel)
            if limit < launch.group_size:
                exceeded[number] = limit
        return exceeded

    def _tuning(self, computation: Computation, key: str | None, tuning_key: str | None) -> Tuning:
        if self._tuning_file and tuning_key in self._tuning_file.results:
            return self._tuning_file.results[tuning_key]
        if not self._tuning_level:
            return Tuning()

        def build(tuning: Tuning) -> GpuProgram:
            return self._program(computation, None, _Recipe(self.device, tuning, self._storage))

        def search() -> Artifact:
            try:
                found = tune(computation, self._tuning_level, build)
            except ExecutionError as error:  # it is timed on zeros, which a check may refuse
                _logger.info("a partition stays untuned: %s", error)
                found = Tuning()
            return Artifact(vars(found))

        if key is None:
            return Tuning.of(search().metadata)
        tuning = Tuning.of(self._cache.fetch(f"opencl tuning {key} {self._tuning_level}", search).metadata)
        if self._tuning_file and tuning_key:
            self._tuning_file.add(tuning_key, tuning)
        return tuning

    def _probed_device(self) -> Device:
        advertised = self.driver.advertised

        def probe() -> Artifact:
            from litekiln.opencl.probes import probed

            found = probed(advertised, self.driver.extensions, self._probe_program)
            facts = {name: getattr(found, name) for name in _PROBED}
            facts["dot"] = found.dot.name if found.dot else None
            return Artifact(facts)

        try:
            facts = self._cache.fetch(f"opencl device {self.driver.identity} {advertised}", probe).metadata
        except BackendUnavailableError as error:
            raise ClRuntimeUnavailableError(f"GpuAcc cannot use {self.driver.name}: {error}") from error
        dot = next((dot for dot in DOTS if dot.name == facts["dot"]), None)
        return replace(advertised, dot=dot, **{name: facts[name] for name in _PROBED})
