import os
import sys

import pytest

from singa_py.errors import RunError
from singa_py.launch.cores import (
    claim_cores,
    claiming_workers,
    default_threads,
    fit_warning,
    granted_cores,
    threads_within_limit,
)

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "400000 100000"}, 3),
        ("5:cpuset:/\n4:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "400000", **V1_PERIOD}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", **V1_PERIOD}, 8),
    ],
)
def test_the_tightest_quota_limits_eight_cpus(group, files, cores, tmp_path):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert granted_cores(8, tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_the_affinity_mask_is_obeyed():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert granted_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_slurms_allocation_limits_them_too(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert [granted_cores(cpus, tmp_path) for cpus in (2, 8)] == [2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets")
def test_commands_count_each_others_workers_on_the_same_grant(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", f"{tmp_path}/another")
    with claim_cores(7):
        monkeypatch.setenv("SLURM_JOB_ID", str(tmp_path))
        with claim_cores(2):
            with claim_cores(3):
                assert claiming_workers() == 5
            assert claiming_workers() == 2


def test_workers_share_the_cores():
    assert [default_threads(8, workers) for workers in (1, 2, 3, 9)] == [8, 4, 2, 1]


def test_a_poor_fit_is_named():
    assert fit_warning(cores=8, workers=2, servers=1, threads=4) is None
    assert fit_warning(cores=8, workers=3, servers=2, threads=2) is None
    assert "share 8 core(s)" in fit_warning(cores=8, workers=3, servers=0, threads=3)
    assert "leave 2 of 8 cores idle" in fit_warning(cores=8, workers=3, servers=0, threads=2)


def test_threads_give_way_to_the_limit_on_them(monkeypatch):
    monkeypatch.setattr("singa_py.launch.cores.threads_left", lambda: 24)
    assert [threads_within_limit(64, processes) for processes in (1, 2, 3)] == [16, 4, 1]
    with pytest.raises(RunError, match="ulimit -u"):
        threads_within_limit(1, 4)
