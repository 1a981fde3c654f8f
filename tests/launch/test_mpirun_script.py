import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "launch/mpirun.sh"
OPEN_MPI_FLAGS = ["--bind-to", "none", "--oversubscribe"] + ["--allow-run-as-root"] * (
    os.geteuid() == 0
)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path.resolve() / "a checkout"
    (folder / "launch").mkdir(parents=True)
    shutil.copy(SCRIPT, folder / "launch")
    return folder


def install(folder, version):
    """A singa-py, and an mpiexec that prints its arguments."""
    folder.mkdir(parents=True)
    for name in ("singa-py", "mpiexec"):
        (folder / name).write_text(
            f'#!/bin/sh\n[ "$1" != --version ] || exec echo "{version}"\nprintf "%s\\n" "$@"\n'
        )
        (folder / name).chmod(0o755)


def run(checkout, *arguments, **env):
    command = [checkout / "launch/mpirun.sh", *arguments]
    return subprocess.run(command, env={"PATH": os.defpath, **env}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        ("HYDRA build details:", ["-bind-to", "none"]),
        ("mpiexec (Open MPI) 5.0.7", OPEN_MPI_FLAGS),
        ("mpiexec (OpenRTE) 4.1.4", OPEN_MPI_FLAGS),
    ],
)
def test_each_mpi_gets_its_flags_and_arguments_stay_whole(version, flags, checkout):
    install(checkout / ".venv/bin", version)
    arguments = ["my job.toml", "--set", "a=[1, 2] * $HOME"]
    singa = str(checkout / ".venv/bin/singa-py")
    printed = run(checkout, "-n", "4", *arguments).stdout.splitlines()
    assert printed == [*flags, "-n", "4", singa, "train", *arguments]


def test_an_installed_command_is_found_and_more_flags_are_passed(checkout, tmp_path):
    install(tmp_path / "bin", "another MPI")
    done = run(checkout, "-n", "2", PATH=f"{tmp_path}/bin:{os.defpath}", MPIEXEC_FLAGS="-f hosts")
    assert done.stdout.split() == ["-f", "hosts", "-n", "2", f"{tmp_path}/bin/singa-py", "train"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "usage:"),
        (["-n"], "usage:"),
        (["-n", "0"], "usage:"),
        (["-n", "job.toml"], "usage:"),
        (["-n", "2"], "singa-py is not installed"),
    ],
)
def test_refusals(arguments, words, checkout):
    done = run(checkout, *arguments)
    assert done.returncode == 2 and words in done.stderr
