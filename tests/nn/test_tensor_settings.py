"""Single tensors' names, starts and scales, phases, and the options of the losses."""

import math

import numpy as np
import pytest

import singa_py
from tests.nn.small_jobs import (
    assert_close,
    assert_plan_equals_eager,
    layer,
    prepared,
    sigmoid,
    start_of,
    trained,
    write_job,
)
from tests.reference import normal

X = sigmoid(normal(1, 11, 6))
LABELS = np.arange(11) % 4
COPY = {"type": "mse", "target": "x"}


def linear(units, weight=None, **keys):
    return layer(
        "linear", units=units, **keys, **({"tensors": {"weight": weight}} if weight else {})
    )


@pytest.mark.parametrize(
    ("init", "mean", "std"),
    [
        ({"type": "constant", "value": 1.5}, 1.5, 0),
        ({"type": "normal", "mean": 1, "std": 2, "scale": -3}, -3, 6),
        ({"type": "normal", "mean": 1, "fan": "in"}, 1 / 6, 1 / 6),
        ({"type": "uniform", "low": 1, "high": 4, "scale": 2}, 5, 6 / 12**0.5),
        ({"type": "uniform", "fan": "in", "scale": 3**0.5}, 0, 1 / 6),
        ({"type": "uniform", "fan": "in_out"}, 0, (3 * 1036) ** -0.5),
    ],
)
def test_initial_values(tmp_path, init, mean, std):
    layers = [
        layer("conv2d", filters=1000, kernel=3, tensors={"weight": {"name": "w", "init": init}}),
        layer("flatten"),
    ]
    w = start_of(write_job(tmp_path, normal(0, 4, 4, 3, 3), LABELS[:4], layers, "cross_entropy"))[
        "w"
    ]
    assert w.mean() == pytest.approx(mean, abs=0.02 * std)
    assert w.std() == pytest.approx(std, rel=0.02)
    assert (np.ptp(w) > 1.001 * math.sqrt(12) * std) == (init["type"] == "normal")


def test_an_autoencoder_with_a_shared_weight_follows_the_formulas(tmp_path):
    weight = {"name": "w", "gradient_scale": 0.5, "lr_scale": 3}
    bias = {"name": "b", "lr_scale": 2, "decay_scale": 0}
    layers = [
        layer("linear", units=4, tensors={"weight": weight, "bias": bias}, lr_scale=0.5),
        layer("tanh", scale=1.7, slope=0.6),
        linear(6, {"name": "w"}, transpose=True, name="out"),
    ]
    loss = COPY | {"reduction": "sum", "gradient_scale": 0.5}
    updater = {"type": "sgd", "lr": 0.1, "weight_decay": 0.2, "clip_value": [-0.1, 0.2]}
    tensors = start_of(job := write_job(tmp_path, X, None, layers, loss, updater))
    w, b, c = tensors["w"], tensors["b"], tensors["out.bias"]
    for _ in range(2):
        t = np.tanh(0.6 * (X @ w.T + b))
        outer = (1.7 * t @ w + c - X) / len(X)
        inner = outer @ w.T * 1.7 * 0.6 * (1 - t**2)
        w -= 0.15 * ((inner.T @ X + 1.7 * t.T @ outer).clip(-0.1, 0.2) / 2 + 0.2 * w)
        b -= 0.1 * inner.sum(0).clip(-0.1, 0.2)
        c -= 0.1 * (outer.sum(0).clip(-0.1, 0.2) + 0.2 * c)
    result, ours = trained(job)
    assert_close(ours, tensors)
    assert_plan_equals_eager(job)
    squares = (1.7 * np.tanh(0.6 * (X @ w.T + b)) @ w + c - X) ** 2
    assert result["test"]["loss"] == pytest.approx(squares.sum(1).mean(), rel=1e-5)


def test_a_shared_tensor_is_reshaped_and_a_target_layer_gets_no_gradient(tmp_path):
    layers = [
        linear(3, name="teacher", bias=False),
        linear(2, {"name": "w"}, inputs=["x"], bias=False),
        linear(6, {"name": "w"}, bias=False),
        linear(3, bias=False, frozen=True),
    ]
    tensors = start_of(job := write_job(tmp_path, X, None, layers, COPY | {"target": "teacher"}))
    w, last = tensors["w"], tensors["3.weight"]
    for _ in range(2):
        errors = X @ w.T @ w.reshape(6, 2).T @ last.T - X @ tensors["teacher.weight"].T
        outer = 2 * errors / errors.size @ last
        w -= 0.1 * ((outer.T @ X @ w.T).reshape(2, 6) + (outer @ w.reshape(6, 2)).T @ X)
    assert_close(trained(job)[1], tensors)


def test_running_statistics_take_names_and_a_phase_layer_acts_only_then(tmp_path):
    mean = {"name": "m", "init": {"type": "constant", "value": 7}}
    layers = [
        layer("sigmoid", phase="train"),
        layer("batch_norm", momentum=0.5, tensors={"running_mean": mean}, name="n"),
        linear(6, phase="evaluation", name="late"),
    ]
    start = start_of(job := write_job(tmp_path, X, None, layers, COPY, steps=1))
    t = trained(job)[1]
    np.testing.assert_allclose(t["m"], (7 + sigmoid(X).mean(0)) / 2, rtol=1e-6)
    assert (t["late.weight"] == start["late.weight"]).all()
    normalised = (X - t["m"]) / np.sqrt(t["n.running_var"] + 1e-5) * t["n.weight"] + t["n.bias"]
    expected = normalised @ t["late.weight"].T + t["late.bias"]
    np.testing.assert_allclose(
        singa_py.load(tmp_path / "run").predict(X).values, expected, atol=1e-4
    )


def test_a_gru_with_separate_gates_and_a_sum_over_time(tmp_path):
    torch = pytest.importorskip("torch", reason="needs the extra `peers`")
    x, y = np.random.default_rng(0).integers(0, 4, (2, 11, 3))
    layers = [layer("one_hot", classes=6), layer("gru", units=4, separate_gates=True, name="g")]
    job = write_job(tmp_path, x, y, layers, {"type": "cross_entropy", "scale": 3})
    t = {name[2:]: torch.tensor(w, requires_grad=True) for name, w in start_of(job).items()}
    updater = torch.optim.SGD(t.values(), 0.1)
    for _ in range(2):
        h, loss = torch.zeros(11, 4).double(), 0
        for time in range(3):
            hot = torch.eye(6).double()[x[:, time]]
            own = {k: hot @ t[f"weight_i{k}"].T + t[f"bias_{k}"] for k in "zrn"}
            z, r = (torch.sigmoid(own[k] + h @ t[f"weight_h{k}"].T) for k in "zr")
            h = z * h + (1 - z) * torch.tanh(own["n"] + r * (h @ t["weight_hn"].T))
            loss += torch.nn.functional.cross_entropy(h, torch.tensor(y[:, time]))
        updater.zero_grad()
        loss.backward()
        updater.step()
    assert_close(trained(job)[1], {f"g.{name}": w.detach() for name, w in t.items()})


@pytest.mark.parametrize(("k", "ties"), [(1, "last"), (2, "first"), (2, "last"), (9, "last")])
def test_top_k_accuracy(tmp_path, k, ties):
    random = np.random.default_rng(k)
    scores, labels = random.integers(0, 3, (40, 5)), random.integers(-1, 5, 40)
    loss = {"type": "cross_entropy", "top_k": k, "ties": ties, "ignore_index": -1}
    layers = [layer("layer_norm", phase="train")]
    job = write_job(tmp_path, np.float32(scores), labels, layers, loss | {"accuracy_scale": 2})
    sign = 1 if ties == "last" else -1
    best = [sorted(range(5), key=lambda i, row=row: (row[i], sign * i))[-k:] for row in scores]
    hits = [label in top for label, top in zip(labels, best, strict=True) if label >= 0]
    assert trained(job)[0]["test"]["accuracy"] == pytest.approx(2 * np.mean(hits))


FAN = {"init": {"type": "normal", "fan": "in"}}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer("linear", units=6, tensors={"w": {}})], "no tensor 'w'.*'weight', 'bias'"),
        ([layer("linear", units=6, tensors={"bias": FAN})], "`fan` needs a matrix"),
        ([linear(6, {"name": "w"}), linear(6, {"name": "w"} | FAN)], "set its init where"),
        ([linear(6, {"name": "w"}), linear(6, {"name": "w", "lr_scale": 2})], "scales where"),
        ([linear(6, {"name": "w"}), linear(5, {"name": "w"})], r"\(6, 6\), not \(5, 6\)"),
        ([layer("batch_norm", tensors={"bias": {"name": "0.running_var"}})], "cannot be both"),
        ([linear(6, {"init": {"type": "uniform", "low": 2}})], "weight.init: low is above"),
        ([linear(5, phase="train")], "must keep the shape"),
        ([linear(5)], r"\(5,\) does not match the \(6,\) of the loss's target 'x'"),
        ([layer("local_response_norm", size=3)], "channels, height, width"),
        ([linear(6), layer("one_hot", classes=3)], "one_hot takes a column of ids"),
    ],
)
def test_misfits_are_named(tmp_path, layers, message):
    with pytest.raises(singa_py.JobError, match=message):
        prepared(write_job(tmp_path, X, None, layers, COPY))


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_shared_tensor_gets_the_gradient_of_its_unfrozen_use(tmp_path, frozen):
    layers = [linear(X.shape[1], {"name": "w"}, bias=False, frozen=i == frozen) for i in range(2)]
    w = start_of(job := write_job(tmp_path, X, None, layers, COPY))["w"]
    for _ in range(2):
        outer = 2 * (X @ w.T @ w.T - X) / X.size
        w -= 0.1 * (outer.T @ X @ w.T if frozen == 0 else (outer @ w).T @ X)
    assert_close(trained(job)[1], {"w": w})
    assert_plan_equals_eager(job)
