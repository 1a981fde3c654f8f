import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import singa_py
from singa_py import JobError
from singa_py.random import Stream
from singa_py.run import plain
from tests.use.runs import command, linear, saved, train

X = Stream(0).normal((601, 3), 5, 2)  # more than two passes, and a short grain
Y = (X[:, 0] > 5).astype(int) + (X[:, 1] > 6)
MLP = {"layers": [linear(8), {"type": "relu"}, linear(3)], "loss": "cross_entropy"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has moved, and whose data is gone."""
    folder = tmp_path_factory.mktemp("mlp")
    train(folder / "first", {"train": {"x": X, "y": Y}, "test": {"x": X, "y": Y}}, MLP)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_predictions_follow_the_stored_tensors(trained):
    w = load_file(trained / "model.safetensors")
    x = (X - X.mean(0, np.float64)) / X.std(0, np.float64)
    scores = np.maximum(x @ w["0.weight"].T + w["0.bias"], 0) @ w["2.weight"].T + w["2.bias"]
    found = singa_py.load(trained).predict(X.tolist())
    assert found.values.tolist() == scores.argmax(1).tolist()
    expected = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-5)


def test_a_row_has_the_same_bits_in_any_company(trained):
    run = singa_py.load(trained)
    assert (run.predict(X[300:301]).probabilities == run.predict(X).probabilities[300]).all()


def test_metrics_match_training_and_scikit_learn(trained):
    metrics = pytest.importorskip("sklearn.metrics", reason="scikit-learn is the reference")
    run = singa_py.load(trained)
    found, predicted = run.evaluate({"x": X, "y": Y}, top_k=2), run.predict(X)
    assert found.items() >= json.loads((trained / "result.json").read_text())["test"].items()
    chances = predicted.probabilities
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(Y, chances, multi_class="ovr"))
    assert found["top_2_accuracy"] == metrics.top_k_accuracy_score(Y, chances, k=2)
    assert found["confusion"] == metrics.confusion_matrix(Y, predicted.values).tolist()


IDS = Stream(1).integers((50, 4), 0, 7)
EMBEDDED = [{"type": "embedding", "units": 4}, linear(7)]
CASES = {
    "batch norm on images": (
        {"x": Stream(2).integers((50, 2, 2), 0, 256).astype(np.uint8), "y": Y[:50]},
        [{"type": "batch_norm"}, {"type": "dropout"}, {"type": "flatten"}, linear(3)],
        "cross_entropy",
    ),
    "masked sequences": (
        {"x": IDS, "y": IDS[::-1], "mask": (IDS > 2) * 0.5},
        EMBEDDED,
        {"type": "cross_entropy", "ignore_index": 3},
    ),
    "one score": ({"x": X[:50], "y": Y[:50] > 0}, [linear(1)], "binary_cross_entropy"),
    "flags": ({"x": X[:50], "y": X[:50] > 5}, [linear(3)], "binary_cross_entropy"),
    "quantities": ({"x": X[:50], "y": X[:50, :2] * 2}, [linear(2)], "mse"),
}


@pytest.mark.parametrize("case", CASES)
def test_evaluation_has_the_bits_of_training(tmp_path, case):
    metrics = pytest.importorskip("sklearn.metrics", reason="scikit-learn is the reference")
    arrays, layers, loss = CASES[case]
    files = saved(tmp_path, **arrays)
    result = train(
        tmp_path / "run", {"train": files, "test": files}, {"layers": layers, "loss": loss}
    )
    run, y = singa_py.load(tmp_path / "run"), arrays["y"]
    found, predicted = run.evaluate(), run.predict(files["x"])
    assert found.items() >= result["test"].items()
    assert found == run.evaluate(list(files.values())) == run.evaluate(arrays)
    counted = (IDS > 2) & (y != 3) if "mask" in arrays else slice(None)
    if loss == "mse":
        assert found["mae"] == pytest.approx(metrics.mean_absolute_error(y, predicted.values))
        assert found["pairs"][1] == [y[0, 1], predicted.values[0, 1]]
    else:
        assert found["accuracy"] == pytest.approx((predicted.values == y)[counted].mean())
    if loss == "binary_cross_entropy":
        chances = predicted.probabilities if y.ndim == 2 else predicted.probabilities[:, 1]
        assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, chances))
    if "mask" in arrays:
        assert np.sum(found["confusion"]) == counted.sum()
        with pytest.raises(JobError, match=r"row 1: .* ids 0 to 6 in x, and not 7"):
            run.predict([[0, 1, 2, 3], [0, 7, 0, 0]])
        with pytest.raises(JobError, match=r"row 0: .* and not 0\.5"):
            run.predict([[0, 0.5, 2, 3]])


def test_the_default_set_must_be_the_one_of_training(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "bare", ignore=shutil.ignore_patterns("inputs"))
    with pytest.raises(JobError, match="test set cannot be made again"):
        singa_py.load(tmp_path / "bare").evaluate()
    files = saved(tmp_path, x=X, y=Y)
    result = train(tmp_path / "run", {"train": files, "holdout": 0.2}, MLP)
    run = singa_py.load(tmp_path / "run")
    assert run.evaluate().items() >= result["test"].items()
    saved(tmp_path, y=Y[::-1])
    with pytest.raises(JobError, match="test set has changed"):
        run.evaluate()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": X[:, :2], "y": Y}, r"shape \(2,\), but the model was trained on \(3,\)"),
        ({"x": X}, "needs the column 'y'"),
        ({"x": X[:2], "y": [0, 3]}, "row 1: the label 3 is out of range"),
        ({"x": [[1, 2, 3], [1]], "y": [0, 0]}, "not an array of numbers"),
        ({"x": [[1, 2, np.nan]], "y": [0]}, "row 0 .* not finite"),
        ({"x": X, "y": Y, "mask": Y}, "trained with no mask"),
        ({}, "dict of named columns"),
        ("absent.npy", "absent.npy: no such file"),
    ],
)
def test_bad_data(trained, data, message):
    with pytest.raises(JobError, match=message):
        singa_py.load(trained).evaluate(data)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def change_a_weight(run):
    tensors = load_file(run / "model.safetensors")
    save_file(tensors | {"0.bias": tensors["0.bias"] + 1}, run / "model.safetensors")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "does not hold a singa-py run"),
        (lambda run: (run / "model.json").unlink(), "model.json is missing"),
        (lambda run: (run / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda run: (run / "model.json").write_text("{"), "model.json is damaged"),
        (lambda run: (run / "model.safetensors").write_text("x"), "safetensors is damaged"),
        (change_a_weight, "do not have the digest"),
        (lambda run: edit(run / "model.json", "relu", "tanh"), "checksum does not match"),
        (lambda run: edit(run / "model.json", '"format": 4', '"format": 5'), "Upgrade singa-py"),
    ],
)
def test_a_run_that_cannot_be_used(copy, capfd, harm, message):
    harm(copy)
    status, out, errors = command(capfd, "eval", copy)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_an_edited_job_does_not_change_the_model(trained, copy):
    edit(copy / "job.toml", "relu", "tanh")
    ours, theirs = (singa_py.load(run).predict(X).probabilities for run in (copy, trained))
    assert (ours == theirs).all()


def test_facts_come_back_exactly():
    facts = {
        "tuple": (1, [2.0, None], {3: b"\xff", (4, 5): True}),
        "array": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "numbers": [np.float32(0.1), np.float64(2), float("-inf"), np.str_("é")],
    }
    assert repr(plain.unpack(json.loads(json.dumps(plain.pack(facts))))) == repr(facts)


CODE = """
import numpy as np
from singa_py import graph as g, nn

def load(root):
    bags = [[i % 3] * (1 + i % 4) for i in range(30)]
    split = {"bag": bags, "y": np.array([sum(bag) for bag in bags])}
    return {"train": split, "test": split, "facts": {"shape": (3, 1)}}

def model(batch, scope):
    table, cg = scope.table("worth", scope.facts["shape"], nn.Constant(1)), g.current_graph()
    totals = [g.sum(g.concat([cg.add_lookup(table, i) for i in bag])) for bag in batch["bag"]]
    return {"loss": g.square(g.as_batch(totals) - scope.input("y")), "output": totals}

def mute(batch, scope):
    return model(batch, scope)["loss"]
"""


def test_a_model_in_python(tmp_path):
    file, out = tmp_path / "bags.py", tmp_path / "run"
    file.write_text(CODE)
    result = train(out, {"python": f"{file}:load"}, {"python": f"{file}:model"})
    assert singa_py.load(out).evaluate() == result["test"] | {"notes": []}

    shutil.rmtree(out / "sources")  # as in a run from before they were kept
    file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{CODE}")
    with pytest.raises(JobError, match="has changed since training"):
        singa_py.load(out)
    assert not (tmp_path / "ran").exists()
    file.unlink()
    with pytest.raises(JobError, match="Put a copy of it in"):
        singa_py.load(out)

    (out / "bags.py").write_text(CODE)
    worth, run = load_file(out / "model.safetensors")["worth"][:, 0], singa_py.load(out)
    assert run.predict({"bag": [[2], [0, 1]]}).values.tolist() == [worth[2], worth[0] + worth[1]]
    with pytest.raises(JobError, match=r"bags\.py: IndexError"):
        run.predict({"bag": [[3]]})


def test_a_model_in_python_with_no_output(tmp_path):
    file = tmp_path / "bags.py"
    file.write_text(CODE)
    result = train(tmp_path / "run", {"python": f"{file}:load"}, {"python": f"{file}:mute"})
    run = singa_py.load(tmp_path / "run")
    assert run.evaluate()["loss"] == result["test"]["loss"]
    with pytest.raises(JobError, match="return an 'output'"):
        run.predict({"bag": [[1]]})


REBUILDS = """
from singa_py import graph as g, nn

def model(batch, scope):
    x = scope.input("x")
    output = nn.Linear(x.dim.size, name="copy")(scope, x)
    return {"loss": g.square(output - x), "output": output}
"""


@pytest.mark.parametrize("in_python", [False, True])
def test_arrays_need_no_targets_and_are_kept(tmp_path, in_python):
    (tmp_path / "m.py").write_text(REBUILDS)
    model = {"layers": [linear(3)], "loss": {"type": "mse", "target": "x"}}
    x = np.arange(60, dtype=np.float32).reshape(20, 3) % 7
    data = {"train": {"x": x}, "test": {"x": x[:9]}}
    python = {"python": f"{tmp_path}/m.py:model"}
    result = train(tmp_path / "run", data, python if in_python else model)
    run = singa_py.load(tmp_path / "run")
    for given in (x[:9], saved(tmp_path, x=x[:9])["x"]):
        assert run.evaluate(given)["loss"] == result["test"]["loss"]
    assert run.evaluate()["loss"] == result["test"]["loss"]
    shutil.rmtree(tmp_path / "run" / "inputs")
    with pytest.raises(JobError, match=r"(?s)Name the data.*inputs/data.train.x.npy: no such"):
        run.evaluate()
