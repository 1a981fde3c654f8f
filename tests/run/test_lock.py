import errno
import fcntl
import json
import os
import shutil

import numpy as np
import pytest

from singa_py import claims
from singa_py.errors import JobError, RunError
from singa_py.run import lock
from singa_py.run.tensors import write_snapshot
from tests.run.folders import folder_at, record, with_rows
from tests.run.test_folder import WEIGHTS, contents

ROWS = {"model/table": (np.int64([1]), np.float32([[2]]))}
WRITES = {
    "save": lambda folder: (folder.save(with_rows(9, {})), folder.wait()),
    "rows": lambda folder: (folder.save(with_rows(9, ROWS)), folder.wait()),
    "log": lambda folder: folder.log({"step": 9}),
    "trail": lambda folder: record(folder, range(1, 600)),
    "status": lambda folder: folder.write_status({"step": 9}),
    "processes": lambda folder: folder.list_processes([]),
    "trace": lambda folder: folder.write_trace(b"[]"),
    "resume": lambda folder: folder.resume(print, before=0),
    "snapshot": lambda folder: write_snapshot(folder.path / "a/b", WEIGHTS, folder.check_held),
    "finish": lambda folder: folder.finish(WEIGHTS, {}, {}),
}


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_run_whose_folder_was_replaced_writes_nothing_there(tmp_path, write):
    path = tmp_path / "run"
    with pytest.raises(RunError, match="was deleted, moved or taken"), folder_at(path) as first:
        shutil.rmtree(path)
        with folder_at(path, seed=2) as second:
            second.save(with_rows(1, ROWS))
            second.finish({}, {}, {})
        before = contents(path)
        first.log_fault(1, "a fault")
        write(first)
    assert contents(path) == before


@pytest.mark.parametrize("second_host", [None, "elsewhere"])
def test_without_flock_a_second_run_is_refused(tmp_path, no_flock, monkeypatch, second_host):
    with folder_at(tmp_path) as first:
        if second_host:
            monkeypatch.setattr(claims, "_machine", lambda: second_host)
        with pytest.raises(JobError, match="in use by another"), folder_at(tmp_path):
            pass
        assert first.finish(WEIGHTS, {}, {"steps": 1})["steps"] == 1


def test_a_silent_run_on_another_host_is_taken_over(tmp_path, no_flock, monkeypatch):
    monkeypatch.setattr(lock, "SILENT_SECONDS", 0.3)
    (tmp_path / ".singa-py.alive").write_text(json.dumps(claims.Holder("elsewhere", 1, 0, 0)))
    with folder_at(tmp_path):
        assert "ended without notice" in (tmp_path / "faults.jsonl").read_text()
