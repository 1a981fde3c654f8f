from importlib.resources import files

import numpy as np
import pytest

from singa_py.data.files import DataFile
from singa_py.data.formats.registry import format_of
from singa_py.data.forms import class_labels
from singa_py.errors import JobError
from singa_py.job.sources.sources import files_of, load_source
from singa_py.job.spec.load import load_job
from singa_py.random import Stream
from tests.job.jobs import load


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.csv").write_text(
        "a,b,y\n" + "".join(f"{i},{i % 3},{i % 2}\n" for i in range(10))
    )
    return tmp_path


def test_splits_may_differ_in_dialect_and_column_order(folder):
    (folder / "test.csv").write_text("Y;B;A\n1;8;7\n")
    splits = load_source(load(folder, "data.test=test.csv")).splits
    assert (splits["test"].x.tolist(), splits["test"].y.tolist()) == ([[7, 8]], [1])


def test_globs_are_in_byte_order_and_lists_in_their_own(tmp_path):
    folder = tmp_path / "data [1]"
    folder.mkdir()
    for name in ("b.txt", "a10.txt", "a9.txt", "B.txt", "c[1].csv"):
        (folder / name).touch()
    job = load(folder, "data.train=['c[1].csv', '*.txt']", "data.test=*.tsv")
    names = [file.path.name for file in files_of(job, "train")]
    assert names == ["c[1].csv", "B.txt", "a10.txt", "a9.txt", "b.txt"]
    with pytest.raises(JobError, match=r"data\.test .*\*\.tsv: no file matches"):
        files_of(job, "test")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a9a", "# made by hand\n-1\n+1 3:1 11:0.5e-3 \r\n", "libsvm"),
        ("times.txt", "id time\n1 12:30\n", "table"),
        ("times.csv", "1,12:30\n", "table"),
        ("data_batch_1.bin", "", "cifar"),
        ("all.NPZ", "", "npz"),
        ("cat.JPG", "", "images"),
    ],
)
def test_formats_are_recognised(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert format_of(DataFile(tmp_path / name, "")) == expected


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
        ("data.test=train.npy", r"data .*some splits are"),
        ("data.test=absent.csv", r"data\.test .*absent\.csv: no such file"),
        ("data.test={x='3.npy', y='2.npy'}", r"data\.test\.x .*3\.npy: .* shape \(3,\), .*\(2,\)"),
        ("data.test={x='2.npy', y='3.npy'}", r"data\.test\.y .*3\.npy: .* 3 target value"),
    ],
)
def test_refusals(folder, override, message):
    for width in (2, 3):
        np.save(folder / f"{width}.npy", np.zeros((1, width)))
    arrays = ["data.train={x='2.npy', y='2.npy'}"] if "npy" in override else []
    with pytest.raises(JobError, match=rf"job\.toml: {message}"):
        load_source(load(folder, *arrays, override))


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
