"""More processes than there is work for, and evaluation over them."""

import time

import numpy as np
import pytest

from tests.training.harness import EXAMPLE, Layout, Run, assert_same_bits, train, write_job

# A weight and a bias are two blocks, and a step has three grains.
JOB = {
    "data": {"normalize": "none"},
    "model": {"layers": [{"type": "linear", "units": 1}], "loss": "mse"},
    "train": {"batch": 12, "grain": 4, "steps": 4, "log_every": 1},
    "updater": {"type": "sgd", "lr": 0.01, "momentum": 0.9, "clip_norm": 1.0},
}


def examples(count):
    """Each has a loss of its own, so one that is left out or counted twice moves the mean."""
    x = np.arange(3 * count, dtype=np.float32).reshape(count, 3) % 7
    return x, np.arange(count, dtype=np.float32)


@pytest.mark.parametrize(
    ("layout", "grains", "notice"),
    [
        (Layout(workers=7), [1, 1, 1, 0, 0, 0, 0], "4 workers will stand by"),
        (Layout(workers=1, servers=3), [3], None),
    ],
    ids=["workers", "servers"],
)
def test_spare_processes_change_nothing(layout, grains, notice, tmp_path):
    held_out = {"validation": examples(5), "test": examples(37)}
    job = write_job(tmp_path, JOB, train=examples(29), **held_out)
    run = train(job, tmp_path / "run", layout)
    assert_same_bits(run, train(job, tmp_path / "local"))
    assert run.metrics[0]["grains"] == grains
    notices = [line for line in run.stdout.splitlines() if "train.grain" in line]
    assert [line.partition(",")[0] for line in notices] == ([notice] if notice else [])

    for split, (x, y) in held_out.items():
        errors = x.astype(np.float64) @ run.model["0.weight"][0] + run.model["0.bias"] - y
        loss = np.mean(errors**2)
        assert run.result[split] == pytest.approx(
            {"loss": loss, "rmse": loss**0.5, "count": len(x)}
        )
    # Validation comes at each epoch's end, and every held-out set at the last step.
    evaluated = [sorted(held_out.keys() & line.keys()) for line in run.metrics]
    assert evaluated == [[], [], ["validation"], ["test", "validation"]]


def test_a_worker_that_stands_by_does_not_take_the_silence_for_a_fault(tmp_path):
    flags = ["--set=train.grain=64", "--set=train.steps=100000000", "--set=cluster.timeout=10"]
    # Compiling kernels is a long silence too, so it comes first.
    train(EXAMPLE, tmp_path / "warm", Layout(), flags[0], "--set=train.steps=2")
    tmp_path /= "run"
    with Run(EXAMPLE, tmp_path, Layout(workers=2, servers=1), *flags) as run:
        metrics = tmp_path / "metrics.jsonl"
        run.until(lambda: metrics.exists() and metrics.stat().st_size)
        outlasted = time.monotonic() + 11
        run.until(lambda: time.monotonic() > outlasted)
        run.process.terminate()
        assert run.finish() == (75, [])
