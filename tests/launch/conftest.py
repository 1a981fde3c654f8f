import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from singa_py.comm.zeromq import make_socket_folder

CHECKOUT = Path(__file__).resolve().parents[2]
WAIT = 120


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


class Command:
    """`singa-py train` as a process, with stand_in/ playing the part of training."""

    def __init__(self, folder, tmpdir, arguments, script, ranks, env, stdout):
        self.out, self.tmpdir = folder / "runs/digits", tmpdir
        mpiexec = []
        if ranks:
            program = Path(sys.executable).with_name("mpiexec")
            if not program.exists():
                pytest.skip("needs the extra `mpi`")
            mpiexec = [program, "-n", str(ranks)]
        path = os.pathsep.join([str(CHECKOUT / "tests/launch/stand_in"), str(CHECKOUT)])
        ours = {"PYTHONPATH": path, "STAND_IN": json.dumps(script), "TMPDIR": str(tmpdir)}
        self.process = subprocess.Popen(
            [*mpiexec, sys.executable, "-m", "singa_py", "train", *arguments],
            cwd=folder,
            env={**os.environ, **ours, **env},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def until_training(self):
        assert "thread(s)" in self.process.stdout.readline()
        return self.pids()

    def pids(self):
        seen = self.out / "processes-seen.json"
        return [entry["pid"] for entry in json.loads(seen.read_text())] if seen.exists() else []

    def finish(self):
        """The status and messages, once it is sure that nothing is left."""
        self.stdout, errors = self.process.communicate(timeout=WAIT)
        deadline = time.monotonic() + WAIT
        while any(map(is_running, self.pids())):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert not list(self.tmpdir.glob("singa-py-*"))
        self.warnings = [line for line in errors.splitlines() if "warning:" in line]
        messages = [line for line in errors.splitlines() if line not in self.warnings]
        return self.process.returncode, messages


@pytest.fixture
def train(tmp_path):
    tmpdir = make_socket_folder()  # Short enough to be used for sockets in its turn.
    started = []

    def start(*arguments, script=None, ranks=None, env=None, stdout=subprocess.PIPE):
        started.append(Command(tmp_path, tmpdir, arguments, script or {}, ranks, env or {}, stdout))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.wait()
    shutil.rmtree(tmpdir)
