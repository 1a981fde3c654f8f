"""Processes are killed and frozen, and the same command goes on to the same bits."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.training.harness import SINGA_PY, Command, Layout, Run, assert_same_bits

QUICK_TO_JUDGE = "--set=cluster.freeze_timeout=4"


def assert_lines(lines, *patterns):
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.match(f"singa-py: {pattern}", line), lines


def mpirun(paced, ranks, *flags):
    Layout(mpi=True).command()  # Skips without MPI.
    arguments = ["-n", str(ranks), paced.job, "--out", paced.out, "--threads=1", *flags]
    return Command(*SINGA_PY, "mpirun", *arguments, out=paced.out)


def test_workers_and_servers_are_replaced(paced, undisturbed):
    with Run(paced.job, paced.out, Layout(workers=2, servers=2), QUICK_TO_JUDGE) as run:
        run.until_checkpoint()
        run.strike("worker 0", signal.SIGKILL)
        run.strike("worker 1", signal.SIGSTOP)
        run.strike("server 1", signal.SIGKILL)
        run.strike("server 0", signal.SIGSTOP)
        paced.hurry()
        status, notices = run.finish()
    assert status == 0
    assert_lines(
        notices,
        r"worker 0 \(rank 2\) was killed by SIGKILL .* Starting another",
        r"worker 1 \(rank 3\) froze after step \d+ .* Starting another",
        r"server 1 \(rank 1\) was killed by SIGKILL after step \d+.* \(restart 1 of 3\)",
        r"server 0 \(rank 0\) froze after step \d+ .* \(restart 2 of 3\)",
    )
    assert_same_bits(run, undisturbed)
    [faults] = paced.out.glob("faults.*")
    assert all(f"(rank {rank})" in faults.read_text() for rank in range(4))


def regions_of(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("/memfd:singa-py-")


@pytest.mark.parametrize("unshared", [False, True])
def test_restarts_run_out_and_the_same_command_resumes(unshared, paced, undisturbed):
    layout, flag = Layout(workers=2, unshared=unshared), "--set=cluster.max_restarts=1"
    with Run(paced.job, paced.out, layout, flag) as run:
        run.until_further()
        run.strike("worker 1", signal.SIGKILL)
        if sys.platform == "linux":  # the first epoch's memory is given back
            assert regions_of(run.pids["worker 0"]) == (not unshared)
        os.kill(run.pids["worker 0"], signal.SIGKILL)
        status, lines = run.finish()
    assert status == 1 and not run.pids
    assert_lines(
        lines,
        r"worker 1 \(rank 1\) was killed .* \(restart 1 of 1\)",
        r"worker 0 \(rank 0\) was killed by SIGKILL after step \d+, and cluster.max_restarts "
        r".* The first fault: worker 1 \(rank 1\) was killed",
    )
    paced.hurry()
    with Run(paced.job, paced.out, layout, flag) as run:
        assert_same_bits(run.succeed(), undisturbed)


@pytest.mark.usefixtures("undisturbed")
def test_a_suspended_job_is_not_frozen_and_a_hang_up_saves_it(paced):
    with Run(paced.job, paced.out, Layout(workers=1, servers=1), QUICK_TO_JUDGE) as run:
        run.until_checkpoint()
        pids = run.pids
        os.killpg(run.process.pid, signal.SIGSTOP)
        time.sleep(5)
        os.killpg(run.process.pid, signal.SIGCONT)
        run.until_further()
        assert run.pids == pids
        os.killpg(run.process.pid, signal.SIGHUP)
        assert run.finish() == (75, [])
    assert f"stopped by a signal after step {max(run.checkpoints)}." in run.stdout


@pytest.mark.parametrize("mpi", [False, True])
def test_an_exception_in_the_model_is_not_retried(mpi, paced):
    layout = Layout(workers=1, servers=1)
    with mpirun(paced, 2, "--servers=1") if mpi else Run(paced.job, paced.out, layout) as run:
        run.until_further()
        paced.break_model()
        status, lines = run.finish()
    assert status == 1
    summary, heading, *frames, last = lines
    assert_lines([summary], r".*worker 0 \(rank 1\) after step \d+: .*ValueError: the model is")
    assert (heading, last) == (
        "Traceback (most recent call last):",
        "ValueError: the model is broken",
    )
    assert frames[-1] == '    raise ValueError("the model is broken")'
    assert not any("singa_py" in frame for frame in frames)


def test_a_rank_that_an_audit_drops_does_not_end_the_others(paced, undisturbed):
    with mpirun(paced, 4, "--servers=1", "--set=cluster.audit=1") as run:
        run.until_checkpoint()
        paced.mislead(run.pids["worker 1"])
        run.until(lambda: len(run.pids) == 3)
        paced.hurry()
        status, notices = run.finish()
    assert status == 0
    assert_lines(notices, r"worker 1 \(rank 2\): .*computes wrongly")
    assert_same_bits(run, undisturbed)


def test_mpirun_starts_the_ranks_again(paced, undisturbed):
    with mpirun(paced, 2, QUICK_TO_JUDGE) as run:
        run.until_further()
        run.strike("worker 1", signal.SIGKILL)
        run.strike("worker 0", signal.SIGSTOP)
        paced.hurry()
        status, notices = run.finish()
    assert status == 0
    assert_lines(
        notices,
        r"worker 1 \(rank 1\) was killed by SIGKILL after step \d+.* \(restart 1 of 3\)",
        r"worker 0 \(rank 0\) froze after step \d+ .* \(restart 2 of 3\)",
    )
    assert_same_bits(run, undisturbed)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 75), (signal.SIGKILL, -9)])
def test_the_ranks_save_and_end_with_mpirun(number, status, paced):
    with mpirun(paced, 2) as run:
        run.until_checkpoint()
        os.killpg(run.process.pid, number)
        assert run.finish() == (status, [])
    assert f"stopped by a signal after step {max(run.checkpoints)}." in run.stdout
