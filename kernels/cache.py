"""Keeps what back ends build (code and packed weights) on disk.

An `.entry` file holds an artifact's metadata and names its `.blob` files. A blob is named after the hash of
its bytes, which both checks it and lets entries share it. Blobs are read into the process's own memory:
a mapped file would change under the running application if someone copied over it.
A cache that cannot be read or written only makes things slower.
"""

from __future__ import annotations

import contextlib
import json
import logging
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

from litekiln.graph.tensor import Array
from litekiln.kernels import blobs
from litekiln.kernels.fingerprint import compiler_fingerprint

DEFAULT_SIZE_LIMIT = 4 << 30  # of a directory, in bytes
ARTIFACTS_IN_MEMORY = 32  # of those that are not on disk
_SUFFIXES = (".entry", ".blob", ".partial")
_NAME_LENGTH = 64
_PRIVATE, _READABLE_BY_ALL = 0o600, 0o644

_logger = logging.getLogger("litekiln")


@dataclass(frozen=True, eq=False)
class Artifact:
    metadata: dict[str, Any]  # anything that JSON can hold
    blobs: list[Array] = field(default_factory=list)  # flat arrays of uint8


class _File(NamedTuple):
    last_use: int
    size: int
    path: str


class Cache:
    """With `is_published`, other users may read its files. They hold the model's weights."""

    def __init__(
        self, directory: Path | None, size_limit: int = DEFAULT_SIZE_LIMIT, is_published: bool = False
    ) -> None:
        self.directory, self._size_limit, self.is_published = directory, size_limit, is_published
        self._unstored: dict[str, Artifact] = {}  # the most recently used comes last

    def fetch(self, key: str, build: Callable[[], Artifact]) -> Artifact:
        """The artifact for `key`, built if need be. Its metadata has been through JSON; see also `blobs`."""
        name = _name_of(key)
        artifact = self._unstored.pop(name, None)
        if artifact is None:
            if stored := self._load(name):
                return stored
            built = build()
            artifact = Artifact(json.loads(json.dumps(built.metadata)), list(map(blobs.intern, built.blobs)))
            if self._store(name, artifact):
                return artifact
        self._unstored[name] = artifact
        for old in list(self._unstored)[:-ARTIFACTS_IN_MEMORY]:
            self._unstored.pop(old, None)
        return artifact

    def load(self, key: str) -> Artifact | None:
        """What is on disk for `key`."""
        return self._load(_name_of(key))

    def save(self, key: str, artifact: Artifact) -> None:
        """Put it on disk if that can be done, in place of what `key` had."""
        self._store(_name_of(key), artifact)

    def size(self) -> int:
        """The bytes that the cache takes on disk."""
        return sum(file.size for file in self._files())

    def require_writable(self) -> None:
        """Create the directory, or raise an OSError that says why nothing can be stored."""
        if self.directory is None:
            raise PermissionError("the cache is turned off")
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        _require_trusted(self.directory, self.directory.stat())
        if not os.access(self.directory, os.W_OK):
            raise PermissionError(f"{self.directory} is read-only")

    def clear(self) -> None:
        self._trim(0)

    def _load(self, name: str) -> Artifact | None:
        if self.directory is None:
            return None
        try:
            _require_trusted(self.directory, self.directory.stat())
            path = self.directory / f"{name}.entry"
            with _open_trusted(path) as file:
                checksum, _, record = file.read().partition(b"\n")
            if checksum != blobs.digest(record).encode() or (entry := json.loads(record))["name"] != name:
                raise OSError("the entry is damaged")
            self._mark_used(path)
            paths = [self.directory / f"{blob}.blob" for blob in entry["blobs"]]
            return Artifact(entry["metadata"], list(map(self._load_blob, paths)))
        except OSError as error:
            _logger.debug("no cache entry %s: %s", name, error)
            return None

    def _load_blob(self, path: Path) -> Array:
        blob = blobs.find(path.stem)
        if blob is None:
            blob = blobs.adopt(path.stem, _read_blob(path))
        elif self.is_published:  # the file must be sound too, since it is for other processes
            _read_blob(path)
        self._mark_used(path)
        return blob

    def _store(self, name: str, artifact: Artifact) -> bool:
        if self.directory is None:
            return False
        names = [blobs.name_of(blob) for blob in artifact.blobs]
        record = json.dumps({"name": name, "metadata": artifact.metadata, "blobs": names}).encode()
        entry = blobs.digest(record).encode() + b"\n" + record
        files = {self.directory / f"{blobs.name_of(blob)}.blob": blob for blob in artifact.blobs}
        try:
            self.require_writable()
            self._require_room(self.directory, len(entry), files)
            for path, blob in files.items():
                self._store_blob(path, blob)
            self._write(self.directory / f"{name}.entry", entry)
        except OSError as error:
            if self.is_published:  # then storing it is the whole point
                raise
            _logger.info("cannot write to the cache in %s: %s", self.directory, error)
            return False
        self._trim(self._size_limit)
        return True

    def _require_room(self, directory: Path, entry_bytes: int, files: dict[Path, Array]) -> None:
        """An artifact that cannot stay must not evict the others first, and none may fill the disk."""
        total = _size_on_disk(entry_bytes) + sum(_size_on_disk(blob.nbytes) for blob in files.values())
        if total > self._size_limit:
            raise OSError(f"an entry of {total / 2**20:.1f} MiB is larger than `cache-size`")
        new = sum(blob.nbytes for path, blob in files.items() if not path.exists())
        disk = os.statvfs(directory)
        if disk.f_blocks and new > disk.f_bavail * disk.f_frsize // 2:
            raise OSError(f"an entry of {new / 2**20:.1f} MiB would take over half of the free space")

    def _store_blob(self, path: Path, blob: Array) -> None:
        try:
            _read_blob(path)
            self._mark_used(path)
        except OSError:
            self._write(path, blob.data)

    def _write(self, path: Path, data: bytes | memoryview) -> None:
        """Readers see the whole file or none of it."""
        partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE), "wb") as file:
                file.write(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        self._mark_used(path)

    def _mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.utime(path)
            if self.is_published:
                path.chmod(_READABLE_BY_ALL)

    def _files(self) -> Iterator[_File]:
        """The cache's own files. The directory may hold others."""
        if self.directory is None:
            return
        with contextlib.suppress(OSError), os.scandir(self.directory) as entries:
            for entry in entries:
                if entry.name.endswith(_SUFFIXES) and entry.name.find(".") == _NAME_LENGTH:
                    with contextlib.suppress(OSError):
                        status = entry.stat()
                        yield _File(status.st_mtime_ns, _size_on_disk(status.st_size), entry.path)

    def _trim(self, size_limit: int) -> None:
        total = 0
        for file in sorted(self._files(), reverse=True):
            total += file.size
            if total > size_limit:
                with contextlib.suppress(OSError):
                    os.unlink(file.path)


def _name_of(key: str) -> str:
    return blobs.digest(f"{compiler_fingerprint()} {key}".encode())


def _size_on_disk(byte_count: int) -> int:
    return max(byte_count, mmap.PAGESIZE)


def _require_trusted(path: Path, status: os.stat_result) -> None:
    """The cache holds code that this process will run. Root may fill it, as in a container image."""
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path}")


@contextlib.contextmanager
def _open_trusted(path: Path) -> Iterator[BufferedReader]:
    with path.open("rb") as file:
        _require_trusted(path, os.fstat(file.fileno()))
        yield file


def _read_blob(path: Path) -> Array:
    with _open_trusted(path) as file:
        contents = blobs.allocate(os.fstat(file.fileno()).st_size)
        count = file.readinto(contents.data)
    if count != len(contents) or blobs.digest(contents) != path.stem:
        raise OSError(f"{path.name} is damaged")
    return contents
