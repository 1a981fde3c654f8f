"""Frozen weights stay in their file, in its type, and a run folder keeps one copy of them."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py import JobError, RunError, mapped
from singa_py.data import shared
from singa_py.halves import BFLOAT16, widened
from singa_py.job import load_job, prepare
from singa_py.job.building import frozen
from singa_py.launch.cli.diff import SAME, diff
from singa_py.launch.cli.replay import replay
from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run
from singa_py.mapped import mapping_of
from singa_py.run import read_tensors, tensors
from singa_py.server.reporting.recorder import Recorder
from tests.reference import assert_same_bits, normal
from tests.run.folders import flip_bit
from tests.training.harness import Layout, train, write_job

X, Y = np.arange(36).reshape(12, 3) % 11, np.arange(12) % 2
LAYERS = [
    {"type": "embedding", "rows": 11, "units": 19, "frozen": True, "name": "table"},
    {"type": "linear", "units": 19, "name": "trained"},
    {"type": "layer_norm", "frozen": True, "name": "norm"},
    {"type": "linear", "units": 37, "frozen": True, "name": "wide"},
    {"type": "relu"},
    {"type": "flatten"},
    {"type": "linear", "units": 2, "frozen": True, "name": "drawn"},
]
GIVEN = {
    "table.weight": (11, 19),
    "trained.weight": (19, 19),
    "norm.weight": (19,),
    "wide.weight": (37, 19),
    "wide.bias": (37,),
}
PROGRAM = """
from singa_py import graph as g, nn
def model(batch, scope):
    def frozen(name, *shape):
        return scope.child(name, frozen=True).parameter("weight", shape, nn.Normal())
    table = scope.child("table", frozen=True).table("weight", (11, 19), nn.Normal())
    x = g.embedding(table, scope.ids("x")) * frozen("norm", 19)
    x = g.linear(x, scope.child("trained").parameter("weight", (19, 19), nn.Normal()))
    wide, bias = frozen("wide", 37, 19), scope.child("wide", frozen=True)
    x = g.tanh(x @ g.transpose(wide) + bias.parameter("bias", (37,), nn.Normal())) @ wide
    scores = g.linear(x + g.reshape(wide, (19, 37))[:, 0], frozen("table", 11, 19))[0]
    return {"loss": g.cross_entropy(scores, scope.ids("y")), "output": scores}
"""


@pytest.fixture(autouse=True)
def map_small_files(monkeypatch):
    monkeypatch.setattr(mapped, "_LEAST_MAPPED_BYTES", 1)


def weights_as(dtype):
    floats = {name: normal(i, *shape) / 4 for i, (name, shape) in enumerate(GIVEN.items())}
    if dtype != BFLOAT16:
        return {name: x.astype(dtype) for name, x in floats.items()}
    return {name: x.view(BFLOAT16)[..., 1::2].copy() for name, x in floats.items()}


def job_in(folder, weights, model=None, **keys):
    model = model or {"layers": LAYERS, "loss": "cross_entropy"}
    job = {
        "model": model | {"init_from": "weights"},
        "train": {"batch": 4, "grain": 2, "steps": 4, "checkpoint_every": 2} | keys,
        "updater": {"type": "adam", "lr": 0.01},
    }
    path = write_job(folder, job, train=(X, Y), test=(X, Y))
    (folder / "weights").write_bytes(b"".join(tensors.encode(weights, keep_halves=True)))
    (folder / "model.py").write_text(PROGRAM)
    return path


def finish(job, out):
    return singa_py.train(job, out, threads=1)


def stop(job, out):
    run(RunSpec(str(job), ["cluster.threads=1"], str(out), stop_at=2), None)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("static", [None, True, False], ids=["layers", "static", "dynamic"])
def test_halves_give_the_bits_of_their_float32(tmp_path, dtype, static):
    halves = weights_as(dtype)
    floats = {name: widened(x) for name, x in halves.items()}
    model = None if static is None else {"python": "model.py:model", "static": static}
    ours, theirs = tmp_path / "halves/run", tmp_path / "floats/run"
    result = finish(job_in(ours.parent, halves, model), ours)
    assert result == finish(job_in(theirs.parent, floats, model), theirs)
    assert diff([ours, theirs], print) == SAME
    assert_same_bits(load_file(ours / "model.safetensors")["wide.weight"], floats["wide.weight"])
    assert read_tensors(ours / "frozen.safetensors")["wide.weight"].dtype == dtype
    saved = load_file(ours / "checkpoints/step-000000004.safetensors")
    assert {key.split("/")[-1].split(".")[0] for key in saved} == {"trained"}
    assert singa_py.load(ours).evaluate()["loss"] == result["test"]["loss"]


@pytest.mark.parametrize("keys", [{}, {"mode": "local", "groups": 2, "period": 1}], ids=len)
def test_workers_and_a_server_read_their_own_file(tmp_path, keys):
    job = job_in(tmp_path, weights_as(BFLOAT16), **keys)
    expected = finish(job, tmp_path / "alone")
    assert train(job, tmp_path / "run", Layout(2, 1)).result == expected


def test_given_and_drawn_tensors_are_mapped(tmp_path, monkeypatch):
    job = load_job(job_in(tmp_path, weights_as(np.float16)))
    monkeypatch.setattr(shared, "_LEAST_SHARED_BYTES", 1)
    monkeypatch.setattr(frozen, "_DRAWN_AT_A_TIME", 7)
    training = prepare(job)
    assert training.frozen.nbytes == sum(x.nbytes for x in training.frozen.tensors.values())
    for name, tensor in training.frozen.tensors.items():
        assert (mapping_of(tensor).path == str(tmp_path / "weights")) == (name in GIVEN)
        assert_same_bits(widened(tensor), training.initial_value(name))


def test_a_moved_run_resumes_and_replays_without_the_file(tmp_path, capsys):
    job, moved = job_in(tmp_path, weights_as(BFLOAT16)), tmp_path / "moved"
    expected = finish(job, tmp_path / "whole")
    stop(job, tmp_path / "run")
    (tmp_path / "run").rename(moved)
    (tmp_path / "weights").unlink()
    assert finish(job, moved) == expected
    assert "weights is gone, so the run's own copy is used" in capsys.readouterr().out
    assert replay(moved, 2, None, ["cluster.threads=1"], None) == 0
    with pytest.raises(JobError, match="weights is gone, and with no checkpoint"):
        replay(moved, 0, None, ["cluster.threads=1"], None)
    with pytest.raises(JobError, match=r"cannot read .*weights: No such file"):
        finish(job, tmp_path / "new")
    job.write_text(job.read_text().replace('"weights"', '"misspelt"'))
    with pytest.raises(JobError, match=r"cannot read .*misspelt: No such file"):
        finish(job, moved)


def test_a_damaged_copy_is_written_again_or_else_refused(tmp_path):
    job, out = job_in(tmp_path, weights_as(np.float32)), tmp_path / "run"
    stop(job, out)
    copy = out / "frozen.safetensors"
    sound = copy.read_bytes()
    flip_bit(copy, -1)
    finish(job, out)
    assert copy.read_bytes() == sound
    flip_bit(copy, -1)
    (tmp_path / "weights").unlink()
    with pytest.raises(JobError, match=r"weights is gone, .*frozen\.safetensors is damaged"):
        finish(job, out)


def test_a_changed_file_is_refused_on_resuming(tmp_path):
    job = job_in(tmp_path, weights_as(np.float16))
    stop(job, tmp_path / "run")
    flip_bit(tmp_path / "weights", -2)
    with pytest.raises(JobError, match=r"fingerprints\.init_from: the data or file differs"):
        finish(job, tmp_path / "run")


def test_a_file_that_changes_during_the_run_stops_it_before_a_save(tmp_path, monkeypatch):
    job, begin_save = job_in(tmp_path, weights_as(np.float16)), Recorder.begin_save

    def change_and_save(recorder, step):
        flip_bit(tmp_path / "weights", -2)
        os.utime(tmp_path / "weights", (0, 0))  # a file system's clock may be coarse
        return begin_save(recorder, step)

    monkeypatch.setattr(Recorder, "begin_save", change_and_save)
    with pytest.raises(RunError, match="weights was changed while the run was reading"):
        finish(job, tmp_path / "run")
    assert not list(tmp_path.glob("run/checkpoints/step-*"))
    assert "was changed" in json.loads((tmp_path / "run/status.json").read_text())["error"]


def test_a_checkpoint_gives_its_frozen_tensors_only_with_the_copy(tmp_path):
    job, out = job_in(tmp_path, weights_as(BFLOAT16)), tmp_path / "run"
    finish(job, out)
    (tmp_path / "a/b").mkdir(parents=True)
    saved = shutil.copy(out / "checkpoints/step-000000004.safetensors", tmp_path / "a/b")
    later = load_job(job, [f"model.init_from={saved}", "seed=9"])
    with pytest.raises(JobError, match=r"leaves out its run's frozen tensors, and .* is missing"):
        prepare(later)
    shutil.copy(out / "frozen.safetensors", tmp_path / "a/b")
    for name, tensor in load_file(out / "model.safetensors").items():
        assert_same_bits(prepare(later).initial_value(name), tensor)
