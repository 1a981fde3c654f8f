"""A sparse table that is too large to read."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from singa_py import JobError
from singa_py.job import load_job, prepare
from singa_py.run import digest
from tests.training.harness import write_job


def job_of(folder, rows, *overrides, sparse=True):
    table = {"type": "embedding", "rows": rows, "units": 16, "sparse": sparse}
    job = {
        "model": {"layers": [table, {"type": "flatten"}], "loss": "cross_entropy"},
        "train": {"batch": 2, "steps": 8},
        "updater": {"type": "adam", "lr": 0.1},
    }
    data = np.array([[0, 3], [7, 1]]), np.array([0, 1])
    return load_job(write_job(folder, job, train=data), overrides)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's /proc")
def test_an_initial_table_is_checked_and_stays_in_its_file(tmp_path):
    table, path = np.arange(300_000 * 16, dtype=np.float32).reshape(-1, 16), tmp_path / "start"
    save_file({"0.weight": table}, path)
    job = job_of(tmp_path, len(table), "model.init_from=start")
    training, mappings = prepare(job), Path("/proc/self/smaps").read_text()
    assert re.findall(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", mappings, re.DOTALL) == ["0"]
    assert np.array_equal(training.initial["0.weight"][-9:], table[-9:])
    assert training.record["fingerprints"]["init_from"] == digest({"0.weight": table})
    table[-1, -1] = np.nan
    save_file({"0.weight": table}, path)
    with pytest.raises(JobError, match=r"NaN or infinity in '0\.weight'"):
        prepare(job)
