"""Races of training steps: on threads, on workers of one machine, and across hosts."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.cluster.runs import mpi_command
from benchmarks.harness.command import SINGA_PY, BenchmarkError
from benchmarks.harness.hosts import INTERFACE, Hosts
from benchmarks.pretrained.workloads import GROUPED, RANDOM, Workload
from benchmarks.speed.race import Record, race
from benchmarks.speed.trainers import (
    DDP,
    LOCAL,
    MPI,
    PEER_SETTINGS,
    ZEROMQ,
    Trainer,
    peer_command,
    singa_command,
)

THREADS = "transformers"
Times = dict[str, list[float]]
"""For each trainer and set-up, its measured milliseconds for a mean batch."""


class Setup(NamedTuple):
    batch: str
    is_compiled: bool = False

    @property
    def flag(self) -> str:
        return f"--setup={self.batch}{',compiled' if self.is_compiled else ''}"


class Entrant(NamedTuple):
    trainer: Trainer
    setups: Sequence[Setup] = ()
    """A peer's, in the order of its steps."""


def peer(
    name: str,
    workload: Workload,
    setups: Sequence[Setup],
    flags: Sequence[str],
    prefixes: Sequence[Sequence[str]] = ((),),
) -> Entrant:
    """It has a rank for each of `prefixes`, which come before their commands."""
    words = [*peer_command("transformers_peer", workload), *flags, *(x.flag for x in setups)]
    first, *others = (
        [*prefix, *words, f"--rank={rank}", f"--ranks={len(prefixes)}"]
        for rank, prefix in enumerate(prefixes)
    )
    return Entrant(Trainer(name, first, PEER_SETTINGS, others, len(setups)), setups)


def _setups(batches: Sequence[str], compiles: bool) -> list[Setup]:
    ways = (False, True) if compiles else (False,)
    return [Setup(batch, is_compiled) for batch in batches for is_compiled in ways]


def _ddp_setups(workload: Workload, compiles: bool) -> list[Setup]:
    """DDP gets only the batches on which it is fastest."""
    return _setups([GROUPED if GROUPED in workload.padded_shares else RANDOM], compiles)


def _ours(workload: Workload) -> list[str]:
    return singa_command(workload.job_file, [], workload.window)


def on_threads(workload: Workload, cores: int, compiles: bool) -> list[Entrant]:
    setups = _setups([*workload.padded_shares], compiles)
    ours = Entrant(Trainer(LOCAL, _ours(workload)))
    return [ours, peer(THREADS, workload, setups, [f"--threads={cores}"])]


def on_workers(workload: Workload, cores: int, compiles: bool) -> list[Entrant]:
    ours = Entrant(Trainer(ZEROMQ, [*_ours(workload), f"--workers={cores}"]))
    return [ours, peer(DDP, workload, _ddp_setups(workload, compiles), [], [()] * cores)]


def across_hosts(workload: Workload, hosts: Hosts, compiles: bool) -> list[Entrant]:
    job = _ours(workload)[len(SINGA_PY) + 1 :]
    setups, prefixes = _ddp_setups(workload, compiles), [host.prefix for host in hosts]
    ours = Entrant(Trainer(MPI, mpi_command(job, hosts)))
    return [ours, peer(DDP, workload, setups, [f"--interface={INTERFACE}"], prefixes)]


def times_of(workload: Workload, entrant: Entrant, record: Record) -> Times:
    name, setups = entrant.trainer.name, entrant.setups
    if not setups:
        turns = zip(record.turns, record.timed_steps, strict=True)
        return {name: [turn["wall"] / workload.share_of_mean(*steps) for turn, steps in turns]}
    return {
        f"{name}, {batch} batches{', compiled' if is_compiled else ''}": [
            1000 * line["seconds"]["wall"] / workload.padded_shares[batch]
            for line in record.lines
            if (line["step"] - 1) % len(setups) == place
        ]
        for place, (batch, is_compiled) in enumerate(setups)
    }


def measure(workload: Workload, entrants: Sequence[Entrant], rounds: int, turn: float) -> Times:
    records, times = race([x.trainer for x in entrants], rounds, turn), Times()
    for entrant, (name, record) in zip(entrants, records.items(), strict=True):
        if record.failure or not record.losses or not math.isfinite(record.losses[1]):
            raise BenchmarkError(f"{name} failed: {record.failure or 'its loss is not finite'}")
        if record.parameters not in (None, workload.parameters):
            counts = f"{record.parameters:,} parameters, and the job {workload.parameters:,}"
            raise BenchmarkError(f"{name} trains {counts}")
        times |= times_of(workload, entrant, record)
    return times


def ratios(times: Times) -> dict[str, float]:
    """Our speeds over the fastest set-up of each kind of peer, as far as both were raced."""

    def best(*starts: str) -> float:
        own = (median(ms) for name, ms in times.items() if name.startswith(starts))
        return min(own, default=math.nan)

    found = {
        "Local over transformers on random batches": best(f"{THREADS}, {RANDOM}") / best(LOCAL),
        "Local over the best PyTorch": best(THREADS, DDP) / best(LOCAL),
        "Workers over DDP": best(DDP) / best(ZEROMQ, MPI),
    }
    return {name: ratio for name, ratio in found.items() if not math.isnan(ratio)}
