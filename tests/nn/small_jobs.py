"""Jobs of a few steps on arrays, for tests that redo the arithmetic in float64."""

import numpy as np
import tomli_w
from safetensors.numpy import load_file

import singa_py
from singa_py.job.building.training import prepare
from singa_py.job.spec.load import load_job
from singa_py.workers.determinism import FirstGrains

SEED = 5


def layer(kind, **keys):
    return {"type": kind, **keys}


def write_job(folder, x, y, layers, loss, updater=None, steps=2, grain=4, **model):
    """Every step takes all the examples in order, and they are also the test set."""
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", np.zeros(len(x), np.int64) if y is None else y)
    split = {"x": "x.npy", "y": "y.npy"}
    job = {
        "seed": SEED,
        "data": {"train": split, "test": split, "normalize": "none"},
        "model": {"layers": layers, "loss": loss, **model},
        "train": {"batch": len(x), "grain": grain, "steps": steps, "shuffle": False},
        "updater": updater or {"type": "sgd", "lr": 0.1},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def prepared(job):
    return prepare(load_job(job, []))


def start_of(job):
    training = prepared(job)
    return {name: training.initial_value(name).astype(np.float64) for name in training.declarations}


def trained(job, name="run", **layout):
    result = singa_py.train(job, job.parent / name, **layout)
    return result, load_file(job.parent / name / "model.safetensors")


def assert_plan_equals_eager(job):
    first = FirstGrains(prepared(job))
    for learning in (True, False):
        assert first.by_plan(3, learning) == first.eagerly(3, learning)


def assert_close(ours, expected):
    assert ours.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name], values, atol=3e-6, err_msg=name)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
