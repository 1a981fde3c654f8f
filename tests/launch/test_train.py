"""How the command starts and ends, in each mode, with a script in place of training."""

import json
import os
import signal
import socket
import time

import pytest

RESUMES = "The same command resumes from the last checkpoint."
WAITING = {0: "wait()", 1: "wait()", 2: "wait()"}


@pytest.fixture(params=["Zmq", "Mpi"])
def transport(request):
    return request.param


@pytest.fixture
def cluster(transport, train):
    """Starts a server and two workers."""
    if transport == "Mpi":
        return lambda *flags, **more: train("--servers=1", *flags, ranks=3, **more)
    return lambda *flags, **more: train("--servers=1", "--workers=2", *flags, **more)


def test_local_mode_is_one_process_without_mpi_or_blas_threads(train):
    script = """
assert not {"zmq", "mpi4py"} & set(sys.modules)
assert "numpy" in sys.modules
assert sys.platform != "linux" or len(os.listdir("/proc/self/task")) == 1
"""
    command = train("--workers=1", "--threads=3", "--set=cluster.threads=5", script={0: script})
    assert command.finish() == (0, [])
    assert command.stdout == "NoneType of 1, 3 thread(s)\n"
    assert command.pids() == [command.process.pid]


def test_servers_alone_mean_one_worker(train):
    command = train("--servers=1", "--threads=1")
    assert command.finish() == (0, [])
    assert command.stdout == "ZmqChannel of 2, 1 thread(s)\n"


def test_a_cluster_ends_well_and_is_warned_once(cluster, transport):
    threads = os.cpu_count()
    command = cluster(f"--threads={threads}")
    assert command.finish() == (0, [])
    assert command.stdout == f"{transport}Channel of 3, {threads} thread(s)\n"
    assert len(command.warnings) == 1


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ({2: "raise RunError('NaN')"}, 1, "worker 1 (rank 2): NaN"),
        ({0: "raise JobError('another job')"}, 2, "server 0 (rank 0): another job"),
        ({1: "os._exit(3)"}, 1, f"worker 0 (rank 1) died with exit status 3. {RESUMES}"),
        ({2: "os.kill(os.getpid(), 9)"}, 1, f"worker 1 (rank 2) was killed by SIGKILL. {RESUMES}"),
    ],
)
def test_one_rank_ends_all(script, status, message, cluster):
    command = cluster(script=WAITING | script)
    assert command.finish() == (status, [f"singa-py: {message}"])
    assert command.stdout.count("\n") == 1
    assert not (command.out / "processes.json").exists()


def test_ranks_that_fail_together_give_one_message(cluster):
    status, [message] = cluster(script=dict.fromkeys(range(3), "raise JobError('no')")).finish()
    assert (status, message[-5:]) == (2, "): no")


def test_a_bad_job_gives_one_message_and_no_output(cluster):
    command = cluster('--set=data.train="absent.csv"')
    status, [message] = command.finish()
    assert status == 2 and "absent.csv" in message
    assert not command.out.exists()


def test_a_bad_flag_gives_one_message(cluster):
    status, messages = cluster("--threads=many").finish()
    assert status == 2 and sum("--threads" in line for line in messages) == 1


@pytest.mark.parametrize("flag", ["--workers", "--servers", "--threads"])
def test_absurd_counts_are_refused(flag, train):
    status, [message] = train(flag, "4096").finish()
    assert status == 2 and f"({flag}): 4096 is too many" in message


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_every_rank(number, cluster):
    command = cluster(script=WAITING)
    command.until_training()
    command.process.send_signal(number)
    assert command.finish() == (75, [])


def test_a_signal_while_the_job_is_read(train, tmp_path):
    os.mkfifo(tmp_path / "job.toml")
    command = train("job.toml")
    with open(tmp_path / "job.toml", "w"):
        command.process.send_signal(signal.SIGINT)
        status, [message] = command.finish()
    assert status == 75 and "stopped by a signal" in message


def test_a_signal_while_children_start(train):
    command = train("--workers=3", script=WAITING)
    while command.process.poll() is None and not list(command.tmpdir.glob("singa-py-*")):
        time.sleep(0.001)
    os.killpg(command.process.pid, signal.SIGINT)
    status, [message] = command.finish()
    assert status == 75 and "stopped by a signal" in message


@pytest.mark.parametrize(
    ("kill", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGHUP)]
)
def test_children_tidy_up_after_a_killed_launcher(kill, number, train):
    command = train("--workers=3", script=WAITING)
    command.until_training()
    kill(command.process.pid, number)
    assert command.finish() == (-number, [])
    assert not (command.out / "processes.json").exists()


def test_a_rank_that_outstays_the_others_is_ended(train):
    command = train("--workers=2", "--set=cluster.timeout=0.5", script={1: "wait()"})
    message = f"singa-py: worker 1 (rank 1) did not end within 0.5 s (cluster.timeout). {RESUMES}"
    assert command.finish() == (1, [message])


def test_the_process_list_of_another_run_stays(train):
    theirs = json.dumps([{"host": socket.gethostname(), "pid": os.getpid()}])
    script = f"with open('runs/digits/processes.json', 'w') as f: f.write({theirs!r})\nos._exit(1)"
    command = train("--workers=2", script={0: script, 1: "wait()"})
    assert command.finish()[0] == 1
    assert (command.out / "processes.json").read_text() == theirs


@pytest.mark.parametrize(("workers", "who"), [(1, ""), (2, "worker 0 (rank 0): ")])
def test_closed_output_gives_one_message(workers, who, train):
    reader, writer = os.pipe()
    os.close(reader)
    command = train(f"--workers={workers}", stdout=writer)
    os.close(writer)
    message = f"singa-py: {who}the output was closed. The same command resumes."
    assert command.finish() == (1, [message])


@pytest.mark.parametrize(
    ("flag", "words"), [("--workers=3", "is 3, but mpirun's 2 rank"), ("--servers=2", "no worker")]
)
def test_flags_must_agree_with_mpirun(flag, words, train):
    command = train(flag, ranks=2)
    status, [message] = command.finish()
    assert status == 2 and words in message
    assert not command.out.exists()


def test_a_missing_mpi_library_is_explained_once(train):
    status, [message] = train(ranks=2, env={"MPI4PY_LIBMPI": "/absent/libmpi.so"}).finish()
    assert status == 2 and "pip install mpich" in message


@pytest.mark.parametrize(("prefix", "owner"), [("OMPI_COMM_WORLD", "Open"), ("PMI", "another")])
def test_the_mpirun_of_another_mpi_is_explained(prefix, owner, train):
    pytest.importorskip("mpi4py")
    command = train(env={f"{prefix}_RANK": "0", f"{prefix}_SIZE": "2"})
    status, [message] = command.finish()
    assert status == 2 and f"belongs to {owner} MPI, but mpi4py loaded MPICH" in message
    assert not command.out.exists()


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_mpi_shared_memory_cannot_outlive_a_kill(train):
    script = """
named = [line for line in open("/proc/self/maps") if "/dev/shm/mpich" in line]
assert named and all("(deleted)" in line for line in named), named
"""
    assert train(ranks=2, script={0: script}).finish() == (0, [])
