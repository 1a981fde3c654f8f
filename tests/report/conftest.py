"""Small runs that the tests of reports share. Copy one before changing it."""

import csv

import numpy as np
import pytest
from PIL import Image

import singa_py
from tests.report.samples import CLASSES, MARKUP, job_for
from tests.training.harness import write_job


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """Of pictures with two pixels, in folders whose names look like markup."""
    folder = tmp_path_factory.mktemp("classifier")
    rng = np.random.default_rng(0)
    for split, rows in (("train", 240), ("validation", 30), ("test", 90)):
        for row in range(rows):
            pixels = rng.normal([[80 + 40 * (row % 3), 128]], 25).clip(0, 255).astype(np.uint8)
            (folder / split / CLASSES[row % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / split / CLASSES[row % 3] / f"{row}.png")
    job = job_for(3, "cross_entropy")
    job["data"] = {split: split for split in ("train", "validation", "test")}
    singa_py.train(write_job(folder, job), folder / "<b>a&b", threads=1)
    return folder / "<b>a&b"


@pytest.fixture(scope="session")
def regressor(tmp_path_factory):
    """Trained by two workers, with a third standing by."""
    folder = tmp_path_factory.mktemp("regressor")
    rng = np.random.default_rng(1)
    x = rng.normal(size=(500, 2)).astype(np.float32)
    y = (x @ [[2], [-1]] + rng.normal(0, 0.3, (500, 1))).astype(np.float32)
    job = job_for(1, "mse")
    job["train"]["grain"] = 8
    job = write_job(folder, job, train=(x[:300], y[:300]), test=(x[300:], y[300:]))
    singa_py.train(job, folder / "line", workers=3, threads=1)
    return folder / "line"


@pytest.fixture(scope="session")
def tabular(tmp_path_factory):
    """Of two classes, from a table in two files with every kind of column, and markup in it."""
    folder, rng = tmp_path_factory.mktemp("tabular"), np.random.default_rng(2)
    size, town, shop = rng.normal(size=1500), rng.choice(3, 1500), rng.choice(70, 1500)
    columns = {
        "code": [f"{MARKUP} {row:05}" for row in range(1500)],
        "noise": rng.normal(size=1500).round(2),
        "<i>size": [f"{x:.2f}" for x in size],
        "town": np.array(CLASSES)[town],
        "shop": [f"s{number}" for number in shop],
        "day": np.datetime64("2020-01-01") + rng.choice(300, 1500),
        "sold": np.where(
            2 * size + 2 * (town == 0) + 2 * (shop % 2) > rng.logistic(2, 1, 1500), MARKUP, "no"
        ),
    }
    rows = list(zip(*columns.values(), strict=True))
    parts = {"train": rows[:800], "validation": rows[800:1000]}
    for name, own in (parts | {"test-1": rows[1000:1250], "test-2": rows[1250:]}).items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([columns, [], *own])
    job = job_for(2, "cross_entropy")
    job["data"] = {split: f"{split}*.csv" for split in ("train", "validation", "test")}
    job["data"]["target"], job["updater"] = "sold", {"type": "adam", "lr": 0.01}
    job["train"] = {"epochs": 12, "batch": 32, "early_stopping": {"patience": 20}}
    singa_py.train(write_job(folder, job), folder / "run", threads=1)
    return folder / "run"
