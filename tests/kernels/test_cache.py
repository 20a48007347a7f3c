import errno
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from litekiln.kernels import cache as cache_module
from litekiln.kernels.cache import Artifact, Cache

SIZES = (0, 10, 50_000)


class Recipe:
    """Counts how often it is built."""

    def __init__(self, seed=0):
        self.seed, self.builds = seed, 0

    def blobs(self):
        return [np.random.default_rng(self.seed).integers(0, 256, size, np.uint8) for size in SIZES]

    def __call__(self):
        self.builds += 1
        return Artifact({"seed": self.seed, "shape": (1, 2)}, self.blobs())

    def fetch(self, cache, key="key"):
        artifact = cache.fetch(key, self)
        assert artifact.metadata == {"seed": self.seed, "shape": [1, 2]}
        for blob, expected in zip(artifact.blobs, self.blobs(), strict=True):
            np.testing.assert_array_equal(blob, expected)
            assert not blob.flags.writeable
            assert not blob.size or blob.ctypes.data % 64 == 0
        return artifact


def test_an_artifact_is_built_once_and_held_once(tmp_path):
    recipe = Recipe()
    first, second = (recipe.fetch(Cache(tmp_path)).blobs[2] for _ in range(2))
    assert (recipe.builds, first is second) == (1, True)
    freed = weakref.ref(first)
    del first, second
    assert freed() is None


@pytest.mark.parametrize("is_on_disk", [True, False])
def test_equal_blobs_share_memory_across_keys(tmp_path, is_on_disk):
    first, second = (Recipe().fetch(Cache(tmp_path if is_on_disk else None), key) for key in "ab")
    assert np.shares_memory(first.blobs[2], second.blobs[2])
    assert len(list(tmp_path.glob("*.blob"))) == len(SIZES) * is_on_disk


def test_without_a_directory_only_recent_artifacts_are_kept(monkeypatch):
    monkeypatch.setattr(cache_module, "ARTIFACTS_IN_MEMORY", 2)
    cache, recipe = Cache(None), Recipe()
    builds = [recipe.fetch(cache, key) and recipe.builds for key in "abacab"]
    assert builds == [1, 2, 2, 3, 3, 4]


def test_the_generators_source_is_part_of_the_key(tmp_path, monkeypatch):
    recipe = Recipe()
    recipe.fetch(Cache(tmp_path))
    monkeypatch.setattr(cache_module, "compiler_fingerprint", lambda: "edited")
    recipe.fetch(Cache(tmp_path))
    assert recipe.builds == 2


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2")),
    "removed": Path.unlink,
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("pattern", ["*.entry", "*.blob"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_rebuilt_and_repaired(tmp_path, pattern, damage):
    recipe = Recipe()
    recipe.fetch(Cache(tmp_path))
    damage(max(tmp_path.glob(pattern), key=os.path.getsize))
    for _ in range(2):
        recipe.fetch(Cache(tmp_path))
    assert recipe.builds == 2


def test_a_directory_that_others_can_write_is_neither_read_nor_written(tmp_path):
    recipe = Recipe()
    recipe.fetch(Cache(tmp_path))
    before = set(tmp_path.iterdir())
    tmp_path.chmod(0o777)
    for key in ("key", "another"):
        recipe.fetch(Cache(tmp_path), key)
    assert (recipe.builds, set(tmp_path.iterdir())) == (3, before)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_still_serves_what_it_has(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    old, new, cache = Recipe(1), Recipe(2), Cache(tmp_path)
    old.fetch(Cache(tmp_path), "old")
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    for _ in range(2):
        old.fetch(cache, "old")
        new.fetch(cache, "new")
    assert (old.builds, new.builds) == (1, 1)
    assert not list(tmp_path.glob("*.partial"))


def test_overwriting_the_files_changes_nothing_that_is_in_use(tmp_path):
    recipe = Recipe()
    recipe.fetch(Cache(tmp_path))
    artifact = recipe.fetch(Cache(tmp_path))
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert recipe.builds == 1
    np.testing.assert_array_equal(artifact.blobs[2], recipe.blobs()[2])


def test_files_are_private_until_they_are_published(tmp_path):
    def modes():
        return {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}

    recipe = Recipe()
    recipe.fetch(Cache(tmp_path))
    assert modes() == {0o600}
    recipe.fetch(Cache(tmp_path, is_published=True))
    Recipe(1).fetch(Cache(tmp_path, is_published=True), "new")
    assert (recipe.builds, modes()) == (1, {0o644})


def test_an_artifact_over_the_limit_evicts_nothing(tmp_path):
    def large():
        return Artifact({}, [np.ones(200_000, np.uint8)])

    Recipe().fetch(Cache(tmp_path))
    before = set(tmp_path.iterdir())
    assert Cache(tmp_path, size_limit=150_000).fetch("large", large).blobs[0].sum() == 200_000
    assert set(tmp_path.iterdir()) == before
    with pytest.raises(OSError, match="larger than `cache-size`"):
        Cache(tmp_path, size_limit=150_000, is_published=True).fetch("large", large)


def test_the_cache_never_fills_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=1000, f_bavail=20, f_frsize=4096))
    Recipe().fetch(Cache(tmp_path))
    assert not list(tmp_path.iterdir())


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    cache, recipes = Cache(tmp_path, size_limit=150_000), [Recipe(seed) for seed in range(3)]
    (tmp_path / "notes.blob").write_text("not the cache's")
    for number in (0, 1, 0, 2, 0):
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        recipes[number].fetch(cache, str(number))
    assert 0 < cache.size() <= 150_000
    recipes[1].fetch(cache, "1")
    assert [recipe.builds for recipe in recipes] == [1, 2, 1]
    cache.clear()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.blob"]


def test_writers_and_evictions_may_race(tmp_path):
    def fetch(number):
        return Recipe(number % 5).fetch(Cache(tmp_path, size_limit=150_000), str(number % 5)).metadata["seed"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(fetch, range(100))) == [number % 5 for number in range(100)]
