"""`singa-py init`, and the accuracy of the jobs that it writes and of the examples for tables."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import singa_py
from singa_py import JobError
from singa_py.job import load_job, prepare
from singa_py.job.tools.starter import write_job
from singa_py.random import Stream
from tests.training.harness import CHECKOUT


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(data, target=None, task=None, overrides=()):
    out = Path("jobs/job.toml")
    write_job(str(data), target, task, out, list(overrides))
    return out, tomllib.loads(out.read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "target", "metric", "goal"),
    [
        ("penguins/penguins.csv", "species", "accuracy", 0.95),
        ("optdigits/optdigits.tra", "-1", "accuracy", 0.96),
        ("wine-quality/winequality-white.csv", "quality", "rmse", 0.75),
        ("a9a/a9a", None, "accuracy", 0.84),
    ],
)
def test_the_job_trains_well_untouched(shared, file, target, metric, goal):
    score = singa_py.train(init(shared / "data" / file, target)[0], threads=1)["test"][metric]
    assert score <= goal if metric == "rmse" else score >= goal


@pytest.mark.parametrize(
    ("name", "metric", "goal"),
    [("adult", "accuracy", 0.85), ("wine-quality", "rmse", 0.75), ("movielens", "rmse", 0.88)],
)
def test_the_examples_for_tables(shared, name, metric, goal):
    job = tomllib.loads((CHECKOUT / f"configs/{name}.toml").read_text())
    job["data"]["root"] = shared / "data" / job["data"]["root"]
    score = singa_py.train(job, threads=1)["test"][metric]
    assert score <= goal if metric == "rmse" else score >= goal


def table(name="t.csv", header="size,grade", cell=lambda i: i % 3):
    Path(name).write_text(header + "\n" + "".join(f"{i / 7},{cell(i)}\n" for i in range(60)))
    return name


@pytest.mark.parametrize(
    ("cell", "task", "loss", "units"),
    [
        (lambda i: i % 3, None, "cross_entropy", 3),
        (lambda i: i % 3, "regression", "mse", 1),
        (lambda i: "abcd"[i % 4], None, "cross_entropy", 4),
        (lambda i: i * 1.5, None, "mse", 1),
        (lambda i: 3 + i % 5, "classification", "cross_entropy", 5),
    ],
)
def test_the_task_follows_the_target_unless_it_is_stated(cell, task, loss, units):
    out, job = init(table(cell=cell), "grade", task)
    assert (job["model"]["loss"], job["model"]["layers"][-1]["units"]) == (loss, units)
    assert job["data"].pop("stratify", False) == (loss != "mse")
    assert job["data"].pop("clip_targets", False) == (loss == "mse")
    scaling = {"normalize": "robust", "soft_clip": 3}
    files = {"root": "..", "train": "t.csv", "target": "grade", "holdout": 0.2}
    assert job["data"] == files | scaling
    assert len(prepare(load_job(out)).data["test"]) == 12


def test_counts_with_a_rare_value_are_a_quantity():
    _, job = init(table(cell=lambda n: 9 if n == 5 else n % 3), "grade")
    assert job["model"]["loss"] == "mse"


def test_names_stay_text_in_the_job():
    name = 'a "b"\\ #c = 1'
    quoted = name.replace('"', '""')
    _, job = init(
        table('x "y".csv', f'size,"{quoted}"'), name, overrides=["data.columns={size='number'}"]
    )
    assert job["data"]["target"] == name
    assert job["data"]["columns"] == {"size": "number"}


@pytest.mark.parametrize("size", [(5, 3), (200, 100)])
@pytest.mark.parametrize("folders", [["."], ["Train", "val", "test"]])
def test_pictures_of_any_size_with_or_without_split_folders(size, folders):
    for folder in folders:
        for i in range(10):
            path = Path("pictures", folder, "ab"[i % 2], f"{i}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", size, (i * 20, 0, 0)).save(path)
    training = prepare(load_job(init("pictures")[0]))
    sizes = (
        {"train": 8, "test": 2}
        if folders == ["."]
        else dict.fromkeys(["train", "validation", "test"], 10)
    )
    assert {split: len(dataset) for split, dataset in training.data.items()} == sizes
    assert training.data["train"].columns["x"].shape[2:] == {5: (3, 5), 200: (32, 64)}[size[0]]


def test_text_and_arrays_need_no_target():
    Path("a.txt").write_text("to be, or not\n" * 20)
    out, job = init("a.txt")
    assert (
        job["model"]["layers"][-1]["units"] == len(prepare(load_job(out)).facts["vocabulary"]) == 9
    )
    out.unlink()
    np.savez("a.npz", x=np.eye(20), y=np.arange(20) % 4)
    assert init("a.npz")[1]["model"]["layers"][-1]["units"] == 4


@pytest.mark.parametrize(
    ("data", "target", "message"),
    [
        ("t.csv", None, "with --target"),
        ("t.csv", "grde", "nearest is 'grade'"),
        ("absent.csv", "a", "no such file"),
    ],
)
def test_mistakes_write_nothing(data, target, message):
    table()
    with pytest.raises(JobError, match=message):
        init(data, target)
    assert not Path("jobs").exists()


def test_an_existing_job_is_never_overwritten():
    out, _ = init(table(), "0")
    out.write_text("mine")
    with pytest.raises(JobError, match="exists already"):
        init("t.csv", "0")
    assert out.read_text() == "mine"


@pytest.mark.parametrize("rare", Stream(1).split("holdout").permutation(60)[:2].tolist())
def test_a_class_of_one_row_stays_in_training(rare):
    out, _ = init(table(cell=lambda i: "c" if i == rare else "ab"[i % 2]), "grade")
    assert prepare(load_job(out)).model.output_shape == (3,)


def test_a_new_table_may_be_spelled_otherwise_than_trainings():
    singa_py.train(init(table(cell=lambda i: "ab"[i // 30]), "grade")[0], "run")
    new = table("new.csv", cell=lambda i: "ab"[i // 30] + ".")
    with pytest.raises(JobError, match=r"data\.labels"):
        singa_py.load("run").evaluate(new)
    renamed = singa_py.load("run", overrides=['data.labels={"a."="a", "b."="b"}'])
    assert renamed.evaluate(new) == singa_py.load("run").evaluate("t.csv")
    with pytest.raises(JobError, match="only these can change"):
        singa_py.load("run", overrides=["train.batch=64"])
