"""mpirun.sh, slurm.sh and what they start, against stand-ins for MPI's and Slurm's commands."""

import os
import shutil
import signal
import sys

import pytest

from singa_py.errors import JobError
from singa_py.launch.supervise.mpirun import launcher_command
from tests.training.harness import CHECKOUT, SINGA_PY, Command

OPEN_MPI = ["--bind-to", "none", "--oversubscribe"] + ["--allow-run-as-root"] * (os.geteuid() == 0)


def install(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        ("HYDRA build details:", ["-bind-to", "none", "-f"]),
        ("mpiexec (Open MPI) 5.0.7", [*OPEN_MPI, "-x", "TERM=dumb", "--hostfile"]),
        ("mpiexec (OpenRTE) 4.1.4", [*OPEN_MPI, "-x", "TERM=dumb", "--hostfile"]),
    ],
)
def test_each_mpi_gets_its_flags(version, flags, tmp_path, monkeypatch):
    mpiexec = install(tmp_path / "mpiexec", f"echo '{version}'")
    monkeypatch.setenv("MPIEXEC", mpiexec)
    monkeypatch.setattr(os, "isatty", lambda _: False)
    monkeypatch.setenv("MPIEXEC_FLAGS", "-x *")
    assert launcher_command(4, "my hosts") == [mpiexec, *flags, "my hosts", "-x", "*", "-n", "4"]


def test_the_sites_launcher_wins_over_the_one_beside_python(tmp_path, monkeypatch):
    own, site = (install(tmp_path / name / "mpiexec", "true") for name in ("venv", "site"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/python"))
    monkeypatch.delenv("MPIEXEC", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}/venv:{tmp_path}/site")
    assert launcher_command(2, None)[0] == site
    monkeypatch.setenv("PATH", str(tmp_path))
    assert launcher_command(2, None)[0] == own


def test_a_missing_launcher_is_named(monkeypatch):
    monkeypatch.setenv("MPIEXEC", "/absent/mpiexec")
    with pytest.raises(JobError, match="/absent/mpiexec was not found"):
        launcher_command(2, None)


def test_the_script_finds_the_command_and_keeps_arguments_whole(tmp_path):
    (folder := tmp_path / "a checkout/launch").mkdir(parents=True)
    script = shutil.copy(CHECKOUT / "launch/mpirun.sh", folder)
    arguments = ["-n", "4", "my job.toml", "--set", "a=[1, 2] * $HOME"]
    env = {"PATH": f"{tmp_path}/bin:{os.defpath}"}
    with Command(script, *arguments, env=env) as run:
        status, [message] = run.finish()
    assert status == 2 and "singa-py is not installed" in message
    for place in ("bin", "a checkout/.venv/bin"):
        install(tmp_path / place / "singa-py", f'printf "%s\\n" "{place}" "$@"')
        with Command(script, *arguments, env=env) as run:
            assert run.succeed().stdout.splitlines() == [place, "mpirun", *arguments]


@pytest.mark.parametrize(
    ("ending", "status", "lines"),
    [
        ("echo no such host >&2; exit 1", 1, ["no such host", "died with exit status 1."]),
        ("kill -9 $$", 1, ["(restart 1 of 1)", "The first fault: mpiexec was killed by SIGKILL."]),
    ],
    ids=["refusal", "death"],
)
def test_a_launcher_that_dies_is_started_again_but_not_one_that_refuses(
    ending, status, lines, tmp_path
):
    mpiexec = install(tmp_path / "mpiexec", f'[ "$1" = --version ] || {{ {ending}; }}')
    command = [*SINGA_PY, "mpirun", "-n", "2", "--set=cluster.max_restarts=1"]
    with Command(*command, env={"MPIEXEC": mpiexec}) as run:
        outcome, messages = run.finish()
    assert outcome == status
    assert all(words in message for words, message in zip(lines, messages, strict=True)), messages


@pytest.mark.parametrize(("number", "requeues"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_slurms_warning_requeues_and_a_cancellation_does_not(number, requeues, tmp_path):
    trains = 'trap "exit 75" TERM; echo "$@"; while :; do sleep 0.1; done'
    install(tmp_path / "singa-py", trains)
    install(tmp_path / "scontrol", 'echo scontrol "$@"')
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "12", "SLURM_NTASKS": "3"}
    with Command(CHECKOUT / "launch/slurm.sh", "job.toml", env=env) as run:
        assert run.line_with("mpirun") == "mpirun -n 3 job.toml"
        run.process.send_signal(number)
        assert run.finish() == (75, [])
    assert ("scontrol requeue 12" in run.stdout) == requeues
