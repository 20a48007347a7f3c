"""Starts the back ends, and moves on to the next when one fails."""

from __future__ import annotations

import contextlib
import importlib
import logging
from collections.abc import Container, Iterator
from contextvars import ContextVar

from litekiln.graph.errors import (
    BackendUnavailableError,
    CodeGenerationUnavailableError,
    InvalidArgumentError,
    LitekilnError,
)
from litekiln.kernels.backend import Backend, DeclinedError, Program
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
    try:
        require_executable_memory()
        importlib.import_module("litekiln.kernels.llvm.jit")  # GpuAcc also launches from generated code
    except LitekilnError:
        raise
    except Exception as error:  # a broken library may raise anything while it is imported
        raise CodeGenerationUnavailableError(f"{name} cannot be loaded: {error}") from error
    create = _create_cpu_backend if name == "CpuAcc" else _create_gpu_backend
    try:
        return create(options, cache)
    except LitekilnError:
        raise
    except Exception as error:
        raise BackendUnavailableError(f"{name} cannot be loaded: {error}") from error


def _create_cpu_backend(options: Options, cache: Cache) -> Backend:
    from litekiln.kernels.cpu.backend import CpuBackend

    return CpuBackend(options.cpu_target, cache)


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


def _check_target(name: str) -> None:
    try:
        from litekiln.kernels.cpu.targets.catalogue import TARGETS, runnable_targets

        valid = list(TARGETS if _is_compiling_only.get() else runnable_targets())
    except Exception:  # LLVM is broken, which starting the back end reports
        return
    if name not in valid:
        raise InvalidArgumentError(f"cpu-target is {name!r}; on this processor it takes {', '.join(valid)}")


class Backends:
    """Those that the options list, and then the CPU's: a claimed node cannot go back to TfLite.

    Creating it raises BackendUnavailableError if none of those listed can start.
    """

    def __init__(self, options: Options) -> None:
        self.cache = Cache(options.cache_dir, options.cache_size << 20, is_published=_is_compiling_only.get())
        self._options = options
        self._started: dict[str, Backend] = {}
        self._warned: set[str] = set()
        if options.cpu_target is not None:
            _check_target(options.cpu_target)
        first = self._start_first_usable()
        later = options.backends[options.backends.index(first) :]
        self.names = list(dict.fromkeys([*later, "CpuAcc", "CpuRef"]))

    @property
    def generates_code(self) -> bool:
        """Whether programs are machine code. Those of CpuRef run through Python."""
        return self.names[0] != "CpuRef"

    def compile(
        self, computation: Computation, key: str, tuning_key: str | None, failed: Container[str]
    ) -> tuple[str, Program]:
        """The first back end that is not in `failed` and can compile it, and its program."""
        for name in self.names:
            if name == "CpuRef":
                break
            if name not in failed:
                try:
                    return name, self._start(name).compile(computation, key, tuning_key)
                except DeclinedError as reason:
                    _logger.info("%s passes a partition on: %s", name, reason)
                except Exception as error:
                    self.report_failure(name, error)
        return "CpuRef", self._start("CpuRef").compile(computation, key)

    def for_free_sizes(self, failed: Container[str] = ()) -> Backend | None:
        """The first back end that is not in `failed`, if it compiles one program for all sizes."""
        name = next(name for name in self.names if name not in failed or name == "CpuRef")
        backend = self._started.get(name)
        return backend if backend and backend.takes_free_sizes else None

    def report_failure(self, name: str, error: Exception) -> None:
        """Warn of a back end's first failure. Its later ones go to the debug log."""
        level = logging.DEBUG if name in self._warned else logging.WARNING
        self._warned.add(name)
        _logger.log(level, "%s failed, so the next back end takes over: %r", name, error, exc_info=error)

    def _start_first_usable(self) -> str:
        problems: list[str] = []
        for name in self._options.backends:
            try:
                self._start(name)
            except BackendUnavailableError as error:
                is_strict = self._options.disable_tflite_runtime_fallback
                if isinstance(error, CodeGenerationUnavailableError) and not is_strict:
                    raise  # only CpuRef is left, and TfLite's own kernels are faster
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
