"""model.members, model.folds and train.average, against NumPy and against runs without them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py import JobError
from singa_py.job import prepare
from singa_py.job.building import folds
from singa_py.job.spec.load import job_from_dict
from singa_py.nn.ensemble import FOLD
from singa_py.optim.stopping import EarlyStopping, Standing

ROWS = 48
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 3)).astype(np.float32)
Y = (X[:, :1] * 2 + RANDOM.normal(size=(ROWS, 1))).astype(np.float32)
LINEAR = [{"type": "linear", "units": 1}]


@pytest.fixture
def job(tmp_path):
    table = np.column_stack([X, Y, np.arange(ROWS) // 4])
    np.savetxt(tmp_path / "t.csv", table, delimiter=",", header="a,b,c,y,g", comments="")

    def make(data=(), model=(), **train):
        keys = {"train": str(tmp_path / "t.csv"), "target": "y", "normalize": "none"}
        return {
            "data": keys | {"columns": {"g": "ignore"}} | dict(data),
            "model": {"layers": LINEAR, "loss": "mse", **dict(model)},
            "train": {"batch": ROWS, "steps": 4, **train},
            "updater": {"type": "sgd", "lr": 0.1},
        }

    return make


def trained(job, out):
    result = singa_py.train(job, out, threads=1)
    return result, load_file(out / "model.safetensors")


def prepared(job, folder):
    return prepare(job_from_dict(job, folder / "job.toml"))


def test_members_learn_from_their_own_rows_and_are_scored_on_the_others(job, tmp_path):
    ensemble = job(model={"members": 4, "folds": 2})
    training = prepared(ensemble, tmp_path)
    fold, y = (training.data["train"].columns[name].ravel() for name in (FOLD, "y"))
    result, tensors = trained(ensemble, tmp_path / "run")
    inputs, scores = np.column_stack([X, np.ones(ROWS)]), []
    for member in range(4):
        names = [f"members.{member}.0.{name}" for name in ("weight", "bias")]
        weights = np.concatenate([training.initial_value(name).ravel() for name in names])
        own = fold != 1 + member % 2
        for _ in range(4):
            errors = inputs[own] @ weights - y[own]
            weights = weights - 0.1 * 2 * errors @ inputs[own] / own.sum()
        found = np.concatenate([tensors[name].ravel() for name in names])
        np.testing.assert_allclose(found, weights, atol=1e-5)
        scores.append(inputs @ weights)
    left_out = np.where(fold == 1, scores[0] + scores[2], scores[1] + scores[3]) / 2
    assert result["validation"]["count"] == ROWS
    assert result["validation"]["loss"] == pytest.approx(np.mean((left_out - y) ** 2), rel=1e-4)
    predicted = singa_py.load(tmp_path / "run").predict(tmp_path / "t.csv").values
    np.testing.assert_allclose(predicted, np.mean(scores, 0) * Y.std() + Y.mean(), atol=1e-4)


def test_the_test_set_is_scored_by_all_members_as_eval_does(job, tmp_path):
    ensemble = job({"holdout": 0.25}, {"members": 3, "folds": 3})
    result, _ = trained(ensemble, tmp_path / "run")
    assert singa_py.load(tmp_path / "run").evaluate()["loss"] == result["test"]["loss"]


@pytest.mark.parametrize("role", ["group", "time"])
def test_folds_keep_groups_and_periods_whole(job, role, tmp_path):
    data = prepared(job({role: "g"}, {"members": 2, "folds": 4}), tmp_path).data
    by_group = data["train"].columns[FOLD].reshape(-1, 4)
    assert (by_group == by_group[:, :1]).all()
    in_order = by_group[:, 0] if role == "time" else np.sort(by_group[:, 0])[::-1]
    assert in_order.tolist() == [4, 4, 4, 3, 3, 3, 2, 2, 2, 1, 1, 1]
    assert set(data["validation"].columns[FOLD].ravel()) == {1, 2}


def test_a_large_table_is_validated_on_a_sample(job, tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "MOST_VALIDATED", 10)
    validation = prepared(job(model={"members": 2, "folds": 4}), tmp_path).data["validation"]
    assert len(np.unique(validation.columns["x"], axis=0)) == 10
    assert validation.columns[FOLD].max() <= 2


def test_a_validation_set_of_the_jobs_own_stays(job, tmp_path):
    data = prepared(job({"validation_share": 0.25}, {"members": 2, "folds": 2}), tmp_path).data
    assert len(data["validation"]) == 12 and not data["validation"].columns[FOLD].any()


def test_the_average_is_what_is_scored_and_kept_and_never_trained_on(job, tmp_path):
    snapshots = {"snapshot": str(tmp_path / "{step}.safetensors"), "snapshot_every": 1}
    trained(job({"holdout": 0.25}, steps=6, **snapshots), tmp_path / "plain")
    expected = 0.0
    for step in range(1, 7):
        weights = load_file(tmp_path / f"{step}.safetensors")["0.weight"]
        expected += (weights - expected) * min(1, 1 / (0.5 * step))
    averaged = job({"holdout": 0.25}, steps=6, average=0.5, eval_every=2, checkpoint_every=2)
    result, tensors = trained(averaged, tmp_path / "run")
    assert abs(expected - weights).max() > 1e-3
    np.testing.assert_allclose(tensors["0.weight"], expected, atol=1e-6)
    assert singa_py.load(tmp_path / "run").evaluate()["loss"] == result["test"]["loss"]


def test_an_early_stop_keeps_the_average_of_its_best_step(job, tmp_path):
    keys = {"model": {"members": 2, "folds": 2}, "average": 0.5}
    rule = {"every": 2, "patience": 2, "min_delta": 0.05}
    result, _ = trained(job(steps=100, early_stopping=rule, **keys), tmp_path / "stopped")
    assert 2 < result["best_step"] < result["steps"] < 100
    short, _ = trained(job(steps=result["best_step"], **keys), tmp_path / "short")
    assert (short["digest"], short["validation"]) == (result["digest"], result["validation"])


def test_tolerance_keeps_a_later_model_that_is_nearly_as_good():
    standing, kept = Standing(), []
    for step, score in enumerate([2.0, 1.0, 1.05, 1.09, 1.12, 1.02], 1):
        standing = EarlyStopping(tolerance=0.1).judge(standing, step, score)
        kept.append((standing.step, standing.failures))
    assert kept == [(1, 0), (2, 0), (3, 0), (4, 0), (4, 1), (6, 0)] and standing.score == 1


def test_members_of_a_sequence_model(tmp_path):
    rows = [{"x": [n % 5] * (1 + n % 3), "y": [n % 2] * (1 + n % 3)} for n in range(12)]
    (tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, rows)))
    layers = [{"type": "embedding", "units": 2}, {"type": "linear", "units": 2}]
    job = {
        "data": {"train": str(tmp_path / "s.jsonl"), "format": "sequences"},
        "model": {"layers": layers, "loss": "cross_entropy", "members": 2, "folds": 2},
        "train": {"batch": 4, "steps": 2},
        "updater": {"type": "sgd"},
    }
    result, tensors = trained(job, tmp_path / "run")
    assert result["validation"]["count"] == 12 and len(tensors) == 6


@pytest.mark.parametrize(
    ("model", "train", "message"),
    [
        ({"folds": 2}, {}, "model.folds: needs model.members"),
        ({}, {"average": 0.1, "ema": 0.9}, "train.ema: "),
        (
            {"members": 2, "layers": [LINEAR[0] | {"tensors": {"bias": {"name": "b"}}}]},
            {},
            "shared by all of model.members",
        ),
        ({"members": 2, "loss": {"type": "mse", "target": "0"}}, {}, "compare the output with a"),
    ],
)
def test_refusals(job, model, train, message, tmp_path):
    with pytest.raises(JobError, match=message):
        prepared(job(model=model, **train), tmp_path)


def weighted(job, folder, role, weights, **model):
    rows = [f"{at},{at % 5},{at // 2},{weight}" for at, weight in enumerate(weights)]
    (folder / "t.csv").write_text("\n".join(["a,y,g,w", *rows]))
    return prepared(job({role: "g", "weight": "w"}, model), folder)


def test_the_latest_period_has_rows_that_count(job, tmp_path):
    training = weighted(job, tmp_path, "time", [1] * 8 + [0] * 8, members=1, folds=4)
    assert training.data["validation"].columns["mask"].ravel().tolist() == [1, 1] + [0] * 8


def test_folds_that_weigh_nothing_are_refused(job, tmp_path):
    with pytest.raises(JobError, match="fall in one fold"):
        weighted(job, tmp_path, "group", [1, 1, 0, 0, 0, 0], members=3, folds=3)
    fold = weighted(job, tmp_path, "group", [1] * 6, members=1, folds=3).data["train"].columns[FOLD]
    with pytest.raises(JobError, match="nothing would validate"):
        weighted(job, tmp_path, "group", (fold.ravel() != 1) * 1, members=1, folds=3)


def test_one_group_makes_no_folds(job, tmp_path):
    one_group = job({"group": "g"}, {"members": 2, "folds": 2})
    (tmp_path / "t.csv").write_text("a,y,g\n1,2,k\n2,3,k\n3,5,k\n")
    with pytest.raises(JobError, match="fall in one fold"):
        prepared(one_group, tmp_path)
