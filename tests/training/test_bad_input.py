"""A bad job ends with status 2 and one message that names the file, the key and the cure."""

import numpy as np
import pytest

from tests.training.harness import LOCAL, Layout, fail, write_job

JOB = {
    "model": {
        "layers": [
            {"type": "conv2d", "filters": 2, "kernel": 3},
            {"type": "flatten"},
            {"type": "linear", "units": 3},
        ],
        "loss": "cross_entropy",
    },
    "train": {"batch": 4, "steps": 2},
    "updater": {"type": "sgd"},
}
X, Y = np.arange(200, dtype=np.uint8).reshape(8, 5, 5), np.arange(8) % 3


def edit(old, new):
    return lambda job: job.write_text(job.read_text().replace(old, new, 1))


def truncate(job):
    path = job.with_name("train-x.npy")
    path.write_bytes(path.read_bytes()[:-9])


MISTAKES = {
    "unknown key": (edit("batch =", "bacth ="), ["train.bacth", "Did you mean batch?"]),
    "wrong type": (edit("batch = 4", 'batch = "4"'), ["train.batch", "whole number"]),
    "unknown layer": (edit('"flatten"', '"flaten"'), ["model.layers[1].type", "flatten"]),
    "misfit layer": (edit("kernel = 3", "kernel = 6"), ["model.layers[0]", "(1, 5, 5)", "Change"]),
    "no flatten": (edit('"flatten"', '"relu"'), ["model.layers", 'Put { type = "flatten" }']),
    "missing file": (
        lambda job: job.with_name("test-y.npy").unlink(),
        ["data.test.y", "test-y.npy", "data.root"],
    ),
    "truncated file": (truncate, ["data.train.x", "train-x.npy", "truncated"]),
    "label out of range": (
        lambda job: np.save(job.with_name("test-y.npy"), Y + 1),
        ["data.test.y", "test-y.npy", "row 2", "units"],
    ),
}


@pytest.mark.parametrize(
    ("mistake", "layout"),
    [
        *((mistake, LOCAL) for mistake in MISTAKES),
        ("truncated file", Layout(workers=2, servers=1)),
        ("label out of range", Layout(workers=2, servers=1, mpi=True)),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_anything_is_written(mistake, layout, tmp_path):
    job = write_job(tmp_path, JOB, train=(X, Y), test=(X, Y))
    spoil, words = MISTAKES[mistake]
    spoil(job)
    status, message = fail(job, tmp_path / "run", layout)
    assert status == 2
    assert [word for word in [str(job), *words] if word not in message] == [], message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("layout", [LOCAL, Layout(2, 1), Layout(2, mpi=True)], ids=str)
def test_nan_stops_every_process_and_names_the_step(layout, tmp_path):
    # In the last grain of step 3 the first layer overflows, and softmax takes infinity from it.
    x = np.ones((16, 64), np.float32)
    x[11] = 3e38
    layers = [{"type": "linear", "units": 64}, {"type": "linear", "units": 2}]
    job = JOB | {
        "data": {"normalize": "none"},
        "model": {"layers": layers, "loss": "cross_entropy"},
        "train": {"batch": 4, "steps": 4, "shuffle": False, "checkpoint_every": 1},
    }
    job = write_job(tmp_path, job, train=(x, np.arange(16) % 2))
    status, message = fail(job, tmp_path / "run", layout)
    assert status == 1 and "step 3: the loss is NaN" in message and "updater.lr" in message
    saved = sorted(path.name for path in tmp_path.glob("run/*/*.safetensors"))
    assert saved == [f"step-{step:09}.safetensors" for step in (1, 2)]
    assert not (tmp_path / "run/result.json").exists()
