"""Python objects in a job: every way to hand over the same examples gives the same run."""

import random
import shutil

import numpy as np
import pytest
from PIL import Image

import singa_py
from singa_py import JobError
from singa_py.random import Stream

X = Stream(0).normal((24, 3))
Y = (X[:, 0] > X[:, 1]).astype(np.int64)
MODEL = {"layers": [{"type": "flatten"}, {"type": "linear", "units": 2}], "loss": "cross_entropy"}


class Dataset:
    def __init__(self, item, count=24):
        self.item, self.count, self.reads = item, count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return self.item(index)


class IterableDataset(Dataset):
    pass


class DataLoader(Dataset):
    pass


def train(out, split, seed=0, model=MODEL, **data):
    job = {"seed": seed, "data": {"train": split, "holdout": 0.25, **data}, "model": model}
    job |= {"train": {"batch": 8, "steps": 3}, "updater": {"type": "sgd", "lr": 0.1}}
    return singa_py.train(job, out, threads=1)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return train(tmp_path_factory.mktemp("pair"), {"x": X, "y": Y})


@pytest.mark.parametrize(
    "split",
    [
        (X, Y),
        {"x": X.tolist(), "y": Y.tolist()},
        {"X": X, "label": Y},
        [*zip(X, Y, strict=True)],
        Dataset(lambda i: (X[i], int(Y[i]))),
        Dataset(lambda i: [X[i].tolist(), Y[i]]),
        Dataset(lambda i: ({"x": X[i]}, Y[i])),
        Dataset(lambda i: {"x": X[i], "labels": Y[i], "path": f"{i}.png"}),
    ],
)
def test_the_same_examples_give_the_same_run(tmp_path, expected, split):
    assert train(tmp_path, split) == expected
    assert singa_py.load(tmp_path).evaluate()["loss"] == expected["test"]["loss"]


def test_tensors(tmp_path, expected):
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    dataset = torch.utils.data.TensorDataset(x, y)
    for at, split in enumerate([(x, y), dataset, torch.utils.data.Subset(dataset, range(24))]):
        assert train(tmp_path / str(at), split) == expected
    run = singa_py.load(tmp_path / "2")
    assert run.evaluate(dataset) == run.evaluate({"x": x, "y": y})


def test_a_table_in_memory_is_the_table_of_its_file(tmp_path):
    columns = {"size": [*range(24)], "town": ["Oslo", "Rome", "Lima"] * 8, "kind": ["a", "b"] * 12}
    lines = [columns, *zip(*columns.values(), strict=True)]
    (tmp_path / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in lines))
    from_file = train(tmp_path / "file", tmp_path / "t.csv")
    assert train(tmp_path / "dict", columns) == from_file
    frame = pytest.importorskip("pandas").DataFrame(columns)
    assert train(tmp_path / "frame", frame, target="kind") == from_file


def test_layers_read_named_arrays(tmp_path):
    layers = [{"type": "embedding", "units": 2, "inputs": ["user"]}]
    split = {"user": np.arange(24) % 2, "target": np.arange(24) % 2}
    train(tmp_path, split, model={"layers": layers, "loss": "cross_entropy"})
    assert singa_py.load(tmp_path).evaluate(split)["count"] == 24


def test_pictures_have_their_channels_first(tmp_path):
    pixels = Stream(1).integers((24, 4, 5, 3), 0, 256).astype(np.uint8)
    pictures = Dataset(lambda i: (Image.fromarray(pixels[i]), Y[i]))
    assert train(tmp_path / "a", pictures) == train(
        tmp_path / "b", (pixels.transpose(0, 3, 1, 2), Y)
    )


def test_random_transforms_are_drawn_once_and_by_the_seed(tmp_path, capfd):
    def inputs(name, seed):
        noisy = Dataset(lambda i: (X[i] + np.random.rand(3) + random.random(), Y[i]))
        train(tmp_path / name, noisy, seed)
        assert noisy.reads == 24
        return np.load(tmp_path / name / "inputs" / "data.train.npz")["x"].tolist()

    before = random.getstate()
    assert inputs("a", 0) == inputs("b", 0) != inputs("c", 1)
    assert random.getstate() == before
    assert "random transforms in it are drawn only once" in capfd.readouterr().out


@pytest.mark.parametrize("split", [{"x": X, "y": Y}, Dataset(lambda i: (X[i], Y[i]))])
def test_a_moved_run_resumes_by_its_own_job(tmp_path, expected, split):
    train(tmp_path / "run", split)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints")
    assert singa_py.train(moved / "job.toml", moved, threads=1) == expected
    assert singa_py.train(moved / "job.toml", tmp_path / "copy", threads=1) == expected
    shutil.rmtree(moved)
    assert singa_py.load(tmp_path / "copy").evaluate()["loss"] == expected["test"]["loss"]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (Dataset(lambda i: (X[i], Y[i]), count=0), "the Dataset is empty"),
        (Dataset(lambda i: (X[: i + 1], Y[i])), r"example 1: x has shape \(2, 3\).*Pad"),
        (Dataset(lambda i: (X[i], i / 2 if i else 0)), "example 1: y is float64"),
        (Dataset(lambda i: (X[i], "cat")), "example 0, y: this is not an array of numbers"),
        (Dataset(lambda i: (X[i], 1 // (5 - i))), "example 5: ZeroDivisionError"),
        (Dataset(lambda i: (X[i], Y[i])[: 2 - (i == 3)]), r"example 3 has \['x'\]"),
        (Dataset(lambda i: (X[i] * (np.nan if i == 7 else 1), Y[i])), "row 7: nan"),
        (Dataset(lambda i: ({"x": X[i]}, {"x": X[0], "y": Y[i]})), "has 'x' twice"),
        (IterableDataset(lambda i: X[i]), "cannot be read by position"),
        (iter(X), "cannot be read by position"),
        (DataLoader(lambda i: X[i]), "Give its .dataset"),
        ({"x": X, "other": X[:5], "y": Y}, "other: holds 5 rows"),
        ({"x": [[1], [1, 2]], "y": [0, 1]}, "not an array of numbers"),
    ],
)
def test_bad_splits(tmp_path, split, message):
    with pytest.raises(JobError, match=f"^data.train.*{message}"):
        train(tmp_path / "run", split)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_key_is_found_before_the_data_is_read(tmp_path):
    dataset = Dataset(lambda i: (X[i], Y[i]))
    with pytest.raises(JobError, match=r"^data\.flips: unknown key"):
        train(tmp_path, dataset, flips=True)
    assert dataset.reads == 0
