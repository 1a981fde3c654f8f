"""The `singa-py` command. It imports nothing heavy, so that --help answers at once."""

import sys
from pathlib import Path

import click

import singa_py
from singa_py.launch.mpi import find_mpirun
from singa_py.launch.train import train

_EXAMPLE_JOB = Path(singa_py.__file__).parent / "configs" / "digits.toml"


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="singa-py", message="%(prog)s %(version)s")
def _commands() -> None:
    """Data-parallel training on CPUs that gives the same bits on any layout."""


@_commands.command("train")
@click.argument("job", type=click.Path(path_type=Path, readable=False), required=False)
@click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="The run folder.  [default: runs/<name of JOB>]",
)
@click.option("--workers", type=int, metavar="N", help="Worker processes.  [default: 1]")
@click.option(
    "--threads", type=int, metavar="N", help="Threads a worker.  [default: its share of the cores]"
)
@click.option(
    "--servers",
    type=int,
    metavar="N",
    help="Dedicated parameter servers; with 0, each worker hosts a shard.  [default: 0]",
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a key of the job, as in updater.lr=0.01. May be repeated.",
)
def _train(
    job: Path | None, out: Path | None, overrides: tuple[str, ...], **cluster: int | None
) -> int:
    """Train the TOML job file JOB, or without it an example on handwritten digits.

    The same command again resumes the run. --workers, --threads and --servers never change the
    result. Under mpirun, the ranks are the workers and servers.

    Exit status: 0 done, 2 bad job or data, 1 failed, 75 stopped by a signal and resumable.
    """
    job = job or _EXAMPLE_JOB
    flags = [f"cluster.{key}={count}" for key, count in cluster.items() if count is not None]
    return train(job, [*overrides, *flags], out or Path("runs", job.stem))


def main() -> None:
    try:
        sys.exit(_commands(prog_name="singa-py", standalone_mode=False))
    except click.ClickException as error:
        mpirun = find_mpirun()
        if mpirun:
            mpirun.defer_to_rank_zero()
        error.show()
        if mpirun:
            mpirun.abort(error.exit_code)
        sys.exit(error.exit_code)
