"""`scope.noise`, in a static model."""

import json

import numpy as np
import onnxruntime
import pytest

import singa_py
from singa_py.errors import JobError
from singa_py.export.model import onnx_model
from tests.reference import normal

# The metrics show the draws' moments, and whether two calls draw apart.
MODEL = """
from singa_py import graph as g, nn

def model(batch, scope, like="x", distribution="normal"):
    x = scope.input("x")
    first = scope.noise(x if like == "x" else g.sum_batch(x), distribution)
    second, uniform = scope.noise([500]), scope.noise([500], "uniform")
    output = nn.Linear(1, name="out")(scope, x + first)
    return {
        "loss": g.square(output - scope.input("y")),
        "output": output,
        "mean": g.mean(first),
        "square": g.mean(first * first),
        "product": g.mean(first * second),
        "uniform": g.mean(uniform),
        "uniform_square": g.mean(uniform * uniform),
    }
"""
X = normal(0, 40, 500)


def train(folder, name, static=True, options=None, **layout):
    (folder / "noisy.py").write_text(MODEL)
    split = {"x": X, "y": X[:, 0]}
    job = {
        "data": {"train": split, "test": split},
        "model": {
            "python": f"{folder / 'noisy.py'}:model",
            "static": static,
            "options": options or {},
        },
        "train": {"batch": 40, "grain": 4, "steps": 2, "shuffle": False, "log_every": 1},
        "updater": {"type": "sgd", "lr": 1e-4},
    }
    return singa_py.train(job, folder / name, **layout)


def test_a_plan_draws_anew_for_each_step_example_and_use(tmp_path):
    result = train(tmp_path, "plan", threads=2)
    lines = (tmp_path / "plan/metrics.jsonl").read_text().splitlines()
    steps = [line for line in map(json.loads, lines) if "mean" in line]
    expected = {"mean": 0, "square": 1, "product": 0, "uniform": 1 / 2, "uniform_square": 1 / 3}
    for step in steps:
        assert {key: step[key] for key in expected} == pytest.approx(expected, abs=0.03)
    assert len({step["mean"] for step in steps}) == 2
    assert train(tmp_path, "eager", static=False, threads=1)["digest"] == result["digest"]
    assert [result["test"][key] for key in expected] == [0, 0, 0, 0.5, 0.25]
    session = onnxruntime.InferenceSession(
        onnx_model(run := singa_py.load(tmp_path / "plan")).SerializeToString()
    )
    np.testing.assert_allclose(session.run(None, {"x": X})[0], run.predict(X).values, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": "sum"}, "it needs the whole batch"),
        ({"distribution": "gamma"}, "'normal' or 'uniform', not 'gamma'"),
    ],
)
def test_a_misuse_is_refused(tmp_path, options, message):
    with pytest.raises(JobError, match=message):
        train(tmp_path, "run", options=options)
