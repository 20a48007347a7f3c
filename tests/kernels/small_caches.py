"""Sends small computations down the paths of large ones."""

import contextlib
from dataclasses import replace
from unittest import mock

from litekiln.kernels.cpu.targets.catalogue import TARGETS
from litekiln.kernels.cpu.targets.target import Caches

_CPU = "litekiln.kernels.cpu"


@contextlib.contextmanager
def eager_threads():
    with (
        mock.patch(f"{_CPU}.planning.thread_counts._CYCLES_PER_THREAD", 10),
        mock.patch(f"{_CPU}.planning.thread_counts._CYCLES_PER_REGION", 10),
        mock.patch(f"{_CPU}.planning.thread_counts._PIXELS_PER_REGION", 1),
        mock.patch(f"{_CPU}.planning.thread_counts._WARM_UPS_PER_REGION", 0),
        mock.patch(f"{_CPU}.loops.copies._LONG_COPY_BYTES", 512),
    ):
        yield


@contextlib.contextmanager
def small_caches(cache_bytes=64):
    """Every batch then runs image by image, and every chain in bands, where that is possible at all."""
    caches = Caches(cache_bytes, cache_bytes)
    with (
        mock.patch.dict(TARGETS, {name: replace(target, caches=caches) for name, target in TARGETS.items()}),
        mock.patch(f"{_CPU}.planning.bands._LEAST_GAIN", -1e6),
        mock.patch(f"{_CPU}.planning.bands._FEWEST_BANDS", 2),
        mock.patch(f"{_CPU}.planning.bands._EXPECTED_WARM_UPS", 0),
        mock.patch(f"{_CPU}.planning.image_loops._needs_whole_batch", lambda *_: False),
    ):
        yield
