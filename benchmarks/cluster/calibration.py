"""Measures the cost model's constants from the CPU time of real processes."""

from pathlib import Path

import psutil

from benchmarks.cluster.cost_model import Costs
from benchmarks.cluster.runs import MLP_BYTES, Job, fashion, network, on_one_machine, over_zeromq

GRAINS = 8
"""The grains in a batch of the Fashion-MNIST jobs."""

_FEW, _MANY = 2, 8
_TINY = (
    "--set=model.layers=[{type='avg_pool2d', kernel=7}, {type='flatten'}, "
    "{type='linear', units=10}]",
    "--set=train.batch=8",
    "--set=train.grain=1",
)


def _servers_seconds(job: Job, workers: int, steps: int) -> list[float]:
    """Each of two servers' CPU seconds for a step. The first is also the coordinator."""
    job = [*job, "--set=train.log_every=10", "--set=train.steps=1000000"]
    with network(2 + workers) as hosts, over_zeromq(job, hosts[:2], hosts[2:]) as run:

        def reading(lines: int) -> tuple[int, list[float]]:
            run.until_lines(lines)
            servers = map(psutil.Process, run.folder.pids_of("server"))
            used = [sum(server.cpu_times()[:2]) for server in servers]
            return run.folder.metrics[-1]["step"], used

        first, before = reading(1)
        last, after = reading((first + steps) // 10)
    return [(b - a) / (last - first) for a, b in zip(before, after, strict=True)]


def calibrate(data: Path) -> Costs:
    with on_one_machine(fashion("mlp", data, steps=100, log_every=20), "--threads=1") as run:
        run.finish()
        best = min((line["seconds"] for line in run.folder.metrics), key=lambda x: x["wall"])
    grain, update = (best["compute"] + best["input"]) / 20 / GRAINS, best["update"] / 20
    # With a model of a few bytes, what grows with the workers is the cost of their messages.
    few, many = (_servers_seconds([*fashion("mlp", data), *_TINY], n, 300) for n in (_FEW, _MANY))
    first, exchange = ((b - a) / (_MANY - _FEW) for a, b in zip(few, many, strict=True))
    real = _servers_seconds(fashion("mlp", data), _FEW, 40)
    # Each of two shards sends half the model to each worker, and gets as much back.
    byte = (real[1] - few[1] - update / 2) / (_FEW * MLP_BYTES)
    return Costs(MLP_BYTES, grain, update, exchange, first - exchange, byte)
