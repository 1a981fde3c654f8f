"""The job that `init` writes for a table: what it learns, and that it is one model."""

import csv
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import singa_py
from singa_py.export.model import onnx_model
from singa_py.job import load_job, prepare
from singa_py.job.tools.recipes import TableFacts, for_table
from singa_py.job.tools.starter import write_job
from tests.training.harness import Layout, Run, assert_same_bits, train

ROWS = 120
WORDS = ["the", "a", "film", "was", "very", "quite", "plot", "and", "so", "its", "cast", "long"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def random():
    return np.random.default_rng(3)


def table(path, **columns):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return str(path)


def init(file, target="y", *overrides):
    job = Path(file).with_suffix(".toml")
    return job, write_job(file, target, None, job, list(overrides))


def fit(file, *overrides):
    return singa_py.train(init(file, "y", *overrides)[0], "run", threads=1)


def mixed_columns(random):
    """The target needs both the number and the text."""
    size, is_good = random.normal(size=ROWS), random.random(ROWS) < 0.5
    moods = np.where(is_good, "wonderful", "dreadful")
    notes = [" ".join([*random.choice(WORDS, 4), mood]) for mood in moods]
    return {
        "size": np.where(np.arange(ROWS) == 5, np.nan, size),
        "note": ["", *notes[1:]],
        "shop_id": random.integers(0, 9, ROWS),
        "day": [f"2024-{1 + n % 12:02}-{1 + n % 28:02}" for n in range(ROWS)],
        "kind": random.choice(["a", "b", "c"], ROWS),
        "y": size + 2 * is_good,
    }


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder, columns = tmp_path_factory.mktemp("mixed"), mixed_columns(np.random.default_rng(3))
    job, _ = init(table(folder / "t.csv", **columns))
    return job, columns, singa_py.train(job, folder / "run", threads=1)


def test_text_is_learned_beside_numbers(mixed):
    job, _, result = mixed
    assert tomllib.loads(job.read_text())["data"]["columns"] == {"note": "text"}
    assert result["test"]["rmse"] < 0.7  # either column alone leaves 1


def test_the_ensemble_exports_as_one_model(mixed):
    run, file = singa_py.load(mixed[0].with_name("run")), mixed[0].with_name("t.csv")
    train = prepare(load_job(mixed[0], ["data.holdout=0.2"])).data["test"].columns
    counts = train["note"].counts
    padded = np.array([np.pad(ids, (0, counts.max() - len(ids))) for ids in train["note"].split()])
    inputs = {"x": train["x"], "shop_id": train["shop_id"], "note": padded.astype(np.int64)}
    session = onnxruntime.InferenceSession(onnx_model(run).SerializeToString())
    found = session.run(["values"], inputs | {"note_lengths": counts})[0]
    distances = abs(found[:, None] - run.predict(file).values)
    assert distances.min(1).max() < 1e-4 and np.ptp(found) > 2


def test_a_later_job_matches_numbers_and_words_by_name(mixed, random):
    job, columns, _ = mixed
    shuffled = {"extra": random.normal(size=ROWS), **dict(reversed(columns.items()))}
    later, _ = init(table("later.csv", **{name: own[30:] for name, own in shuffled.items()}))
    keys = tomllib.loads(later.read_text())
    keys["model"]["init_from"] = str(job.with_name("run"))
    keys["train"]["steps"], keys["updater"]["lr"] = 1, 0
    keys["data"]["holdout"] = 0.05
    singa_py.train(keys, "run", threads=1)
    ours, theirs = (singa_py.load(x).predict("later.csv") for x in ("run", job.with_name("run")))
    np.testing.assert_allclose(ours.values, theirs.values, atol=0.05)


@pytest.mark.slow
def test_it_resumes_on_another_layout_to_the_same_bits(mixed, tmp_path):
    job, _, result = mixed
    saving = "--set=train.checkpoint_every=7"
    whole = train(job, tmp_path / "whole", Layout(workers=2))
    with Run(job, tmp_path / "parts", Layout(threads=2), saving) as first:
        first.until_checkpoint()
    assert not (tmp_path / "parts/result.json").exists()
    assert_same_bits(train(job, tmp_path / "parts", Layout(workers=2, servers=2)), whole)
    assert whole.result["digest"] == result["digest"]


def test_a_weak_signal_beats_guessing(shared):
    result = fit(table("t.csv", **_columns_of(shared / "inputs/noisy.csv")))
    assert result["test"]["loss"] < result["baseline"]["test"]["loss"] - 0.05
    assert result["test"]["accuracy"] > result["baseline"]["test"]["accuracy"]


def _columns_of(path):
    with path.open(newline="") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def test_a_wild_target_and_a_wild_input_spoil_nothing_else(random):
    a, b = random.normal(size=(2, ROWS))
    test = table("test.csv", a=a[:20] + 0.01, b=b[:20], y=2 * a[:20] + b[:20])
    y = 2 * a + b
    y[40], a[50] = 1e12, -1e9
    job, said = init(table("t.csv", a=a, b=b, y=y), "y", f"data.test={test}")
    assert "1 cell(s) far from the other targets" in said
    assert singa_py.train(job, "run", threads=1)["test"]["rmse"] < 0.6


def test_many_far_targets_are_left_as_they_are(random):
    y = random.normal(size=ROWS) + 1e6 * (np.arange(ROWS) < 4)
    job, _ = init(table("t.csv", a=random.normal(size=ROWS), y=y), "y", "data.test=t.csv")
    assert prepare(load_job(job)).model.metric_layout.rmse_unit == pytest.approx(y.std(), 1e-3)


@pytest.mark.parametrize(
    ("cell", "is_text"),
    [
        (lambda n: f"order {n} came late and was damaged", True),
        (lambda n: f"这个商品{chr(0x4E00 + n)}的质量很好看", True),
        (lambda n: f"Ann{n} Smith", False),
        (lambda n: f"AB-{n}", False),
        (lambda n: f"one of three long answers {n % 3}", False),
        (lambda n: f"{1 + n % 28} Jan {1980 + n} 10:30 UTC", False),
    ],
)
def test_only_prose_is_read_as_text(cell, is_text):
    rows = range(30)
    job, said = init(table("t.csv", a=[n / 7 for n in rows], note=map(cell, rows), y="pq" * 15))
    assert tomllib.loads(job.read_text())["data"].get("columns") == (
        (is_text and {"note": "text"}) or None
    )
    assert "--text" not in said


def test_text_alone_points_to_a_pretrained_model():
    notes = {'my "note"': [f"word{n} here" for n in range(30)]}
    job, said = init(table("t.csv", **notes, y="pq" * 15))
    assert """singa-py init t.csv --text 'my "note"' --target y""" in said
    assert prepare(load_job(job)).model.output_shape == (2,)


@pytest.mark.parametrize("rows", [1, 2, 23, 24, 200, 1_500, 20_001, 10**6, 10**9])
@pytest.mark.parametrize(("width", "embedded"), [(1, 0), (10**5, 0), (10, 16 * 10**6)])
def test_the_cost_suits_the_table(rows, width, embedded):
    job = tomllib.loads(
        for_table(TableFacts(rows, rows, width, width, embedded, 2, False, [], False))
    )
    model, train = job["model"], job["train"]
    assert train["batch"] <= rows and train["epochs"] * rows <= max(2.5 * rows, 5000 * rows**0.5)
    assert ("folds" in model) == ("early_stopping" in train) == (rows >= 24)
    assert model.get("members", 1) == 1 or width == 1
    assert (model["layers"][0]["type"] == "piecewise_linear") == (width < 100)


@pytest.mark.slow
def test_the_sentences_of_sst(shared):
    sentences = shared / "data/sst"
    write_job(str(sentences / "sentences-train.csv"), "label", None, Path("job.toml"), [])
    singa_py.train("job.toml", "run", threads=1)
    assert singa_py.load("run").evaluate(sentences / "sentences-test.csv")["accuracy"] >= 0.78


def test_the_pretrained_route_keeps_the_users_split(tmp_path):
    words = np.random.default_rng(0).choice([f"word{n}" for n in range(40)], (60, 9))
    rows = [f"{' '.join(own)},{'ab'[at % 2]},{at // 3}" for at, own in enumerate(words)]
    (table := tmp_path / "t.csv").write_text("\n".join(["note,y,who", *rows]))
    overrides = ["data.columns.note=text", "data.group=who"]
    said = write_job(str(table), "y", None, tmp_path / "job.toml", overrides)
    assert "--text note --target y --set data.group=who\n" in said
