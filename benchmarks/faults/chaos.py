"""Faults on real processes, which must change no bit: `python -m benchmarks.faults.chaos`.

Linux only. The run folders lie on a small tmpfs in a private mount namespace, so that their disk
can really be filled. The seed fixes the faults and their order, but not the steps that they hit.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import click

from benchmarks.faults.injection import FaultInjector, Finished, Layout
from benchmarks.harness.command import BenchmarkError
from benchmarks.harness.markdown import heads, row
from benchmarks.harness.run_folder import Folder
from benchmarks.harness.synthetic_jobs import (
    dense_job,
    reference_run,
    require_same_bits,
    sparse_job,
)

STEPS = 1500
FLAGS = [
    "--threads=1",
    "--set=cluster.freeze_timeout=3",
    "--set=cluster.timeout=60",
    "--set=cluster.max_restarts=1000",
]
LAYOUTS = [
    Layout("mpi", ("mpirun", "-n", "3", "--servers=2"), processes=3, shards=2),
    Layout("allreduce", ("train", "--workers=3"), processes=3, shards=3),
    Layout("tcp", ("train", "--servers=2", "--workers=2", "--bind=127.0.0.1"), 4, 2),
    Layout("sockets", ("train", "--servers=2", "--workers=2"), processes=4, shards=2),
]
FAULTS: dict[str, Callable[[FaultInjector], None]] = {
    "SIGKILL to a worker": partial(FaultInjector.kill, role="worker"),
    "SIGSTOP to a worker": partial(FaultInjector.freeze, role="worker"),
    "SIGSTOP and SIGCONT to a worker": partial(FaultInjector.pause, role="worker"),
    "A worker joins": FaultInjector.join,
    "A worker leaves": FaultInjector.leave,
    "SIGKILL to a shard's process": partial(FaultInjector.kill, role="shard"),
    "SIGSTOP to a shard's process": partial(FaultInjector.freeze, role="shard"),
    "SIGKILL to the coordinator": partial(FaultInjector.kill, role="coordinator"),
    "SIGSTOP to the coordinator": partial(FaultInjector.freeze, role="coordinator"),
    "SIGSTOP and SIGCONT to the coordinator": partial(FaultInjector.pause, role="coordinator"),
    "SIGKILL during a save": FaultInjector.kill_in_a_save,
    "A damaged newest checkpoint": partial(FaultInjector.damage, part="checkpoint"),
    "A damaged newest row file": partial(FaultInjector.damage, part="rows"),
    "A full disk": FaultInjector.fill_the_disk,
    "A stop signal to one process": FaultInjector.stop,
    "SIGKILL to the command": FaultInjector.kill_the_command,
}
_OVERLAP_SHARE = 0.3  # how often a fault does not wait for the recovery from the one before
_MOST_MISSES = 5  # runs that may end before any fault hits them, as fast runs can


def faults_for(layout: Layout, job: str) -> list[str]:
    names = [name for name in FAULTS if job == "sparse" or "row file" not in name]
    if layout.name == "allreduce":  # every worker holds a shard
        return [name for name in names if "worker" not in name]
    if layout.name == "mpi":  # any fault starts all ranks again
        return [name for name in names if name.startswith(("SIGKILL", "SIGSTOP to the", "A full"))]
    return [*names, "SIGKILL to a worker", "SIGKILL to a shard's process"]


def inject_all(injector: FaultInjector, faults: list[str], rng: random.Random) -> None:
    """Inject faults until the run ends, and remove the injected ones from `faults`."""
    overlaps = False
    with suppress(Finished):
        injector.recover()
        while faults:
            FAULTS[faults[-1]](injector)
            click.echo(f"  {faults.pop()}", err=True)
            if overlaps := not overlaps and rng.random() < _OVERLAP_SHARE:
                time.sleep(rng.uniform(0, 0.3))
            else:
                injector.recover()
    injector.finish()


def run_faults(
    layout: Layout, job: Path, reference: Folder, disk: Path, faults: list[str], seed: str
) -> int:
    """Inject all `faults`, in as many runs as that takes. Returns the number of runs."""
    rng, runs, folder = random.Random(seed), 0, Folder(disk / "run")
    faults, misses = rng.sample(faults, len(faults)), 0
    while left := len(faults):
        click.echo(f"{job.parent.name} job, layout {layout.name}", err=True)
        with ExitStack() as started:
            injector = FaultInjector(layout, job, STEPS, folder, FLAGS, rng, started)
            try:
                inject_all(injector, faults, rng)
                require_same_bits(folder, reference)
            except BenchmarkError as error:
                summary = f"{injector.command.output}\n{folder.faults}"
                raise BenchmarkError(
                    f"{error.message}\nStill to inject: {faults}\n{summary}"
                ) from None
        if (misses := misses + (len(faults) == left)) == _MOST_MISSES:
            raise click.ClickException(
                f"{misses} runs ended before this fault was injected: {faults[-1]}"
            )
        shutil.rmtree(folder.path)
        runs += 1
    return runs


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, default=0)
@click.option("--only", multiple=True, type=click.Choice([layout.name for layout in LAYOUTS]))
@click.option("--scratch", type=click.Path(path_type=Path), hidden=True)
def main(seed: int, only: tuple[str, ...], scratch: Path | None) -> None:
    """Exits with 1 if a run hangs, leaves a process, or differs from the undisturbed one."""
    if scratch is None:
        with tempfile.TemporaryDirectory(prefix="chaos-") as folder:
            again = [sys.executable, "-m", "benchmarks.faults.chaos", *sys.argv[1:]]
            again += ["--scratch", folder]
            sys.exit(subprocess.call(["unshare", "--mount", "--map-root-user", *again]))
    (disk := scratch / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    train = {"steps": STEPS, "batch": 32, "checkpoint_every": 23, "eval_every": 50}
    jobs = {
        "dense": dense_job(scratch, [64, 128], 1001, **train),
        "sparse": sparse_job(scratch, 20_000, 1001, **train),
    }
    injected, runs = {name: Counter[str]() for name in jobs}, 0
    for name, job in jobs.items():
        reference = reference_run(job)
        for layout in (layout for layout in LAYOUTS if not only or layout.name in only):
            faults = faults_for(layout, name)
            runs += run_faults(layout, job, reference, disk, faults, f"{seed} {name} {layout.name}")
            injected[name].update(faults)
    heads("Fault", "Dense job", "Sparse job", right=(1, 2))
    for fault in FAULTS:
        row(fault, injected["dense"][fault], injected["sparse"][fault])
    click.echo(
        f"\nSeed {seed}: {sum(each.total() for each in injected.values())} faults in {runs} runs. "
        "Each run ended with the undisturbed result and metrics, and left no process."
    )


if __name__ == "__main__":
    main()
