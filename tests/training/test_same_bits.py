"""The Fashion-MNIST models give one result on every layout, CPU and history."""

import functools
import signal
import sys

import numpy as np
import pytest

from tests.training.harness import (
    Layout,
    Run,
    assert_same_bits,
    train,
    train_on_other_cpus,
    write_job,
)

CLIP_NORM = 0.5
LAYOUTS = [
    Layout(threads=2),
    Layout(threads=3),
    Layout(workers=2),
    Layout(workers=3, unshared=True),
    *(Layout(workers, servers) for workers in (2, 3) for servers in (1, 2)),
    Layout(workers=2, threads=2, mpi=True, unshared=True),
    Layout(workers=3, servers=1, mpi=True),
]
# Training examples, batch and steps. The grain is 32, 8 and 8.
SIZES = {"usual": (333, None, 5), "tiny": (45, 32, 3), "long": (45, 32, 80)}


@pytest.fixture(scope="module", params=["mlp", "cnn"])
def reference(request, fashion, tmp_path_factory):
    """Gives the job of a size, and its run in local mode on one thread."""

    @functools.cache
    def run_once(size):
        examples, batch, steps = SIZES[size]
        job, splits = fashion(request.param, train=examples, test=examples // 3)
        batch = batch or job["train"]["batch"]
        job["train"] |= {"batch": batch, "steps": steps, "log_every": 1}
        job["updater"]["clip_norm"] = CLIP_NORM
        folder = tmp_path_factory.mktemp(request.param)
        path = write_job(folder, job, **splits)
        run = train(path, folder / "run")
        # The run is only a test if it clips, and goes on past a short last batch.
        assert all(line["gradient_norm"] > CLIP_NORM for line in run.metrics[:3])
        first, *middle, _ = (line["grains"] for line in run.metrics)
        assert min(middle) < first
        return path, run

    return run_once


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_any_layout(layout, reference, tmp_path):
    job, local = reference("usual")
    run = train(job, tmp_path / "run", layout)
    assert_same_bits(run, local)
    assert f"of {layout.threads} thread" in run.stdout
    if layout.workers > 1 and sys.platform == "linux":
        has_sent = run.metrics[1]["seconds"]["communication"] > 0
        assert has_sent == (layout.unshared or layout.servers > 0)
    sharers = np.count_nonzero(np.sum([line["grains"] for line in run.metrics], axis=0))
    assert sharers >= min(2, layout.workers)
    for line, alone in zip(run.metrics, local.metrics, strict=True):
        # A late worker's grains may be computed twice.
        assert len(line["grains"]) == layout.workers and sum(line["grains"]) >= sum(alone["grains"])


@pytest.mark.slow
def test_any_cpu(reference, tmp_path):
    job, local = reference("tiny")
    for run in train_on_other_cpus(job, tmp_path):
        assert_same_bits(run, local)


def test_killed_then_resumed_on_more_workers(reference, tmp_path):
    job, local = reference("long")
    with Run(job, tmp_path / "run", Layout(workers=2), "--set=train.checkpoint_every=3") as killed:
        killed.until_checkpoint()
        killed.process.kill()
        assert killed.finish() == (-signal.SIGKILL, [])
    saved = max(killed.checkpoints)
    assert saved < local.result["steps"]

    resumed = train(job, killed.out, Layout(workers=3))
    assert f"after step {saved}\n" in resumed.stdout
    assert_same_bits(resumed, local)
    workers = [len(line["grains"]) for line in resumed.metrics]
    assert workers == [2] * saved + [3] * (len(workers) - saved)
