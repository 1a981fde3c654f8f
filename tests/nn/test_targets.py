"""Soft labels and quantities, from the data to the metrics."""

import json

import numpy as np
import pytest

import singa_py
from singa_py.errors import JobError
from tests.nn.small_jobs import assert_plan_equals_eager, layer, prepared, write_job
from tests.reference import normal

SOFT = {"type": "cross_entropy", "soft_labels": True}
X = normal(0, 24, 5)
LAYERS = [layer("linear", units=4)]


def softmax(scores):
    powers = np.exp(np.float64(scores))
    return powers / powers.sum(-1, keepdims=True)


def train(folder, y, test_y, loss, **more):
    job = {
        "data": {"train": {"x": X, "y": y, **more}, "test": {"x": X, "y": test_y, **more}},
        "model": {"layers": LAYERS, "loss": loss},
        "train": {"batch": 8, "grain": 3, "steps": 9},
        "updater": {"type": "sgd", "lr": 0.3},
    }
    return singa_py.train(job, folder)


def test_the_metrics_of_soft_labels_are_those_of_the_likeliest_classes(tmp_path):
    y = softmax(X[:, :4] + normal(1, 24, 4))
    y[0], y[1] = [0, 0.5, 0.5, 0], 0.25  # the first of equals is the label
    result = train(tmp_path, y, y, SOFT)
    run, labels = singa_py.load(tmp_path), y.argmax(1)
    chances = run.predict(X).probabilities
    assert 0.3 < result["test"]["accuracy"] == np.mean(chances.argmax(1) == labels) < 1
    assert result["test"]["loss"] == pytest.approx(-(y * np.log(chances)).sum(1).mean(), rel=1e-5)
    soft, hard = (run.evaluate({"x": X, "y": own}, top_k=2) for own in (y, labels))
    assert hard.pop("loss") == pytest.approx(-np.log(chances[range(24), labels]).mean(), rel=1e-5)
    assert soft.pop("loss") == result["test"]["loss"]
    assert soft.pop("baseline_loss") != hard.pop("baseline_loss")
    assert soft == hard and "confusion" in soft


def test_one_hot_rows_train_as_class_numbers_do_and_are_tested_on_those(tmp_path):
    labels, mask = X[:, :4].argmax(1), X[:, 4] < 1
    rows = np.eye(4, dtype=np.uint8)[labels] * mask[:, None]
    soft = train(tmp_path / "soft", rows, labels, SOFT | {"top_k": 2}, mask=mask)
    loss = {"type": "cross_entropy", "top_k": 2}
    hard = train(tmp_path / "hard", labels, labels, loss, mask=mask)
    assert soft["test"] == pytest.approx(hard["test"], rel=1e-5)


@pytest.mark.parametrize("loss", [SOFT, "l1", "huber"], ids=str)
def test_a_plan_gives_the_bits_of_eager_evaluation(tmp_path, loss):
    assert_plan_equals_eager(write_job(tmp_path, X, softmax(X[:, :4]), LAYERS, loss))


@pytest.mark.parametrize("loss", [SOFT, "huber"], ids=str)
def test_each_token_of_a_sequence_has_its_own(tmp_path, loss):
    y, edges = softmax(X[:, :4]), [1, 4, 11, 13, 19]
    pairs = zip(np.split(X, edges), np.split(y, edges), strict=True)
    file = tmp_path / "tokens.jsonl"
    file.write_text(
        "".join(json.dumps({"x": a.tolist(), "y": b.tolist()}) + "\n" for a, b in pairs)
    )
    job = {
        "data": {"train": file, "test": file, "format": "sequences"},
        "model": {"layers": [layer("gaussian_noise", std=0.1), *LAYERS], "loss": loss},
        "train": {"batch": 4, "grain": 2, "steps": 3},
        "updater": {"type": "sgd", "lr": 0.3},
    }
    result, run = singa_py.train(job, tmp_path / "run"), singa_py.load(tmp_path / "run")
    if loss == "huber":
        errors = abs(np.concatenate(run.predict(file).values) - y) / y.std()  # as standardised
        expected = np.where(errors < 1, errors**2 / 2, errors - 0.5).mean()
    else:
        chances = np.concatenate(run.predict(file).probabilities)
        expected = -(y * np.log(chances)).sum(1).mean()
        assert np.trace(run.evaluate()["confusion"]) == (chances.argmax(1) == y.argmax(1)).sum()
    assert result["test"]["loss"] == pytest.approx(expected, rel=1e-5)


def changed(row):
    y = np.full((24, 4), 0.25)
    y[7] = row
    return y


@pytest.mark.parametrize(
    ("y", "loss", "message"),
    [
        (changed([1.5, -0.5, 0, 0]), SOFT, "row 7: 1.5 is no probability"),
        (changed([1, 1, 0, 0]), SOFT, "row 7: the probabilities add up to 2, not 1"),
        (changed(0), SOFT, "row 7: the probabilities add up to 0, not 1"),
        (np.full((24, 2), 0.5), SOFT, r"targets of shape \(2,\), but the model's output has"),
        (np.full(24, 0.5), SOFT, "the label 0.5 is not a whole number"),
        (changed(0.25), "cross_entropy", "soft_labels = true"),
        (changed(0.25), SOFT | {"ignore_index": 0}, "ignore_index: is for class numbers"),
    ],
)
def test_wrong_soft_labels_are_refused(tmp_path, y, loss, message):
    with pytest.raises(JobError, match=message):
        prepared(write_job(tmp_path, X, y, LAYERS, loss))


def table_job(folder, targets, loss):
    rows = [f"{x:.4f},{y}" for x, y in zip(X[:, 0], targets, strict=True)]
    (folder / "rows.csv").write_text("\n".join(["size,price", *rows]) + "\n")
    return {
        "data": {"train": folder / "rows.csv", "test": folder / "rows.csv"},
        "model": {"layers": [layer("linear", units=1)], "loss": loss},
        "train": {"batch": 24, "steps": 150},
        "updater": {"type": "adam", "lr": 0.05, "schedule": {"type": "cosine"}},
    }


def test_a_table_has_no_soft_labels(tmp_path):
    with pytest.raises(JobError, match="soft_labels: this data has one class for each target"):
        singa_py.train(table_job(tmp_path, ["a", "b"] * 12, SOFT), tmp_path / "run")


@pytest.mark.parametrize("loss", ["l1", {"type": "huber", "delta": 0.01}], ids=str)
def test_a_robust_loss_fits_a_tables_target_past_an_outlier(tmp_path, loss):
    exact = np.round(5000 + 1000 * np.float64(X[:, 0]), 1)
    prices = np.append(exact[:-1], exact[-1] + 12000)
    result = singa_py.train(table_job(tmp_path, prices, loss), tmp_path / "run")
    run = singa_py.load(tmp_path / "run")
    np.testing.assert_allclose(run.predict(tmp_path / "rows.csv").values, exact, atol=20)
    assert result["test"]["rmse"] == pytest.approx(12000 / 24**0.5, rel=0.01)
    assert run.evaluate()["mae"] == pytest.approx(12000 / 24, rel=0.02)
