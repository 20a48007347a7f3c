"""Keeps what back ends build (code and packed weights) on disk, and shares it in memory.

An `.entry` file holds an artifact's metadata and names its `.blob` files. A blob is named after the hash
of its bytes, which both checks it and lets shapes, interpreters and processes map the same pages.
A cache that cannot be read or written only makes things slower.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import logging
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.fingerprint import compiler_fingerprint

SIZE_LIMIT = 1 << 30  # of a directory, in bytes
ARTIFACTS_IN_MEMORY = 32  # of those that are not on disk
ALIGNMENT = 64
_SUFFIXES = (".entry", ".blob", ".partial")

_logger = logging.getLogger("litekiln")
_live_blobs: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Artifact:
    metadata: dict[str, Any]  # anything that JSON can hold
    blobs: list[Array] = field(default_factory=list)  # flat arrays of uint8


class Cache:
    def __init__(self, directory: Path | None, size_limit: int = SIZE_LIMIT) -> None:
        self.directory, self._size_limit = directory, size_limit
        self._unstored: dict[str, Artifact] = {}  # the most recently used comes last

    def fetch(self, key: str, build: Callable[[], Artifact]) -> Artifact:
        """The artifact for `key`, built if need be.

        Its metadata has been through JSON. Its blobs are read-only, aligned to 64 bytes, and valid for as
        long as the caller holds them.
        """
        name = _digest(f"{compiler_fingerprint()} {key}".encode())
        artifact = self._unstored.pop(name, None)
        if artifact is None:
            if stored := self._load(name):
                return stored
            built = build()
            blobs = [np.ascontiguousarray(blob).reshape(-1).view(np.uint8) for blob in built.blobs]
            names = [_digest(blob) for blob in blobs]
            record = json.dumps({"name": name, "metadata": built.metadata, "blobs": names}).encode()
            if self._store(name, record, dict(zip(names, blobs, strict=True))) and (
                stored := self._load(name)
            ):
                return stored
            artifact = Artifact(json.loads(record)["metadata"], list(map(_shared_copy, names, blobs)))
        self._unstored[name] = artifact
        for old in list(self._unstored)[:-ARTIFACTS_IN_MEMORY]:
            self._unstored.pop(old, None)
        return artifact

    def size(self) -> int:
        """The bytes that the cache takes on disk."""
        return sum(size for _, size, _ in self._files())

    def require_writable(self) -> None:
        """Create the directory, or raise an OSError that says why nothing can be stored."""
        if self.directory is None:
            raise PermissionError("the cache is turned off")
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        _require_private(self.directory, self.directory.stat())
        if not os.access(self.directory, os.W_OK):
            raise PermissionError(f"{self.directory} is read-only")

    def clear(self) -> None:
        self._trim(0)

    def _load(self, name: str) -> Artifact | None:
        if self.directory is None:
            return None
        try:
            _require_private(self.directory, self.directory.stat())
            with _open_private(self.directory / f"{name}.entry") as file:
                checksum, _, record = file.read().partition(b"\n")
            if checksum != _digest(record).encode() or (entry := json.loads(record))["name"] != name:
                raise OSError("the entry is damaged")
            return Artifact(entry["metadata"], [_load_blob(self.directory, blob) for blob in entry["blobs"]])
        except OSError as error:
            _logger.debug("no cache entry %s: %s", name, error)
            return None

    def _store(self, name: str, record: bytes, blobs: dict[str, Array]) -> bool:
        if self.directory is None:
            return False
        try:
            self.require_writable()
            for blob_name, blob in blobs.items():
                path = self.directory / f"{blob_name}.blob"
                try:
                    _read_blob(path)  # a sound file stays, since other processes may share its pages
                except OSError:
                    _write_atomically(path, blob.data)
            _write_atomically(self.directory / f"{name}.entry", _digest(record).encode() + b"\n" + record)
        except OSError as error:
            _logger.info("cannot write to the cache in %s: %s", self.directory, error)
            return False
        self._trim(self._size_limit)
        return True

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """Each file's time of last use, size and path. The directory may hold others, which are not ours."""
        if self.directory is None:
            return
        with contextlib.suppress(OSError), os.scandir(self.directory) as entries:
            for entry in entries:
                if entry.name.endswith(_SUFFIXES) and entry.name.find(".") == 64:
                    with contextlib.suppress(OSError):
                        status = entry.stat()
                        yield status.st_mtime_ns, max(status.st_size, mmap.PAGESIZE), entry.path

    def _trim(self, size_limit: int) -> None:
        total = 0
        for _, size, path in sorted(self._files(), reverse=True):
            total += size
            if total > size_limit:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _require_private(path: Path, status: os.stat_result) -> None:
    """The cache holds code that this process will run. Root may fill it, as in a container image."""
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path}")


@contextlib.contextmanager
def _open_private(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        _require_private(path, os.fstat(file.fileno()))
        _mark_used(path)
        yield file


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _write_atomically(path: Path, data: bytes | memoryview) -> None:
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _load_blob(directory: Path, name: str) -> Array:
    path, blob = directory / f"{name}.blob", _live_blobs.get(name)
    if blob is None:
        return _live_blobs.setdefault(name, _read_blob(path))
    _mark_used(path)
    return blob


def _read_blob(path: Path) -> Array:
    with _open_private(path) as file:
        size = os.fstat(file.fileno()).st_size
        is_small = size < mmap.PAGESIZE
        blob = _aligned_copy(np.frombuffer(file.read(), np.uint8)) if is_small else _map(file.fileno(), size)
    if _digest(blob) != path.stem:
        raise OSError(f"{path.name} is damaged")
    return blob


def _shared_copy(name: str, blob: Array) -> Array:
    live = _live_blobs.get(name)
    return _live_blobs.setdefault(name, _aligned_copy(blob)) if live is None else live


def _aligned_copy(blob: Array) -> Array:
    room = np.empty(len(blob) + ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % ALIGNMENT :][: len(blob)]
    copy[:] = blob
    copy.flags.writeable = False
    return copy


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Mapping:
    """Read-only pages of a file. Python's own `mmap` would hold a file descriptor for each blob."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        # At exit, a daemon thread may still be running on these weights.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def _map(descriptor: int, size: int) -> Array:
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), "cannot map a blob")
    return np.asarray(_Mapping(address, size))
