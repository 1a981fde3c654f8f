"""Contrastive divergence, against a float64 transcription that draws from the same places."""

import json

import numpy as np
import pytest

import singa_py
from singa_py.random import Stream
from tests.nn.small_jobs import (
    SEED,
    assert_close,
    assert_plan_equals_eager,
    layer,
    sigmoid,
    start_of,
    trained,
    write_job,
)
from tests.reference import normal

X = sigmoid(2 * normal(1, 11, 7))
RATE, DECAY, STEPS = 0.3, 0.1, 3
DRAWN = {"init": {"type": "normal", "std": 0.5}}


def stack(folder, gaussian, k):
    tensors = {"weight": DRAWN | {"gradient_scale": 0.5}, "visible_bias": DRAWN, "bias": DRAWN}
    layers = [
        layer("rbm", units=6, name="below"),
        layer("rbm", units=19, gaussian=gaussian, name="top", tensors=tensors),
    ]
    loss = {"type": "contrastive_divergence", "steps": k}
    updater = {"type": "sgd", "lr": RATE, "weight_decay": DECAY}
    return write_job(folder, X, None, layers, loss, updater, STEPS)


def sample(means, gaussian, step, link):
    stream = Stream(SEED).split("layers").split("top").split(f"hidden {link}")
    u, v = (
        each.uniform(means.shape[1], step=step, example=np.arange(len(means))).astype(np.float64)
        for each in (stream, stream.split("angles"))
    )
    return (
        means + np.sqrt(-2 * np.log(1 - u)) * np.cos(np.pi * v) if gaussian else 1.0 * (u < means)
    )


@pytest.mark.parametrize(("gaussian", "k"), [(False, 1), (False, 3), (True, 2)])
def test_training_follows_the_formulas(tmp_path, gaussian, k):
    job = stack(tmp_path, gaussian, k)
    tensors, errors = start_of(job), []
    w, a, b = (tensors[f"top.{name}"] for name in ("weight", "visible_bias", "bias"))
    v0 = sigmoid(X @ tensors["below.weight"].T + tensors["below.bias"])

    def up(v):
        return v @ w.T + b if gaussian else sigmoid(v @ w.T + b)

    for step in range(STEPS):
        h = h0 = up(v0)
        for link in range(k):
            v = sigmoid(sample(h, gaussian, step, link) @ w + a)
            h = up(v)
            if link == 0:
                errors.append(((v0 - v) ** 2).sum(1).mean())
        w -= RATE * ((h.T @ v - h0.T @ v0) / len(X) / 2 + DECAY * w)
        a -= RATE * ((v - v0).mean(0) + DECAY * a)
        b -= RATE * ((h - h0).mean(0) + DECAY * b)
    result, ours = trained(job)
    assert_close(ours, tensors)
    logged = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert logged["loss"] == pytest.approx(np.mean(errors), rel=1e-5)
    squares = (v0 - sigmoid(up(v0) @ w + a)) ** 2
    expected = {"loss": squares.sum(1).mean(), "rmse": np.sqrt(squares.mean()), "count": len(X)}
    assert result["test"] == pytest.approx(expected, rel=1e-5)
    run = singa_py.load(tmp_path / "run")
    assert run.evaluate(X) == result["test"] | {"notes": []}
    np.testing.assert_allclose(run.predict(X).values, up(v0), atol=1e-5)


def test_any_layout_gives_the_same_bits(tmp_path):
    job = stack(tmp_path, gaussian=True, k=2)
    assert_plan_equals_eager(job)
    assert trained(job, "spread", workers=2)[0]["digest"] == trained(job, threads=1)[0]["digest"]


def test_the_last_layer_must_be_an_rbm(tmp_path):
    job = write_job(tmp_path, X, None, [layer("linear", units=3)], "contrastive_divergence")
    with pytest.raises(
        singa_py.JobError, match=r"layers\[0\]: contrastive_divergence needs an rbm"
    ):
        trained(job)
