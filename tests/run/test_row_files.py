import hashlib
import itertools
import os
import shutil
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from singa_py.errors import RunError
from singa_py.run import checkpoints, digest, durable, rows
from tests.run.folders import flip_bit, folder_at, with_rows
from tests.run.test_folder import room_for, saved_steps

KEYS = {"model/a": 4, "model/b": 1, "updater/squares/a": 4}


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """Small files, so that small tables fill many."""
    monkeypatch.setattr(rows, "FILE_BYTES", 4096)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def changes(step, count=20, among=500):
    random = np.random.default_rng(step)
    return {
        key: (
            np.sort(random.choice(among, size, replace=False)),
            random.random((size, width), np.float32),
        )
        for key, width in KEYS.items()
        for size in [0 if key == "model/b" and step % 3 else count]
    }


def flat(chunks):
    """The plain meaning of a chain: a dict that later rows overwrite."""
    return {
        (key, row): values
        for chunk in chunks
        for key, (ids, array) in chunk.items()
        for row, values in zip(ids.tolist(), array.tolist(), strict=True)
    }


def save_steps(folder, steps):
    for step in steps:
        folder.save(with_rows(step, changes(step)))


def assert_holds(checkpoint, step):
    assert checkpoint.step == step
    assert flat(checkpoint.row_chunks()) == flat(map(changes, range(1, step + 1)))


def chain_of(path, step):
    return checkpoints.read(checkpoints.newest_first(path / "checkpoints")[step])[0].chain


def test_every_kept_checkpoint_holds_its_rows_and_nothing_else_is_left(tmp_path):
    for steps in (range(1, 31), range(31, 61)):
        with folder_at(tmp_path, keep=4) as folder:
            folder.resume(pytest.fail)
            save_steps(folder, steps)
    assert saved_steps(tmp_path) == [57, 58, 59, 60]
    listed = set()
    for step, path in checkpoints.newest_first(tmp_path / "checkpoints").items():
        checkpoint, _ = checkpoints.read(path)
        assert_holds(checkpoint, step)
        listed |= {file.name for file in checkpoint.chain.files}
    assert listed == {f"rows/{path.name}" for path in tmp_path.glob("checkpoints/rows/*")}
    for path in tmp_path.glob("checkpoints/rows/*"):
        assert path.name == f"{hashlib.sha256(path.read_bytes()).hexdigest()}.safetensors"
        assert {name.split("/")[0] for name in load_file(path)} == {"ids", "values"}


@pytest.mark.parametrize(("first", "later"), [(20_000, 50), (300, 300), (50, 50)], ids=str)
def test_cost_follows_the_changes_and_the_chain_stays_short(tmp_path, monkeypatch, first, later):
    written, replace = [], durable.replace

    def counted(path, content, check):
        pieces = list(content)
        written.append(sum(map(len, pieces)) * (path.parent.name == "rows"))
        replace(path, pieces, check=check)

    monkeypatch.setattr(rows, "FILE_BYTES", 1 << 16)
    among, saves, row_bytes = max(first, 300), 90, 2 * (8 + 16)
    with folder_at(tmp_path) as folder:
        folder.save(with_rows(1, changes(1, first, among)))
        folder.wait()
        monkeypatch.setattr(durable, "replace", counted)
        for step in range(2, 2 + saves):
            folder.save(with_rows(step, changes(step, later, among)))
        folder.wait()  # leaving gives up a merge
    assert sum(written) < 4 * saves * later * row_bytes
    chain = chain_of(tmp_path, 1 + saves)
    assert len(chain.deltas) < 20
    assert sum(file.size for file in chain.files) < 5 * among * row_bytes


def test_the_time_of_a_merge_counts_towards_the_next_interval(tmp_path, monkeypatch):
    clock, merged = SimpleNamespace(now=0), rows.Chain.merged

    def slowly(chain):
        clock.now += 7
        yield from merged(chain)

    monkeypatch.setattr(rows.Chain, "merged", slowly)
    monkeypatch.setattr("singa_py.run.writer.time", SimpleNamespace(monotonic=lambda: clock.now))
    with folder_at(tmp_path) as folder:
        for step in (1, 2, 3):
            folder.save(with_rows(step, changes(1)))
        folder.wait()
        folder._writer._thread.submit(int).result()  # it runs after the merge's turn
        assert folder.save_seconds == 7


def test_merge_takes_turns_with_saves_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "FILE_BYTES", 1 << 16)
    ids = np.arange(60_000)
    deltas = [{"model/a": (ids + k, np.full((len(ids), 16), k, np.float32))} for k in range(4)]
    few = {"model/a": (np.int64([7]), np.full((1, 16), 9, np.float32))}
    monkeypatch.setattr("singa_py.run.writer._MERGE_PACE", 1)
    # pathlib interns file names. Growing Python's table of those would add megabytes to the peak.
    monkeypatch.setattr("sys.intern", str)
    tracemalloc.start()
    with folder_at(tmp_path) as folder:
        for step, changed in enumerate([*deltas[:3], *[few] * 3, deltas[3], few, few], 1):
            folder.save(with_rows(step, changed))
        folder.wait()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        checkpoint = folder.resume(pytest.fail)
    assert peak < deltas[0]["model/a"][1].nbytes / 2
    assert len(checkpoint.chain.deltas) < 9
    table = np.full(len(ids) + 3, -1.0)
    for chunk in checkpoint.row_chunks():
        table[chunk["model/a"][0]] = chunk["model/a"][1][:, 0]
    assert table.tolist() == [0, 1, 2, 3, 3, 3, 3, 9] + [3] * (len(ids) - 5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.remove, "is missing"),
        (lambda path: flip_bit(path, -1), "does not match"),
        (lambda path: os.truncate(path, 100), "does not match"),
    ],
    ids=["missing", "value", "truncated"],
)
def test_bad_row_file_is_reported_and_the_last_good_checkpoint_taken(tmp_path, damage, cause):
    with folder_at(tmp_path) as folder:
        save_steps(folder, (1, 2, 3))
    name = chain_of(tmp_path, 2).files[-1].name
    damage(tmp_path / "checkpoints" / name)
    notices = []
    with folder_at(tmp_path) as folder:
        assert_holds(folder.resume(notices.append), 1)
        save_steps(folder, (2, 3, 4))
        assert_holds(folder.resume(pytest.fail), 4)
    assert len(notices) == 2 and all(f"{name} {cause}" in notice for notice in notices)


def test_damage_that_a_merge_meets_is_reported_and_training_goes_on(tmp_path):
    notices = []
    with folder_at(tmp_path) as folder:
        folder.resume(notices.append)
        save_steps(folder, [1])
        folder.wait()
        flip_bit(next(tmp_path.glob("checkpoints/rows/*")), -1)
        save_steps(folder, range(2, 9))
        folder.finish({}, {}, {})
    [notice] = notices
    assert "does not match its checksum. Training goes on" in notice


def test_rollback_sets_later_checkpoints_aside_whole_and_never_mixes_attempts(tmp_path):
    with folder_at(tmp_path) as folder:
        save_steps(folder, (1, 2))
        folder.save(with_rows(3, changes(99)))
        assert_holds(folder.resume(pytest.fail, before=2), 2)
        save_steps(folder, range(3, 12))
        assert_holds(folder.resume(pytest.fail), 11)
    aside, _ = checkpoints.read(tmp_path / "checkpoints/step-000000003.safetensors.suspect")
    assert flat(aside.row_chunks()) == flat(map(changes, (1, 2, 99)))


def test_kill_around_any_write_loses_nothing_that_counted(tmp_path, monkeypatch):
    """A copy of the folder taken at some moment is what a kill at that moment leaves."""
    path, numbers, copies = tmp_path / "run", itertools.count(), []

    def copy_folder(descriptor):
        copies.append(shutil.copytree(path, tmp_path / str(next(numbers))))

    with folder_at(path, keep=1) as folder, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_folder)
        save_steps(folder, range(1, 7))
        folder.wait()
        folder.resume(pytest.fail)
    assert len(chain_of(path, 6).deltas) < 6
    for copy in copies:
        counted = max(saved_steps(copy), default=0)
        with folder_at(copy, keep=1) as folder:
            checkpoint = folder.resume(pytest.fail)
            assert (checkpoint.step if checkpoint else 0) == counted
            save_steps(folder, range(counted + 1, 8))
            assert_holds(folder.resume(pytest.fail), 7)
        assert not list(copy.rglob("*.partial"))
        assert len(list(copy.glob("checkpoints/rows/*"))) == len(chain_of(copy, 7).files)


def test_no_save_follows_one_that_a_full_disk_cut_short(tmp_path):
    with pytest.raises(RunError, match="Cannot save step 2"), folder_at(tmp_path) as folder:
        save_steps(folder, [1])
        folder.wait()
        with room_for(600), pytest.raises(RunError):
            save_steps(folder, [2])
            folder.wait()
        with pytest.raises(RunError):
            folder.check_saves()
        save_steps(folder, [3])
    with folder_at(tmp_path) as folder:
        assert_holds(folder.resume(pytest.fail), 1)


def test_save_returns_before_the_disk_does(tmp_path, monkeypatch):
    disk = threading.Event()
    with folder_at(tmp_path) as folder:
        monkeypatch.setattr(os, "fsync", lambda descriptor: disk.wait(60))
        save_steps(folder, [1])
        assert (folder.is_saving, saved_steps(tmp_path)) == (True, [])
        disk.set()
        folder.wait()
        assert (folder.is_saving, saved_steps(tmp_path)) == (False, [1])


def test_a_spooled_table_is_written_without_a_copy(tmp_path):
    with folder_at(tmp_path) as folder:
        names = set(os.listdir(tmp_path))
        spool, piece = folder.spool(), np.zeros((1000, 16), np.float32)
        piece[0] = 3
        tracemalloc.start()
        for _ in range(100):
            spool.append(piece)
        table = spool.values().reshape(-1, 16)
        result = folder.finish({"table": table, "tied": table}, {}, {})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        written = set(os.listdir(tmp_path)) - names
        with room_for(1000), pytest.raises(RunError, match="File too large"):
            folder.spool().append(piece)
    assert peak < table.nbytes / 10
    assert written == {"model.safetensors", "model.json", "result.json"}
    model = load_file(tmp_path / "model.safetensors")
    assert digest(model) == result["digest"] and model["tied"].sum() == 100 * 16 * 3
