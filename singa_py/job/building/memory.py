"""Refuses a job whose part on this machine cannot fit in memory."""

from typing import NamedTuple

from singa_py.job.building.summary import Summary
from singa_py.job.spec.schema import Job
from singa_py.machine import granted_memory


class Load(NamedTuple):
    """What is known to run on this machine."""

    workers: int
    shards: float
    """The share of all the shards, from 0 to 1."""


def floats_needed(job: Job, model: Summary, grain: int, load: Load) -> int:
    """A lower bound, which leaves out the data and the messages in flight."""
    train, states, size = job.train, len(job.updater.rule.states), model.declarations.size
    dense, is_local = size("dense"), train.mode == "local"
    # A worker has weights and a gradient; in mode "local", also a group's weights and updater.
    copies = 2 + is_local * (1 + states)
    worker = size("frozen") + copies * dense + 2 * grain * model.floats_per_example
    if is_local:
        states = states * (train.groups or 1) + (train.merge == "nesterov")
    stored = 1 + states + (train.early_stopping is not None)
    shards = stored * size("dense", "sparse")
    if train.mode == "stale":
        shards += ((train.staleness or 0) + 1) * dense
    elif train.mode == "sync" and load.workers and not job.cluster.servers:
        shards -= dense  # a shard updates its worker's weights in place
    return load.workers * worker + int(load.shards * shards)


def check_memory(job: Job, model: Summary, grain: int, load: Load | None) -> None:
    """With no `load`, each process of the job's cluster is taken to have a machine like this."""
    servers, workers = job.cluster.servers, job.cluster.workers or 1
    loads = [Load(1, 0), Load(0, 1 / servers)] if servers else [Load(1, 1 / workers)]
    needed = 4 * max(floats_needed(job, model, grain, x) for x in ([load] if load else loads))
    if needed <= (memory := granted_memory()):
        return
    cures = ["smaller layers", "a smaller train.grain"]
    if job.train.mode in ("stale", "local"):
        cures.append(f"a smaller train.{'staleness' if job.train.mode == 'stale' else 'groups'}")
    if model.declarations.of_kind("sparse") and (load is None or load.shards):
        cures.append("more cluster.servers on other machines, which share out the sparse tables")
    raise job.origin.error(
        "model.python" if job.model.python else "model.layers",
        f"training needs at least {needed / 2**30:,.1f} GiB on this machine, which grants "
        f"{memory / 2**30:,.1f}. Use {', or '.join(cures)}.",
    )
