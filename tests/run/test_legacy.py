"""Runs on which a later correction bears still evaluate, replay and resume as they did.

Each folder of samples/corrected is what the release of format 2 wrote for the job of its name.
"""

import json
import shutil
import sys
import tomllib
from types import ModuleType

import numpy as np
import pytest

import singa_py
from singa_py import JobError
from singa_py.launch.cli.replay import replay
from singa_py.run.legacy import BEFORE_FORMAT_3
from tests.run.sample_runs import SAMPLES

NEEDS = {
    "first": [],
    "tuned": ["by_position"],
    "from_checkpoint": ["unused_init_from"],
    "large_table": ["float32"],
    "large_libsvm": ["float32"],
    "large_npz": ["float32"],
    "large_python": ["float32"],
    "aligned": ["tabs"],
    "spaced": ["tabs"],
    "dates": ["loose_dates"],
    "tied": ["first_use_freezes"],
    "python": ["shared_imports", "metric_names"],
}
PREDICTIONS = json.loads((SAMPLES / "corrected/predictions.json").read_text())


@pytest.fixture
def samples(tmp_path, monkeypatch):
    # The script that trained "python" had changed a module that the model imports.
    monkeypatch.setitem(sys.modules, "sample_settings", settings := ModuleType("sample_settings"))
    settings.FACTOR = 0.5
    monkeypatch.chdir(folder := shutil.copytree(SAMPLES / "corrected", tmp_path / "samples"))
    return folder


def stored(run):
    return json.loads((run / "result.json").read_text())


def stop_midway(run):
    for name in ("result.json", "model.json", "model.safetensors"):
        (run / name).unlink()
    (run / "checkpoints/step-000000004.safetensors").unlink()


def remarked(said):
    return [name for name in BEFORE_FORMAT_3 if f'legacy "{name}"' in said]


def job_of(samples, name, **keys):
    return tomllib.loads((samples / f"{name}.toml").read_text()) | keys


def digest_of(job, out):
    return singa_py.train(job, out, threads=1)["digest"]


def test_every_behaviour_has_a_sample():
    assert {name for names in NEEDS.values() for name in names} == {*BEFORE_FORMAT_3}


@pytest.mark.parametrize("name", NEEDS)
def test_a_stored_run_evaluates_replays_and_resumes(samples, name, capsys):
    run = samples / name
    result = stored(run)
    assert singa_py.load(run).evaluate()["loss"] == result["test"]["loss"]
    assert replay(run, 0, None, ["cluster.threads=1"], None) == 0
    # The first resume changes the folder's format, and the later ones find that.
    for job in (samples / f"{name}.toml", samples / f"{name}.toml", run / "job.toml"):
        stop_midway(run)
        capsys.readouterr()
        assert digest_of(job, run) == result["digest"]
        said = capsys.readouterr().out
        assert "after step 2\n" in said and remarked(said) == NEEDS[name]
    assert singa_py.load(run).evaluate()["loss"] == result["test"]["loss"]


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_stored_run_predicts_what_it_did(samples, name):
    values = singa_py.load(samples / name).predict(PREDICTIONS[name]["data"]).values
    assert values.ravel()[:4].tolist() == PREDICTIONS[name]["first_values"]


def test_eval_remarks_on_the_old_reading(samples):
    for name in ("first", "large_table", "large_npz"):
        assert remarked(str(singa_py.load(samples / name).evaluate()["notes"])) == NEEDS[name]


@pytest.mark.parametrize("name", [name for name in NEEDS if NEEDS[name]])
def test_a_new_run_is_corrected_unless_its_job_says_otherwise(samples, name):
    released = stored(samples / name)["digest"]
    assert digest_of(job_of(samples, name, legacy=NEEDS[name]), "kept") == released
    if name == "python":
        with pytest.raises(JobError, match="cannot be named 'worker_seconds'"):
            digest_of(job_of(samples, name), "new")
    job = job_of(samples, name, legacy=NEEDS[name][1:])
    assert digest_of(job, "new") != released
    # The two can never be mixed in one run.
    with pytest.raises(JobError, match="different job"):
        digest_of(job_of(samples, name, legacy=NEEDS[name]), "new")
    assert digest_of(job, "new") != released


def test_a_dedicated_server_resumes_alike(samples):
    released = stored(samples / "tuned")["digest"]
    stop_midway(samples / "tuned")
    assert singa_py.train("tuned.toml", "tuned", threads=1, servers=1)["digest"] == released


def test_another_holdout_of_the_same_examples_keeps_its_bits(samples):
    job = job_of(samples, "reseeded")
    job["data"]["train"] = str(shutil.move("first.csv", "moved.csv"))
    result = singa_py.train(job, "new", threads=1)
    assert result["digest"] == stored(samples / "reseeded")["digest"]
    assert singa_py.load("new").evaluate()["loss"] == result["test"]["loss"]


def test_a_file_that_was_edited_in_place_gets_the_earlier_scaling(samples):
    with open("first.csv", "a") as file:
        file.write("0.5,0.25,0.25\n")
    result = singa_py.train("reseeded.toml", "new", threads=1)
    assert result["normalize"] == stored(samples / "first")["normalize"]


def test_so_does_a_holdout_that_took_an_outlier(samples):
    x = np.arange(24, dtype=np.float32).reshape(-1, 1)
    x[0] = 1e5
    job = job_of(samples, "first", data={"train": {"x": x, "y": x % 3}, "holdout": 0.5})
    scales = [singa_py.train(job | {"seed": n}, f"{n}", threads=1)["normalize"] for n in range(4)]
    seed = next(n for n in range(4) if (scales[n]["scale"][0] > 99) != (scales[0]["scale"][0] > 99))
    job["model"]["init_from"] = "0"
    assert singa_py.train(job | {"seed": seed}, "new", threads=1)["normalize"] == scales[0]
