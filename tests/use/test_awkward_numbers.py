"""Numbers that float32 cannot hold, outliers, codes for gaps and rare classes, in each format."""

import numpy as np
import pytest

import singa_py
from singa_py.random import Stream
from tests.use.runs import command, linear, saved, train

FORMATS = ["csv", "libsvm", "npy", "npz", "python"]
STEPS = Stream(0).integers(200, 0, 20).astype(np.float64)
NOISE = Stream(1).normal(200).astype(np.float64).round(3)
REGRESSION = {"layers": [linear(1)], "loss": "mse"}


def stored(folder, kind, x, y, name="train"):
    """The [data] keys for these examples, and what gives them to a trained run."""
    path, rows = folder / f"{name}.{kind}", list(zip(x.tolist(), y.tolist(), strict=True))
    if kind == "csv":
        path.write_text("a,b,y\n" + "".join(f"{a},{b},{t}\n" for (a, b), t in rows))
    elif kind == "libsvm":
        path.write_text("".join(f"{t} 1:{a} 2:{b}\n" for (a, b), t in rows))
    elif kind == "npz":
        np.savez(path, x=np.asfortranarray(x), y=y)
    elif kind == "npy":
        x_file, y_file = saved(folder, **{f"{name}_x": x, f"{name}_y": y}).values()
        return {"train": {"x": x_file, "y": y_file}}, [x_file, y_file]
    else:
        columns = f"{{'x': np.array({x.tolist()}), 'y': np.array({y.tolist()})}}"
        path = path.with_suffix(".py")
        path.write_text(f"import numpy as np\ndef make(root): return {{'train': {columns}}}\n")
        return {"python": f"{path}:make"}, {"x": x, "y": y}
    return {"train": str(path)}, path


def exported(capfd, folder, x):
    runtime = pytest.importorskip("onnxruntime")
    assert not command(capfd, "export", folder / "run", folder / "model.onnx")[0]
    return runtime.InferenceSession(folder / "model.onnx").run(["values"], {"x": x})[0]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("start", "unit"), [(4 * 10**12, 1), (0, 1e-200), (-1e200, 1e199)])
def test_any_float64_keeps_its_differences(tmp_path, capfd, kind, start, unit):
    x, y = np.column_stack([start + unit * (STEPS + 1), NOISE]), start + 3 * unit * STEPS
    if unit == 1:
        x, y = x.astype(np.int64), y.astype(np.int64)
    data, given = stored(tmp_path, kind, x, y)
    result = train(tmp_path / "run", data | {"holdout": 0.2}, REGRESSION, steps=150)
    assert 0 < result["test"]["rmse"] < unit / 2
    run = singa_py.load(tmp_path / "run")
    predicted = run.predict(given).values
    assert run.evaluate(given)["mae"] / unit == pytest.approx(
        abs(predicted - y).mean() / unit, abs=1e-3
    )
    assert abs(predicted - y).max() < unit
    assert run.predict(x[:1]).values == predicted[0]
    assert abs(exported(capfd, tmp_path, x.astype(np.float64)) - predicted).max() < unit / 100


@pytest.mark.parametrize("kind", FORMATS)
def test_columns_that_float32_serves_keep_their_bits(tmp_path, kind):
    # Unix times over some weeks, and latitudes within a city, are rounded but still told apart.
    x = np.column_stack([1.7e9 + 100_001 * STEPS, 37.77 + NOISE / 50])
    digests = set()
    for name, values in {"wide": x, "narrow": x.astype(np.float32)}.items():
        data, _ = stored(tmp_path, kind, values, STEPS, name)
        digests.add(train(tmp_path / name, data, REGRESSION)["digest"])
    assert len(digests) == 1


def test_float64_with_gaps_a_zero_and_stated_scalings(tmp_path, capfd):
    x = np.column_stack([5e11 + STEPS, NOISE])
    x[:3, 0] = 0, np.nan, np.nan
    data, _ = stored(tmp_path, "csv", x, STEPS)
    robust = {"normalize": "robust", "soft_clip": 3}
    fixed = {"normalize": "fixed", "mean": 5e11 + 10, "std": 10, "soft_clip": 3}
    for name, keys in {"robust": robust, "fixed": fixed}.items():
        train(tmp_path / name, data | keys, REGRESSION, steps=300)
        assert abs(singa_py.load(tmp_path / name).predict(x[3:]).values - STEPS[3:]).mean() < 1.5
    train(tmp_path / "none", data | {"normalize": "none", "soft_clip": 3}, REGRESSION)
    assert "the model gets x as float32, which loses" in capfd.readouterr().out


@pytest.mark.parametrize("kind", FORMATS)
def test_an_outlier_is_named_and_robust_scaling_limits_it(tmp_path, capfd, kind):
    x = np.column_stack([STEPS + 1, NOISE])
    x[6, 0] = 3.5e30
    data, given = stored(tmp_path, kind, x, STEPS)
    train(tmp_path / "run", data | {"normalize": "robust", "soft_clip": 3}, REGRESSION, steps=300)
    place = {"csv": "line 8, column 'a'", "libsvm": "line 7, index 1"}.get(kind, "row 6, x[0]")
    assert f"{place} is 3.5e+30 (most are 2 to 20)" in capfd.readouterr().out
    predicted = singa_py.load(tmp_path / "run").predict(given).values
    assert np.median(abs(predicted - STEPS)) < 1
    assert exported(capfd, tmp_path, x.astype(np.float32)) == pytest.approx(predicted, abs=1e-3)


@pytest.mark.parametrize("kind", ["csv", "libsvm", "npz"])
def test_init_scales_robustly_for_tables_and_where_it_finds_an_outlier(tmp_path, capfd, kind):
    for name, cell in {"clean": 25, "outlier": 1e7}.items():
        x = np.column_stack([STEPS + 1, NOISE])
        x[0, 0] = cell
        _, path = stored(tmp_path, kind, x, STEPS + NOISE, name)
        job, target = tmp_path / f"{name}.toml", ["--target", "y"] * (kind == "csv")
        status, out, _ = command(capfd, "init", path, *target, "--task", "regression", "-o", job)
        assert not status and "stratify" not in job.read_text()
        assert ("far" in out) == (name == "outlier")
        for key in '"robust"', "soft_clip":
            assert (key in job.read_text()) == (name == "outlier" or kind == "csv")


@pytest.mark.parametrize("kind", FORMATS)
def test_codes_for_gaps_and_cells_outside_training_are_named(tmp_path, capfd, kind):
    x, y = np.column_stack([STEPS + 1, NOISE]), 50 + NOISE
    x[::10, 0], y[::20] = -1, 999
    train(tmp_path / "run", stored(tmp_path, kind, x, y)[0], REGRESSION)
    out = capfd.readouterr().out
    assert " is -1 in 10.0% of" in out and " is 999 in 5.0% of" in out and "lie far" not in out
    assert ("data.missing" in out) == (kind == "csv")

    run, new = singa_py.load(tmp_path / "run"), np.array([[30, 0.5], [5, -4000.25]])
    assert run.predict(new[:1]).notes == []
    given = stored(tmp_path, kind, new, y[:2], "new")[1]
    (note,) = run.predict(given).notes
    assert note.startswith("1 cell(s) lie far outside") and "is -4000.25 (training had" in note
    assert run.evaluate(given)["notes"] == [note]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_stratified_holdout_leaves_every_class_in_training(tmp_path, capfd, kind):
    y = np.array([0] * 160 + [1] * 30 + [*range(2, 12)])
    data, _ = stored(tmp_path, kind, np.column_stack([NOISE, NOISE]), y)
    model = {"layers": [linear(12)], "loss": "cross_entropy"}
    train(tmp_path / "run", data | {"holdout": 0.5, "stratify": True}, model, steps=60)
    found = singa_py.load(tmp_path / "run").evaluate()
    assert [each["support"] for each in found["by_class"]] == [81, 16] + [0] * 10
    assert found["baseline_accuracy"] == 81 / 97
    assert "accuracy 0.8351\ntest: The model is no better" in capfd.readouterr().out
