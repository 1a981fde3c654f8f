import numpy as np

from singa_py.job import load_job, prepare
from singa_py.server.shard.store import Store
from singa_py.step.gradient import NOTHING, Gradient, Parameters
from singa_py.step.modes import updater_states
from singa_py.step.partition import cut_parameters
from singa_py.step.protocol import Verdict
from tests.reference import assert_same_bits, normal
from tests.training.harness import write_job


def test_a_loaded_state_counts_where_a_table_had_none(tmp_path):
    layers = [{"type": "linear", "units": 5000, "bias": False}]
    job = {
        "model": {"layers": layers, "loss": "cross_entropy"},
        "train": {"batch": 2, "steps": 2},
        "updater": {"type": "sgd", "lr": 1.0, "momentum": 0.5},
    }
    training = prepare(load_job(write_job(tmp_path, job, train=(normal(0, 2, 2), np.arange(2)))))
    (spec,) = cut_parameters(training.declarations, 1)
    weights, velocity = spec.allocate(), normal(1, 10_000)
    weights.dense.fill(0)
    store, verdict = Store(spec, training, weights), Verdict(1.0, 1.0, 0.0, False)
    no_gradient = Gradient(np.zeros_like(velocity), np.ones(1), [])
    store.update(1, no_gradient, verdict)
    store.load(*updater_states(training.job), Parameters(velocity, NOTHING, []))
    store.update(2, no_gradient, verdict)
    assert_same_bits(weights.dense, velocity * np.float32(-0.5))
