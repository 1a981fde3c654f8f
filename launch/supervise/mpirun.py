"""`singa-py mpirun`: start MPI's launcher with the flags it needs, and again after a fault."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from singa_py.errors import JobError, RunError
from singa_py.launch.exits import FAILURE_PREFIX, FAULT, STOPPED, Failure, stop_gracefully
from singa_py.launch.mpi import find_mpiexec
from singa_py.launch.specs import RunSpec
from singa_py.launch.supervise.child import describe_status
from singa_py.launch.supervise.supervisor import Restarts, stopped_unsaved

_LAST_OUTPUT_SECONDS = 2.0
# What srun sets for a shell in which this command runs. It would mislead the new ranks.
_OUTER_VARIABLES = re.compile("PMI_|PMIX_(?!MCA_|INSTALL_)")
# Executes the launcher, beside a subshell that stops it if we die and so close its standard input.
_GUARD = 'exec 3<&0 </dev/null; (read -r _ <&3 || kill -TERM $$) >/dev/null 2>&1 & exec "$@" 3<&-'


def mpirun(run_spec: RunSpec, ranks: int, hostfile: Path | None) -> int | Failure:
    """Run `singa-py train` for `run_spec` on `ranks` ranks."""
    train = [sys.executable, "-P", "-m", "singa_py", "train", f"--out={run_spec.out}"]
    train += [f"--set={override}" for override in run_spec.overrides]
    command = [*launcher_command(ranks, hostfile), *train]
    attempts, restarts, cause = _Attempts(Path(command[0]).name), None, ""
    while True:
        outcome = attempts.run([*command, f"--after-fault={cause}", "--", run_spec.job_file])
        if isinstance(outcome, int) or outcome.status != FAULT:
            return outcome
        cause = outcome.message
        if not attempts.is_stopping:
            restarts = restarts or Restarts(_most_restarts(run_spec))
            if failure := restarts.roll_back(cause):
                return failure
        if attempts.is_stopping:
            return stopped_unsaved(cause)


def launcher_command(ranks: int, hostfile: Path | None) -> list[str]:
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise JobError(
            f"{os.environ.get('MPIEXEC') or 'mpiexec'} was not found. "
            "Load your cluster's MPI, or run: pip install mpich"
        )
    answer = subprocess.run([mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    version, flags, hosts = answer.stdout + answer.stderr, [], "-f"
    # Ranks run threads, so they must not be bound to one core each.
    if b"Open MPI" in version or b"OpenRTE" in version:
        flags, hosts = ["--bind-to", "none", "--oversubscribe"], "--hostfile"
        if os.geteuid() == 0:
            flags.append("--allow-run-as-root")
        if not os.isatty(1):  # Open MPI gives ranks a terminal anyway, so they would draw a bar.
            flags += ["-x", "TERM=dumb"]
    elif b"HYDRA" in version:
        flags = ["-bind-to", "none"]
    flags += [hosts, str(hostfile)] if hostfile else []
    return [mpiexec, *flags, *os.environ.get("MPIEXEC_FLAGS", "").split(), "-n", str(ranks)]


def _most_restarts(run_spec: RunSpec) -> int:
    """The job is read only after a fault, since the imports would delay every start."""
    from singa_py.job import load_job

    return load_job(Path(run_spec.job_file), run_spec.overrides).cluster.max_restarts


class _Attempts:
    """Runs one launcher at a time, and passes stop signals to it."""

    def __init__(self, name: str) -> None:
        self._name, self.is_stopping = name, False
        self._process: subprocess.Popen[bytes] | None = None
        stop_gracefully(self._stop)

    def run(self, command: list[str]) -> int | Failure:
        """The first failure that a rank reports, or else what the launcher's status means."""
        # In a session of its own, as Open MPI answers Ctrl-C by killing ranks before they save.
        process = self._process = subprocess.Popen(
            ["sh", "-c", _GUARD, "sh", *command],
            env={k: v for k, v in os.environ.items() if not _OUTER_VARIABLES.match(k)},
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdin
        failures: list[Failure] = []
        relay = threading.Thread(target=_relay, args=(process.stderr, failures), daemon=True)
        relay.start()
        try:
            if self.is_stopping:
                self._stop()
            status = process.wait()
        finally:
            process.kill()
            with suppress(OSError), process.stdin:
                process.stdin.write(b"\n")
        relay.join(_LAST_OUTPUT_SECONDS)  # An ssh that the launcher started may keep the pipe open.
        if failures or status in (0, STOPPED):
            return failures[0] if failures else status
        # Statuses 1 and 2 mean that the launcher or the ranks could not start, so do not retry.
        is_refusal = status in (RunError.status, JobError.status)
        cause = f"{self._name} {describe_status(status)}"
        return Failure(status, f"{cause}.") if is_refusal else Failure(FAULT, cause)

    def _stop(self, _: object = None) -> None:
        self.is_stopping = True
        if self._process:
            # The one signal that MPICH, Open MPI and srun all pass on to the ranks.
            self._process.send_signal(signal.SIGUSR1)


def _relay(errors: IO[bytes], failures: list[Failure]) -> None:
    """Copy the launcher's standard error to ours, but collect the ranks' failures."""
    with errors:
        for line in errors:
            text, _, report = line.partition(FAILURE_PREFIX.encode())
            try:
                failures.append(Failure(*json.loads(report)))
            except (ValueError, TypeError):
                text = line
            with suppress(OSError):
                os.write(2, text)
