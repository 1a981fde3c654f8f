"""A dedicated server works from a summary, and reads no data."""

import shlex
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from singa_py.job import Training, load_job, prepare
from singa_py.job.building.summary import Summary
from singa_py.job.building.training import from_summary
from tests.reference import assert_same_bits
from tests.training.harness import SINGA_PY, Command, Layout, train, write_job

CODE = """\
import os
import numpy as np
from singa_py import graph as g, nn

class Doubled(nn.Uniform):
    def __call__(self, *arguments):
        return 2 * super().__call__(*arguments)

def load(root):
    with open(root / "readers", "a") as readers:
        print(os.getpid(), file=readers)
    ids = np.arange(80).reshape(40, 2) % 9
    return {"train": {"x": ids, "y": ids[:, 0] % 2}, "facts": {"words": ("a", b"b")}}

def model(batch, scope, initial):
    initial = eval(initial)
    table = scope.child("rows", lr_scale=np.float32(0.3)).table("t", [9, 3], initial, sparse=True)
    x = g.reshape(g.embedding(table, scope.ids("x")), [6])
    return g.cross_entropy(nn.Linear(2, name="out")(scope, x), scope.ids("y"))
"""


def python_job(folder, initial="nn.Normal(0.5)"):
    job = {
        "data": {"python": "code.py:load"},
        "model": {"python": "code.py:model", "static": True, "options": {"initial": initial}},
        "train": {"batch": 8, "steps": 6},
        "updater": {"type": "adam", "lr": 0.1},
    }
    path = write_job(folder, job)
    (folder / "code.py").write_text(CODE)
    return path


def readers(folder):
    count = len(set((folder / "readers").read_text().split()))
    (folder / "readers").unlink()
    return count


def test_a_summary_gives_the_same_run(tmp_path):
    save_file({"out.bias": np.ones(2, np.float32)}, tmp_path / "start.safetensors")
    job = load_job(python_job(tmp_path), ["model.init_from=start.safetensors"])
    training = prepare(job)
    spec = from_summary(job, Summary.decode(training.summary.encode()))
    assert not isinstance(spec, Training)
    assert (spec.record, spec.remarks) == (training.record, training.remarks)
    assert spec.declarations == training.declarations
    assert spec.summary.describe()["facts"] == training.summary.describe()["facts"]
    for name in training.declarations:
        assert_same_bits(spec.initial_value(name), training.initial_value(name))


@pytest.mark.parametrize(("initial", "reading"), [("nn.Normal(0.5)", 1), ("Doubled(0.5)", 3)])
def test_only_workers_read_the_data_unless_the_model_draws_its_own_way(initial, reading, tmp_path):
    job = python_job(tmp_path, initial)
    local = train(job, tmp_path / "local")
    assert readers(tmp_path) == 1
    served = train(job, tmp_path / "served", Layout(workers=1, servers=2))
    assert readers(tmp_path) == reading
    assert served.result == local.result
    assert (served.out / "model.json").read_bytes() == (local.out / "model.json").read_bytes()


def test_numpy_arguments_of_an_initial_value_are_not_sent(tmp_path):
    job = load_job(python_job(tmp_path, "nn.Uniform(np.float32(0.3), 0.1)"))
    assert not prepare(job).summary.can_be_sent


def test_a_further_server_needs_only_the_job_file(tmp_path):
    job = python_job(tmp_path / "whole")
    (tmp_path / "bare").mkdir()
    bare = shutil.copy(job, tmp_path / "bare")
    out = tmp_path / "run"
    with Command(*SINGA_PY, "server", job, "--out", out, "--servers=2", out=out) as first:
        words = shlex.split(first.line_with("workers join with"))
        join = words[words.index("--join") :]
        with (
            Command(*SINGA_PY, "server", bare, *join) as second,
            Command(*SINGA_PY, "worker", job, *join) as worker,
        ):
            assert [command.finish()[0] for command in (first, second, worker)] == [0, 0, 0]
    assert first.result == train(job, tmp_path / "local").result
