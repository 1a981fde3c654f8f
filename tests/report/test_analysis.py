"""Calibration, importance and mistakes, against scikit-learn and the predictions themselves."""

import csv

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, mean_absolute_error

import singa_py
from singa_py.random import Stream
from singa_py.report import importance
from singa_py.report.analysis import analyse
from singa_py.report.page import write_report
from singa_py.report.runs import read_runs
from tests.pretrained import tiny_text
from tests.report.samples import job_for


def analysed(run):
    return analyse(read_runs([run])[0], 0)


@pytest.fixture(scope="module")
def found(tabular):
    return analysed(tabular)


@pytest.fixture(scope="module")
def held_out(tabular):
    """The test set's columns, the run, and the probability that it gives each row's "no"."""
    files = sorted(tabular.parent.glob("test*.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    columns, run = (
        {name: np.array([row[name] for row in rows]) for name in rows[0]},
        singa_py.load(tabular),
    )
    return columns, run, run.predict(files).probabilities


def test_calibration_is_scikit_learns(found, held_out):
    columns, _, chances = held_out
    happened, claimed = calibration_curve(columns["sold"] == "no", chances[:, 1], n_bins=10)
    bins = np.array(found.calibration.bins)
    np.testing.assert_allclose(bins[:, :2].T, [claimed, happened], rtol=1e-6)
    assert found.calibration.gap == pytest.approx(abs(claimed - happened) @ bins[:, 2] / 500)


def test_importance_is_the_rise_in_loss_when_the_users_column_is_shuffled(found, held_out):
    columns, run, chances = held_out

    def rise(name, number):
        order = Stream(0).split("importance").permutation(500, step=number)
        shuffled = run.predict(columns | {name: columns[name][order]}).probabilities
        return log_loss(columns["sold"], shuffled) - log_loss(columns["sold"], chances)

    assert [*found.importance.unused] == ["code"] and len(found.importance.columns) == 5
    for column in found.importance.columns:
        rises = [rise(column.name, number) for number in range(5)]
        assert column[1:] == pytest.approx((np.mean(rises), np.std(rises)), abs=1e-5)
    assert {column.name for column in found.importance.columns[:3]} == {"<i>size", "town", "shop"}


@pytest.mark.parametrize(("work", "rows"), [(10**6, 500), (2 * 10**5, None), (10**4, 0)])
def test_importance_takes_bounded_work(tabular, monkeypatch, work, rows):
    monkeypatch.setattr(importance, "_MULTIPLY_ADDS", work)
    found = analysed(tabular).importance
    if rows == 0:
        assert "would take this model too long" in found
    else:
        assert found.shuffles == 1 and 100 <= found.rows <= (rows or 499)


def test_the_worst_mistakes_are_the_users_own_rows(found, held_out, tabular):
    columns, run, chances = held_out
    truths = np.where(columns["sold"] == "no", chances[:, 1], chances[:, 0])
    assert found.mistakes.headings[4:] == list(columns)
    for at, row in zip(truths.argsort()[:10], found.mistakes.rows, strict=True):
        assert row[0] == f"line {at % 250 + 3} of {tabular.parent / f'test-{at // 250 + 1}.csv'}"
        assert row[1] == columns["sold"][at] != row[2] and row[2] in run.classes
        assert row[3:] == [f"{truths[at]:.3g}", *(cells[at] for cells in columns.values())]


def test_a_quantity_from_arrays(regressor):
    found = analysed(regressor)
    x, y = (np.load(regressor.parent / f"test-{name}.npy") for name in "xy")
    predicted, y = singa_py.load(regressor).predict(x).values, y.ravel()
    tenths = [
        (predicted[rows].mean(), y[rows].mean(), 20) for rows in np.split(predicted.argsort(), 10)
    ]
    np.testing.assert_allclose(found.calibration.bins, tenths, atol=1e-5)
    at, (place, *figures) = abs(y - predicted).argmax(), found.mistakes.rows[0]
    assert place == f"row {at}" and "not the columns of a table" in found.importance
    expected = [y[at], predicted[at], abs(y - predicted).max()]
    assert [*map(float, figures)] == pytest.approx(expected, abs=1e-3)


def test_pictures_of_three_classes(classifier):
    found, run = analysed(classifier), singa_py.load(classifier)
    predicted = run.predict(classifier.parent / "test")
    is_right = [
        f"/{label}/" in file for label, file in zip(predicted.values, predicted.files, strict=True)
    ]
    happened, claimed = calibration_curve(is_right, predicted.probabilities.max(1), n_bins=10)
    np.testing.assert_allclose(np.array(found.calibration.bins)[:, :2].T, [claimed, happened], 1e-6)
    assert all(
        f"/{true}/" in file and true != label for file, true, label, _ in found.mistakes.rows
    )


@pytest.mark.parametrize(
    ("loss", "outputs", "words"),
    [
        ("binary_cross_entropy", 1, "probability of 1"),
        ("binary_cross_entropy", 3, "probability of a flag"),
        ("mse", 3, "mean prediction"),
        ("mse", 101, "Left out. It needs examples"),
    ],
)
def test_rows_of_weight_zero_and_other_targets(tmp_path, loss, outputs, words):
    rng = np.random.default_rng(0)
    split = {"x": rng.normal(size=(400, 2)), "y": rng.choice(2, (400, outputs))}
    split["mask"] = np.arange(400) % 2
    job = job_for(outputs, loss) | {"data": {"train": split, "test": split}}
    singa_py.train(job, tmp_path / "run", threads=1)
    write_report([tmp_path / "run"], tmp_path / "page.html")
    page, found = (tmp_path / "page.html").read_text(), analysed(tmp_path / "run")
    assert words in page and "On the test set: The model is no better than guessing" in page
    if outputs <= 100:
        assert sum(each.examples for each in found.calibration.bins) == 200 * outputs
        assert all(int(row[0].split()[1]) % 2 for row in found.mistakes.rows)


def test_the_mistakes_of_a_pretrained_model_show_their_texts(tmp_path):
    pytest.importorskip("tokenizers")
    rows = [("good film", "yes"), ("bad film", "no")]
    train = tiny_text.write_table(tmp_path / "a.csv", ("t", "y"), *rows * 2)
    test = tiny_text.write_table(tmp_path / "b.csv", ("t", "y"), *rows, ("bad film", "yes"))
    model, keys = tiny_text.save_encoder(tmp_path / "model"), {"text": "t", "target": "y"}
    job = tiny_text.job_for(model, "classify", train, test=str(test), steps=60, **keys)
    result = singa_py.train(job, tmp_path / "run", threads=1)
    assert result["baseline"]["test"]["accuracy"] == pytest.approx(2 / 3)
    ((*outcome, _, text, label),) = analysed(tmp_path / "run").mistakes.rows
    assert [*outcome, text, label] == ["line 4", "yes", "no", "bad film", "yes"]


def test_a_column_of_text_has_an_importance_and_weights_count(tmp_path):
    rng = np.random.default_rng(0)
    moods = rng.choice(["good", "bad"], 200)
    columns = {"note": [f"it was {mood}" for mood in moods], "noise": rng.normal(size=200)}
    columns |= {"w": np.where(moods == "good", 9.0, 1.0), "y": moods}
    job = job_for(2, "cross_entropy") | {"updater": {"type": "adam", "lr": 0.05}}
    job["data"] = {"train": columns, "test": columns, "target": "y", "weight": "w"}
    job["data"]["columns"] = {"note": "text"}
    result = singa_py.train(job, tmp_path / "run", threads=1)
    share = np.average(moods == "good", weights=columns["w"])
    assert result["baseline"]["test"]["accuracy"] == pytest.approx(share)
    note, noise = analysed(tmp_path / "run").importance.columns
    assert (note.name, noise.name) == ("note", "noise") and note.rise > 1 > 100 * noise.rise


def test_the_importance_for_a_quantity_is_in_weighted_absolute_errors(tmp_path):
    size, noise, weights = np.random.default_rng(0).uniform(size=(3, 100))
    columns = {"size": size, "noise": noise, "w": weights, "price": 500 + 300 * size}
    job = job_for(1, "mse")
    job["data"] = {"train": columns, "test": columns, "target": "price", "weight": "w"}
    singa_py.train(job, tmp_path / "run", threads=1)
    run, found = singa_py.load(tmp_path / "run"), analysed(tmp_path / "run").importance

    def error(sizes):
        predicted = run.predict(columns | {"size": sizes}).values
        return mean_absolute_error(columns["price"], predicted, sample_weight=weights)

    orders = [Stream(0).split("importance").permutation(100, step=n) for n in range(5)]
    rise = np.mean([error(size[order]) for order in orders]) - error(size)
    assert (found.metric, found.columns[0].name) == ("mae", "size")
    assert (found.score, found.columns[0].rise) == pytest.approx((error(size), rise), rel=1e-4)
