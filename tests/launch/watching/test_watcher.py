"""`on_metrics`: each line once and in order, and a stop at the very line that asks for it."""

import json
import os
import signal
import threading
import time

import pytest

import singa_py
from singa_py.random import Stream

X = Stream(0).normal((96, 3))
SLOW = pytest.mark.slow
LAYOUTS = [
    ({}, {}),
    pytest.param({"workers": 2}, {}, marks=SLOW),
    pytest.param({"workers": 1, "servers": 1}, {"mode": "stale", "staleness": 2}, marks=SLOW),
]


def train(out, on_metrics=None, layout=(), keys=(), cluster=()):
    job = {
        "data": {"train": (X, X[:, 0] > 0), "validation_share": 0.25},
        "model": {"layers": [{"type": "linear", "units": 2}], "loss": "cross_entropy"},
        "train": {"batch": 24, "steps": 15, "log_every": 3, **dict(keys)},
        "updater": {"type": "adam", "lr": 0.05},
        "cluster": dict(cluster),
    }
    return singa_py.train(job, out, threads=1, on_metrics=on_metrics, **dict(layout))


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("layout", "keys"), LAYOUTS)
def test_a_run_stops_at_the_line_and_resumes(tmp_path, layout, keys):
    seen, run, pruned = [], tmp_path / "run", LookupError("pruned")

    def watch(line):
        assert threading.current_thread() is threading.main_thread()
        seen.append(line)
        if line["step"] == 9:
            raise pruned
        return line["step"] in (3, 15)

    assert train(run, watch, layout, keys) == {"stopped": True, "steps": 3} | seen[0]
    assert singa_py.load(run).step == 3
    with pytest.raises(LookupError) as caught:
        train(run, watch, layout, keys)
    assert caught.value is pruned and singa_py.load(run).step == 9
    assert train(run, watch, layout, keys) == train(tmp_path / "straight", keys=keys)
    assert seen == logged(run) and [line["step"] for line in seen] == [3, 6, 9, 12, 15]


def test_the_function_may_use_the_run(tmp_path):
    steps = []

    def watch(line):
        if line["step"] == 12:
            midway = singa_py.load(tmp_path / "run")
            steps.append((midway.step, len(midway.predict(X).values)))

    watched = train(tmp_path / "run", watch, keys={"checkpoint_every": 3})
    assert watched == train(tmp_path / "straight")
    assert steps in ([(6, 96)], [(9, 96)])  # the last save may still be under way


@SLOW
def test_neither_a_crash_nor_a_slow_function_repeats_a_line(tmp_path):
    steps, run = [], tmp_path / "run"

    def watch(line):
        steps.append(line["step"])
        if line["step"] == 6:
            os.kill(json.loads((run / "processes.json").read_text())[0]["pid"], signal.SIGKILL)
        if line["step"] == 12:
            time.sleep(6)

    result = train(run, watch, {"workers": 2}, cluster={"freeze_timeout": 5})
    assert steps == [3, 6, 9, 12, 15] and result == train(tmp_path / "straight")
    assert "SIGKILL" in (faults := (run / "faults.jsonl").read_text()) and "froze" not in faults


def test_a_loaded_run_shows_its_report_in_a_frame(tmp_path):
    train(tmp_path / "<b>run")
    page = singa_py.load(tmp_path / "<b>run")._repr_html_()
    assert page.startswith("<iframe sandbox") and page.count("<") == 2
    assert "&lt;svg" in page and "&amp;lt;b&amp;gt;run" in page


def test_an_async_function_is_refused(tmp_path):
    async def log(line):
        pass

    with pytest.raises(singa_py.JobError, match="async"):
        train(tmp_path / "run", log)
    assert not (tmp_path / "run").exists()
