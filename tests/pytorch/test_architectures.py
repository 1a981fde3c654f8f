"""Whole models train as in PyTorch, and to the same bits on 1 and 3 workers."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import singa_py
from singa_py.export.model import onnx_model
from singa_py.graph import Dim
from singa_py.graph.computation import separate_graph
from singa_py.graph.ops.nn.noise import noise_like
from singa_py.pytorch.importer import columns_for
from singa_py.pytorch.importer.tracing.calling import results_in
from singa_py.random import Stream
from tests.pytorch.architectures import ARCHITECTURES

STEPS, BATCH, GRAIN, RATE = 5, 12, 4, 0.05
QUICK = ("ResNet", "VGG", "GPT")


def train(out, module, data, loss, grain):
    job = {
        "data": {"train": data},
        "model": {"torch": module, "loss": loss},
        "train": {"batch": BATCH, "grain": grain, "epochs": 1, "shuffle": False},
        "updater": {"type": "sgd", "lr": RATE},
    }
    return singa_py.train(job, out, threads=1)


def call(module, batch, loss):
    """The module's results on a batch, with the job's loss if there is one."""
    given = {name: batch[x] for name, x in columns_for(module, batch, loss is None).items()}
    results = results_in(module(**given), loss is None)
    if loss:
        results["loss"] = getattr(F, {"mse": "mse_loss"}.get(loss, loss))(
            results["output"], batch["y"]
        )
    return results


def train_in_pytorch(module, data, loss):
    updater = torch.optim.SGD(module.parameters(), RATE)
    for start in range(0, STEPS * BATCH, BATCH):
        batch = {name: torch.tensor(x[start : start + BATCH]) for name, x in data.items()}
        updater.zero_grad()
        call(module, batch, loss)["loss"].mean().backward()
        updater.step()


@pytest.fixture(scope="module")
def digest_on_three_workers():
    """One process without PyTorch trains all the stored jobs, as it can fork its workers."""
    script = """
import sys, singa_py
sys.modules["torch"] = None
for job in sys.stdin:
    result = singa_py.train(job.strip(), job.strip() + ".three", workers=3, threads=1)
    print("=>", result["digest"], flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as trainer:

        def digest(job):
            print(job, file=trainer.stdin, flush=True)
            return next(line.split()[1] for line in trainer.stdout if line.startswith("=>"))

        yield digest


def our_noise():
    """Stands in for the VAE's `randn_like`, with what the run drew in each step."""
    steps, stream = iter(range(STEPS)), Stream(0).split("layers").split("draw 0")

    def randn_like(x):
        with separate_graph() as cg:
            like = cg.add_input(Dim(x.shape[1:], len(x)), [], [])
            return torch.tensor(
                cg.get_value(noise_like(like, stream, np.array([next(steps), 0]), True))
            )

    return randn_like


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in ARCHITECTURES]
)
def test_five_steps_end_at_pytorchs_weights_with_one_digest(
    name, tmp_path, monkeypatch, digest_on_three_workers
):
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    module, data, loss = architecture.build(), architecture.data(STEPS * BATCH), architecture.loss
    with torch.no_grad():
        call(module, {key: torch.tensor(x[:2]) for key, x in data.items()}, loss)  # for lazy layers
    # Batch norm sees a grain, so PyTorch's steps are matched with the batch as one grain.
    has_norm = any("BatchNorm" in type(x).__name__ and x.training for x in module.modules())
    result = train(tmp_path / "run", module, data, loss, BATCH if has_norm else GRAIN)
    run, before = (
        singa_py.load(tmp_path / "run"),
        {k: x.clone() for k, x in module.state_dict().items()},
    )

    stored = tmp_path / "run" / "job.toml"
    if has_norm:
        stored.write_text(stored.read_text().replace(f"grain = {BATCH}", f"grain = {GRAIN}"))
        result = singa_py.train(stored, tmp_path / "one", threads=1)
    assert digest_on_three_workers(stored) == result["digest"]

    monkeypatch.setattr(torch, "randn_like", our_noise())
    train_in_pytorch(module, data, loss)
    torch.testing.assert_close(run.state_dict(), dict(module.state_dict()), rtol=0, atol=1e-4)
    assert max((x - before[k]).abs().max() for k, x in module.named_parameters()) > 1e-3

    session = onnxruntime.InferenceSession(onnx_model(run).SerializeToString())
    inputs = {x.name: data[x.name][:3] for x in session.get_inputs()}
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    batch = {key: torch.tensor(x[:3]) for key, x in data.items()}
    expected = call(module.eval(), batch, loss).get("output")
    expected = module(*map(torch.tensor, inputs.values())) if expected is None else expected
    expected = expected.movedim(1, -1) if loss == "cross_entropy" else expected
    (scores,) = session.run(["scores"], inputs)
    np.testing.assert_allclose(scores.reshape(expected.shape), expected.detach(), atol=2e-3)
