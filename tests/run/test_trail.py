import json
import os
import struct
import zlib

import pytest

from singa_py.errors import JobError
from singa_py.run import trail
from tests.run.folders import flip_bit, folder_at, record, with_rows

RECORD = struct.Struct("<qIHId2II")


def order_of(steps):
    return [(step + 6, step % 3, step - 1) for step in steps]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Saved after step 600, and gone on to 1,300."""
    monkeypatch.setattr(trail, "_READ_BYTES", 4000)
    with folder_at(tmp_path) as folder:
        folder.name_tensors(["w", "b"])
        record(folder, range(1, 604))
        folder.save(with_rows(600, {}))
        record(folder, range(604, 1301))
    return tmp_path


def test_file_is_as_documented(run):
    heading, records = (run / "trail.bin").read_bytes().split(b"\n", 1)
    assert json.loads(heading) == {"format": 4, "tensors": ["w", "b"]}
    assert len(records) == 1300 * RECORD.size
    fifth = records[4 * RECORD.size :][: RECORD.size]
    marks = [mark * 0x9E3779B97F4A7C15 % 2**64 >> 32 for mark in (5, -5)]
    assert RECORD.unpack(fifth) == (5, 11, 2, 4, 0.5, *marks, zlib.crc32(fifth[:-4]))


@pytest.mark.parametrize("tail", [b"", b"torn", bytes(500)], ids=["whole", "torn", "zeros"])
def test_resume_leaves_each_step_once(run, tail):
    undisturbed = (run / "trail.bin").read_bytes()
    (run / "trail.bin").write_bytes(undisturbed + tail)
    with folder_at(run) as folder:
        folder.name_tensors(["w", "b"])
        for _ in range(2):  # the second is a rollback, with steps still in the buffer
            folder.resume(pytest.fail)
            assert list(folder.recorded_order(598)) == order_of([599, 600])
            record(folder, range(601, 1301))
    assert (run / "trail.bin").read_bytes() == undisturbed


def test_trail_is_durable_before_the_checkpoint_counts(tmp_path, monkeypatch):
    synced = []
    with folder_at(tmp_path) as folder:
        folder.name_tensors(["w", "b"])
        record(folder, [1, 2])
        monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd)[1:7:5]))
        folder.save(with_rows(2, {}))
    files = tmp_path / "trail.bin", next(tmp_path.glob("checkpoints/step-*"))
    first, second = (synced.index(file.stat()[1:7:5]) for file in files)  # by inode and size
    assert first < second


def test_replay_keeps_the_trail_and_records_beside_it(run):
    before = (run / "trail.bin").read_bytes()
    with folder_at(run) as folder:
        folder.keeps_trail = True
        folder.resume(pytest.fail)
        folder.name_tensors(["w", "b"])
        record(folder, range(601, 700))
        assert list(folder.recorded_order(600)) == order_of(range(601, 1301))
    assert (run / "trail.bin").read_bytes() == before
    assert list(trail.order(run / "trail-replayed.bin", 600)) == order_of(range(601, 700))


def test_order_ends_at_a_damaged_record(run):
    flip_bit(run / "trail.bin", -300 * RECORD.size + 8)
    assert list(trail.order(run / "trail.bin", 990)) == order_of(range(991, 1001))
    assert list(trail.order(run / "trail.bin", 1001)) == order_of(range(1002, 1301))


def test_damaged_heading_costs_only_the_trail(run):
    flip_bit(run / "trail.bin", 0)
    notices = []
    with folder_at(run) as folder:
        assert folder.resume(notices.append).step == 600
        folder.name_tensors(["w", "b"])
        record(folder, [601])
    assert "set aside as trail.bin.damaged" in notices[0]
    assert list(trail.order(run / "trail.bin", 0)) == []
    assert list(trail.order(run / "trail.bin", 600)) == order_of([601])


def test_newer_trail_is_refused(run):
    (run / "trail.bin").write_bytes(b'{"format": 5}\n')
    with pytest.raises(JobError, match=r"trail\.bin has format 5"), folder_at(run):
        pass
