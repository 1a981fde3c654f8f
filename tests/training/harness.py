"""Drives the trainer as a user does: through a job file, the command line and the run folder.

job = write_job(tmp_path, {"model": ..., "train": ..., "updater": ...}, train=(x, y))
local = train(job, tmp_path / "local")
assert_same_bits(train(job, tmp_path / "mpi", Layout(workers=2, mpi=True)), local)
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w
from safetensors.numpy import load_file

from singa_py.comm.addresses import make_socket_folder
from singa_py.launch.rank.process import COMPILING

CHECKOUT = Path(__file__).resolve().parents[2]
EXAMPLE = CHECKOUT / "configs/digits.toml"
SINGA_PY = (sys.executable, "-m", "singa_py")
# Only a hang should reach this, even on a busy machine with no kernel compiled yet.
WAIT = 600
# The environments that stand for other machines. The last has no fused multiply-add, and is slow.
_OTHER_CPUS = {
    **{f"width-{width}": {"SINGA_PY_VECTOR_WIDTH": str(width)} for width in (4, 8, 16)},
    "generic": {"NUMBA_CPU_NAME": "generic"},
}


class Layout(NamedTuple):
    """Where a job runs. The default is local mode on one thread."""

    workers: int = 1
    servers: int = 0
    threads: int = 1
    mpi: bool = False
    unshared: bool = False
    """Workers without servers send their gradients, as between hosts, and share no memory."""

    def __str__(self):
        transport = "mpi" if self.mpi else "zeromq" if self.workers + self.servers > 1 else "local"
        sizes = f"{self.workers}w{self.servers}s{self.threads}t"
        return f"{transport}-{sizes}" + "-unshared" * self.unshared

    def command(self):
        command = [*SINGA_PY, "train"]
        command += [f"--servers={self.servers}", f"--threads={self.threads}"]
        if not self.mpi:
            return command + [f"--workers={self.workers}"] * (self.workers > 1)
        mpiexec = Path(sys.executable).with_name("mpiexec")
        if not mpiexec.exists():
            import pytest  # Not at the top, since golden.py runs without test packages.

            pytest.skip("needs the extra `mpi`")
        return [mpiexec, "-n", str(self.workers + self.servers), *command]


LOCAL = Layout()


def write_job(folder, job, **splits):
    """Write `job`, a dict, as folder/job.toml. Each split is a pair (x, y), saved as .npy files."""
    folder.mkdir(parents=True, exist_ok=True)
    data = dict(job.get("data", {}))
    for split, (x, y) in splits.items():
        data[split] = {"x": f"{split}-x.npy", "y": f"{split}-y.npy"}
        np.save(folder / data[split]["x"], x)
        np.save(folder / data[split]["y"], y)
    path = folder / "job.toml"
    path.write_text(tomli_w.dumps(job | {"data": data}))
    return path


def wait_for(condition):
    deadline = time.monotonic() + WAIT
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Command:
    """A started command. As a context, it ends whatever a failed test leaves running."""

    def __init__(self, *command, out=None, env=None, stdout=subprocess.PIPE):
        self.out = out
        self.tmpdir = make_socket_folder()  # Short enough to be used for sockets in its turn.
        self.process = subprocess.Popen(
            command,
            env=os.environ
            | {"PYTHONPATH": str(CHECKOUT), "TMPDIR": str(self.tmpdir), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        shutil.rmtree(self.tmpdir)

    def until(self, condition):
        """Wait for something to happen while the command runs."""

        def happened():
            assert self.process.poll() is None, f"it ended first: {self.process.communicate()}"
            return condition()

        return wait_for(happened)

    def until_checkpoint(self):
        self.until(lambda: self.checkpoints)

    def finish(self):
        """The exit status and the lines of standard error but warnings, once nothing is left."""
        self.stdout, errors = self.process.communicate(timeout=WAIT)
        wait_for(lambda: not self._has_processes())
        assert not list(self.tmpdir.glob("singa-py-*")), "sockets were left behind"
        errors = errors.replace(f"singa-py: {COMPILING}\n", "")
        self.warnings = [line for line in errors.splitlines() if "warning:" in line]
        messages = [line for line in errors.splitlines() if line not in self.warnings]
        return self.process.returncode, messages

    def succeed(self):
        outcome = self.finish()
        assert outcome == (0, []), outcome
        return self

    def line_with(self, words):
        """Read the output of the running command up to the first line that has `words`."""
        for line in self.process.stdout:
            if words in line:
                return line.rstrip()
        raise AssertionError(f"it ended first: {self.process.communicate()}")

    def _has_processes(self):
        """Launchers, supervisors and ranks all inherit our TMPDIR."""
        listing = subprocess.run(["ps", "axeww"], capture_output=True, check=True)
        return b"TMPDIR=" + bytes(self.tmpdir) in listing.stdout

    @property
    def pids(self):
        """While it runs: each process by its name, such as "worker 1"."""
        try:
            listed = json.loads((self.out / "processes.json").read_text())
        except FileNotFoundError:
            return {}
        return {f"{entry['role']} {entry['rank']}": entry["pid"] for entry in listed}

    def strike(self, name, number):
        """Signal a process, and wait until another has its name and the run has got further."""
        pid = self.until(lambda: self.pids.get(name))
        os.kill(pid, number)
        self.until(lambda: self.pids.get(name, pid) != pid)
        self.until_further()

    def until_further(self):
        """Wait for two more checkpoints, as the first may be of steps that are already done."""
        for _ in range(2):
            saved = max(self.checkpoints, default=0)
            self.until(lambda saved=saved: max(self.checkpoints, default=0) > saved)

    @property
    def checkpoints(self):
        """The file of each saved step, oldest first."""
        paths = sorted(self.out.glob("checkpoints/step-*.safetensors"))
        return {int(path.stem.removeprefix("step-")): path for path in paths}

    @property
    def result(self):
        return json.loads((self.out / "result.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]

    @property
    def model(self):
        return load_file(self.out / "model.safetensors")


class Run(Command):
    """A started `singa-py train`."""

    def __init__(self, job, out, layout=LOCAL, *flags, **options):
        if layout.unshared:
            path = f"{Path(__file__).with_name('unshared')}:{CHECKOUT}"
            options["env"] = {"PYTHONPATH": path, **(options.get("env") or {})}
        super().__init__(*layout.command(), job, "--out", out, *flags, out=out, **options)


def train(job, out, layout=LOCAL, *flags, env=None):
    """Run a job that must succeed."""
    with Run(job, out, layout, *flags, env=env) as run:
        return run.succeed()


def train_on_other_cpus(job, folder):
    """A run for each vector width and for a generic CPU, side by side as each has to compile."""
    with ExitStack() as started:
        runs = [
            started.enter_context(Run(job, folder / name, env=env))
            for name, env in _OTHER_CPUS.items()
        ]
        return [run.succeed() for run in runs]


def fail(job, out, layout=LOCAL, *flags, env=None):
    """The exit status and the whole message of a job that must end with exactly one."""
    with Run(job, out, layout, *flags, env=env) as run:
        status, lines = run.finish()
    message = "\n".join(lines)
    assert message.startswith("singa-py: ") and message.count("singa-py: ") == 1, (status, message)
    assert "Traceback" not in message, message
    return status, message


def assert_same_bits(run, reference):
    """Equal results, and equal metrics but for who did the work and how long it took."""

    def lines(run):
        blanked = dict.fromkeys(["grains", "seconds", "worker_seconds"])
        return [line | blanked for line in run.metrics]

    for ours, theirs in zip(lines(run), lines(reference), strict=True):
        assert ours == theirs, f"{ours}\nis not the reference's\n{theirs}"
    assert run.result == reference.result, f"{run.result['digest']} in {run.out}"
