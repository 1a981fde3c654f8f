"""Weights and several targets, from init to ONNX, against scikit-learn."""

import csv
import shutil
import tomllib

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression

import singa_py
from singa_py.errors import JobError
from singa_py.export.model import onnx_model
from singa_py.job import prepare
from singa_py.job.spec.load import job_from_dict
from singa_py.job.tools.starter import write_job
from singa_py.use.output import format_metrics, write_predictions
from tests.data.formats.tables.tables import job_for, read

TARGETS = ["price", "grade", "sold", "a/b"]
LOSSES = ["mse", "cross_entropy", "binary_cross_entropy", {"type": "huber", "delta": 0.5}]


def frame(rows, seed):
    rng = np.random.default_rng(seed)
    a, b, noise = rng.normal(size=(3, rows)).round(4)
    return pd.DataFrame(
        {
            "a": a,
            "price": (5e5 + 1e5 * (a + noise / 3)).round(),
            "b": b,
            "grade": np.array(["low", "mid", "top"])[np.digitize(b + noise / 3, [-0.5, 0.5])],
            "sold": np.where(a - b + noise > 0, "yes", "no"),
            "a/b": (noise * 1e-4).round(8),
            "w": rng.integers(0, 5, rows) / 2,
        }
    )


def job_of(folder, loss, units, **data):
    return {
        "data": {"root": str(folder), "train": "train.csv", "test": "test.csv", **data},
        "model": {"layers": [{"type": "linear", "units": units}], "loss": loss},
        "train": {"batch": 200, "steps": 150},
        "updater": {"type": "sgd", "lr": 0.3},
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    frame(200, 0).to_csv(folder / "train.csv", index=False)
    frame(120, 1).to_csv(folder / "test.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    job = job_of(folder, {"type": "per_target", "losses": LOSSES}, 6, target=TARGETS, weight="w")
    result = singa_py.train(job, folder / "run", threads=1)
    return result, singa_py.load(folder / "run")


def test_each_target_has_the_weighted_scores_of_scikit_learn(trained):
    (result, run), test = trained, frame(120, 1)
    values, chances, *_ = run.predict(test[["b", "a"]])
    price, grade, sold, ratio = values.T
    assert run.targets == TARGETS and run.classes[2:4] == [("grade", "top"), ("sold", "no")]
    w = {"sample_weight": test["w"]}
    mean = np.full(120, np.average(test["price"], weights=test["w"]))
    expected = {
        "rmse/price": metrics.root_mean_squared_error(test["price"], price, **w),
        "mae/price": metrics.mean_absolute_error(test["price"], price, **w),
        "baseline_rmse/price": metrics.root_mean_squared_error(test["price"], mean, **w),
        "rmse/a/b": metrics.root_mean_squared_error(test["a/b"], ratio, **w),
        "accuracy/grade": metrics.accuracy_score(test["grade"], grade, **w),
        "loss/grade": metrics.log_loss(test["grade"], chances[:, :3], **w),
        "auc/grade": metrics.roc_auc_score(test["grade"], chances[:, :3], multi_class="ovr", **w),
        "accuracy/sold": metrics.accuracy_score(test["sold"], sold, **w),
        "loss/sold": metrics.log_loss(test["sold"], chances[:, 3:], **w),
        "auc/sold": metrics.roc_auc_score(test["sold"], chances[:, 4], **w),
    }
    found = run.evaluate()
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert result["test"].items() <= found.items() and found == run.evaluate(test)
    assert found["loss"] == pytest.approx(np.mean([found[f"loss/{x}"] for x in TARGETS]), rel=1e-6)
    assert result["baseline"]["test"]["rmse/price"] == found["baseline_rmse/price"]
    assert found["accuracy/grade"] > 0.7 and found["auc/sold"] > 0.8
    printed = format_metrics(found, as_json=False)
    assert "For 'a/b', the model is no better" in printed and "For 'price'" not in printed


def test_without_its_column_of_weights_a_file_is_scored_unweighted(trained):
    run, test = trained[1], frame(120, 1)
    found = run.evaluate(test.drop(columns="w"))
    assert found["notes"] == ["there is no column 'w', so all rows weigh the same."]
    grades = run.predict(test).values[:, 1]
    assert found["accuracy/grade"] == pytest.approx(metrics.accuracy_score(test["grade"], grades))


def test_weighted_quantities_reach_weighted_least_squares(folder):
    ignored = {"grade": "ignore", "sold": "ignore"}
    job = job_of(folder, "mse", 2, target=["price", "a/b"], weight="w", columns=ignored)
    singa_py.train(job, folder / "squares", threads=1)
    train = frame(200, 0)
    x, y = train[["a", "b"]], train[["price", "a/b"]]
    found = singa_py.load(folder / "squares").predict(x).values

    def error(weights):
        expected = LinearRegression().fit(x, y, weights).predict(x)
        return (abs(found - expected) / y.std().to_numpy()).max()

    assert found.dtype == np.float64 and error(train["w"]) < 1e-5 and error(None) > 1e-2


def test_the_file_of_predictions_has_columns_for_each_target(trained, folder):
    run, out = trained[1], folder / "out.csv"
    write_predictions(run, [str(folder / "test.csv")], out, keep=["w"])
    header, *rows = csv.reader(out.read_text().splitlines())
    labels = ["grade_low", "grade_mid", "grade_top", "sold_no", "sold_yes"]
    assert header == [
        "w", *(f"prediction_{x}" for x in TARGETS), *(f"probability_{x}" for x in labels),
    ]  # fmt: skip
    values = run.predict(folder / "test.csv").values
    assert [(float(row[1]), row[2]) for row in rows] == [*map(tuple, values[:, :2])]


def test_onnx_gives_the_same_predictions(trained):
    run, x = trained[1], frame(9, 2)[["a", "b"]]
    session = onnxruntime.InferenceSession(onnx_model(run).SerializeToString())
    assert [each.name for each in session.get_inputs()] == ["x"]
    values, chances = session.run(["values", "probabilities"], {"x": x.to_numpy(np.float32)})
    expected = run.predict(x)
    np.testing.assert_allclose(values, expected.values[:, [0, 3]].astype(float), 1e-5, 1e-10)
    np.testing.assert_allclose(chances, expected.probabilities, atol=1e-6)


def test_the_report_has_a_part_for_each_target(trained, folder):
    from singa_py.report.analysis import analyse
    from singa_py.report.runs import read_runs

    analysis = analyse(*read_runs([folder / "run"]), 0)
    assert list(analysis.targets) == TARGETS
    assert [row.label for row in analysis.targets["sold"].evaluation.matrix.rows] == ["no", "yes"]
    assert analysis.targets["price"].mistakes.caption == "The 10 largest errors."


def test_a_later_run_matches_the_targets_by_name(trained, folder):
    ignored = {"price": "ignore", "a/b": "ignore", "w": "ignore"}
    loss = {"type": "per_target", "losses": ["binary_cross_entropy", "cross_entropy"]}
    job = job_of(folder, loss, 4, target=["sold", "grade"], columns=ignored)
    job["model"]["init_from"] = str(folder / "run")
    weights = prepare(job_from_dict(job, folder / "job.toml")).initial["0.weight"]
    assert weights.tolist() == trained[1]._trained.tensors["0.weight"][[4, 1, 2, 3]].tolist()


@pytest.mark.parametrize("targets", [TARGETS[:3], ["price, grade,sold"]])
def test_init_gives_each_target_its_loss(folder, tmp_path, targets):
    out, keys = tmp_path / "job.toml", ["data.weight=w", "data.validation_share=0.1"]
    said = write_job(shutil.copy(folder / "train.csv", tmp_path), targets, None, out, keys)
    job = tomllib.loads(out.read_text())
    assert job["data"]["target"] == TARGETS[:3] and "Weights: w." in said
    training = prepare(job_from_dict(job, out))
    assert training.model.output_shape == (1 + 3 + 2,)
    assert {"rmse/price", "accuracy/grade", "accuracy/sold"} < {*training.metric_layout.names}


def test_a_row_that_lacks_one_target_is_left_out(tmp_path):
    train = read(tmp_path, "a,p,q\n1,u,0\n2,,1\n3,v,1\n4,v,\n", target=["p", "q"]).splits["train"]
    assert train.y.tolist() == [[0, 0], [1, 1]]
    assert train.notes[0].startswith(
        "2 row(s) with no 'p' or 'q' are left out, the first on line 3"
    )


TABLE = "a,w,p,q\n1,1,u,0\n2,{},v,1\n3,2,x,1\n"
PER_TARGET = {"type": "per_target", "losses": ["cross_entropy", "mse"]}
BOTH = {"target": ["p", "q"]}
REFUSED = {
    "negative": (-1, {"weight": "w"}, "line 3, column 'w': the weight is negative"),
    "missing": ("NA", {"weight": "w"}, "line 3, column 'w': the weight is missing"),
    "text": ("heavy", {"weight": "w"}, "line 3, column 'w': 'heavy' is not a number"),
    "infinite": ("inf", {"weight": "w"}, "line 3, column 'w': 'inf' is not a finite"),
    "huge": ("1e30", {"weight": "w"}, "above the limit of 1e\\+18"),
    "all zero": (1, {"weight": "w", "test": "a,w,p,q\n1,0,u,0"}, "every row has a weight of 0"),
    "twice": (1, {"target": ["p", 2]}, "both name the column 'p'"),
    "too few units": (1, BOTH, "need 5 outputs: 3 for 'p', 2 for 'q'"),
    "not two classes": (1, BOTH | {"loss": "binary_cross_entropy"}, "'p' has 3 classes, not two"),
    "one target": (1, {"loss": PER_TARGET}, "a loss for each target, and data.target names 1"),
    "ignored": (
        1,
        BOTH | {"loss": {"type": "cross_entropy", "ignore_index": 0}},
        "not for several",
    ),
    "two sets": (1, {"validation": "v.csv", "validation_share": 0.3}, "so does data.validation"),
    "group and time": (1, {"group": "w", "time": "a"}, "data.group: does not go with data.time"),
}


@pytest.mark.parametrize(("cell", "keys", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(tmp_path, cell, keys, message):
    with pytest.raises(JobError, match=message):
        prepare(job_for(tmp_path, TABLE.format(cell), **keys))
