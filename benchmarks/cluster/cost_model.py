"""A model of the time of a step, for any mode and layout. It is arithmetic, and measures nothing.

An update is a chain: parameters go out, workers compute, sums come back, shards update, and the
coordinator decides. Each stage occupies one resource. With k updates under way at once, one takes
the chain's time over k, or the time of the busiest resource if that is longer.

Left out: gradients that travel during the backward pass, sums within a machine, stragglers, a
switch that is slower than its links, evaluation and checkpoints.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from singa_py.step.shares import split_evenly
from singa_py.tree import Span, subtrees

_HOPS = 4  # parameters, contribution, report, order


@dataclass(frozen=True)
class Costs:
    """All but `model_bytes` are seconds of one core."""

    model_bytes: float
    grain: float
    """One grain's forward and backward pass."""
    update: float
    """One update of the whole model."""
    exchange: float
    """A small message in and one out, with what a shard does about them."""
    scheduling: float
    """The coordinator's time for each worker in an update."""
    byte: float
    """Sending or receiving one byte, with encryption."""


@dataclass(frozen=True)
class Cluster:
    """Each process has a host and a link to itself. With no servers, workers hold the shards."""

    workers: int
    servers: int
    megabits: float
    latency: float = 50e-6
    cores: float = math.inf
    """The cores that all workers share, when the hosts are really one machine."""


@dataclass(frozen=True)
class Mode:
    name: str
    grains: int
    """The grains in a batch."""
    staleness: int = 0
    groups: int = 1
    period: int = 1
    sent: float = 1
    """The size of a sent sum, in model sizes. Mode "local" also sends the updater's states."""


class Estimate(NamedTuple):
    seconds: float
    """The time of a step, which trains on one batch."""
    limit: str
    """The busiest resource."""


def estimate(costs: Costs, cluster: Cluster, mode: Mode) -> Estimate:
    """In modes "local" and "async" each group has at least one worker, and in "local" just one."""
    shards, is_local = cluster.servers or cluster.workers, mode.name == "local"
    under_way = mode.groups if mode.name == "async" else mode.staleness + 1
    teams = mode.groups if mode.name == "async" else 1
    if is_local:
        active = sums = mode.groups
        own_sums, own = 1, mode.period * (mode.grains * costs.grain + costs.update)
    else:
        active = min(cluster.workers // teams, mode.grains)
        runs = split_evenly(mode.grains, active)
        nodes = [len([*subtrees(run, Span(0, mode.grains))]) for run in runs]
        sums, own_sums, own = sum(nodes), max(nodes), runs[0].size * costs.grain
    compute = own * max(1, active / cluster.cores)

    # The busier end of a transfer sets its time. What stays on a host does not travel.
    away = 1 if cluster.servers else 1 - 1 / shards
    size = costs.model_bytes * away * max(8e-6 / cluster.megabits, costs.byte)
    out, back = size * max(1, active / shards), size * mode.sent * max(own_sums, sums / shards)
    shard = (active + 1) * costs.exchange + costs.update / shards
    worker = shards * costs.exchange
    coordinator = shards * costs.exchange + active * costs.scheduling
    chain = out + compute + worker + back + shard + coordinator + _HOPS * cluster.latency

    # A link carries both directions at once, and a worker's only its own team's share.
    carried = size * max(1 / teams, active / shards), size * mode.sent * own_sums / teams
    links = max(*carried, size * mode.sent * sums / shards)
    busy = {
        "compute": compute / teams,
        "links": links if cluster.servers else links + carried[0],
        "workers' messages": worker / teams,
        "coordinator": coordinator + shard,  # it shares a process with shard 0
    }
    limit = max(busy, key=busy.__getitem__)
    steps = mode.groups * mode.period if is_local else 1
    return Estimate(max(chain / under_way, busy[limit]) / steps, limit)
