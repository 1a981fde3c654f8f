"""A model's own modules: importing them, and the copy that its run keeps."""

import re
import shutil
import sys

import pytest

import singa_py
from singa_py import JobError
from tests.reference import normal
from tests.use.runs import command, saved

X = normal(0, 16, 2)
FILES = {
    "net/model.py": """\
import random
import parts.scale
from singa_py import graph as g, nn
from beside import SHIFT

def model(batch, scope):
    from elsewhere import POWER
    output = nn.Linear(2, name="out")(scope, scope.input("x")) * parts.scale.FACTOR + SHIFT
    return {"loss": g.square(output) * POWER, "output": output}
""",
    "net/beside.py": """\
from pathlib import Path
SHIFT = int(Path(__file__).with_name("n").read_text())
""",
    "net/parts/scale.py": "from .base import BASE\nFACTOR = BASE + 1\n",
    "net/parts/base.py": "BASE = 2\n",
    "net/random.py": "raise SystemExit('the standard library comes first')\n",
    "net/n": "4",
    "lib/elsewhere/__init__.py": "POWER = 3\n",
}
KEPT = {"model.py", "beside.py", "parts/scale.py", "parts/base.py", "elsewhere/__init__.py"}


@pytest.fixture
def train(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    split = saved(tmp_path, x=X)
    job = {
        "data": {"train": split, "test": split},
        "model": {"python": f"{tmp_path}/net/model.py:model"},
        "train": {"batch": 8, "steps": 2},
        "updater": {"type": "sgd", "lr": 0.001},
    }
    return lambda out, **layout: singa_py.train(job, tmp_path / out, threads=1, **layout)


def kept(run):
    return {str(x.relative_to(run / "sources")) for x in (run / "sources").rglob("*.py")}


def test_a_run_is_used_from_its_copy_whatever_becomes_of_the_files(train, tmp_path, capfd):
    first, run = train("run"), tmp_path / "run"
    assert kept(run) == KEPT
    assert not {"beside", "parts", "elsewhere"} & sys.modules.keys()
    (tmp_path / "net/parts/base.py").write_text("BASE = 5\n")
    second = train("second")
    assert second["digest"] != first["digest"]
    with pytest.raises(JobError, match=r"fingerprints\.imports"):
        train("run")

    (tmp_path / "net/model.py").write_text("# A comment.\n" + FILES["net/model.py"])
    shutil.rmtree(tmp_path / "lib")
    moved = run.rename(tmp_path / "moved")
    for folder, result in (moved, first), (tmp_path / "second", second):
        assert singa_py.load(folder).evaluate()["loss"] == result["test"]["loss"]
    assert singa_py.train(moved / "job.toml", moved, threads=1) == first
    assert command(capfd, "replay", moved)[0] == 0

    (moved / "sources/parts/base.py").write_text("BASE = 6\n")
    with pytest.raises(JobError, match="imports has changed since training"):
        singa_py.load(moved)


def test_a_run_with_no_copy_loads_and_resumes(train, tmp_path):
    result, run = train("run"), tmp_path / "run"
    shutil.rmtree(run / "sources")
    (run / "job.toml").write_text(re.sub("imports = .*\n", "", (run / "job.toml").read_text()))
    assert singa_py.load(run).evaluate()["loss"] == result["test"]["loss"]
    assert train("run") == result
    assert kept(run) == KEPT


def test_a_dedicated_server_keeps_the_copy(train, tmp_path):
    (tmp_path / "lib/elsewhere").rename(tmp_path / "net/elsewhere")
    assert train("served", servers=1) == train("alone")
    assert kept(tmp_path / "served") == KEPT


def test_a_mistake_in_a_module_has_its_place(train, tmp_path):
    (tmp_path / "net/parts/base.py").write_text("\nBASE = (\n")
    with pytest.raises(JobError, match=r"parts/base\.py, line 2: SyntaxError"):
        train("run")
