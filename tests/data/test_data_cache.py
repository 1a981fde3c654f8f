import errno
import fcntl
import os
import shutil
import sys
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from singa_py.data import cache
from singa_py.data.files import DataFile
from singa_py.data.formats.registry import FORMATS
from singa_py.errors import JobError
from singa_py.job import prepare
from tests.data.formats.tables.tables import job_for, read, values


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SINGA_PY_DATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def use(key, builds):
    def build(folder):
        builds.append(key)
        (folder / "data").write_text("values")

    with cache.entry(key, build) as folder:
        return (folder / "data").read_text()


def test_an_entry_is_built_once_by_whoever_comes_first(root):
    builds = []
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, "aaaa", [builds] * 4)) == {"values"}
    assert builds == ["a"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "data").write_text("valuez"),
        lambda folder: (folder / "data").unlink(),
        lambda folder: (folder / "checksums").unlink(),
        shutil.rmtree,
    ],
)
def test_a_damaged_entry_is_rebuilt(root, damage):
    use("a", [])
    damage(root / "a")
    assert use("a", builds := []) == "values"
    assert builds == ["a"]


def test_old_entries_and_those_past_the_size_go(root, monkeypatch):
    for key in "abc":
        use(key, [])
    os.utime(root / "b.lock", (0, 0))
    use("d", [])
    assert sorted(path.name for path in root.glob("?")) == ["a", "c", "d"]
    monkeypatch.setattr(cache, "_KEPT_BYTES", 0)
    with cache.entry("c", None):
        use("e", [])
    assert sorted(path.name for path in root.iterdir()) == ["c", "c.lock", "e", "e.lock"]


def test_a_cache_that_cannot_be_made_only_costs_time(root):
    root.write_text("a file")
    assert values(read(root.parent, "a,y\n5,0\n7,1\n")) == ([[5], [7]], [0, 1])


def test_a_failure_to_write_is_explained_and_leaves_no_entry(root):
    with pytest.raises(JobError, match="set SINGA_PY_DATA_CACHE"):
        cache.entry("a", lambda folder: (folder / "no" / "data").write_text("")).__enter__()
    assert not (root / "a").exists()


def test_tables_are_keyed_by_content_and_settings(root, tmp_path):
    read(tmp_path, "a,y\n5,0\n7,1\n")
    (tmp_path / "moved").write_text("a,y\n5,0\n7,1\n")
    assert read(tmp_path, "", train="moved").splits["train"].files["x"].path.name == "moved"
    assert len(list(root.glob("*/checksums"))) == 1
    assert values(read(tmp_path, "a,y\n6,0\n7,1\n"))[0] == [[6], [7]]
    assert values(read(tmp_path, "a,y\n6,0\n7,1\n", target=0))[0] == [[0], [1]]


def test_the_key_covers_the_files_the_settings_and_the_code(root, tmp_path, monkeypatch):
    package, builds = tmp_path / "data", []
    (package / "a" / "b").mkdir(parents=True)
    paths = file, nested, other = tmp_path / "in", package / "a/b/c.py", tmp_path / "other.py"
    for path in paths:
        path.write_text("1")
    monkeypatch.setattr(cache.data, "__file__", str(package / "__init__.py"))
    module = types.ModuleType("other")
    module.__file__ = str(other)

    def builds_again(settings=1):
        before = len(builds)
        cache._code_digest.cache_clear()  # as in a new process

        def build(folder):
            builds.append((folder / "values").write_text("values"))

        with cache.prepared([DataFile(file, "")], settings, build, [module]):
            return len(builds) > before

    assert builds_again() and not builds_again() and builds_again(settings=2)
    for path in file, nested, other:
        path.write_text("2")
        assert builds_again() and not builds_again()


def test_the_code_of_every_format_lies_in_the_package_that_the_key_covers():
    for row in FORMATS.values():
        for code in row.load, row.encoding:
            assert code.__module__.startswith(f"{cache.data.__name__}.")


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(root, tmp_path):
    (file := tmp_path / "in").write_text("1")
    prepared = cache.prepared([DataFile(file, "")], None, lambda folder: os.utime(file, (0, 0)))
    with pytest.raises(JobError, match="changed while it was being read"):
        prepared.__enter__()
    assert not list(root.glob("*/"))


def test_a_prepared_table_is_mapped_and_not_copied(root, tmp_path):
    job = job_for(tmp_path, "a,b_id,y\n" + "1,2,p\n2,3,q\n" * 1_000_000, holdout=0.01)
    prepare(job)
    tracemalloc.start()
    try:
        prepare(job)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The search for leaks takes 5 MB, for a sample of rows whose size has a limit.
    assert peak < 7_600_000, "the smallest column takes more"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self/maps")
def test_an_entry_stays_while_it_is_mapped_even_without_flock(root, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(cache, "_KEPT_BYTES", 0)
    use("mapped", [])
    with cache.entry("mapped", None) as folder:
        mapped = np.memmap(folder / "data", mode="r")
    use("b", [])
    assert folder.exists()
    del mapped
    use("c", [])
    assert not folder.exists()


def test_a_reader_waits_for_no_lock(root):
    use("a", [])
    with (root / "a.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert use("a", []) == "values"
