import json
import shutil
import sys
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from singa_py import JobError
from singa_py.report.page import write_report
from tests.report.samples import read_lines


def test_tensorboard_reads_each_logged_value_once(classifier, tmp_path):
    for _ in range(2):
        write_report([classifier], tmp_path / "page.html", tmp_path / "events")
    events = EventAccumulator(str(tmp_path / "events" / classifier.name)).Reload()
    lines = read_lines(classifier)
    expected = {
        f"{key}/train": [(line["step"], line[key]) for line in lines]
        for key in ("loss", "accuracy", "lr", "gradient_norm")
    } | {
        "loss/validation": [
            (x["step"], x["validation"]["loss"]) for x in lines if "validation" in x
        ],
        "accuracy/test": [(60, lines[-1]["test"]["accuracy"])],
        "seconds/compute": [(line["step"], line["seconds"]["compute"]) for line in lines],
    }
    for tag, points in expected.items():
        read = [(event.step, event.value) for event in events.Scalars(tag)]
        assert read == [(step, float(np.float32(value))) for step, value in points], tag


def test_events_have_the_real_time_even_if_the_log_lacks_it(classifier, tmp_path):
    def times(run):
        write_report([run], tmp_path / "page.html", tmp_path / "events")
        events = EventAccumulator(str(tmp_path / "events" / run.name)).Reload()
        return [event.wall_time for event in events.Scalars("loss/train")]

    older = shutil.copytree(classifier, tmp_path / "older")
    logged = [json.loads(line)["time"] for line in (older / "dates.jsonl").read_text().splitlines()]
    assert times(classifier) == logged
    assert (classifier / "job.toml").stat().st_mtime - 1 < logged[0] <= logged[-1] <= time.time()
    (older / "dates.jsonl").unlink()
    estimated = times(older)
    assert estimated[0] < estimated[-1] == (older / "metrics.jsonl").stat().st_mtime


def test_a_missing_extra_is_named(classifier, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(JobError, match="the extra `tensorboard`"):
        write_report([classifier], tmp_path / "page.html", tmp_path / "events")
    assert not list(tmp_path.iterdir())
