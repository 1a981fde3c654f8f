"""Run folders that earlier releases wrote still open, and still resume."""

import csv
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py.launch.cli.inspection import report
from singa_py.launch.cli.replay import replay
from singa_py.run.files import FORMAT
from tests.run.sample_runs import SAMPLES

pytestmark = pytest.mark.parametrize("version", [f"format-{n}" for n in range(1, FORMAT + 1)])


@pytest.fixture
def samples(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


def result_of(run):
    return json.loads((run / "result.json").read_text())


def losses_of(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"], line["validation"]) for line in lines]


def test_finished_run_opens_whole(version, samples, tmp_path):
    run = samples / version / "finished"
    result = result_of(run)
    for data in (None, samples / "validation.csv"):
        scores = singa_py.load(run).evaluate(data)
        assert scores["rmse"] == pytest.approx(result["validation"]["rmse"])
    report([run], tmp_path / "report.html", None)
    assert result["digest"][:12] in (tmp_path / "report.html").read_text()


def test_finished_run_predicts_what_it_was_measured_on(version, samples):
    run, data = samples / version / "finished", samples / "validation.csv"
    prices = [float(row["price"]) for row in csv.DictReader(data.read_text().splitlines())]
    errors = singa_py.load(run).predict(data).values.ravel() - prices
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(result_of(run)["validation"]["rmse"], 1e-5)


def test_stopped_run_resumes_to_the_undisturbed_model(version, samples, capsys):
    run, undisturbed = samples / version / "stopped", samples / version / "finished"
    result = singa_py.train(samples / "job.toml", run, threads=1)
    assert "after step 13\n" in capsys.readouterr().out
    assert result["baseline"].keys() == {"validation"}  # which results before format 4 lack
    expected = {"baseline": result["baseline"]} | result_of(undisturbed) | {"format": FORMAT}
    assert result == expected
    assert losses_of(run) == losses_of(undisturbed)
    ours, theirs = (load_file(each / "model.safetensors") for each in (run, undisturbed))
    np.testing.assert_equal(ours, theirs)


def test_run_with_frozen_tensors_replays_and_resumes(version, samples, capsys):
    """Before format 3, a checkpoint held them."""
    run = samples / version / "frozen"
    if version != "format-1":  # which has no trail
        assert replay(run, 0, 6, ["cluster.threads=1"], None) == 0
    undisturbed = singa_py.train(run / "job.toml", samples / "undisturbed", threads=1)
    assert singa_py.train(run / "job.toml", run, threads=1) == undisturbed
    assert "after step 6\n" in capsys.readouterr().out
    assert load_file(run / "frozen.safetensors").keys() == {"2.weight", "2.bias"}
