"""A run in use midway gives the model of a run that ended there."""

import json
import shutil

import pytest

import singa_py
from singa_py.errors import JobError
from singa_py.export.command import export
from singa_py.run import RunFolder, checkpoints, digest
from singa_py.run.history.kept import split_step
from tests.run.folders import flip_bit
from tests.run.history.small_runs import (
    ADAM,
    LOCAL,
    NO_STOPPING,
    SAMPLES,
    contents,
    copy_of_sample,
    result,
    train,
)
from tests.use.runs import command

JOB = NO_STOPPING, ADAM, "train.checkpoint_every=2"
DATA = SAMPLES / "validation.csv"


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    return train(tmp_path_factory.mktemp("ended"), *JOB, "train.steps=4")


@pytest.fixture
def stopped(tmp_path):
    return train(tmp_path / "run", *JOB, stop_at=6)


@pytest.mark.parametrize(
    "more", [(), ("train.average=0.5",), ("model.layers[2].frozen=true",), LOCAL, "init_from"]
)
def test_a_checkpoint_is_the_model_of_a_run_that_ended_there(more, ended, tmp_path):
    job = (*JOB, f"model.init_from={ended}", "seed=1") if more == "init_from" else (*JOB, *more)
    run = train(tmp_path / "run", *job, stop_at=4)
    before, short = contents(run), train(tmp_path / "short", *job, "train.steps=4")
    loaded = singa_py.load(run)
    assert loaded.step == 4
    assert digest(loaded._trained.saved) == result(short)["digest"]
    assert loaded.evaluate() == singa_py.load(short).evaluate()
    assert contents(run) == before


def test_commands_say_which_step_they_use(stopped, ended, tmp_path, capfd):
    capfd.readouterr()
    status, out, errors = command(capfd, "eval", f"{stopped}@4", "--json")
    assert (status, json.loads(out)["loss"]) == (0, result(ended)["validation"]["loss"])
    assert errors == f"singa-py: using the checkpoint of {stopped} at step 4 of 24\n"
    status, _, errors = command(capfd, "predict", stopped, DATA, "-o", tmp_path / "out.csv")
    assert status == 0 and "newest checkpoint" in errors and "step 6 of 24" in errors
    status, _, errors = command(capfd, "eval", f"{stopped}@5")
    assert status == 2 and "Name one that it kept: 2, 4, 6." in errors


def test_an_export_midway_is_that_of_a_run_that_ended_there(stopped, ended, tmp_path):
    pytest.importorskip("onnx")
    export(stopped.with_name("run@4"), tmp_path / "a.onnx")
    export(ended, tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_run_that_is_training_is_used_and_not_disturbed(tmp_path, monkeypatch):
    save, models = RunFolder.save, []

    def save_and_load(folder, checkpoint):
        save(folder, checkpoint)
        folder.wait()
        models.append(singa_py.load(folder.path))

    straight = train(tmp_path / "straight", *JOB, "train.steps=8", "train.keep_every=2")
    monkeypatch.setattr(RunFolder, "save", save_and_load)
    run = train(tmp_path / "run", *JOB, "train.steps=8", "train.keep_checkpoints=1")
    assert result(run) == result(straight)
    for step, model in zip((2, 4, 6, 8), models, strict=True):  # all but one are pruned by now
        assert model.evaluate() == singa_py.load(f"{straight}@{step}").evaluate()


def test_a_checkpoint_that_is_pruned_while_it_is_read(stopped, monkeypatch, capfd):
    read = checkpoints.read

    def overtaken(path):
        found = read(path)
        monkeypatch.undo()
        train(stopped, *JOB, "train.keep_checkpoints=1", stop_at=20)
        return found

    monkeypatch.setattr(checkpoints, "read", overtaken)
    assert singa_py.load(stopped).step == 20
    assert "damaged" not in capfd.readouterr().err


def test_a_damaged_checkpoint_is_passed_over_unless_it_is_named(stopped, capfd):
    flip_bit(stopped / "checkpoints/step-000000006.safetensors", -3)
    assert singa_py.load(stopped).step == 4
    assert "is damaged" in capfd.readouterr().err
    with pytest.raises(JobError, match=r"is damaged.*Name another step"):
        singa_py.load(f"{stopped}@6")
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(JobError, match="has no checkpoint yet"):
        singa_py.load(stopped)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_step_of_an_older_format(number, tmp_path):
    old = copy_of_sample(f"format-{number}/finished", tmp_path)
    ours, theirs = (singa_py.load(f"{x}@18") for x in (old, train(tmp_path / "new")))
    assert ours.predict(DATA).values.tolist() == theirs.predict(DATA).values.tolist()


def test_a_folder_may_have_an_at_sign_in_its_name(ended, tmp_path):
    named = shutil.copytree(ended, tmp_path / "lr@2")
    assert split_step(named) == (named, None)
    assert split_step(f"{named}@1,000") == split_step(f"{named}/@1000") == (named, 1000)
