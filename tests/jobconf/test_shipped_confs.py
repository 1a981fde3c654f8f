"""The files that SINGA shipped, unchanged."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from singa_py.errors import JobError
from singa_py.job import load_job, prepare
from singa_py.launch.cli.inspection import check, dot
from tests.training.harness import LOCAL, SINGA_PY, Command, Layout, assert_same_bits, train

REFUSED = {
    "mnist/rbm_job.conf": r":9:1: model: this is the schema of SINGA before v0\.3",
    "rnnlm/job.conf": r':34:3: layer "data": user_type: "kData" is a user-defined C\+\+ layer',
    "char-rnn/sample.conf": r":13:5: .* kRNNDummy is for sampling .* `singa-py sample RUN`",
}
# Worked out from the sizes that the files state.
CIFAR = 32 * 76 + 32 * 801 + 64 * 801
ALEXNET = 96 * 364 + 256 * 2401 + 384 * 2305 + 640 * 3457 + 4096 * (9217 + 4097) + 1000 * 4097
PARAMETERS = {
    "mnist/conv": 20 * 26 + 50 * 501 + 500 * 801 + 10 * 501,
    "mnist/job": 2500 * 785 + 2000 * 2501 + 1500 * 2001 + 1000 * 1501 + 500 * 1001 + 10 * 501,
    **{f"cifar10/{n}": CIFAR + 10 * 577 for n in ("job", "hybrid", "cudnn", "cudnn_hybrid")},
    "cifar10/cudnn_bm": CIFAR + 2 * 128 + 10 * (64 * 7 * 7 + 1),
    "alexnet/job": ALEXNET,
    "alexnet/cudnn": ALEXNET,
    "char-rnn/job": 3 * 512 * (101 + 512 + 1) + 101 * 513,
    "rbm/rbm1": 785 * 1001 - 1,
    "rbm/rbm2": 1001 * 501 - 1,
    "rbm/rbm3": 501 * 251 - 1,
    "rbm/rbm4": 251 * 31 - 1,
    "rbm/autoencoder": 785 * 1001 + 1001 * 501 + 501 * 251 + 251 * 31 - 4,
}


@pytest.fixture
def jobs(shared):
    return shared / "data/singa-jobs"


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_model_is_built_without_data(name, jobs):
    training = prepare(load_job(jobs / f"{name}.conf"), may_lack_files=True)
    assert training.model.declarations.size("dense") == PARAMETERS[name]


@pytest.mark.parametrize("name", REFUSED)
def test_three_are_refused(name, jobs):
    with pytest.raises(JobError, match=REFUSED[name]):
        check(jobs / name, [])


def test_check_and_graph_give_the_notices(jobs, capfd):
    hybrid = jobs / "cifar10/cudnn_hybrid.conf"
    printed = check(hybrid, [])
    assert dot(hybrid, []).startswith("digraph")
    for text in (printed, capfd.readouterr().err):
        assert 'layer "ip1": partition_dim: training the same model data-parallel' in text
        assert ":8:1: gpu: training on the CPU" in text
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_lenet_gives_one_digest_on_every_transport(jobs, tmp_path):
    rng, folder = np.random.default_rng(0), Path("examples/mnist")
    np.savez("data.npz", x=rng.integers(0, 256, (100, 28, 28), np.uint8), y=np.arange(100) % 10)
    with Command(*SINGA_PY, "convert", "data.npz", "-o", folder / "train_data.bin") as command:
        command.succeed()
    shutil.copy(folder / "train_data.bin", folder / "test_data.bin")
    local, *others = [
        train(jobs / "mnist/conv.conf", tmp_path / str(layout), layout, "--set=train.steps=4")
        for layout in (LOCAL, Layout(workers=2), Layout(workers=3, mpi=True))
    ]
    for run in others:
        assert_same_bits(run, local)
        assert run.stdout.count("translated from the SINGA job 'conv'") == 1
