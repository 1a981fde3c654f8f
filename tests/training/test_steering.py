"""Whole runs with `train.ema`, a plateau schedule, a final decay and `scope.step`."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

import singa_py
from singa_py.errors import JobError
from singa_py.export.command import export
from singa_py.optim.schedules import Plateau
from singa_py.server.runtime.fused_steps import FusedSteps
from tests.pretrained import tiny
from tests.run.history.small_runs import (
    JOB,
    LOCAL,
    NO_STOPPING,
    STALE,
    assert_same_run,
    lines,
    result,
    train,
)
from tests.simulation import jobs
from tests.simulation.schedules import run_schedule
from tests.training import harness

EMA = "train.ema=0.8"
PLATEAU = "updater.schedule={type='plateau', every=3, patience=0, factor=0.5, threshold=0.3}"
KEEP = "train.keep_every=4"
DENSE = (
    "data.columns={item='ignore'}",
    "model.layers=[{type='linear', units=3}, {type='tanh'}, {type='linear', units=1}]",
)
MODES = {"sync": (), "stale": STALE, "local": LOCAL}
RAMP = """
from singa_py import nn


def model(batch, scope):
    weight = scope.parameter("weight", (1,), nn.Constant(0.0))
    output = scope.input("x")[:1] * 0.0 + scope.step
    return {"loss": output * weight, "output": output, "seen": output}
"""


def model_of(run):
    return load_file(run / "model.safetensors")


@pytest.mark.parametrize(("mode", "interval"), [("sync", 1), ("stale", 1), ("local", 4)])
def test_the_ema_is_that_of_pytorch(mode, interval, tmp_path):
    torch = pytest.importorskip("torch")
    job = NO_STOPPING, *MODES[mode], "train.steps=12", "train.eval_every=2"
    plain = train(tmp_path / "plain", *job, "train.keep_every=1")
    ours = model_of(train(tmp_path / "ema", *job, EMA))
    module = torch.nn.Module()
    for name, values in ours.items():
        tensor, key = torch.zeros(values.shape), name.replace(".", "_")
        if "running" in name:
            module.register_buffer(key, tensor)
        else:
            module.register_parameter(key, torch.nn.Parameter(tensor))
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8**interval)
    theirs = torch.optim.swa_utils.AveragedModel(module, multi_avg_fn=update)
    for step in range(interval, 13, interval):
        state = singa_py.load(f"{plain}@{step}").state_dict()
        module.load_state_dict({name.replace(".", "_"): x for name, x in state.items()})
        theirs.update_parameters(module)
    for name, expected in zip(
        module.state_dict(), theirs.module.state_dict().values(), strict=True
    ):
        (own,) = (x for key, x in ours.items() if key.replace(".", "_") == name)
        np.testing.assert_allclose(own, expected, atol=1e-6)
    assert not np.allclose(ours["table.weight"], model_of(plain)["table.weight"], atol=1e-3)
    scored = singa_py.load(tmp_path / "ema").evaluate()["loss"]
    assert scored == lines(tmp_path / "ema")[-1]["validation"]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["module", "lora"])
def test_other_kinds_of_model_are_averaged_too(kind, tmp_path):
    torch = pytest.importorskip("torch")
    if kind == "lora":
        base, task = tiny.save_model(tmp_path / "base", "bert", "classify"), "classify"
        job = tiny.job_for(tmp_path, tiny.columns_for("bert", task), base, task, lora={"rank": 2})
    else:
        module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        split = {"x": np.random.default_rng(0).random((9, 2), np.float32), "y": np.arange(9) % 3}
        job = {"data": {"train": split}, "model": {"torch": module, "loss": "cross_entropy"}}
    for name, ema in [("plain", None), ("ema", 0.75)]:
        keys = {"batch": 4, "grain": 4, "steps": 2, "keep_every": 1, "ema": ema}
        tiny.train(job | {"train": keys, "updater": {"type": "sgd", "lr": 0.5}}, tmp_path / name)
    first, last = (singa_py.load(f"{tmp_path}/plain@{step}").state_dict() for step in (1, 2))
    for name, ours in singa_py.load(tmp_path / "ema").state_dict().items():
        is_buffer = "running" in name or "num_batches" in name
        expected = last[name] if is_buffer else first[name].lerp(last[name], 0.25)
        torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_resume_a_lengthening_and_a_branch_change_nothing(mode, tmp_path):
    job = *MODES[mode], EMA, PLATEAU, KEEP, "train.early_stopping={every=5, patience=99}"
    straight, run = train(tmp_path / "straight", *job), tmp_path / "run"
    assert len({line["lr"] for line in lines(straight)}) > 2
    train(run, *job, "train.steps=13", stop_at=8)
    train(run, *job, "train.steps=13")
    assert_same_run(train(run, *job), straight)
    assert_same_run(train(tmp_path / "branch", *job, f"train.branch_from={run}@16"), straight)
    (line,) = (line for line in lines(straight) if line["step"] == 12)
    assert singa_py.load(f"{straight}@12").evaluate()["loss"] == line["validation"]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("servers", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_other_layouts_give_the_same_bits(mode, servers, tmp_path):
    job = *MODES[mode], EMA, PLATEAU
    layout = harness.Layout(workers=2, servers=servers)
    harness.train(JOB, tmp_path / "apart", layout, *(f"--set={key}" for key in job))
    assert_same_run(tmp_path / "apart", train(tmp_path / "alone", *job))


@pytest.mark.slow
def test_simulated_faults_change_nothing(monkeypatch, request):
    """Steps that are in flight during an evaluation must read the weights, not their average."""
    plain, schedule = jobs.in_mode, Plateau(every=2, patience=0, factor=0.5, threshold=0.1)

    def steered(*given, **keys):
        training = plain(*given, **keys, ema=0.6)
        job = replace(training.job, updater=replace(training.job.updater, schedule=schedule))
        return dataclasses.replace(training, job=job)

    monkeypatch.setattr(jobs, "in_mode", steered)
    jobs.undisturbed.cache_clear()
    request.addfinalizer(jobs.undisturbed.cache_clear)
    for seed in range(60):
        run_schedule(seed)


def test_fused_steps_follow_the_plateau_whatever_is_evaluated(tmp_path, monkeypatch):
    job, calls, load = (NO_STOPPING, *DENSE, PLATEAU), [], FusedSteps.load
    monkeypatch.setattr(FusedSteps, "load", lambda *given: calls.append(given) or load(*given))
    fused = train(tmp_path / "fused", *job)
    assert any(lr is not None for *_, lr in calls)
    monkeypatch.setattr(FusedSteps, "load", lambda *_: 0)
    single = train(tmp_path / "single", *job, "train.eval_every=2")
    assert result(fused) == result(single)
    assert (fused / "trail.bin").read_bytes() == (single / "trail.bin").read_bytes()
    rate, best = 0.3, np.inf
    for line in lines(fused):
        assert line["lr"] == rate
        if line["step"] % 3 == 0 and line["validation"]["loss"] < 0.7 * best:
            best = line["validation"]["loss"]
        elif line["step"] % 3 == 0:
            rate /= 2


def test_a_branch_with_another_rate_begins_at_that_rate(tmp_path):
    first = train(tmp_path / "first", NO_STOPPING, PLATEAU)
    more = "train.steps=25", "updater.lr=0.2", f"train.branch_from={first}"
    assert lines(train(tmp_path / "branch", NO_STOPPING, PLATEAU, *more))[-1]["lr"] == 0.2


def test_a_final_decay_can_be_put_off_until_it_begins(tmp_path):
    job = NO_STOPPING, "updater.schedule={type='final_decay', decay=8, warmup='0.5 epochs'}"
    run = train(tmp_path / "run", *job, stop_at=16)
    straight = train(tmp_path / "straight", *job, "train.steps=30")
    assert_same_run(train(run, *job, "train.steps=30"), straight)
    with pytest.raises(JobError, match="step 24 would have had another rate"):
        train(run, *job, "train.steps=40")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["updater.schedule={type='plateau', metric='accuracy'}"], "no metric 'accuracy'"),
        (["updater.schedule={type='plateau', every='often'}"], "is no length"),
        ([EMA, "train.average=0.5"], "train.ema"),
        (
            [NO_STOPPING, PLATEAU, "data={train='train.csv', target='price', columns={item='id'}}"],
            "needs a validation set",
        ),
    ],
)
def test_bad_jobs_are_refused(changes, message, tmp_path):
    with pytest.raises(JobError, match=message):
        train(tmp_path, *changes)


@pytest.mark.parametrize("static", ["true", "false"])
@pytest.mark.parametrize("mode", ["sync", "stale"])
def test_a_model_reads_the_step(static, mode, tmp_path):
    (tmp_path / "ramp.py").write_text(RAMP)
    model = f"model={{python='{tmp_path}/ramp.py:model', static={static}}}"
    job = NO_STOPPING, *MODES[mode], DENSE[0], model, "updater={type='sgd', lr=1}", KEEP
    run, data = train(tmp_path / "run", *job), JOB.with_name("validation.csv")
    assert model_of(run)["weight"].tolist() == [-sum(range(24))]
    checks = [line for line in lines(run) if "validation" in line]
    assert [line["validation"]["seen"] for line in checks] == [line["step"] for line in checks]
    assert singa_py.load(run).evaluate(data)["seen"] == 24
    assert singa_py.load(f"{run}@8").evaluate(data)["seen"] == 8
    if static == "true":
        export(run, tmp_path / "model.onnx", "onnx")
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
        given = {x.name: np.ones((2, *x.shape[1:]), np.float32) for x in session.get_inputs()}
        assert session.run(["scores"], given)[0].tolist() == [[24], [24]]


@pytest.mark.parametrize(
    "schedule",
    [
        "{type='step', step_size='1 epoch', gamma=0.5}",
        "{type='piecewise', steps=['3 epochs'], rates=[0.01]}",
        "{type='cosine', warmup='3 epochs'}",
    ],
)
@pytest.mark.parametrize("batch", [4, 20])
def test_epochs_of_a_schedule_stay_epochs_in_a_branch_with_another_batch(schedule, batch, tmp_path):
    job = "train={batch=10, grain=4, epochs=2, log_every=1}", f"updater.schedule={schedule}"
    parent, changes = train(tmp_path / "parent", *job), (f"train.batch={batch}", "train.epochs=4")
    branch = train(tmp_path / "branch", *job, *changes, f"train.branch_from={parent}")
    straight = train(tmp_path / "straight", *job, *changes)
    rates = [line["lr"] for line in lines(branch)[12:]]
    assert rates == [line["lr"] for line in lines(straight)[2 * 60 // batch :]]


def test_an_ensemble_with_folds_is_lengthened_and_branched(tmp_path):
    job = *DENSE, "model.members=2", "model.folds=2", "train.average=0.3", PLATEAU
    job = "data={train='train.csv', target='price'}", *job
    straight, run = train(tmp_path / "straight", *job), tmp_path / "run"
    train(run, *job, "train.steps=13")
    assert_same_run(train(tmp_path / "branch", *job, f"train.branch_from={run}"), straight)
    assert_same_run(train(run, *job), straight)


@pytest.mark.slow
def test_a_module_counts_steps_in_a_buffer(tmp_path):
    torch = pytest.importorskip("torch")

    class Ramp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.register_buffer("step", torch.tensor(0))

        def forward(self, x):
            beta = (self.step / 8).clamp(max=1)
            if self.training:
                self.step += 1
            return (self.weight * beta * x).mean()

    for steps in 5, 12:
        job = {
            "data": {"train": {"x": np.ones((40, 1), np.float32)}},
            "model": {"torch": Ramp()},
            "train": {"batch": 8, "grain": 3, "steps": steps},
            "updater": {"type": "sgd", "lr": 1},
        }
        singa_py.train(job, tmp_path, threads=1)
        assert model_of(tmp_path)["step"] == steps
        assert model_of(tmp_path)["weight"] == -sum(min(step / 8, 1) for step in range(steps))
