"""`singa-py server` and `singa-py worker`, on loopback and on hosts made of network namespaces."""

import json
import os
import shlex
import signal
import socket
import subprocess
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from benchmarks.harness.hosts import INTERFACE, HostsUnavailable, make_hosts
from singa_py.comm.keys import make_key
from tests.training.harness import SINGA_PY, Command, Layout, Run, assert_same_bits


@pytest.fixture
def start():
    with ExitStack() as started:

        def start(*arguments, host=None, **options):
            prefix = host.prefix if host else ()
            return started.enter_context(Command(*prefix, *SINGA_PY, *arguments, **options))

        yield start


@pytest.fixture
def hosts():
    try:
        with make_hosts(4) as hosts:
            yield hosts
    except HostsUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture
def key(tmp_path):
    make_key(tmp_path / "key")
    return tmp_path / "key"


def refusal(command):
    status, [message, *more] = command.finish()
    assert status == 2
    return "\n".join([message, *more])


def listening(pid):
    return {c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}


def test_strangers_are_refused_and_a_replaced_server_is_found_again(
    start, paced, undisturbed, tmp_path
):
    key = tmp_path / "key"
    start("keygen", key).succeed()
    server = start("server", paced.job, "--out", paced.out, "--key", key, out=paced.out)
    assert "listens on tcp://127.0.0.1:" in server.line_with("advertised as tcp://127.0.0.1:")
    invited = shlex.split(server.line_with("workers join with").partition("singa-py ")[2])
    address = invited[invited.index("--join") + 1]

    np.save(tmp_path / "other.npy", np.arange(40) % 3 // 2 * 2)
    changes = ["--set=updater.lr=0.02", "--set=data.train.y=other.npy"]
    message = refusal(start(*invited, *changes))
    assert all(word in message for word in ("updater.lr", "0.02", "fingerprints.")), message
    assert "wants the job's key" in refusal(start("worker", paced.job, "--join", address))
    rival = start("server", paced.job, "--out", tmp_path / "rival", "--bind", address)
    assert f"cannot listen on tcp://{address}" in refusal(rival)
    assert not (tmp_path / "rival").exists()

    worker = start(*invited)
    server.until_checkpoint()
    assert [listening(pid) for pid in server.pids.values()] == [{"127.0.0.1"}] * 2
    processes = subprocess.check_output(["ps", "axeww"], text=True, errors="replace")
    server.strike("server 0", signal.SIGKILL)
    paced.hurry()
    status, [notice] = server.finish()
    assert status == 0 and "restart 1 of 3" in notice
    assert worker.finish()[0] == 0
    assert_same_bits(server, undisturbed)
    written = "".join(path.read_text("latin-1") for path in paced.out.glob("*.*"))
    assert key.read_text()[-30:-1] not in processes + server.stdout + worker.stdout + written


def test_workers_join_a_running_train_and_leave_or_stop_it(start, paced, undisturbed):
    with Run(paced.job, paced.out, Layout(workers=1, servers=1)) as run:
        run.until_checkpoint()
        assert not any(map(listening, run.pids.values()))
        assert "in use by another" in refusal(start("server", paced.job, "--out", paced.out))

        guest = start("worker", "--join", paced.out, "--preemptible")
        assert "of other commands" in guest.line_with("1 worker(s) of")
        run.until(lambda: len(run.pids) == 3)
        run.until_further()
        guest.process.terminate()
        assert guest.finish() == (75, ["singa-py: left the job on a signal. The job goes on."])
        run.until_further()

        before = set(run.pids.values())
        guest = start("worker", paced.job, "--join", paced.out)
        [pid] = run.until(lambda: set(run.pids.values()) - before)
        run.until_further()
        os.kill(pid, signal.SIGUSR1)
        assert run.finish() == guest.finish() == (75, [])
    assert any(len(line["grains"]) > 1 for line in run.metrics)
    assert "no job" in refusal(start("worker", paced.job, "--join", paced.out))

    # A job that comes through a pipe can be read only once.
    paced.hurry()
    pipe = paced.job.with_name("pipe")
    os.mkfifo(pipe)
    with Run(pipe, paced.out, Layout(workers=2)) as run:
        pipe.write_text(paced.job.read_text())
        assert_same_bits(run.succeed(), undisturbed)


def test_a_worker_that_finds_nobody_gives_up_and_names_the_address(start):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        status, [message] = start("worker", "--join", address, "--set=cluster.timeout=1").finish()
    assert status == 1 and all(w in message for w in (address, "--join", "cluster.timeout")), (
        message
    )


def test_four_hosts_over_zeromq_started_in_any_order(hosts, start, key, paced, undisturbed):
    paced.hurry()
    joining = [paced.job, "--join", f"{hosts[0].ip}:7000", "--threads=1"]
    assert "needs a key" in refusal(start("worker", *joining, host=hosts[1]))
    others = [
        start(role, *joining, "--key", key, host=host)
        for role, host in (("worker", hosts[3]), ("server", hosts[1]))
    ]
    assert f"listens on tcp://{hosts[3].ip}:" in others[0].line_with("advertised")
    flags = ["--out", paced.out, "--bind", f"{INTERFACE}:7000", "--servers=2", "--workers=2"]
    first = start("server", paced.job, *flags, "--key", key, host=hosts[0], out=paced.out)
    assert f"advertised as tcp://{hosts[0].ip}:7000" in first.line_with("listens on")
    others.append(start("worker", *joining, "--key", key, host=hosts[2]))
    assert [command.finish()[0] for command in (first, *others)] == [0] * 4
    assert_same_bits(first, undisturbed)
    # Both workers share the first step. After that, one that is slow may get no more grains.
    assert [count > 0 for count in first.metrics[0]["grains"]] == [True, True]
    sent = [host.sent_bytes() for host in hosts]
    servers, workers = sent[:2], sent[2:]
    assert min(servers) > 50_000 and sum(workers) > 100_000


def test_four_hosts_over_mpi(hosts, start, paced, undisturbed):
    Layout(mpi=True).command()  # Skips without MPI.
    flags = ["-n", "4", "--hostfile", hosts.host_file, "--servers=2", "--threads=1"]
    run = start("mpirun", paced.job, "--out", paced.out, *flags, host=hosts[0], out=paced.out)
    run.until_checkpoint()
    listed = json.loads((paced.out / "processes.json").read_text())
    assert sorted(entry["host"] for entry in listed) == [host.name for host in hosts]
    paced.hurry()
    assert_same_bits(run.succeed(), undisturbed)
