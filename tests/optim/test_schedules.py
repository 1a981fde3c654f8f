"""Lengths in epochs, the final decay and the plateau rule, against PyTorch and transformers."""

import msgspec
import numpy as np
import pytest

from singa_py.optim.schedules import AnySchedule, PlateauState

PER_EPOCH, STEPS = 6, 40


def schedule(kind, **keys):
    return msgspec.convert({"type": kind, **keys}, AnySchedule)


def rates(kind, **keys):
    return [schedule(kind, **keys).rate(0.5, step, STEPS, PER_EPOCH) for step in range(STEPS)]


def torch_optimizer():
    torch = pytest.importorskip("torch")
    return torch, torch.optim.SGD([torch.zeros(1)], lr=0.5)


@pytest.mark.parametrize(
    ("kind", "key", "in_epochs", "in_steps", "more"),
    [
        ("constant", "warmup", "1 epoch", 6, {}),
        ("constant", "warmup", "0 epochs", 0, {}),
        ("cosine", "warmup", " 0.5 Epochs", 3, {}),
        ("linear", "span", "7epochs", 42, {}),
        ("step", "step_size", "2 epochs", 12, {}),
        ("step", "step_size", "0.01 epochs", 1, {}),
        ("exponential", "span", "1 epoch", 6, {"gamma": 0.5}),
        ("inverse", "span", "1 epoch", 6, {"gamma": 0.5}),
        ("piecewise", "steps", ["1 epoch", 9, "3 epochs"], [6, 9, 18], {"rates": [3, 2, 1]}),
        ("final_decay", "decay", "2 epochs", 12, {}),
        ("final_decay", "decay", "25%", 10, {}),
        ("final_decay", "decay", "99 epochs", "100%", {}),
    ],
)
def test_epochs_are_so_many_steps(kind, key, in_epochs, in_steps, more):
    assert rates(kind, **{key: in_epochs}, **more) == rates(kind, **{key: in_steps}, **more)


@pytest.mark.parametrize("text", ["2", "two epochs", "-1 epochs", "nan epochs", "0%", "101%"])
@pytest.mark.parametrize("key", ["warmup", "decay"])
def test_other_lengths_are_refused(key, text):
    with pytest.raises(msgspec.ValidationError, match="is no length"):
        schedule("final_decay", **{key: text})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_the_final_decay_is_that_of_transformers(shape):
    _, optimizer = torch_optimizer()
    theirs = pytest.importorskip("transformers").get_wsd_schedule(
        optimizer, 0, 9, STEPS, decay_type=shape, min_lr_ratio=0.1
    )
    for rate in rates("final_decay", decay=9, shape=shape, min_lr=0.05):
        assert rate == pytest.approx(theirs.get_last_lr()[0], rel=1e-12)
        theirs.step()


@pytest.mark.parametrize("goal", ["min", "max"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"patience": 0, "factor": 0.3},
        {"patience": 2, "cooldown": 3, "min_lr": 0.002, "threshold": 0.05},
        {"patience": 1, "threshold": 0.1, "threshold_mode": "abs", "factor": 0.7},
    ],
)
def test_the_plateau_rule_is_that_of_pytorch(goal, keys):
    torch, optimizer = torch_optimizer()
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, goal, **keys)
    ours, state = schedule("plateau", goal=goal, **keys), PlateauState()
    scores = np.random.default_rng(0).normal(0, 0.1, 200).cumsum()
    scores[[0, 50]] = np.nan
    for score in scores.tolist():
        theirs.step(score)
        state = ours.judge(state, 0.5, score)
        assert (state.lr or 0.5) == optimizer.param_groups[0]["lr"]
    assert state.lr < 0.5
