import json

import pytest

from singa_py.kernels import NUMERICS
from tests.training import golden
from tests.training.golden import NAMES, STORED, job_file, outcome
from tests.training.harness import Layout, train, train_on_other_cpus

GOLDEN = json.loads(STORED.read_text())


def test_the_stored_results_are_of_this_numerics_version():
    assert GOLDEN["numerics"] == NUMERICS, "run: python -m tests.training.golden --renew"


@pytest.mark.parametrize("name", NAMES)
def test_the_bits_have_not_changed(name, tmp_path):
    run = train(job_file(name, tmp_path), tmp_path / "run")
    assert outcome(run) == GOLDEN[name], "a change of bits must raise singa_py.kernels.NUMERICS"
    assert run.result["numerics"] == NUMERICS


@pytest.mark.parametrize(
    "name",
    [
        "images",
        "convolutions",
        "winograd",
        "halves",
        "tables",
        "sequences",
        "norms-and-noise",
        "activations",
        "encoder-decoder",
        "ragged",
    ],
)
@pytest.mark.slow
def test_other_cpus_give_the_stored_bits(name, tmp_path):
    for run in train_on_other_cpus(job_file(name, tmp_path), tmp_path):
        assert outcome(run) == GOLDEN[name], run.out.name


@pytest.mark.parametrize(
    "layout", [Layout(workers=2, threads=3), Layout(workers=3, servers=1, mpi=True)], ids=str
)
@pytest.mark.parametrize(
    "name",
    [
        "convolutions",
        "winograd",
        "halves",
        "encoder-decoder",
        "norms-and-noise",
        "activations",
        "ragged",
    ],
)
def test_other_layouts_give_the_stored_bits(name, layout, tmp_path):
    assert outcome(train(job_file(name, tmp_path), tmp_path / "run", layout)) == GOLDEN[name]


def test_sparse_tables_and_running_statistics_resume_on_another_layout(tmp_path):
    job, out = job_file("tables", tmp_path), tmp_path / "run"
    run = train(job, out, Layout(workers=2, servers=3), "--set=train.checkpoint_every=19")
    assert outcome(run) == GOLDEN["tables"]
    run.checkpoints[48].unlink()
    run = train(job, out, Layout(workers=3, mpi=True, unshared=True))
    assert "after step 38" in run.stdout
    assert outcome(run) == GOLDEN["tables"]


def test_the_standalone_check_fails_on_another_digest(tmp_path, monkeypatch, capsys):
    altered = tmp_path / "golden.json"
    altered.write_text(json.dumps(GOLDEN | {"plain-sgd": GOLDEN["plain-sgd"] | {"digest": "0"}}))
    monkeypatch.setattr(golden, "STORED", altered)
    monkeypatch.setattr(golden, "NAMES", ["plain-sgd", "binary-rmsprop"])
    with pytest.raises(SystemExit, match="The bits of plain-sgd are not"):
        golden.check()
    assert "binary-rmsprop: same bits" in capsys.readouterr().out
