"""Small runs in this process, of a model with a sparse table, batch norm and dropout."""

import json
import shutil
from pathlib import Path

from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run

SAMPLES = Path(__file__).parents[1] / "samples"
JOB = SAMPLES / "job.toml"
NO_STOPPING = "train={batch=8, grain=4, log_every=10, steps=24}"
ADAM = "updater={type='adam', lr=0.05}"
STALE = ("train.mode=stale", "train.staleness=2")
LOCAL = ("train.mode=local", "train.groups=2", "train.period=2")


def train(out, *overrides, job=JOB, stop_at=None):
    changes = [*overrides, "cluster.threads=1"]
    outcome = run(RunSpec(str(job), changes, str(out), stop_at), None)
    assert outcome == (0 if stop_at is None else 75), outcome
    return out


def copy_of_sample(name, folder):
    return shutil.copytree(SAMPLES / name, folder / "sample")


def result(folder):
    return json.loads((folder / "result.json").read_text())


def lines(folder):
    blank = dict.fromkeys(["grains", "seconds", "worker_seconds"])
    return [json.loads(x) | blank for x in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(ours, straight):
    assert result(ours) == result(straight)
    assert lines(ours) == lines(straight)
    assert (ours / "trail.bin").read_bytes() == (straight / "trail.bin").read_bytes()
