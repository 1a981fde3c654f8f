"""The cost model against sums done by hand, and the pieces of the cluster's benchmarks."""

from dataclasses import replace

import pytest

from benchmarks.cluster.cost_model import Cluster, Costs, Mode, estimate
from benchmarks.cluster.runs import CONFIGS, MLP_BYTES
from benchmarks.cluster.sharded_table import measure
from benchmarks.cluster.slow_link import up_to
from singa_py.job import load_job

# At 8 Mbit/s the model takes a second to travel, and only grains cost anything else.
COSTS = Costs(1e6, grain=0.1, update=0, exchange=0, scheduling=0, byte=0)


@pytest.mark.parametrize(
    ("mode", "workers", "servers", "seconds", "limit"),
    [
        (Mode("sync", 8), 4, 1, 4 + 0.2 + 4, "links"),
        (Mode("sync", 8), 4, 0, 0.75 + 0.2 + 0.75, "links"),
        (Mode("sync", 8), 3, 1, 3 + 0.3 + 5, "links"),  # {0-1, 2}, {3, 4-5}, {6-7}
        (Mode("sync", 8), 64, 8, 1 + 0.1 + 1, "links"),  # 56 workers stand by
        (Mode("stale", 8, staleness=3), 4, 2, 2, "links"),
        (Mode("stale", 800, staleness=1), 4, 2, 20, "compute"),
        (Mode("async", 8, groups=4), 4, 1, 1, "links"),
        (Mode("local", 8, groups=4, period=10, sent=3), 4, 4, (1 + 8 + 3) / 40, "compute"),
    ],
)
def test_the_model_of_links_and_grains(mode, workers, servers, seconds, limit):
    cluster = Cluster(workers, servers, megabits=8, latency=0)
    assert estimate(COSTS, cluster, mode) == (pytest.approx(seconds), limit)


def test_the_model_of_messages():
    costs = replace(COSTS, model_bytes=0, grain=0, exchange=1, scheduling=10)
    shard, worker, coordinator = 8 + 1, 2, 2 + 8 * 10
    assert estimate(costs, Cluster(8, 2, megabits=8, latency=1000), Mode("sync", 8)) == (
        shard + worker + coordinator + 4 * 1000,
        "coordinator",
    )


def test_a_race_ends_at_the_first_evaluation_that_is_good_enough():
    lines = [{"test": {"accuracy": 0.8}}, {"accuracy": 0.9}, *[{"test": {"accuracy": 0.87}}] * 2]
    assert up_to(lines, 0.87) == lines[:3]
    assert up_to(lines, 0.88) == []


@pytest.mark.parametrize("name", ["stale", "local", "diloco", "async"])
def test_every_mode_trains_the_same_network_on_as_many_examples(name):
    job, plain = (load_job(CONFIGS / f"fashion-{x}.toml") for x in (name, "mlp"))
    assert job.train.mode == name.replace("diloco", "local")
    assert (job.data, job.model, job.train.epochs) == (plain.data, plain.model, plain.train.epochs)
    first, second, third = (layer.units for layer in job.model.layers[1::2])
    assert 4 * (785 * first + (first + 1) * second + (second + 1) * third) == MLP_BYTES


def test_a_table_is_measured_from_start_to_finish():
    (figures,) = measure([1000], turns=1)
    assert figures.touched == 1000
    assert len(figures.steps) >= 5
    assert [len(figures.megabytes[role]) for role in ("worker", "server")] == [2, 2]
    assert all(50 < peak < 500 for peak in figures.megabytes["worker"])
