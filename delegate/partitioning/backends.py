"""Starts the back ends, and moves on to the next when one fails."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Container, Iterator
from contextvars import ContextVar

from litekiln.graph.errors import BackendUnavailableError, InvalidArgumentError
from litekiln.kernels.backend import Backend, Program
from litekiln.kernels.cache import Cache
from litekiln.kernels.ir.primitives import Computation
from litekiln.options import Options

_logger = logging.getLogger("litekiln")
_is_compiling_only = ContextVar("is_compiling_only", default=False)


def create_backend(name: str, options: Options, cache: Cache) -> Backend:
    """Each is imported only when wanted: LLVM is slow to load, and an OpenCL driver may not load at all."""
    try:
        if name == "CpuAcc":
            from litekiln.kernels.cpu.backend import CpuBackend

            return CpuBackend(options.cpu_target, cache)
        if name == "GpuAcc":
            from litekiln.opencl.backend import GpuBackend

            return GpuBackend(
                cache,
                options.gpu_device,
                options.gpu_tuning_level,
                options.gpu_tuning_file,
                options.reduce_fp32_to_fp16,
            )
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(f"{name} cannot be loaded: {error}") from error
    from litekiln.kernels.reference import ReferenceBackend

    return ReferenceBackend()


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Delegates created inside the block accept a target that this processor lacks, and must never run."""
    token = _is_compiling_only.set(True)
    try:
        yield
    finally:
        _is_compiling_only.reset(token)


def _check_target(name: str) -> None:
    from litekiln.kernels.cpu.targets.catalogue import TARGETS, runnable_targets

    valid = list(TARGETS if _is_compiling_only.get() else runnable_targets())
    if name not in valid:
        raise InvalidArgumentError(f"cpu-target is {name!r}; on this processor it takes {', '.join(valid)}")


class Backends:
    """Those that the options list, and then the CPU's: a claimed node cannot go back to TfLite."""

    def __init__(self, options: Options) -> None:
        self.cache = Cache(options.cache_dir)
        self._options = options
        self._started: dict[str, Backend] = {}
        self._warned: set[str] = set()
        if options.cpu_target is not None:
            _check_target(options.cpu_target)
        problems = []
        for name in options.backends:
            try:
                self._start(name)
                break
            except BackendUnavailableError as error:
                problems.append(str(error))
        if not self._started:
            raise BackendUnavailableError("; ".join(problems))
        for problem in problems:
            _logger.warning("%s; using %s", problem, *self._started)
        self.names = list(dict.fromkeys([*options.backends[len(problems) :], "CpuAcc", "CpuRef"]))

    def compile(self, computation: Computation, key: str, failed: Container[str]) -> tuple[str, Program]:
        """The first back end that is not in `failed` and can compile it, and its program."""
        for name in self.names:
            if name == "CpuRef":
                break
            if name not in failed:
                try:
                    return name, self._start(name).compile(computation, key)
                except Exception as error:
                    self.report_failure(name, error)
        return "CpuRef", self._start("CpuRef").compile(computation, key)

    def report_failure(self, name: str, error: Exception) -> None:
        level = logging.DEBUG if name in self._warned else logging.WARNING
        self._warned.add(name)
        _logger.log(level, "%s failed, so the next back end takes over: %r", name, error, exc_info=error)

    def _start(self, name: str) -> Backend:
        if name not in self._started:
            self._started[name] = create_backend(name, self._options, self.cache)
        return self._started[name]
