from importlib.resources import files

import numpy as np
import pytest

from singa_py.data.examples import class_labels
from singa_py.errors import JobError
from singa_py.job.load import load_job
from singa_py.job.sources import load_source
from singa_py.random import Stream
from tests.job.jobs import load


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.csv").write_text("a,b,y\n" + "".join(f"{i},0,{i % 2}\n" for i in range(10)))
    return tmp_path


def test_splits_may_differ_in_format_and_column_order(folder):
    (folder / "test.csv").write_text("Y;B;A\n1;8;7\n")
    np.save(folder / "x.npy", [[5, 6]])
    np.save(folder / "y.npy", [[0]])
    job = load(folder, "data.test=test.csv", "data.validation={x='x.npy', y='y.npy'}")
    splits = load_source(job).splits
    assert list(splits) == ["train", "validation", "test"]
    assert (splits["test"].x.tolist(), splits["test"].y.tolist()) == ([[7, 8]], [1])
    assert splits["validation"].x.tolist() == [[5, 6]]


def test_holdout_is_seeded_and_keeps_file_order(folder):
    splits = load_source(load(folder, "data.holdout=0.3", "seed=5")).splits
    order = Stream(5).split("holdout").permutation(10).tolist()
    for split, rows in (("test", sorted(order[:3])), ("train", sorted(order[3:]))):
        assert splits[split].x[:, 0].tolist() == rows
        assert splits[split].y.tolist() == [row % 2 for row in rows]
        assert splits[split].places.tolist() == [row + 2 for row in rows]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.holdout=0.01", r"data\.holdout .*leaves none to test on"),
        ("data.holdout=0.99", r"data\.holdout .*leaves none to train on"),
        ("data.test=absent.csv", r"data\.test .*absent\.csv: no such file"),
        ("data.test={x='3.npy', y='2.npy'}", r"data\.test\.x .*3\.npy: .* shape \(3,\), .*\(2,\)"),
        ("data.test={x='2.npy', y='3.npy'}", r"data\.test\.y .*3\.npy: .* 3 target value"),
    ],
)
def test_refusals(folder, override, message):
    for width in (2, 3):
        np.save(folder / f"{width}.npy", np.zeros((1, width)))
    with pytest.raises(JobError, match=rf"job\.toml: {message}"):
        load_source(load(folder, override))


def test_the_embedded_digits():
    splits = load_source(load_job(files("singa_py.configs") / "digits.toml")).splits
    assert (splits["train"].x.shape, splits["test"].x.shape) == ((1438, 64), (359, 64))
    counts = np.bincount(np.concatenate([class_labels(part, 10) for part in splits.values()]))
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


@pytest.mark.parametrize("name", ["fashion-mlp.toml", "fashion-cnn.toml"])
def test_the_reference_jobs(shared, name):
    splits = load_source(load_job(shared / "jobs" / name)).splits
    assert (splits["train"].x.shape, splits["train"].x.dtype) == ((60000, 28, 28), np.uint8)
    assert np.bincount(class_labels(splits["test"], 10)).tolist() == [1000] * 10
