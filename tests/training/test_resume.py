"""Whatever ends a run, the same command takes it to the same bits."""

import dataclasses
import os
import shutil
import signal
import time

import pytest

from singa_py.kernels import NUMERICS
from singa_py.run import checkpoints
from tests.training.harness import EXAMPLE, LOCAL, Layout, Run, assert_same_bits, fail, train

STEPS = 460
# Checkpoints fall between lines of metrics, so they must carry what has not been logged yet.
FLAGS = [f"--set=train.{key}" for key in ("checkpoint_every=7", "log_every=10", "eval_every=45")]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = train(EXAMPLE, tmp_path_factory.mktemp("reference") / "run", LOCAL, *FLAGS)
    logged = sorted({*range(10, STEPS + 1, 10), *range(45, STEPS, 45)})
    assert [line["step"] for line in run.metrics] == logged
    assert list(run.checkpoints) == [448, 455, STEPS]
    assert run.result["test"]["accuracy"] > 0.95
    return run


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of the finished run."""
    return shutil.copytree(reference.out, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("layout", "victim", "rank"),
    [
        (Layout(servers=1), "server 0", 0),
        (Layout(workers=2, mpi=True), "worker 0", 0),
        (Layout(servers=2, mpi=True), "server 1", 1),
    ],
    ids=str,
)
def test_a_killed_process_is_named_and_ends_the_rest(layout, victim, rank, reference, tmp_path):
    with Run(EXAMPLE, tmp_path / "run", layout, *FLAGS, "--set=cluster.max_restarts=0") as run:
        run.until_checkpoint()
        os.kill(run.pids[victim], signal.SIGKILL)
        killed_at = time.monotonic()
        status, [message] = run.finish()
    assert time.monotonic() - killed_at < 30
    assert status == 1
    assert message.startswith(f"singa-py: {victim} (rank {rank}) was killed by SIGKILL")
    assert not (run.out / "processes.json").exists()
    saved = max(run.checkpoints)
    assert saved < STEPS

    resumed = train(EXAMPLE, run.out, layout, *FLAGS)
    assert f"after step {saved}\n" in resumed.stdout
    assert_same_bits(resumed, reference)


@pytest.mark.parametrize(
    ("layout", "target"),
    [(LOCAL, "worker 0"), (Layout(servers=1), "worker 0"), (Layout(2, mpi=True), "worker 1")],
    ids=str,
)
def test_a_signal_to_one_process_saves_and_stops_all(layout, target, reference, tmp_path):
    # No checkpoint is due, so the one that is found was made for the signal.
    flags = [*FLAGS, f"--set=train.checkpoint_every={STEPS}"]
    with Run(EXAMPLE, tmp_path / "run", layout, *flags) as run:
        run.until(lambda: any(path.stat().st_size for path in run.out.glob("metrics.jsonl")))
        os.kill(run.pids[target], signal.SIGTERM)
        assert run.finish() == (75, [])
    [saved] = run.checkpoints
    assert f"stopped by a signal after step {saved}." in run.stdout
    assert not (run.out / "result.json").exists()

    resumed = train(EXAMPLE, run.out, LOCAL, *FLAGS)
    assert f"after step {saved}\n" in resumed.stdout
    assert_same_bits(resumed, reference)


def test_a_damaged_checkpoint_is_passed_over(finished, reference):
    newest = finished / reference.checkpoints[STEPS].relative_to(reference.out)
    content = bytearray(newest.read_bytes())
    content[-100] ^= 1
    newest.write_bytes(content)
    (finished / "result.json").unlink()
    run = train(EXAMPLE, finished, LOCAL, *FLAGS)
    assert f"{newest} is damaged" in run.stdout and "after step 455\n" in run.stdout
    assert_same_bits(run, reference)


def test_a_finished_run_that_moved_with_its_job_trains_no_more(finished, reference, tmp_path):
    shutil.copy(EXAMPLE.with_suffix(".csv"), tmp_path / "renamed.csv")
    job = shutil.copy(EXAMPLE, tmp_path)
    (finished / "result.json").unlink()
    run = train(job, finished, Layout(workers=2), "--set=data.train=renamed.csv")
    assert run.metrics == reference.metrics
    assert run.result == reference.result
    assert f"digest {reference.result['digest']}\n" in run.stdout


@pytest.mark.parametrize("layout", [LOCAL, Layout(workers=2), Layout(2, mpi=True)], ids=str)
def test_another_job_is_refused_with_its_differences(layout, finished, tmp_path):
    rows = EXAMPLE.with_suffix(".csv").read_text()
    (tmp_path / "edited.csv").write_text(rows.replace("\n0,0,5,13,", "\n0,0,5,14,", 1))
    flags = ["--set=updater.lr=0.02", f"--set=data.train={tmp_path / 'edited.csv'}"]
    before = contents(finished)
    status, message = fail(EXAMPLE, finished, layout, *flags)
    assert status == 2
    assert all(word in message for word in ("updater.lr", "0.01", "0.02", "fingerprints.")), message
    assert contents(finished) == before


def test_a_run_of_an_older_numerics_version_goes_on_with_a_notice(finished, reference):
    saved, job_text = checkpoints.read(reference.checkpoints[455])
    for path in finished.glob("checkpoints/*"):
        path.unlink()
    older = dataclasses.replace(saved, numerics=NUMERICS - 1)
    checkpoints.write(finished / "checkpoints", older, job_text)
    (finished / "result.json").unlink()
    run = train(EXAMPLE, finished, LOCAL, *FLAGS)
    assert f"saved with numerics version {NUMERICS - 1}" in run.stdout
    assert_same_bits(run, reference)
