"""Lengthening, branching and use midway, for the other kinds of model and data."""

import shutil

import numpy as np
import pytest

import singa_py
from singa_py.errors import JobError
from singa_py.export.command import export
from singa_py.launch.cli.replay import replay
from singa_py.run import digest, read_tensors
from tests.pretrained import synthetic
from tests.run.history.small_runs import assert_same_run, result, train
from tests.training.golden import job_file
from tests.training.harness import EXAMPLE

CONSTANT = "updater.schedule={type='constant'}"


@pytest.mark.slow
@pytest.mark.parametrize("name", synthetic.JOBS)
def test_a_pretrained_model(name, tmp_path):
    job = job_file(name, tmp_path)

    def trained(out, steps, *more):
        return train(tmp_path / out, CONSTANT, f"train.steps={steps}", *more, job=job)

    short, straight = trained("short", 2), trained("straight", 4, "train.keep_every=2")
    midway = singa_py.load(f"{straight}@2")
    assert digest(midway._trained.saved) == result(short)["digest"]
    assert midway.evaluate() == singa_py.load(short).evaluate()
    for run, out in (short, "a"), (tmp_path / "straight@2", "b"):
        export(run, tmp_path / out, "transformers")
    assert len({digest(read_tensors(tmp_path / x / "model.safetensors")) for x in "ab"}) == 1
    assert_same_run(trained("branch", 4, f"train.branch_from={short}"), straight)
    assert_same_run(trained("short", 4), straight)


@pytest.mark.slow
def test_a_module(tmp_path):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)

    def trained(out, epochs, seed=0, **more):
        torch.manual_seed(seed)
        nn = torch.nn
        module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        module[0].bias.requires_grad_(False)
        job = {
            "data": {"train": (x, (x[:, 0] > 0).astype(np.int64))},
            "model": {"torch": module, "loss": "cross_entropy"},
            "train": {"batch": 8, "epochs": epochs, "keep_every": 3},
            "updater": {"type": "adam"},
        }
        return singa_py.train(job, tmp_path / out, threads=1, **more)

    short = trained("run", 1)
    branch = trained("branch", 2, seed=1, branch_from=tmp_path / "run")
    assert trained("run", 2) == branch
    state = singa_py.load(tmp_path / "run@3").state_dict()
    assert digest({name: tensor.numpy() for name, tensor in state.items()}) == short["digest"]
    assert replay(tmp_path / "branch", 0, None, [], None) == 0


def test_a_text_model_goes_on_with_fewer_characters(tmp_path):
    (tmp_path / "first.txt").write_text("abcdefg hij\n" * 20)
    (tmp_path / "second.txt").write_text("dig jig fig\n" * 30)
    (job := tmp_path / "job.toml").write_text(
        "data = {train='first.txt', format='text', context=4}\n"
        "model.layers = [{type='embedding', units=4}, {type='linear', units=12}]\n"
        "model.loss = 'cross_entropy'\n"
        "train = {batch=8, steps=20, keep_every=10}\nupdater = {type='adam', lr=0.1}\n"
    )
    first = train(tmp_path / "first", job=job, stop_at=10)
    straight = train(tmp_path / "straight", "train.steps=10", job=job)
    assert singa_py.load(first).sample(length=9) == singa_py.load(straight).sample(length=9)
    run = train(tmp_path / "run", "data.train=second.txt", f"train.branch_from={first}", job=job)
    old, new = (singa_py.load(f"{x}@10")._trained.saved["1.weight"] for x in (first, run))
    assert new[:7].tolist() == old[["\n abcdefghij".index(c) for c in "\n dfgij"]].tolist()


def test_fused_steps_follow_a_branchs_place_in_the_data(tmp_path):
    first = train(tmp_path / "first", "train.steps=20", job=EXAMPLE)
    changes = f"train.branch_from={first}", "train.batch=100", "train.epochs=2"
    fused = train(tmp_path / "fused", *changes, job=EXAMPLE)
    # A norm that is never reached changes no bit, and keeps the steps apart.
    assert_same_run(
        fused, train(tmp_path / "apart", *changes, "updater.clip_norm=1e9", job=EXAMPLE)
    )


@pytest.mark.slow
def test_an_async_run_is_lengthened_branched_and_replayed(tmp_path):
    job = "train.mode=async", "train.groups=3"
    first = train(tmp_path / "first", *job, "train.steps=10")
    train(first, *job, "train.steps=14")
    run = train(tmp_path / "run", *job, f"train.branch_from={first}@12")
    assert replay(run, 0, None, [], None) == 0
    shutil.rmtree(first)
    shutil.rmtree(run / "parent")
    with pytest.raises(JobError, match="does not exist"):
        train(run, *job, f"train.branch_from={first}@12")
