"""Starts the back ends, and moves on to the next when one fails."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Container, Iterator
from contextvars import ContextVar

from litekiln.graph.errors import BackendUnavailableError, InvalidArgumentError, LitekilnError
from litekiln.kernels.backend import Backend, Program
from litekiln.kernels.cache import Cache
from litekiln.kernels.host import require_executable_memory
from litekiln.kernels.ir.primitives import Computation
from litekiln.options import Options

_logger = logging.getLogger("litekiln")
_is_compiling_only = ContextVar("is_compiling_only", default=False)


def create_backend(name: str, options: Options, cache: Cache) -> Backend:
    """Start a back end, or raise BackendUnavailableError with whatever would keep its programs from running.

    Each is imported only when wanted: LLVM is slow to load, and an OpenCL driver may not load at all.
    """
    if name == "CpuRef":
        from litekiln.kernels.reference import ReferenceBackend

        return ReferenceBackend()
    require_executable_memory()  # GpuAcc also launches its kernels from generated code
    create = _create_cpu_backend if name == "CpuAcc" else _create_gpu_backend
    try:
        return create(options, cache)
    except LitekilnError:
        raise
    except Exception as error:  # a broken library may raise anything while it is imported
        raise BackendUnavailableError(f"{name} cannot be loaded: {error}") from error


def _create_cpu_backend(options: Options, cache: Cache) -> Backend:
    from litekiln.kernels.cpu.backend import CpuBackend
    from litekiln.kernels.cpu.targets.catalogue import runnable_targets

    target = options.cpu_target
    if target is not None and target not in runnable_targets() and not _is_compiling_only.get():
        valid = ", ".join(runnable_targets())
        raise BackendUnavailableError(f"cpu-target is {target!r}; on this processor it takes {valid}")
    return CpuBackend(target, cache)


def _create_gpu_backend(options: Options, cache: Cache) -> Backend:
    from litekiln.opencl.backend import GpuBackend

    return GpuBackend(
        cache,
        options.gpu_device,
        options.gpu_tuning_level,
        options.gpu_tuning_file,
        options.reduce_fp32_to_fp16,
    )


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Delegates created inside the block accept a target that this processor lacks, and must never run."""
    token = _is_compiling_only.set(True)
    try:
        yield
    finally:
        _is_compiling_only.reset(token)


def _check_target_name(name: str) -> None:
    """A misspelled target is the caller's mistake on any machine, unlike one that this processor lacks."""
    try:
        from litekiln.kernels.cpu.targets.catalogue import TARGETS
    except Exception:  # starting the back end reports it
        return
    if name not in TARGETS:
        raise InvalidArgumentError(f"cpu-target is {name!r}; it takes {', '.join(TARGETS)}")


def _first_choices(options: Options) -> list[str]:
    """The back ends that nodes may be claimed for. TfLite's own kernels are a faster fallback than CpuRef."""
    first, *others = options.backends
    if not options.disable_tflite_runtime_fallback:
        others = [name for name in others if name != "CpuRef"]
    return [first, *others]


class Backends:
    """Those that the options list, and then the CPU's: a claimed node cannot go back to TfLite.

    Creating it raises BackendUnavailableError if there is none that nodes should be claimed for.
    """

    def __init__(self, options: Options) -> None:
        self.cache = Cache(options.cache_dir, options.cache_size << 20, is_published=_is_compiling_only.get())
        self._options = options
        self._started: dict[str, Backend] = {}
        self._warned: set[str] = set()
        if options.cpu_target is not None:
            _check_target_name(options.cpu_target)
        first = self._start_first_usable()
        later = options.backends[options.backends.index(first) :]
        self.names = list(dict.fromkeys([*later, "CpuAcc", "CpuRef"]))

    @property
    def generates_code(self) -> bool:
        """Whether programs are machine code. Those of CpuRef run through Python."""
        return self.names[0] != "CpuRef"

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
        """Warn of a back end's first failure. Its later ones go to the debug log."""
        level = logging.DEBUG if name in self._warned else logging.WARNING
        self._warned.add(name)
        _logger.log(level, "%s failed, so the next back end takes over: %r", name, error, exc_info=error)

    def _start_first_usable(self) -> str:
        problems: list[str] = []
        for name in _first_choices(self._options):
            try:
                self._start(name)
            except BackendUnavailableError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                _logger.warning("%s; using %s", problem, name)
            return name
        raise BackendUnavailableError("; ".join(dict.fromkeys(problems)))

    def _start(self, name: str) -> Backend:
        if name not in self._started:
            self._started[name] = create_backend(name, self._options, self.cache)
        return self._started[name]
