import gzip
import tomllib
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py import JobError
from singa_py.data.feed import Feed
from singa_py.job import prepare
from tests.data.formats.readers import files, job, source, table
from tests.training.harness import CHECKOUT

CLEAN = "+1 1:0.5 3:-2\n-1 2:1\n+1\n"


def read(folder, text, loss="cross_entropy", **data):
    (folder / "train").write_bytes(text.encode() if isinstance(text, str) else text)
    return source(folder, loss, train="train", format="libsvm", **data)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        "\ufeff# made by: me\r\n\r\n+1\t3:-2e0  1:.5 # 7:1\r\n-1 qid:4 2:1. 3:0 \r\n1.0",
        "+1 0:0.5 2:-2\n-1 1:1\n1\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    found = read(tmp_path, text)
    train = found.splits["train"]
    assert train.columns["x"].dense().tolist() == [[0.5, 0, -2], [0, 1, 0], [0, 0, 0]]
    assert found.encoding.target.labels == ["-1", "+1"] and train.y.tolist() == [1, 0, 1]
    assert source(tmp_path, train="train").fingerprints == read(tmp_path, CLEAN).fingerprints


def test_labels_are_quantities_for_mse(tmp_path):
    found = read(tmp_path, "10 1:1\n30 2:1\n", "mse")
    assert (found.encoding.target.shift, found.encoding.target.scale) == (20, 10)
    assert found.splits["train"].y.tolist() == [-1, 1]


def test_new_files_take_the_width_of_training_and_count_what_is_outside(tmp_path):
    encoding, new = read(tmp_path, CLEAN).encoding, tmp_path / "new"
    new.write_text("1:7\n0:1 2:3 9:1 10:0\n")
    found = encoding.read(files(new), need_targets=False)
    assert found.columns["x"].dense().tolist() == [[7, 0, 0], [0, 3, 0]]
    assert "2 value(s) have an index outside training's 1 to 3" in found.notes[0]
    assert "line 2" in found.notes[0]
    new.write_text("1 1:7\n2 1:1\n")
    with pytest.raises(JobError, match="new: line 2: the label '2' is one that training never saw"):
        encoding.read(files(new), need_targets=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2:x", "'2:x' is not index:value"),
        ("1 2:0,5", "'2:0,5' is not index:value"),
        ("1 2:1 3", "'3' is not index:value"),
        ("1 -2:1", "'-2:1' is not index:value"),
        ("1 99999999999:1", "'99999999999:1' is not index:value"),
        ("1 2:1e39", "the value of index 2 is not a finite float32"),
        ("1 2:1 1:1 2:3", "the index 2 is given twice"),
        ("2:1", "it has no label"),
        ("1,2 2:1", "it starts with '1,2'"),
        ("cat 2:1", "the label 'cat' is not a finite float32"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(JobError, match=f"train: line 5: {message}"):
        read(tmp_path, f"{CLEAN}\n{line}\n", "mse")


def test_scaling_keeps_zeros(tmp_path):
    read(tmp_path, "0 1:2 3:-8\n1 1:4 3:2\n")
    train = prepare(job(tmp_path, {"train": "train"})).data["train"]
    assert Feed(train, np.arange(2), 2).floats("x").tolist() == [[0.5, 0, -1], [1, 0, 0.25]]


def test_sparse_training_is_the_dense_one_on_any_layout(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        f"{i % 2} " + " ".join(f"{j}:{random.normal():.3}" for j in random.permutation(20)[: i % 5])
        for i in range(35)
    ]
    read(tmp_path, "\n".join(rows))
    data = {"train": "train", "holdout": 0.2}
    first = {"type": "linear", "units": 5, "name": "first"}
    rest = [{"type": "tanh", "name": "tanh"}, {"type": "linear", "units": 2, "name": "last"}]

    def train(name, layers, **layout):
        stated = table(tmp_path, data)
        stated["model"]["layers"] = layers
        digest = singa_py.train(stated, tmp_path / name, **layout)["digest"]
        return digest, load_file(tmp_path / name / "model.safetensors")

    digest, sparse = train("sparse", [first, *rest])
    assert train("three", [first, *rest], workers=3)[0] == digest
    _, dense = train("dense", [{"type": "flatten"}, first, *rest])
    for name, tensor in dense.items():
        np.testing.assert_allclose(sparse[name], tensor, atol=1e-6)


def test_memory_follows_the_entries(tmp_path):
    stated = table(tmp_path, {"train": "train"}, layers=())
    stated["train"] = {"batch": 256, "steps": 2}
    read(tmp_path, "".join(f"{i % 2} {i + 1}:1\n" for i in range(256)))
    singa_py.train(stated, tmp_path / "compiles")
    read(tmp_path, "".join(f"{i % 2} {(i + 1) * 2000}:1\n" for i in range(256)))
    tracemalloc.start()
    try:
        singa_py.train(stated, tmp_path / "wide")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 256 * 512_000 * 4 / 8  # an eighth of one dense batch


def test_the_a9a_job_reaches_its_accuracy(shared, tmp_path):
    stated = tomllib.loads((CHECKOUT / "configs/a9a.toml").read_text())
    stated["data"]["root"] = str(shared / "data/a9a")
    assert singa_py.train(stated, tmp_path / "run")["test"]["accuracy"] > 0.845
