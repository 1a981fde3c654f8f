"""Tiny jobs, trained by the command on simulated GPUs, end with the CPU's bits."""

import gc
import json

import numpy as np
import pytest

import singa_py
from singa_py.errors import JobError, RunError
from singa_py.kernels import backends
from singa_py.kernels.runtime import devices
from singa_py.launch.exits import STOPPED
from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run
from tests.kernels.gpu.machine import SIMULATED, needs_the_extra
from tests.training.harness import Layout, assert_same_bits, fail, train, write_job

pytestmark = needs_the_extra

DENSE = {
    "data": {"normalize": "standard"},
    "model": {
        "layers": [
            {"type": "flatten"},
            {"type": "linear", "units": 3, "frozen": True},
            {"type": "dropout", "p": 0.3},
            {"type": "linear", "units": 2},
        ],
        "loss": "cross_entropy",
    },
    "updater": {"type": "adam", "lr": 0.1, "clip_norm": 0.2},
}
# Batch norm takes a pass for each grain, and moves its statistics on the host.
TABLES = {
    "model": {
        "layers": [
            {"type": "embedding", "units": 2, "rows": 9, "sparse": True},
            {"type": "flatten"},
            {"type": "batch_norm"},
            {"type": "linear", "units": 1},
        ],
        "loss": "mse",
    },
    "updater": {"type": "adagrad", "lr": 0.1},
}
ON_GPU = 'cluster.device="gpu(0)"'


def job_file(folder, job, **keys):
    x, y = np.random.default_rng(0).integers(0, 9, (9, 3), np.uint8), np.arange(9) % 2
    job = job | {"train": {"batch": 4, "grain": 2, "steps": 3, "checkpoint_every": 2} | keys}
    return write_job(folder, job, train=(x[:7], y[:7]), test=(x[7:], y[7:]))


def result(job, out, *overrides, stop_at=None):
    status = run(RunSpec(str(job), ["cluster.threads=1", *overrides], str(out), stop_at), None)
    assert status == (STOPPED if stop_at else 0)
    return None if stop_at else json.loads((out / "result.json").read_text())


@pytest.mark.parametrize("job", [DENSE, TABLES], ids=["dense", "tables"])
def test_a_run_moves_between_devices(job, tmp_path, simulated):
    job = job_file(tmp_path, job)
    expected = result(job, tmp_path / "cpu")
    for name, first, then in [("there", [], [ON_GPU]), ("back", [ON_GPU], [])]:
        result(job, tmp_path / name, *first, stop_at=2 if first else 1)
        assert result(job, tmp_path / name, *then) == expected
    assert not devices.program().on_gpu and backends.open_gpu(0).driver.copied


def test_weights_state_and_data_stay_there(tmp_path, simulated, monkeypatch):
    from singa_py.kernels.gpu.simulator import Simulator

    monkeypatch.setattr(Simulator, "run", lambda self, launches: None)
    monkeypatch.setattr("singa_py.step.update.must_skip", lambda *_: False)
    x, y = np.zeros((8, 30_000), np.uint8), np.zeros(8, np.float32)
    layers = [{"type": "linear", "units": 1}]
    job = {"model": {"layers": layers, "loss": "mse"}, "updater": {"type": "adam"}}
    copied = []
    for steps in 2, 3:
        job |= {"train": {"batch": 4, "steps": steps}, "data": {"normalize": "unit"}}
        path = write_job(tmp_path / str(steps), job, train=(x, y))
        singa_py.train(path, tmp_path / f"run-{steps}", device=f"gpu({steps - 2})", threads=1)
        copied.append(backends.open_gpu(steps - 2).driver.copied)
    assert copied[0] > 6 * 4 * 30_000 and 0 < copied[1] - copied[0] < 5_000


def test_ranks_take_their_own_gpus_and_a_server_takes_none(tmp_path):
    job, env = job_file(tmp_path, TABLES, steps=2), {SIMULATED: "3"}
    ranks = train(job, tmp_path / "mpi", Layout(2, 1, mpi=True), "--device", "gpu(1)", env=env)
    assert sorted(line for line in ranks.stdout.splitlines() if "computes on" in line) == [
        f"worker {number} computes on gpu({number + 1}), a simulator (experimental)"
        for number in range(2)
    ]
    assert_same_bits(ranks, train(job, tmp_path / "cpu"))


def test_workers_that_host_the_shards(tmp_path):
    job, env = job_file(tmp_path, DENSE, steps=1), {SIMULATED: "2"}
    workers = train(job, tmp_path / "gpu", Layout(2), "--device", "gpu(1)", env=env)
    assert workers.stdout.count("computes on gpu(1)") == 2
    assert workers.result == result(job, tmp_path / "cpu")


def test_a_group_of_mode_local(tmp_path, simulated):
    job = job_file(tmp_path, DENSE, mode="local", groups=2, period=1, steps=2)
    assert result(job, tmp_path / "gpu", ON_GPU) == result(job, tmp_path / "cpu")


def test_a_wrong_index_is_refused_before_training(tmp_path):
    job, flags = job_file(tmp_path, DENSE), ("--device", "gpu(2)")
    status, message = fail(job, tmp_path / "run", Layout(), *flags, env={SIMULATED: "2"})
    assert status == 2 and "has 2 GPU(s). Choose gpu(0) to gpu(1)" in message
    assert not (tmp_path / "run").exists()


def test_too_little_memory(tmp_path, simulated):
    """The weights are 0.4 MB, and a step has a gradient of them for each of its 8 grains."""
    x, y = np.zeros((8, 100), np.float32), np.zeros(8, np.float32)
    layers = [{"type": "linear", "units": 1000}, {"type": "linear", "units": 1}]
    job = {
        "model": {"layers": layers, "loss": "mse"},
        "train": {"batch": 8, "grain": 1, "steps": 1},
    }
    job = write_job(tmp_path, job | {"updater": {"type": "sgd"}}, train=(x, y))
    driver = backends.open_gpu(0).driver
    for mebibytes in 0.5, 3.0:
        gc.collect()
        driver.size += int(mebibytes * 2**20) - driver.free_bytes()
        with pytest.raises(JobError, match=rf"device.*more than the {mebibytes} MiB .* gpu\(0\)"):
            singa_py.train(job, tmp_path / "run", device="gpu(0)")
        assert not (tmp_path / "run").exists()
    driver.size, driver.run = 6 * 2**20, lambda launches: None  # room for one step, and not two
    try:
        singa_py.train(job, tmp_path / "run", device="gpu(0)")
    except RunError as error:  # no kernel runs, so the loss is whatever its buffer held
        assert "NaN" in str(error) or "infinite" in str(error)
    assert (tmp_path / "run").exists()


def test_layers_that_are_made_of_other_ops(tmp_path, simulated):
    layers = [
        {"type": "one_hot", "classes": 3},
        {"type": "local_response_norm", "size": 3},
        {"type": "rbm", "units": 2, "gaussian": True},
    ]
    job = {
        "model": {"layers": layers, "loss": "contrastive_divergence"},
        "updater": {"type": "sgd"},
    }
    job |= {"train": {"batch": 4, "grain": 2, "steps": 1}}
    job = write_job(tmp_path, job, train=(np.arange(8).reshape(4, 2, 1) % 3, np.zeros(4)))
    assert result(job, tmp_path / "gpu", ON_GPU) == result(job, tmp_path / "cpu")


def test_data_that_does_not_fit_is_gathered_on_the_host(tmp_path, simulated, monkeypatch):
    monkeypatch.setattr(devices, "_SHARE_FOR_DATA", 2**40)
    job = job_file(tmp_path, DENSE, steps=1)
    on_gpu = singa_py.train(job, tmp_path / "gpu", device="gpu(0)")
    assert on_gpu == singa_py.train(job, tmp_path / "cpu")


OWN_OP = """
from singa_py import graph as g, nn

def forward(out, x):
    out[0] = x[0]

def backward(of_x, of_out, out, x):
    of_x[0] = of_out[0]

same = g.define_op("same", lambda shape: shape, forward, backward)

def model(batch, scope):
    return same(nn.Linear(1, name="only")(scope, scope.input("x")))
"""


@pytest.mark.parametrize(
    ("static", "words"),
    [(False, "builds a new graph for each grain"), (True, "kernel of same runs only on the CPU")],
)
def test_models_that_a_gpu_cannot_run(tmp_path, simulated, static, words):
    (tmp_path / "own.py").write_text(OWN_OP)
    model = {"python": "own.py:model", "static": static}
    job = job_file(tmp_path, DENSE | {"model": model})
    with pytest.raises(JobError, match=words):
        singa_py.train(job, tmp_path / "run", device="gpu(0)")
    assert not (tmp_path / "run").exists()
