"""Compiles a growing module on a second thread. LLVM takes about as long as the Python that feeds it."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from dataclasses import dataclass

from litekiln.kernels.cancellation import check_cancelled
from litekiln.kernels.llvm.function import Module
from litekiln.kernels.llvm.jit import Processor, compile_object
from litekiln.kernels.progress import report_progress

_BATCH_CHARACTERS = 200_000


@dataclass
class _Batch:
    module: Module
    object_file: bytes | None = None


class Batches:
    """A context manager. The module's functions must not call each other.

    The thread only gives a head start: `finish` compiles whatever it has not. It is no ThreadPoolExecutor's,
    because a fork takes the executors' lock first, and then waits for the compilation to end.
    """

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._batches: list[_Batch] = []
        self._waiting: deque[_Batch] = deque()
        self._thread: threading.Thread | None = None
        self._taken = 0  # how many of the module's functions are in batches

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_thread()

    def offer(self, module: Module) -> None:
        """Start on the module's new functions, if there are enough."""
        check_cancelled()
        if module.size_from(self._taken) >= _BATCH_CHARACTERS:
            self._waiting.append(self._take(module))
        if self._waiting and not (self._thread and self._thread.is_alive()):
            self._start_thread()

    def finish(self, module: Module) -> list[bytes]:
        """Object files that hold every function between them."""
        self._take(module)
        self._stop_thread()  # LLVM serves one thread at a time anyway
        objects = []
        for number, batch in enumerate(self._batches, 1):
            report_progress(f"making machine code, part {number} of {len(self._batches)}")
            objects.append(self._compile(batch))
        return objects

    def _take(self, module: Module) -> _Batch:
        batch = _Batch(module.tail(self._taken))
        self._taken = len(module)
        self._batches.append(batch)
        return batch

    def _compile(self, batch: _Batch) -> bytes:
        if batch.object_file is None:
            check_cancelled()
            batch.object_file = compile_object(batch.module, self._processor)
        return batch.object_file

    def _compile_waiting(self) -> None:
        # An empty queue ends the thread. So does a failure, which `finish` meets again and raises.
        with contextlib.suppress(Exception):
            while True:
                self._compile(self._waiting.popleft())

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._compile_waiting, name="litekiln")
        with contextlib.suppress(RuntimeError):  # no thread can be had, as when Python is exiting
            thread.start()
            self._thread = thread

    def _stop_thread(self) -> None:
        self._waiting.clear()
        if self._thread:
            self._thread.join()
