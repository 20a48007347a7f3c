"""Compiles a growing module on a second thread. LLVM takes about as long as the Python that feeds it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from litekiln.kernels.llvm.function import Module
from litekiln.kernels.llvm.jit import Processor, compile_object

_BATCH_CHARACTERS = 200_000


class Batches:
    """A context manager. The module's functions must not call each other."""

    def __init__(self, processor: Processor) -> None:
        self._processor, self._executor = processor, ThreadPoolExecutor(1, "litekiln")
        self._results: list[Callable[[], bytes]] = []
        self._taken = 0

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def offer(self, module: Module) -> None:
        """Start on the new functions, if there are enough."""
        if module.size_from(self._taken) >= _BATCH_CHARACTERS:
            work = partial(compile_object, module.tail(self._taken), self._processor)
            self._taken = len(module)
            try:
                self._results.append(self._executor.submit(work).result)
            except RuntimeError:  # no thread can be had, as when Python is exiting
                self._results.append(work)

    def finish(self, module: Module) -> list[bytes]:
        """Object files that hold every function between them."""
        last = compile_object(module.tail(self._taken), self._processor)
        return [*(result() for result in self._results), last]
