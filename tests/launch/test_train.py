"""How the command starts and ends, in each mode. tests/training has the faults of a run."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.training.harness import EXAMPLE, LOCAL, Layout, Run, fail, train

ZEROMQ, MPI = Layout(workers=2), Layout(workers=2, mpi=True)
ENDLESS = ["--set=train.steps=1000000000", "--set=train.checkpoint_every=20"]

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@needs_linux
def test_local_mode_is_one_process_without_mpi_or_blas_threads(out):
    # Arrow has threads of its own, but only in the run that prepares the table.
    train(EXAMPLE, out.with_name("first"), LOCAL, "--set=train.steps=1")
    with Run(EXAMPLE, out, LOCAL, "--set=cluster.threads=5", *ENDLESS) as run:
        run.until_checkpoint()
        assert run.pids == {"worker 0": run.process.pid}
        process = Path(f"/proc/{run.process.pid}")
        # Ours, the heartbeat's, the checkpoint writer's, and one each for the claims on the run
        # folder and on the table. So --threads=1 wins over --set.
        assert len(list(process.glob("task/*"))) <= 5
        mapped = (process / "maps").read_text()
        assert "/numpy/" in mapped and "/zmq/" not in mapped and "/mpi4py/" not in mapped


@pytest.mark.parametrize("mpi", [False, True])
def test_too_many_threads_get_one_warning(mpi, out):
    layout = Layout(workers=2, threads=os.cpu_count(), mpi=mpi)
    [warning] = train(EXAMPLE, out, layout, "--set=train.steps=1").warnings
    assert "Fewer workers or threads" in warning


@pytest.mark.parametrize("layout", [LOCAL, MPI], ids=str)
def test_a_bad_flag_gives_one_message(layout, out):
    with Run(EXAMPLE, out, layout, "--threads=many") as run:
        status, messages = run.finish()
    assert status == 2 and sum("--threads" in line for line in messages) == 1


@pytest.mark.parametrize("flag", ["--workers", "--servers", "--threads"])
def test_absurd_counts_are_refused(flag, out):
    status, message = fail(EXAMPLE, out, LOCAL, flag, "4096")
    assert status == 2 and f"({flag}): 4096 is too many" in message


@pytest.mark.parametrize(
    ("layout", "number"),
    [(ZEROMQ, signal.SIGUSR1), (ZEROMQ, signal.SIGINT), (MPI, signal.SIGTERM)],
    ids=str,
)
def test_a_signal_to_the_launcher_stops_the_run(layout, number, out):
    with Run(EXAMPLE, out, layout, *ENDLESS) as run:
        run.until_checkpoint()
        run.process.send_signal(number)
        assert run.finish() == (75, [])
    assert f"stopped by a signal after step {max(run.checkpoints)}." in run.stdout


def test_a_signal_while_the_job_is_read(out, tmp_path):
    os.mkfifo(job := tmp_path / "job.toml")
    with Run(job, out) as run, job.open("w"):
        run.process.send_signal(signal.SIGINT)
        status, [message] = run.finish()
    assert status == 75 and "stopped by a signal" in message


def test_a_signal_while_children_start(out):
    with Run(EXAMPLE, out, ZEROMQ, *ENDLESS) as run:
        run.until(lambda: list(run.tmpdir.glob("singa-py-*")))
        os.killpg(run.process.pid, signal.SIGINT)
        status, messages = run.finish()
    # A coordinator that has got far enough says so itself.
    assert status == 75 and "stopped by a signal" in "".join(messages or run.stdout)


def test_children_tidy_up_after_a_killed_launcher(out):
    with Run(EXAMPLE, out, Layout(workers=2, servers=1), *ENDLESS) as run:
        run.until_checkpoint()
        run.process.kill()
        assert run.finish() == (-signal.SIGKILL, [])
    assert not (out / "processes.json").exists() and not (out / "address").exists()


@pytest.mark.parametrize(("layout", "who"), [(LOCAL, ""), (ZEROMQ, "worker 0 (rank 0): ")], ids=str)
def test_closed_output_gives_one_message(layout, who, out):
    reader, writer = os.pipe()
    os.close(reader)
    with Run(EXAMPLE, out, layout, stdout=writer) as run:
        os.close(writer)
        message = f"singa-py: {who}the output was closed. The same command resumes."
        assert run.finish() == (1, [message])


@pytest.mark.parametrize(
    ("flag", "words"), [("--workers=3", "is 3, but mpirun's 2 rank"), ("--servers=2", "no worker")]
)
def test_flags_must_agree_with_mpirun(flag, words, out):
    status, message = fail(EXAMPLE, out, MPI, flag)
    assert status == 2 and words in message
    assert not out.exists()


def test_a_missing_mpi_library_is_explained_once(out):
    status, message = fail(EXAMPLE, out, MPI, env={"MPI4PY_LIBMPI": "/absent/libmpi.so"})
    assert status == 2 and "pip install mpich" in message


@pytest.mark.parametrize(("prefix", "owner"), [("OMPI_COMM_WORLD", "Open"), ("PMI", "another")])
def test_the_mpirun_of_another_mpi_is_explained(prefix, owner, out):
    pytest.importorskip("mpi4py", reason="needs the extra `mpi`")
    status, message = fail(EXAMPLE, out, env={f"{prefix}_RANK": "0", f"{prefix}_SIZE": "2"})
    assert status == 2 and f"belongs to {owner} MPI, but mpi4py loaded MPICH" in message
    assert not out.exists()


@needs_linux
def test_mpi_shared_memory_cannot_outlive_a_kill(out):
    with Run(EXAMPLE, out, MPI, *ENDLESS) as run:
        run.until_checkpoint()
        mapped = Path(f"/proc/{run.pids['worker 0']}/maps").read_text().splitlines()
        run.process.kill()
        run.finish()
    named = [line for line in mapped if "/dev/shm/mpich" in line]
    assert named and all("(deleted)" in line for line in named)
