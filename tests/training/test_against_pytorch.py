"""From the same weights and batches, training ends where PyTorch's does."""

import itertools

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.training.harness import train, write_job

torch = pytest.importorskip("torch", reason="needs the extra `peers`")

STEPS = 20
TOLERANCE = 1e-4
MOMENTUM = {"type": "sgd", "lr": 0.01, "momentum": 0.9}


def standardised(x, fitted_on):
    """In float64, by column or channel. A constant one is only centred."""
    axes = (0, *range(2, x.ndim))
    mean = fitted_on.mean(axes, np.float64, keepdims=True)
    deviation = fitted_on.std(axes, np.float64, keepdims=True)
    return (x - mean) / np.where(deviation > 0, deviation, 1)


def loss_of(job, outputs, y):
    if job["model"]["loss"] == "mse":
        return torch.nn.functional.mse_loss(outputs, y)
    return torch.nn.functional.cross_entropy(outputs, y.long())


def train_in_pytorch(job, model, x, y):
    """Returns what each step's line of metrics should say."""
    settings = dict(job["updater"])
    del settings["type"]
    clip_norm, cosine = settings.pop("clip_norm", np.inf), settings.pop("schedule", None)
    updater = torch.optim.SGD(model.parameters(), **settings)
    least = cosine["min_lr"] if cosine else settings["lr"]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(updater, STEPS, least)
    lines = []
    for ids in itertools.islice(
        itertools.cycle(torch.arange(len(x)).split(job["train"]["batch"])), STEPS
    ):
        updater.zero_grad()
        loss = loss_of(job, model(x[ids]), y[ids])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        (rate,) = schedule.get_last_lr()
        lines.append({"loss": loss.item(), "gradient_norm": norm.item(), "lr": rate})
        updater.step()
        schedule.step()
    return lines


def compare(job, splits, folder):
    from benchmarks.peers.torch_layers import torch_model

    def tensors(split):
        x, seen = (splits[name][0] for name in (split, "train"))
        if x.ndim == 3:
            x, seen = x[:, None], seen[:, None]
        return torch.tensor(standardised(x, seen)).float(), torch.tensor(splits[split][1])

    x, y = tensors("train")
    assert len(x) % job["train"]["batch"], "an epoch should end with a short batch"
    torch.manual_seed(0)
    model = torch_model(job["model"]["layers"], x.shape[1:])
    initial = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    save_file(initial, folder / "initial.safetensors")
    job["model"]["init_from"] = "initial.safetensors"
    job["train"] |= {"steps": STEPS, "shuffle": False, "log_every": 1}
    run = train(write_job(folder, job, **splits), folder / "run")

    for ours, theirs in zip(run.metrics, train_in_pytorch(job, model, x, y), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=2e-3)
    saved = run.model
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(saved[name], parameter.detach(), 0, TOLERANCE, err_msg=name)
        moved = np.abs(saved[name] - initial[name]).max()
        assert moved > 10 * TOLERANCE if parameter.requires_grad else moved == 0, name

    model.load_state_dict({name: torch.tensor(value) for name, value in saved.items()})
    x, y = tensors("test")
    outputs = model(x).detach()
    scores = {"loss": loss_of(job, outputs, y).item(), "count": len(x)}
    if job["model"]["loss"] == "mse":
        scores["rmse"] = scores["loss"] ** 0.5
    else:
        scores["accuracy"] = (outputs.argmax(1) == y).sum().item() / len(x)
    assert run.result["test"] == pytest.approx(scores, rel=1e-5)
    return run


@pytest.mark.parametrize("name", ["mlp", "cnn"])
@pytest.mark.slow
def test_fashion_models(name, fashion, tmp_path):
    job, splits = fashion(name, train=333, test=111)
    job["model"]["layers"] = [x for x in job["model"]["layers"] if x["type"] != "dropout"]
    compare(job | {"updater": MOMENTUM}, splits, tmp_path)


def test_odd_images_with_strides_decay_clipping_and_a_schedule(tmp_path):
    layers = [
        {"type": "conv2d", "filters": 5, "kernel": [3, 4], "stride": [2, 1], "padding": [1, 2]},
        {"type": "relu"},
        {"type": "max_pool2d", "kernel": 3, "stride": 2, "padding": 1},
        {"type": "conv2d", "filters": 17, "kernel": 2, "stride": 3, "bias": False},
        {"type": "tanh"},
        {"type": "flatten"},
        {"type": "linear", "units": 7, "name": "head"},
    ]
    updater = MOMENTUM | {"lr": 0.1, "weight_decay": 0.01, "clip_norm": 0.5}
    job = {
        "model": {"layers": layers, "loss": "cross_entropy"},
        "train": {"batch": 23, "grain": 5},
        "updater": updater | {"schedule": {"type": "cosine", "min_lr": 0.02}},
    }
    random = np.random.default_rng(0)
    channels = np.array([1, 30, 0.01])[:, None, None]
    x = (random.normal(2, 1, (90, 3, 19, 13)) * channels).astype(np.float32)
    y = random.integers(7, size=90)
    run = compare(job, {"train": (x[:61], y[:61]), "test": (x[61:], y[61:])}, tmp_path)
    assert {line["gradient_norm"] > 0.5 for line in run.metrics} == {True, False}


def test_regression_with_a_frozen_layer_and_awkward_columns(tmp_path):
    layers = [
        {"type": "linear", "units": 19},
        {"type": "sigmoid"},
        {"type": "linear", "units": 11, "frozen": True},
        {"type": "relu"},
        {"type": "linear", "units": 3},
    ]
    job = {
        "model": {"layers": layers, "loss": "mse"},
        "train": {"batch": 50},
        "updater": MOMENTUM | {"lr": 0.2, "weight_decay": 0.01},
    }
    random = np.random.default_rng(1)
    x = random.normal([0, 1000, -3, 0.1, 0], [1, 10, 1e4, 0, 1e-6], (140, 5)).astype(np.float32)
    y = (random.normal(size=(140, 3)) + x[:, :1]).astype(np.float32)
    run = compare(job, {"train": (x[:101], y[:101]), "test": (x[101:], y[101:])}, tmp_path)

    deviations = x[:101].std(0, np.float64)
    assert deviations[3] == 0
    deviations[3] = 1
    expected = {"shift": x[:101].mean(0, np.float64), "scale": deviations}
    assert run.result["normalize"] == {
        k: v.astype(np.float32).tolist() for k, v in expected.items()
    }
