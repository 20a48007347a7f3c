"""LLVM itself: from IR to an object file, and from an object file to callable addresses."""

from __future__ import annotations

import platform
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm
import numpy as np

from litekiln.kernels import host
from litekiln.kernels.cache import Artifact, Cache

if TYPE_CHECKING:
    from litekiln.kernels.llvm.function import Module

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Erratum 835769: on a Cortex-A53, a 64-bit multiply-add right after a load or a store may give a wrong sum.
A53_WORKAROUND = "+fix-cortex-a53-835769"

host.hold_during_forks(llvm.ffi.lib._lock)  # llvmlite takes it for every call, and has no public name for it


@dataclass(frozen=True)
class Processor:
    """What LLVM generates code for. The default is the least of this machine's architecture."""

    architecture: str = platform.machine()
    name: str = ""
    features: str = ""


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(processor: Processor) -> Any:
    _initialize()
    target = llvm.Target.from_triple(f"{processor.architecture}-unknown-linux-gnu")
    features = A53_WORKAROUND if processor == Processor("aarch64") else processor.features
    return target.create_target_machine(processor.name, features, opt=2, reloc="pic", codemodel="small")


def _parse(text: str) -> Any:
    # A context keeps every constant that it has seen, so each module gets its own.
    return llvm.parse_assembly(text, llvm.create_context())


def _verified(module: Module) -> Any:
    parsed = _parse(str(module))
    parsed.verify()  # code generation aborts the process on IR that is not valid
    return parsed


def compile_object(module: Module, processor: Processor) -> bytes:
    with _verified(module) as parsed, _machine(processor) as machine:
        return bytes(machine.emit_object(parsed))


def compile_assembly(module: Module, processor: Processor) -> str:
    with _verified(module) as parsed, _machine(processor) as machine:
        return str(machine.emit_assembly(parsed))


class Library:
    """Object files loaded into this process. Their code lives as long as this does."""

    def __init__(self, *objects: bytes) -> None:
        host.require_executable_memory()
        # llvmlite's own memory manager keeps code and constants together, as the small code model needs.
        self._engine = llvm.create_mcjit_compiler(_parse(""), _machine(Processor()), use_lmm=True)
        # In a cycle of garbage, the engine's context could otherwise be finalised before the engine.
        weakref.finalize(self, self._engine.close).atexit = False
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def keep_forever(self) -> Library:
        """Leave the code mapped while Python exits, for threads that are still running it."""
        host.keep_forever(self)
        return self


def cached_library(store: Cache, name: str, write: Callable[[], Module]) -> Library:
    """Support code that is the same for every model, and for every processor of this architecture."""

    def build() -> Artifact:
        return Artifact({}, [np.frombuffer(compile_object(write(), Processor()), np.uint8)])

    return Library(store.fetch(f"{name} {Processor()} {LLVM_VERSION}", build).blobs[0].tobytes())
