"""The flags and help of the commands that take part in training."""

from pathlib import Path
from typing import Any

import click

from singa_py.launch.cli import options
from singa_py.launch.cli.command import run_command
from singa_py.launch.mpi import find_mpirun
from singa_py.launch.specs import NetworkFlags, RunSpec, default_out
from singa_py.launch.supervise.discovery import names_folder
from singa_py.launch.train import cluster_overrides, run_as_command, serve, work

_key = click.option(
    "--key", metavar="FILE", help="The job's key, from `singa-py keygen`. Needed off loopback."
)
_advertise = click.option(
    "--advertise", metavar="ADDRESS", help="Where others reach us, if not where we listen."
)
_job_to_join = click.argument(
    "job", type=click.Path(path_type=Path, readable=False), required=False
)


def _run_spec(job: Path, out: Path | None, overrides: tuple[str, ...], **cluster: Any) -> RunSpec:
    changes = [*overrides, *cluster_overrides(**cluster)]
    return RunSpec(str(job), changes, str(out or default_out(job)))


def _run_spec_to_join(job: Path | None, join: str, overrides: tuple[str, ...], **keys: Any) -> RunSpec:
    job = job or (Path(join, "job.toml") if names_folder(join) else options.EXAMPLE_JOB)
    return _run_spec(job, None, overrides, **keys)._replace(out="")


@click.command("train")
@options.job
@options.out
@options.workers
@options.threads
@options.device
@options.servers
@click.option(
    "--bind", metavar="ADDRESS", help="Listen here, so that other hosts' workers can join."
)
@_key
@click.option(
    "--profile", is_flag=True, help="Print the time by phase and op, and write a Chrome trace."
)
@click.option("--after-fault", hidden=True)
@options.overrides
def _train(bind: str | None, key: str | None, after_fault: str | None, **flags: Any) -> int:
    """Train JOB, a TOML job or a job.conf of SINGA, or without it an example on handwritten digits.

    The same command again resumes the run. --workers, --threads, --device and --servers never
    change the result. Under mpirun, the ranks are the workers and servers.

    Exit status: 0 done, 2 bad job or data, 1 failed, 75 stopped by a signal and resumable.
    """
    flags["overrides"] += ("cluster.profile=true",) * flags.pop("profile")
    run_spec, mpirun = _run_spec(**flags)._replace(after_fault=after_fault), find_mpirun()
    network = None if bind is None and key is None else NetworkFlags(bind, key_file=key)
    return run_command(lambda: run_as_command(run_spec, mpirun, network), mpirun, after_fault is not None)


@click.command("mpirun")
@options.job
@click.option(
    "-n", "-np", "ranks", type=click.IntRange(1), required=True, metavar="N", help="MPI ranks."
)
@click.option(
    "--hostfile",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    help="The hosts, in the format of your MPI.",
)
@options.out
@click.option("--workers", type=int, hidden=True)
@options.threads
@options.device
@options.servers
@options.overrides
def _mpirun(ranks: int, hostfile: Path | None, **flags: Any) -> int:
    """Train JOB on MPI ranks, and start them again if one dies or freezes.

    It finds mpiexec, and gives it the flags that MPICH or Open MPI needs. MPIEXEC may name
    another launcher, and MPIEXEC_FLAGS more flags. Exit status: as for train.
    """
    from singa_py.launch.supervise.mpirun import mpirun

    return run_command(lambda: mpirun(_run_spec(**flags), ranks, hostfile))


@click.command("server")
@_job_to_join
@options.out
@click.option(
    "--bind",
    metavar="ADDRESS",
    help="HOST:PORT to listen on; HOST may be an interface.  [default: a free port on loopback, or "
    "with --join on the interface that leads there]",
)
@click.option(
    "--servers", type=click.IntRange(1), metavar="N", help="Servers in all.  [default: 1]"
)
@click.option("--workers", type=int, metavar="N", help="Wait for this many before the first step.")
@click.option("--join", metavar="ADDRESS", help="Be a further server of the one at this address.")
@_advertise
@_key
@options.threads
@options.overrides
def _server(
    job: Path | None, bind: str | None, advertise: str | None, join: str | None, key: str | None,
    **flags: Any,
) -> int:  # fmt: skip
    """Hold the parameters of JOB, for workers that join from anywhere, in any order.

    The first server keeps the run folder. Exit status: as for train.
    """
    if join is None:
        run_spec = _run_spec(job or options.EXAMPLE_JOB, **flags)
    elif any(flags.pop(name) is not None for name in ("out", "servers", "workers")):
        raise click.UsageError("--out, --servers and --workers are for the first server alone.")
    else:
        run_spec = _run_spec_to_join(job, join, **flags)
    return run_command(lambda: serve(run_spec, NetworkFlags(bind, advertise, join, key)))


@click.command("worker")
@_job_to_join
@click.option(
    "--join",
    required=True,
    metavar="ADDRESS",
    help="The first server's HOST:PORT, or the run folder of a job that is running.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 4096),
    default=1,
    metavar="N",
    help="Worker processes.  [default: 1]",
)
@options.threads
@options.device
@click.option("--preemptible", is_flag=True, help="On a signal, leave the job and do not stop it.")
@click.option(
    "--bind",
    metavar="ADDRESS",
    help="Where to listen.  [default: a free port on the interface that leads to the server]",
)
@_advertise
@_key
@options.overrides
def _worker(
    bind: str | None, advertise: str | None, key: str | None, workers: int, preemptible: bool,
    **flags: Any,
) -> int:  # fmt: skip
    """Compute for a server or a running train, which must have the same JOB and data.

    When --join names a run folder, JOB defaults to the one in it. A signal saves and stops the
    whole job, unless --preemptible is given. Exit status: as for train.
    """
    network = NetworkFlags(bind, advertise, flags["join"], key)
    return run_command(lambda: work(_run_spec_to_join(**flags), network, workers, preemptible))


COMMANDS = (_train, _mpirun, _server, _worker)
