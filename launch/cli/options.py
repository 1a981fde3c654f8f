"""The arguments and flags that several commands share."""

from pathlib import Path

import click

import singa_py

EXAMPLE_JOB = Path(singa_py.__file__).parent / "configs" / "digits.toml"

job = click.argument("job", type=click.Path(path_type=Path, readable=False), default=EXAMPLE_JOB)
overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a key of the job, as in data.header=true. May be repeated.",
)
out = click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="The run folder.  [default: runs/<name of JOB, or of a job.conf's folder>]",
)
workers = click.option("--workers", type=int, metavar="N", help="Worker processes.  [default: 1]")
threads = click.option(
    "--threads", type=int, metavar="N", help="Threads a process.  [default: its share of the cores]"
)
device = click.option(
    "--device", metavar="DEVICE", help="Where workers compute: cpu or gpu(N).  [default: cpu]"
)
servers = click.option(
    "--servers",
    type=int,
    metavar="N",
    help="Dedicated parameter servers; with 0, each worker hosts a shard.  [default: 0]",
)
