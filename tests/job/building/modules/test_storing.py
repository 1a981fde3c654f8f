"""A module is imported once. After that, its run needs neither PyTorch nor the code."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest

import singa_py
from singa_py import JobError
from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run as run_job
from singa_py.random import Stream
from tests.training import harness
from tests.training.harness import CHECKOUT, SINGA_PY, Command, Layout
from tests.use.runs import command

pytest.importorskip("torch")

NET = """
from pathlib import Path

import numpy as np
import torch
from blocks import hidden


class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        with open(Path(__file__).with_name("built"), "a") as log:
            log.write("once ")
        self.hidden, self.head = hidden(width), torch.nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.hidden(x))


def examples(root):
    x, y = (torch.tensor(np.load(root / f"train-{name}.npy")) for name in "xy")
    return {"train": torch.utils.data.TensorDataset(x, y)}
"""
BLOCKS = """
from torch import nn

def hidden(width):
    return nn.Sequential(nn.LazyLinear(width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))
"""
JOB = {
    "data": {"holdout": 0.25},
    "model": {"torch": "net.py:Net", "options": {"width": 6}, "loss": "cross_entropy"},
    "train": {"batch": 12, "grain": 4, "steps": 6},
    "updater": {"type": "adam", "lr": 0.05},
}
X = Stream(0).normal((48, 3))
Y = (X[:, 0] > 0).astype(np.int64)


def write(folder):
    job = harness.write_job(folder, JOB, train=(X, Y))
    (folder / "net.py").write_text(NET)
    (folder / "blocks.py").write_text(BLOCKS)
    return job


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """A folder with the job, its finished run, and a run that stopped halfway."""
    folder = tmp_path_factory.mktemp("begun")
    job = write(folder)
    run_job(RunSpec(str(job), ["cluster.threads=1"], str(folder / "run"), stop_at=3), None)
    singa_py.train(job, folder / "whole", threads=1)
    return folder


@pytest.fixture
def expected(begun):
    return json.loads((begun / "whole" / "result.json").read_text())


@pytest.fixture
def moved(begun, tmp_path, monkeypatch):
    """A copy of that folder, on a machine without PyTorch."""
    monkeypatch.chdir(shutil.copytree(begun, tmp_path / "moved"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch"]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if name.endswith((".importer", ".importing"))]:
        monkeypatch.delitem(sys.modules, name)
    return tmp_path / "moved"


@pytest.mark.parametrize("how", ["same command", "code gone", "own job"])
def test_it_resumes_without_pytorch(moved, expected, capfd, how):
    if how != "same command":
        (moved / "net.py").unlink()
    assert singa_py.train("run/job.toml" if how == "own job" else "job.toml", "run") == expected
    assert "after step 3" in capfd.readouterr().out


def test_every_command_works_without_pytorch(moved, expected, capfd):
    onnxruntime = pytest.importorskip("onnxruntime")
    (moved / "net.py").unlink()

    def printed(*words):
        status, output, errors = command(capfd, *words)
        assert not status, errors
        return output

    assert "BatchNorm1d" in printed("check", "whole/job.toml")
    assert "batch_norm" in printed("graph", "whole/job.toml")
    assert expected["digest"] in printed("replay", "whole", "--threads=1")
    shutil.rmtree("whole/inputs")
    assert json.loads(printed("eval", "whole", "--json"))["loss"] == expected["test"]["loss"]
    printed("report", "whole")
    assert "BatchNorm1d" in (moved / "report.html").read_text()
    printed("predict", "whole", "train-x.npy", "-o", "out.csv")
    printed("export", "whole", "model.onnx")
    [exported] = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"x": X})
    predicted = np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, 1:]
    np.testing.assert_allclose(exported, predicted, atol=1e-5)
    with pytest.raises(JobError, match="needs PyTorch"):
        singa_py.load("whole").state_dict()


@pytest.mark.parametrize(
    "keys",
    [
        ["mode=stale", "staleness=1"],
        ["mode=local", "groups=2", "period=3"],
        ["mode=async", "groups=2"],
    ],
)
def test_every_mode(moved, capfd, expected, keys):
    flags = [f"--set=train.{key}" for key in keys]
    assert command(capfd, "train", "run/job.toml", "--out=new", "--threads=1", *flags)[0] == 0
    assert singa_py.load("new").evaluate()["loss"] != expected["test"]["loss"]


@pytest.mark.parametrize(
    ("edited", "words", "message"),
    [
        ("net.py", ["job.toml"], "different job:\n  model.torch: .*net.py has been edited"),
        ("blocks.py", ["job.toml"], "different job:\n  model.torch: .*blocks.py has been edited"),
        (None, ["job.toml", "--set=model.options.width=7"], "different job:\n  model.options"),
        (None, ["job.toml", "--set=model.torch=net.py:Other"], "different job:\n  model.torch"),
        (None, ["job.toml", "--set=seed=1"], "(?s)different job.*seed: was 0"),
        (None, ["job.toml", "--out=new"], r"needs PyTorch.*singa-py\[torch\]"),
        (None, ["run/job.toml", "--set=model.options.width=7"], 'built with {"width": 6}'),
        (None, ["run/job.toml", "--set=data.train.x=train-y.npy"], r"takes x as float32 \(3,\)"),
        ("run/inputs/module.safetensors", ["run/job.toml"], "cannot use .*module.safetensors"),
    ],
)
def test_another_module_is_refused(moved, capfd, edited, words, message):
    if edited:
        with (moved / edited).open("a") as file:
            file.write("WIDTH = 2\n")
    status, _, errors = command(capfd, "train", "--out=run", *words)
    with pytest.raises(JobError, match=message):
        raise JobError(errors)
    assert status == 2


def test_the_examples_of_data_python_are_kept(tmp_path, expected, monkeypatch):
    job = JOB | {"data": {"python": "net.py:examples", "holdout": 0.25}}
    monkeypatch.chdir(write(tmp_path).parent)
    assert singa_py.train(job, "run", threads=1) == expected
    (tmp_path / "net.py").unlink()
    for again in (job, "run/job.toml"):
        assert singa_py.train(again, "run", threads=1) == expected


SCRIPT = """
import numpy as np, torch, singa_py
from net import Net

torch.set_num_threads(2)
torch.ones(512, 512) @ torch.ones(512, 512)  # starts PyTorch's threads

class Inline(Net):
    pass

examples = torch.utils.data.TensorDataset(*(torch.tensor(np.load(f"train-{n}.npy")) for n in "xy"))
job = {job}
job["data"]["train"], job["model"]["torch"] = examples, Inline
singa_py.train(job, "run", workers=3, servers=1, threads=1)
"""


@pytest.mark.slow
def test_a_class_in_a_script_trains_on_workers(tmp_path, expected, monkeypatch):
    monkeypatch.chdir(write(tmp_path).parent)
    (tmp_path / "script.py").write_text(SCRIPT.replace("{job}", repr(JOB)))
    with Command(sys.executable, "script.py", out=tmp_path / "run") as script:
        assert script.succeed().result == expected
    assert (tmp_path / "built").read_text() == "once "


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(2, mpi=True), Layout(1, 2, mpi=True)], ids=str)
def test_one_rank_imports(tmp_path, expected, layout):
    assert harness.train(write(tmp_path), tmp_path / "run", layout).result == expected
    assert (tmp_path / "built").read_text() == "once "


@pytest.mark.slow
def test_hosts_without_pytorch_resume_and_join(moved, expected):
    (moved / "blocked").mkdir()
    (moved / "blocked" / "torch.py").write_text("raise ImportError('there is no PyTorch here')")
    (moved / "net.py").unlink()
    env = {"PYTHONPATH": f"{moved / 'blocked'}:{CHECKOUT}"}
    with Command(
        *SINGA_PY, "server", "job.toml", "--out=run", out=moved / "run", env=env
    ) as server:
        invited = shlex.split(server.line_with("workers join with").partition("singa-py ")[2])
        with Command(*SINGA_PY, *invited, "--threads=1", env=env) as worker:
            assert worker.finish()[0] == 0
        assert server.succeed().result == expected
