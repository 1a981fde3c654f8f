import subprocess
import sys

import numpy as np
import pytest

import singa_py
from singa_py import JobError
from singa_py.report.analysis import confusion_matrix
from singa_py.report.page import write_report
from singa_py.report.runs import read_runs
from tests.report.samples import copy_run, job_for
from tests.training.harness import CHECKOUT, write_job


def test_the_command_writes_a_page_or_one_message(classifier, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))

    def command(*arguments):
        words = [sys.executable, "-m", "singa_py", "report", *arguments]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    assert command(classifier, ".") == (
        2,
        "",
        "singa-py: . is not the folder of a run. "
        "Name a folder that `singa-py train --out` wrote.\n",
    )
    assert not list(tmp_path.iterdir())
    assert command(classifier) == (0, "wrote report.html\n", "")
    assert "test accuracy" in (tmp_path / "report.html").read_text()


def test_only_a_report_is_replaced(classifier, tmp_path):
    thesis = tmp_path / "thesis.html"
    thesis.write_text("<!DOCTYPE html>\nmine")
    with pytest.raises(JobError, match="exists and is not a report"):
        write_report([classifier], thesis)
    with pytest.raises(JobError, match="Cannot write"):
        write_report([classifier], thesis / "page.html")
    assert thesis.read_text().endswith("mine")


def test_damage_is_named_and_the_rest_is_shown(classifier, tmp_path):
    run = copy_run(classifier, tmp_path / "run")
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[2:5] = [b"\xff\n", b"[]\n", b'{"step": "x"}\n']
    (run / "metrics.jsonl").write_bytes(b"".join(lines))
    (run / "result.json").write_text("{")
    said = write_report([run], tmp_path / "page.html")
    assert "result.json is damaged" in said and "3 damaged line(s), from line 3" in said
    assert "gradient norm" in (tmp_path / "page.html").read_text()


def test_runs_in_folders_of_one_name_are_told_apart(classifier, tmp_path):
    paths = [copy_run(classifier, tmp_path / parent / "run") for parent in "ab"]
    assert [run.name for run in read_runs(paths)] == ["a/run", "b/run"]


def test_of_many_classes_the_worst_are_shown():
    counts = np.diag(np.full(100, 10))
    counts[70, 3], counts[70, 99], counts[40, 70] = 5, 2, 6
    matrix = confusion_matrix([f"c{i}" for i in range(100)], counts)
    assert [row.label for row in matrix.rows[:3]] == ["c70", "c40", "c0"]
    assert matrix.rows[0].counts == [10, 0, 0, 0, 0, 5, 0, 0, 0, 0, 2]
    assert matrix.mistakes == [("c40", "c70", 6), ("c70", "c3", 5), ("c70", "c99", 2)]


DYNAMIC = """
from singa_py import graph, nn

def model(batch, scope):
    return graph.square(nn.Linear(1, name="only")(scope, scope.input("x")))
"""


def test_a_model_in_python_is_shown_while_its_data_lasts(tmp_path):
    (tmp_path / "model.py").write_text(DYNAMIC)
    examples = np.arange(64.0).reshape(32, 2), np.zeros(32)
    job = job_for(1, "mse") | {"model": {"python": "model.py:model"}}
    singa_py.train(
        write_job(tmp_path, job, train=examples, test=examples), tmp_path / "run", threads=1
    )

    def page():
        write_report([tmp_path / "run"], tmp_path / "page.html")
        return (tmp_path / "page.html").read_text()

    whole = page()
    assert "<td>only</td>" in whole and "has no confusion matrix or residuals" in whole
    np.save(tmp_path / "train-x.npy", examples[0] + 1)
    assert "has changed since training" in page()
    (tmp_path / "train-x.npy").unlink()
    assert "The model cannot be built" in page()
