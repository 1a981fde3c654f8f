"""`train.snapshot` never takes the place of a run's file."""

import shutil

import numpy as np
import pytest

import singa_py
from singa_py import JobError, RunError
from singa_py.run.tensors import write_snapshot
from tests.reference import normal
from tests.use.runs import linear

CHECKPOINT = "checkpoints/step-000000004.safetensors"
WEIGHTS = {"w": np.float32([1])}


def train(out, **keys):
    job = {
        "data": {"train": {"x": normal(0, 16, 3), "y": np.arange(16) % 2}},
        "model": {"layers": [linear(2)], "loss": "cross_entropy"},
        "train": {"batch": 8, "steps": 4} | keys,
        "updater": {"type": "sgd", "lr": 0.1},
    }
    return singa_py.train(job, out, threads=1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def other(tmp_path):
    train(tmp_path / "run2")
    return tmp_path / "run2"


@pytest.mark.parametrize(
    "place",
    [
        "run2/model.safetensors",
        f"run2/{CHECKPOINT}",
        "run2/checkpoints/step-{step}.safetensors",
        "run2/job.toml",
        "run{step}/model.safetensors",
        "link",
        "new/checkpoints/step-{step}.safetensors",
    ],
)
def test_a_file_of_a_run_is_refused_before_training(other, tmp_path, place):
    (tmp_path / "link").symlink_to(other / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(JobError, match=r"train\.snapshot: .* is part of the run in"):
        train(tmp_path / "new", steps=3, snapshot=str(tmp_path / place), snapshot_every=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "place", ["run2/mine", "new/mine", "new/model.safetensors", "run{step}/model.safetensors"]
)
def test_other_places_are_written(other, tmp_path, place):
    train(tmp_path / "new", snapshot=str(tmp_path / place))
    written = tmp_path / place.format(step=4)
    assert written.read_bytes() == (tmp_path / "new/model.safetensors").read_bytes()


def test_a_run_that_began_meanwhile_is_left_alone(other):
    before = contents(other)
    with pytest.raises(RunError, match="is now part of the run"):
        write_snapshot(other / "model.safetensors", WEIGHTS)
    assert contents(other) == before


def test_only_a_snapshot_is_replaced(other, tmp_path):
    shutil.copyfile(other / CHECKPOINT, copy := tmp_path / "copy")
    assert "copy.old" in write_snapshot(copy, WEIGHTS)
    assert write_snapshot(copy, WEIGHTS) == f"wrote {copy}"
    assert (tmp_path / "copy.old").read_bytes() == (other / CHECKPOINT).read_bytes()
