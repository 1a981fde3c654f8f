"""What guessing scores is checked against scikit-learn, and against models that can only guess."""

import numpy as np
import pytest
from sklearn import dummy, metrics

import singa_py
from singa_py.job.building.baselines import verdict
from tests.use.runs import command, linear, train

RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, 64, p=[0.6, 0.3, 0.1])
VALUES = RNG.lognormal(size=(64, 2)) * [1, 2]
WEIGHTS = RNG.integers(0, 4, 64).astype(float)


@pytest.mark.parametrize(
    ("loss", "units", "y"),
    [
        ({"class_weights": [3, 2, 5], "label_smoothing": 0.2, "scale": 3}, 3, LABELS),
        ({"ignore_index": 3, "top_k": 2}, 3, np.where(VALUES[:, 0] > 2, 3, LABELS)),
        ({"soft_labels": True, "class_weights": [3, 2, 4]}, 3, np.eye(3)[LABELS] * 0.7 + 0.1),
        ({"type": "binary_cross_entropy", "pos_weight": 1.2}, 2, (VALUES > 3) * 1.0),
        ({"type": "mse", "reduction": "sum"}, 2, VALUES),
        ({"type": "l1"}, 2, VALUES),
        ({"type": "huber", "delta": 0.1}, 2, VALUES),
    ],
)
def test_a_model_with_no_inputs_learns_to_score_the_baseline(tmp_path, loss, units, y):
    split = {"x": np.zeros((64, 1)), "y": y, "mask": WEIGHTS}
    job = {
        "data": {"train": split, "test": split},
        "model": {"layers": [linear(units)], "loss": {"type": "cross_entropy"} | loss},
        "train": {"batch": 64, "steps": 400},
        "updater": {"type": "adam", "lr": 0.1, "schedule": {"type": "cosine"}},
    }
    result = singa_py.train(job, tmp_path / "run", threads=1)
    baseline = result["baseline"]["test"]
    assert baseline.keys() == result["test"].keys() - {"count"}
    if loss.get("type") in ("l1", "huber"):  # these learn the median, and rmse wants the mean
        assert baseline.pop("rmse") < result["test"]["rmse"]
    assert baseline == pytest.approx({key: result["test"][key] for key in baseline}, rel=2e-3)


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_every_score_of_a_table_of_noise_has_guessing_beside_it(tmp_path, capfd, loss):
    rng, has_classes = np.random.default_rng(1), loss == "cross_entropy"
    y = rng.choice(3, 300, p=[0.6, 0.3, 0.1]) if has_classes else 50 * rng.lognormal(size=300)
    for name, rows in ("train", slice(200)), ("test", slice(200, 299)):
        cells = np.column_stack([rng.normal(size=300), y])[rows]
        np.savetxt(tmp_path / f"{name}.csv", cells, "%.9g", ",", header="a,t", comments="")
    data = {name: str(tmp_path / f"{name}.csv") for name in ("train", "test")} | {"target": "t"}
    model = {"layers": [linear(3 if has_classes else 1)], "loss": loss}
    result = train(tmp_path / "run", data, model, steps=40, eval_every=20)
    said, y, x = capfd.readouterr().out, y[200:299], np.zeros((99, 1))
    if has_classes:
        chances = dummy.DummyClassifier().fit(x, y).predict_proba(x)
        expected = {
            "loss": metrics.log_loss(y, chances),
            "accuracy": metrics.accuracy_score(y, chances.argmax(1)),
            "top_2_accuracy": metrics.top_k_accuracy_score(y, chances, k=2),
            "auc": metrics.roc_auc_score(y, chances, multi_class="ovr"),
        }
    else:
        mean, median = (dummy.DummyRegressor(strategy=s).fit(x, y) for s in ("mean", "median"))
        expected = {
            "rmse": metrics.root_mean_squared_error(y, mean.predict(x)),
            "mae": metrics.mean_absolute_error(y, median.predict(x)),
        }
    found = singa_py.load(tmp_path / "run").evaluate(top_k=2)
    assert {name: found[f"baseline_{name}"] for name in expected} == pytest.approx(expected, 1e-5)
    baseline = result["baseline"]["test"]
    assert baseline == {name: found[f"baseline_{name}"] for name in baseline}
    figures = ", ".join(f"{name} {score:.4f}" for name, score in baseline.items())
    assert f"examples (guessing scores {figures})\n" in said
    assert f"test: guessing scores {figures}\ntest: The model is no better than guessing.\n" in said
    printed = command(capfd, "eval", tmp_path / "run")[1]
    assert "no better than guessing." in printed and printed.count("  guessing ") == 3


@pytest.mark.parametrize(
    ("scores", "baseline", "words"),
    [
        ({"loss": 0.4, "accuracy": 0.857}, {"loss": 0.55, "accuracy": 0.764}, ""),
        ({"accuracy": 0.65}, {"accuracy": 0.62}, "little better than guessing."),
        ({"loss": 0.691, "rmse": 1}, {"loss": 0.693}, "no better than guessing."),
        ({"loss": float("nan")}, {"loss": 0.693}, "no better than guessing."),
        (
            {"loss": 0.02, "accuracy": 0.985},
            {"loss": 0.05, "accuracy": 0.99},
            "no better than guessing in accuracy, though better in loss.",
        ),
        (
            {"loss": 1.3, "accuracy": 0.55},
            {"loss": 0.69, "accuracy": 0.5},
            "no better than guessing in loss, and little better in accuracy.",
        ),
        ({"loss": 0.96, "rmse": 98}, {"loss": 1, "rmse": 100}, "little better than guessing."),
        ({"loss": 0.1, "accuracy": 1}, {"loss": 0, "accuracy": 1}, ""),
        ({"rmse": 3, "count": 2}, {"rmse": 1}, ""),
    ],
)
def test_only_a_model_near_guessing_gets_a_verdict(scores, baseline, words):
    assert verdict({"count": 100} | scores, baseline).removeprefix("The model is ") == words
