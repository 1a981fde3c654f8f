"""Runs a job, or a command's share of it: in this process, in children, or as an MPI rank."""

import gc
import importlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from singa_py.errors import JobError, RunError
from singa_py.launch import cores
from singa_py.launch.exits import FAULT, Failure, explain_bus_errors, say, stop_gracefully
from singa_py.launch.mpi import SRUN_CURE, Mpirun
from singa_py.launch.rank.rank import run_rank
from singa_py.launch.specs import NetworkFlags, ProcessSpec, RunSpec
from singa_py.launch.supervise.supervisor import RESUMES, Supervisor

if TYPE_CHECKING:
    from singa_py.job import Job


def run(
    run_spec: RunSpec, mpirun: Mpirun | None, network: NetworkFlags | None = None
) -> int | Failure:
    """Run the job to its end. `network` is for a job that other hosts may join."""
    if mpirun and mpirun.interface == "none":
        if mpirun.rank:  # the first task says why
            return JobError.status
        raise JobError(
            f"srun started {mpirun.least_size} tasks without MPI, so each would train alone. "
            + SRUN_CURE
        )
    if mpirun and network:
        raise JobError("--bind and --key are for ZeroMQ, and these are MPI ranks. Leave them out.")
    return (
        _supervise_mpi_rank(run_spec, mpirun) if mpirun else _run_on_this_machine(run_spec, network)
    )


def run_from_cli(
    run_spec: RunSpec, mpirun: Mpirun | None, network: NetworkFlags | None
) -> int | Failure:
    if not mpirun:
        explain_bus_errors()
        import_for_cli("singa_py.job")
    return run(run_spec, mpirun, network)


def import_for_cli(module: str) -> None:
    """Import a module, and exempt all that is imported so far from garbage collection.

    Collecting numba's objects costs 0.2 s, mostly at exit. A user's code loads later, as usual.
    """
    gc.disable()
    importlib.import_module(module)
    gc.freeze()
    gc.enable()


def train_quietly(job_file: Path, overrides: list[str], out: Path, threads: int) -> list[str]:
    """Train a new run in this process alone, even under mpirun. Returns the remarks on the job.

    It prints nothing, and leaves signals to the calling program.
    """
    from singa_py.job import load_job, prepare
    from singa_py.launch.rank.process import run_process
    from singa_py.step.footprint import Load

    training = prepare(job := load_job(job_file, overrides), out=out)
    run_spec = RunSpec(str(job_file), overrides, str(out), is_quiet=True)
    threads = cores.threads_within_limit(threads)
    spec = ProcessSpec(run_spec, number=0, layout=(1, 0), threads=threads)
    run_process(training, Load.whole(job), spec, None, lambda loop: None)
    return training.remarks


def serve(run_spec: RunSpec, network: NetworkFlags) -> int | Failure:
    from singa_py.launch import cluster

    return cluster.serve(run_spec, network)


def work(run_spec: RunSpec, network: NetworkFlags, workers: int, may_leave: bool) -> int | Failure:
    # Claiming before the slow imports lets commands that start together count each other.
    with cores.claim_cores(workers):
        from singa_py.launch import cluster

        return cluster.work(run_spec, network, workers, may_leave)


def cluster_overrides(**keys: int | str | None) -> list[str]:
    if keys.get("device") is not None:  # so that even "0" is read as text
        keys["device"] = json.dumps(str(keys["device"]))
    return [f"cluster.{key}={value}" for key, value in keys.items() if value is not None]


def branch_overrides(parent: str | os.PathLike[str] | None) -> list[str]:
    """For --from, whose path starts from the working folder."""
    if parent is None:
        return []
    from singa_py.data.files import job_path

    path = job_path(os.path.abspath(os.path.expanduser(parent)))
    return [f"train.branch_from={json.dumps(path, ensure_ascii=False)}"]


def _supervise_mpi_rank(run_spec: RunSpec, mpirun: Mpirun) -> int | Failure:
    """Run the rank as a child, so that this process can report its death or freeze."""
    with Supervisor(run_rank, None) as supervisor:
        supervisor.start(ProcessSpec(run_spec, name=f"rank {mpirun.rank}"))
        outcome = supervisor.watch()
    if isinstance(outcome, Failure) and outcome.status == FAULT and run_spec.after_fault is None:
        advice = RESUMES
        if mpirun.is_srun and outcome.message.endswith("before its first step"):
            advice = f"MPI may have failed to start. {SRUN_CURE}"
        return Failure(RunError.status, f"{outcome.message}. {advice}")
    return outcome


def _run_on_this_machine(run_spec: RunSpec, network: NetworkFlags | None) -> int | Failure:
    from singa_py.job import load_job
    from singa_py.job.spec.load import read_job
    from singa_py.launch.rank.modules import with_stored_module
    from singa_py.launch.rank.parents import with_copied_parent

    job_file = Path(run_spec.job_file)
    text = read_job(job_file)
    job = load_job(job_file, run_spec.overrides, text, paths_from=run_spec.paths_from)
    workers, servers = job.cluster.workers or 1, job.cluster.servers
    granted = cores.granted_cores()
    threads = job.cluster.threads or cores.default_threads(granted, workers)
    cores.check_count(job_file, "cluster.workers (--workers)", workers, granted)
    cores.check_count(job_file, "cluster.servers (--servers)", servers, granted)
    cores.check_count(job_file, "cluster.threads (--threads)", threads, granted)
    if network and not servers:
        raise JobError("only a job with dedicated servers can be joined. Add --servers 1.")
    threads = cores.threads_within_limit(threads, workers + servers)
    warning = cores.fit_warning(granted, workers, servers, threads)
    spec = ProcessSpec(run_spec, text, number=0, layout=(workers, servers), threads=threads)
    with with_copied_parent(job, spec) as (job, spec), with_stored_module(job, spec) as (job, spec):
        return _run_stored(job, spec, network, warning)


def _run_stored(
    job: "Job", spec: ProcessSpec, network: NetworkFlags | None, warning: str | None
) -> int | Failure:
    from singa_py.job import prepare
    from singa_py.job.spec.load import resuming

    assert spec.layout is not None
    (workers, servers), run_spec = spec.layout, spec.run
    if workers + servers > 1:
        from singa_py.launch.cluster import train_in_children

        if warning:
            say(warning)
        with cores.claim_cores(workers):
            return train_in_children(job, spec, network)

    from singa_py.launch.rank.process import run_process
    from singa_py.step.footprint import Load

    training = prepare(resuming(job, out := Path(run_spec.out)), out=out)
    if warning:
        say(warning)
    return run_process(
        training,
        Load.whole(job),
        spec,
        None,
        lambda loop: stop_gracefully(lambda _: loop.interrupt()),
    )
