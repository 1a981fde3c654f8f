"""The estimators as scikit-learn and its users drive them."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from singa_py.sklearn import Classifier, Regressor
from singa_py.sklearn.rows import TrainingRows
from tests.training.harness import CHECKOUT

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = 100 + 10 * X[:, 0]
BRIEF = {"train.steps": 5}


@pytest.mark.slow
@estimator_checks.parametrize_with_checks([Classifier(), Regressor()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_the_names_of_a_frames_columns_are_checked():
    estimator_checks.check_dataframe_column_names_consistency("", Regressor(overrides=BRIEF))


def test_a_frame_of_mixed_columns_with_gaps_and_awkward_labels():
    size, town = RNG.normal(size=400), RNG.choice(["Ayr", "Bath", None], 400)
    frame = pd.DataFrame(
        {
            "y": np.where(RNG.uniform(size=400) < 0.05, np.nan, size),
            " town ": town,
            "zip": pd.Categorical(RNG.choice([10, 20, 30], 400)),
            "visits": pd.array(RNG.choice([1, 2, None], 400), "Int64"),
            "is_new": RNG.choice([True, False], 400),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.choice(300, 400), "D"),
            'a "b".c': RNG.choice(np.array([1, "two", np.nan], object), 400),
        },
        index=RNG.permutation(400),
    )
    labels = pd.Series(np.where(town == "Ayr", "NA", np.where(size > 0, "007", " 7")), dtype="str")
    model = Classifier().fit(frame[:300], labels[:300])
    assert model.classes_.tolist() == [" 7", "007", "NA"]
    assert model.score(frame[300:], labels[300:]) > 0.8
    said = " ".join(model.remarks_)
    assert "Numbers: y, visits." in said and "zip (3)" in said and "Dates: seen." in said
    new = frame[:2].assign(**{" town ": ["Zug", None], "y": np.nan})
    assert model.predict_proba(new).sum(1) == pytest.approx(1, abs=1e-15)


@pytest.mark.slow
def test_a_pipeline_in_a_search():
    pipeline = make_pipeline(StandardScaler(), Regressor())
    grid = {"regressor__overrides": [{"train.steps": np.int64(1)}, None]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, Y)
    assert search.best_params_ == {"regressor__overrides": None} and search.best_score_ > 0.7


def test_the_seed_alone_decides_the_model_on_any_thread():
    def digest(**parameters):
        return Regressor(overrides=BRIEF, **parameters).fit(X, Y).digest_

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda jobs: digest(n_jobs=jobs), [1, 2, -1])) == {digest()}
    drawn = [digest(random_state=np.random.RandomState(1)) for _ in range(2)]
    assert drawn[0] == drawn[1] != digest() != digest(random_state=1)


def test_weights_decide_between_rows_that_disagree():
    x, y = np.tile([[0], [1]], (100, 1)), np.repeat(["a", "b", "c", "a"], 50)
    weights = np.repeat([0.1, 5, 0, 0.1], 50)
    chances = Classifier().fit(x, y, weights).predict_proba([[0]])[0]
    assert chances[1] > 0.8 and chances[2] == 0


@pytest.mark.parametrize(
    ("cells", "y", "left"),
    [
        (X[:12, 0], Y[:12], 12),
        (np.arange(12.0), Y[:12], 36),
        (X[:2, 0], Y[:2], 2),
        (X[:12, 0], Y, 36),
    ],
)
def test_only_true_copies_are_merged(cells, y, left):
    count = 3 * len(cells)
    table = pa.table({"a": np.resize(cells, count), "b": ["k", None] * (count // 2)})
    rows = TrainingRows(table, np.resize(y, count), np.ones(count), np.arange(count)).merged()
    assert (len(rows.inputs), len(rows.y), rows.weights.sum()) == (left, left, count)


def test_a_column_of_weights_does_not_silence_sample_weight():
    with pytest.raises(ValueError, match="as sample_weight instead"):
        Regressor(overrides={"data.weight": "x2"}).fit(abs(X), Y, sample_weight=Y)


def test_two_merged_rows_are_still_learned():
    x, y = np.tile([[0.5], [1.5]], (200, 1)), np.tile(["low", "high"], 200)
    assert Classifier().fit(x, y).predict_proba([[0.5], [1.5]])[[0, 1], [1, 0]].min() > 0.95


def test_it_is_silent_and_leaves_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("SINGA_PY_DATA_CACHE", str(tmp_path / "cache"))
    model = Regressor(n_jobs=1, overrides=BRIEF).fit(X, Y)
    handler, threads = signal.getsignal(signal.SIGINT), threading.active_count()
    model.fit(X, Y).predict(X)
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
    assert signal.getsignal(signal.SIGINT) is handler and threading.active_count() <= threads


@pytest.mark.slow
def test_a_pickle_serves_another_process(tmp_path):
    wide = RNG.normal(size=(20, 300))  # with these layers, a model large enough to be mapped
    layers = [{"type": "linear", "units": units} for units in (1000, 1)]
    model = Regressor(overrides=BRIEF | {"model.layers": layers}).fit(wide, Y[:20])
    expected = model.predict(wide)
    assert (model.predict(wide) == expected).all()
    assert (pickle.loads(pickle.dumps(model)).predict(wide) == expected).all()
    joblib.dump((model, wide, expected), tmp_path / "model")
    code = "import joblib; m, x, y = joblib.load('model'); assert (m.predict(x) == y).all()"
    paths = os.pathsep.join([str(CHECKOUT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("inputs", "overrides", "words"),
    [
        (pd.DataFrame({"a": [np.inf, *Y[1:]]}), {}, "^X: row 1, column 'a': 'inf'"),
        (X, {"train.epoch": 3}, "train.epoch.*epochs"),
        (X, {"data.columns.x9": "category"}, "^X: the job names the column 'x9'.*add the column.$"),
    ],
)
def test_bad_input_is_a_value_error_and_leaves_no_stale_model(inputs, overrides, words):
    model = Regressor(overrides=BRIEF).fit(X, Y).set_params(overrides=overrides)
    with pytest.raises(ValueError, match=words) as raised:
        model.fit(inputs, Y)
    assert tempfile.gettempdir() not in str(raised.value)
    with pytest.raises(NotFittedError):
        model.predict(X)
