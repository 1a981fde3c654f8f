"""A pass of several grains normalises each alone, and gives the bits of a grain a pass."""

import numpy as np
import pytest

from singa_py.job import load_job, prepare
from singa_py.random import Stream
from singa_py.step.executor import Executor
from singa_py.step.gradient import pack
from singa_py.step.passes import Selection
from singa_py.step.weights import Weights
from tests.training.harness import write_job

NORM, RELU, HEAD = {"type": "batch_norm"}, {"type": "relu"}, {"type": "linear", "units": 2}
MODELS = {
    "vectors": [{"type": "flatten"}, {"type": "linear", "units": 5}, NORM, RELU, HEAD],
    "pictures": [{"type": "conv2d", "filters": 3, "kernel": 2}, NORM, {"type": "flatten"}, HEAD],
    "tied": [NORM, NORM | {"tie": "0"}, {"type": "flatten"}, HEAD],
}


@pytest.mark.parametrize(("grain", "rows"), [(4, 16), (4, 21), (3, 15), (1, 6)])
@pytest.mark.parametrize("name", MODELS)
def test_several_grains_in_a_pass(tmp_path, name, grain, rows):
    job = {
        "model": {"layers": MODELS[name], "loss": "cross_entropy"},
        "train": {"batch": rows, "grain": grain, "steps": 1},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    examples = Stream(0).normal((rows, 2, 3, 3)), np.arange(rows) % 2
    training = prepare(load_job(write_job(tmp_path, job, train=examples)))
    assert training.model.grains_per_pass(grain) > 2
    weights = Weights(training.declarations)
    weights.load(training.initial_value)

    def bits(eager):
        executor = Executor(training.model, weights, grain, eager=eager)
        gradient = executor.train(Selection(training.data["train"], range(rows), (0, 0)))
        return [array.tobytes() for array in pack(gradient)]

    assert bits(eager=False) == bits(eager=True)
