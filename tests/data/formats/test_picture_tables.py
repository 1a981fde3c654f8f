"""Pictures that a table lists with their labels."""

import csv
import tomllib

import numpy as np
import pytest
from PIL import Image

import singa_py
from singa_py.errors import JobError
from singa_py.job.tools.starter import write_job
from singa_py.use.output import write_predictions
from tests.data.formats import readers

LABELS = ["cat"] * 6 + ["dog"] * 6
KEYS = {"format": "picture_table", "pictures": "file", "target": "label"}


def save(folder, name="{:02}.png"):
    for at, label in enumerate(LABELS):
        (path := folder / name.format(at, label)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(at).integers(0, 256, (4, 5, 3), np.uint8)).save(path)


def listing(path, name="{:02}.png"):
    rows = [f"{name.format(at, x)},{x},{at / 2},{at // 2}" for at, x in enumerate(LABELS)]
    path.write_text("\n".join(["file,label,age,owner", *rows]))


def test_they_give_the_model_that_their_folders_give(tmp_path, monkeypatch):
    save(tmp_path / "by class", "{1}/{0:02}.png")
    listing(tmp_path / "list.csv", "by class/{1}/{0:02}.png")
    shares = {"holdout": 0.34, "stratify": True}
    results = [
        singa_py.train(readers.table(tmp_path, data | shares), tmp_path / name, threads=1)
        for name, data in {"a": {"train": "by class"}, "b": {"train": "list.csv", **KEYS}}.items()
    ]
    assert results[0] == results[1]
    run, expected = singa_py.load(tmp_path / "b"), singa_py.load(tmp_path / "a")
    expected = expected.predict(tmp_path / "by class")
    monkeypatch.chdir(tmp_path)
    for data in "list.csv", "by class", {"file": expected.files}:
        assert run.predict(data).probabilities.tolist() == expected.probabilities.tolist()
    assert run.evaluate()["loss"] == results[1]["test"]["loss"]
    write_predictions(run, ["list.csv"], tmp_path / "out.csv", keep=["owner"])
    header, first, *_ = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[:3] == ["owner", "file", "prediction"] and first[1] == "by class/cat/00.png"
    (tmp_path / "by class").rename(tmp_path / "moved")
    listing(tmp_path / "new.csv", "{1}/{0:02}.png")
    moved = singa_py.load(tmp_path / "b", overrides=["data.picture_folder=moved"])
    assert moved.predict("new.csv").values.tolist() == expected.values.tolist()


PLACES = {
    "beside it": (".", "{:02}.png", {}),
    "named like it": ("list", "{:02}.png", {}),
    "without endings": ("list", "{:02}", {}),
    "from Windows": ("a/b", "a\\b\\{:02}.png", {}),
    "stated": ("a/b", "{:02}.png", {"picture_folder": "a/b"}),
}


@pytest.mark.parametrize(("folder", "name", "keys"), PLACES.values(), ids=PLACES)
def test_where_they_lie_and_what_init_writes(tmp_path, folder, name, keys):
    save(tmp_path / folder), listing(tmp_path / "list.csv", name)
    train = readers.source(tmp_path, train="list.csv", **KEYS, **keys).splits["train"]
    assert train.names[3] == str(tmp_path / folder / "03.png")
    assert train.x[3].transpose(1, 2, 0).tolist() == np.asarray(Image.open(train.names[3])).tolist()
    stated = [] if "." in name else ["data.pictures=file"]
    write_job(str(tmp_path / "list.csv"), "label", None, tmp_path / "job.toml", stated)
    job = tomllib.loads((tmp_path / "job.toml").read_text())
    assert job["data"].items() >= (KEYS | keys).items()
    assert job["model"]["layers"][0]["type"] == "conv2d"


def test_a_quantity_with_groups_and_a_row_without_its_target(tmp_path):
    save(tmp_path), listing(table := tmp_path / "list.csv")
    table.write_text(table.read_text().replace("cat,1.0", "cat,"))
    keys = KEYS | {"target": "age", "group": "owner", "holdout": 0.3}
    source = readers.source(tmp_path, "mse", train="list.csv", **keys)
    numbers = [[int(name[-6:-4]) for name in own.names] for own in source.splits.values()]
    assert not {at // 2 for at in numbers[0]} & {at // 2 for at in numbers[1]}
    ages = source.splits["train"].y * source.encoding.target.scale + source.encoding.target.shift
    assert 2 not in numbers[0] and ages == pytest.approx(np.array(numbers[0]) / 2, abs=1e-6)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("99.png", "there is no picture '99.png' in"), ("", "no picture is named"), ("03", "may be")],
)
def test_a_picture_that_is_not_found_is_named_by_its_line(tmp_path, cell, message):
    save(tmp_path), save(tmp_path, "{:02}.bmp"), listing(table := tmp_path / "list.csv")
    table.write_text(table.read_text().replace("03.png", cell))
    with pytest.raises(JobError, match=f"line 5, column 'file': .*{message}"):
        readers.source(tmp_path, train="list.csv", **KEYS)
