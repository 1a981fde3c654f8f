"""Tiny jobs in every mode, dense and sparse, and what they give undisturbed."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np
from msgspec import convert
from msgspec.structs import asdict, replace

from singa_py.job import load_job, prepare
from singa_py.job.spec.schema import Cluster, Train
from tests.simulation.world import run_alone
from tests.training.harness import write_job

MODES = {
    "sync": {},
    "stale": {"mode": "stale", "staleness": 2},
    "local": {"mode": "local", "groups": 3, "period": 2},
    "diloco": {
        "mode": "local",
        "groups": 2,
        "period": 2,
        "merge": "nesterov",
        "compression": "bfloat16",
    },
    "hogwild": {"mode": "local", "groups": 2, "period": 3, "merge": "sum"},
    "async": {"mode": "async", "groups": 3, "compression": "bfloat16"},
    "bounded": {"mode": "async", "groups": 3, "staleness": 1},
}
_LAYERS = {
    "dense": [{"type": "linear", "units": 3}, {"type": "relu"}, {"type": "linear", "units": 2}],
    # Three blocks of rows, running statistics and a frozen layer.
    "sparse": [
        {"type": "embedding", "rows": 40, "units": 256, "sparse": True},
        {"type": "flatten"},
        {"type": "linear", "units": 3, "frozen": True},
        {"type": "batch_norm"},
        {"type": "linear", "units": 2},
    ],
}
MODELS = list(_LAYERS)


@functools.cache
def _prepared(model, batch):
    chance = np.random.default_rng(1)

    def examples(count):
        x = chance.integers(0, 40, (count, 2))
        return x if model == "sparse" else x.astype(np.float32), x[:, 0] % 2

    job = {
        "seed": 3,
        "model": {"layers": _LAYERS[model], "loss": "cross_entropy"},
        "train": {"batch": batch, "grain": 2, "steps": 11},
        "updater": {"type": "adam", "lr": 0.05, "clip_norm": 0.3, "schedule": {"type": "cosine"}},
    }
    with tempfile.TemporaryDirectory() as folder:
        splits = {"train": examples(3 * batch + 3), "validation": examples(5)}
        return prepare(load_job(write_job(Path(folder), job, **splits)))


def tiny_job(model, mode, batch=10, steps=11, cluster=None, **train):
    """Jobs of one model and size share their data and captured plans."""
    return dataclasses.replace(
        in_mode(_prepared(model, batch), mode, cluster, **train), steps=steps
    )


def in_mode(training, mode, cluster=None, **train):
    usual = {"log_every": 1, "eval_every": 5, "checkpoint_every": 3}
    table = asdict(training.job.train) | usual | MODES[mode] | train
    job = replace(
        training.job,
        train=convert(table, Train),
        cluster=Cluster(**{"max_restarts": 1000} | (cluster or {})),
    )
    return dataclasses.replace(training, job=job)


@functools.cache
def undisturbed(model, mode, batch=10, steps=11, **train):
    return run_alone(tiny_job(model, mode, batch, steps, **train))


def outcome(folder):
    """All that the bits promise: the result, and the metrics but for who did what and when."""
    blanked = dict.fromkeys(["grains", "seconds", "worker_seconds"])
    return folder.result, [line | blanked for line in folder.metrics]
