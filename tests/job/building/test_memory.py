"""What a job needs of a machine's memory, and a table that is too large to read."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from singa_py import JobError
from singa_py.job import load_job, prepare
from singa_py.job.building import memory
from singa_py.job.building.memory import Load
from singa_py.machine import granted_memory
from singa_py.run import digest
from tests.training.harness import write_job

GIB = 2**28  # in floats
LOCAL = ["train.mode=local", "train.groups=4", "train.period=2"]


def job_of(folder, rows, *overrides, sparse=True):
    table = {"type": "embedding", "rows": rows, "units": 16, "sparse": sparse}
    job = {
        "model": {"layers": [table, {"type": "flatten"}], "loss": "cross_entropy"},
        "train": {"batch": 2, "steps": 8},
        "updater": {"type": "adam", "lr": 0.1},
    }
    data = np.array([[0, 3], [7, 1]]), np.array([0, 1])
    return load_job(write_job(folder, job, train=data), overrides)


@pytest.mark.parametrize(
    ("group", "files", "granted"),
    [
        ("", {}, 10_000),
        ("0::/a/b", {"a/memory.max": "700", "a/b/memory.max": "max"}, 700),
        ("0::/", {"memory.max": "20000"}, 10_000),
        ("5:cpu:/\n4:memory:/hidden", {"memory/memory.limit_in_bytes": "900"}, 900),
    ],
)
def test_the_tightest_limit_counts(group, files, granted, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 100)
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert granted_memory(tmp_path) == granted


@pytest.mark.parametrize(
    ("sparse", "overrides", "load", "copies"),
    [
        (True, [], None, 3),  # the table and Adam's two states
        (True, ["cluster.servers=2"], None, 1.5),
        (True, ["cluster.workers=3"], None, 1),
        (True, ["cluster.servers=2"], Load(4, 1), 3),
        (True, ["train.mode=stale", "train.staleness=5"], None, 3),
        (True, LOCAL, None, 1 + 4 * 2),
        (False, [], None, 4),  # and the gradient
        (False, ["train.mode=stale", "train.staleness=5"], Load(0, 1), 3 + 6),
        (False, LOCAL, Load(2, 0), 2 * (2 + 3)),
    ],
)
def test_the_copies_of_a_tensor_are_counted(tmp_path, monkeypatch, sparse, overrides, load, copies):
    monkeypatch.setattr(memory, "granted_memory", lambda: 2**29)
    with pytest.raises(JobError, match=rf"at least {copies:.1f} GiB .* grants 0\.5\. Use"):
        prepare(job_of(tmp_path, GIB // 16, *overrides, sparse=sparse), load)


def test_a_worker_without_a_shard_needs_no_room_for_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "granted_memory", lambda: 2**20)
    job = job_of(tmp_path, 2**30)
    assert prepare(job, Load(1, 0)).model.declarations.size("sparse") == 2**34
    with pytest.raises(JobError, match=r"more cluster\.servers"):
        prepare(job)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's /proc")
def test_an_initial_table_is_checked_and_stays_in_its_file(tmp_path):
    table, path = np.arange(300_000 * 16, dtype=np.float32).reshape(-1, 16), tmp_path / "start"
    save_file({"0.weight": table}, path)
    job = job_of(tmp_path, len(table), "model.init_from=start")
    training, mappings = prepare(job), Path("/proc/self/smaps").read_text()
    assert re.findall(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", mappings, re.DOTALL) == ["0"]
    assert np.array_equal(training.initial["0.weight"][-9:], table[-9:])
    assert training.record["fingerprints"]["init_from"] == digest({"0.weight": table})
    table[-1, -1] = np.nan
    save_file({"0.weight": table}, path)
    with pytest.raises(JobError, match=r"NaN or infinity in '0\.weight'"):
        prepare(job)
