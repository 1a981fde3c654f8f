"""A large state is loaded and saved in pieces, with the same result, and is never held twice."""

import tracemalloc

import numpy as np
import pytest

import singa_py
from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run
from singa_py.run import checkpoints
from singa_py.run.comparison import compare_checkpoints
from singa_py.server.checkpoint import checkpointer, state
from singa_py.server.reporting.recorder import Recorder
from singa_py.step.layout import Layout
from tests.simulation.folder import Folder
from tests.simulation.jobs import MODELS, outcome, tiny_job, undisturbed
from tests.simulation.world import World
from tests.training.harness import write_job


@pytest.fixture
def piece_floats(monkeypatch):
    def patch(count):
        for module in (state, checkpointer):
            monkeypatch.setattr(module, "PIECE_FLOATS", count)

    return patch


def train(job, out, stop_at=None):
    run(RunSpec(str(job), ["cluster.threads=1"], str(out), stop_at), None)


@pytest.mark.parametrize("mode", ["sync", "stale", "diloco"])
@pytest.mark.parametrize("model", MODELS)
def test_shards_stop_and_resume_in_pieces(piece_floats, model, mode):
    expected, folder = outcome(undisturbed(model, mode)), Folder()
    piece_floats(7 if model == "dense" else 900)
    for layout, lead in (Layout(2, 3), {"stop_at": 4}), (Layout(2, 0), {}):
        World(tiny_job(model, mode), layout, folder=folder, **lead).start_all().run()
    assert outcome(folder) == expected


def test_a_spooled_checkpoint_equals_one_that_was_copied(tmp_path, piece_floats):
    layers = [{"type": "embedding", "units": 8, "sparse": True}, {"type": "flatten"}]
    layers += [{"type": "batch_norm"}, {"type": "linear", "units": 2}]
    job = {
        "model": {"layers": layers, "loss": "cross_entropy"},
        "train": {"batch": 8, "steps": 6, "early_stopping": {"patience": 9, "every": 2}},
        "updater": {"type": "adam", "lr": 0.1},
    }
    data = np.arange(48).reshape(24, 2), np.arange(24) % 2
    path = write_job(tmp_path, job, train=data, validation=data)
    train(path, tmp_path / "whole")
    piece_floats(20)
    train(path, tmp_path / "pieces", stop_at=1)
    train(path, tmp_path / "pieces")
    saved = "checkpoints/step-000000006.safetensors"
    both = (checkpoints.read(tmp_path / name / saved)[0] for name in ("whole", "pieces"))
    assert compare_checkpoints(*both, "sync").describe() == "the same"


def test_start_saves_and_resume_hold_the_state_once(tmp_path, piece_floats):
    piece_floats(1 << 16)
    job = {
        "data": {"normalize": "none"},
        "model": {"layers": [{"type": "linear", "units": 2000}], "loss": "cross_entropy"},
        "train": {"batch": 2, "grain": 2, "steps": 3, "checkpoint_every": 1},
        "updater": {"type": "adamw"},
    }
    path = write_job(tmp_path, job, train=(np.ones((2, 2000), np.float32), np.arange(2)))
    singa_py.train(path, tmp_path / "first", threads=1)  # loads the kernels
    for stop_at in (2, None):
        tracemalloc.start()
        train(path, tmp_path / "run", stop_at)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4.5 * 4 * 2000 * 2000  # the weights, their gradient and two moments


@pytest.mark.parametrize(
    ("stated", "pause", "writing", "interval"),
    [(None, 0.1, 0.1, 30), (None, 1, 2, 180), (5, 1, 2, 5)],
)
def test_slow_saves_come_further_apart(stated, pause, writing, interval):
    class Quiet:
        say = print

    now, folder = 0, Folder()
    training = tiny_job("dense", "sync", checkpoint_every=None, checkpoint_seconds=stated)
    recorder = Recorder(training, folder, Quiet(), lambda: now)
    recorder.begin_save(1)
    now, folder.save_seconds = pause, writing
    recorder.end_save()
    due = []
    for now in (interval - 1, interval + 1):  # noqa: B007
        due.append(recorder.checkpoint_due(1, 2, is_collecting=False))
    assert due == [False, True]
