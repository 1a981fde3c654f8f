"""`--profile` accounts for every process, and changes no bit."""

import json
import re

import pytest

from tests.training.golden import STORED, job_file, outcome
from tests.training.harness import Layout, train


def test_a_profile_has_each_process_and_op(tmp_path):
    run = train(job_file("images", tmp_path), tmp_path / "run", Layout(2, 1), "--profile")
    assert outcome(run) == json.loads(STORED.read_text())["images"]
    shares = dict(re.findall(r"^([a-z_0-9 ]+?) +[\d.,]+ +([\d.]+)%$", run.stdout, re.MULTILINE))
    assert {"conv2d", "conv2d backward", "linear backward"} <= shares.keys()
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=2)

    events = json.loads((run.out / "trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert list(names.values()) == ["server 0", "worker 0", "worker 1"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {names[x["pid"]] for x in spans if x["name"] == "conv2d"} == {"worker 0", "worker 1"}
    assert all(re.search(rf"^{name}( +[\d.,]+){{5}}$", run.stdout, re.M) for name in names.values())
    # On one clock, an op lies within a computing phase of its own process.
    op = next(x for x in spans if x["name"] == "linear backward")
    phases = [x for x in spans if (x["pid"], x["name"]) == (op["pid"], "compute")]
    assert any(x["ts"] <= op["ts"] <= x["ts"] + x["dur"] for x in phases)
