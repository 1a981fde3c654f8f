"""A pretrained model's run: its folder, its layouts, and the commands that read it."""

import json
import shutil
import tomllib

import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py.errors import JobError
from singa_py.export.command import export
from singa_py.hub import file_digest
from tests.pretrained import synthetic
from tests.training.golden import STORED, job_file, outcome
from tests.training.harness import Layout, train
from tests.use.runs import command

BERT, LLAMA = synthetic.JOBS
GOLDEN = json.loads(STORED.read_text())


def trained(name, folder):
    job = job_file(name, folder)
    return job, singa_py.train(job, folder / "run", threads=1), folder / "run"


@pytest.mark.parametrize(
    "name", [*(pytest.param(x, marks=pytest.mark.slow) for x in (BERT, synthetic.PROMPTS)), LLAMA]
)
def test_workers_and_a_server_resume_with_the_same_bits(name, tmp_path):
    job, out = job_file(name, tmp_path), tmp_path / "run"
    run = train(job, out, Layout(workers=3, servers=1), "--set=train.checkpoint_every=3")
    assert outcome(run) == GOLDEN[name]
    for step in (6, 8):
        run.checkpoints[step].unlink()
    (out / "result.json").unlink()
    assert singa_py.train(job, out, threads=1)["digest"] == GOLDEN[name]["digest"]


@pytest.mark.slow
@pytest.mark.parametrize("name", synthetic.JOBS)
def test_mpi_gives_the_same_bits(name, tmp_path):
    run = train(job_file(name, tmp_path), tmp_path / "run", Layout(workers=2, mpi=True))
    assert outcome(run) == GOLDEN[name]


def test_a_whole_model_needs_its_original_no_more(tmp_path):
    _, result, run = trained(BERT, tmp_path)
    original = load_file(tmp_path / "base/model.safetensors")
    fingerprints = tomllib.loads((run / "job.toml").read_text())["fingerprints"]
    for file in ("config.json", "model.safetensors"):
        assert fingerprints[f"pretrained/{file}"] == file_digest(tmp_path / "base" / file)
    shutil.rmtree(tmp_path / "base")
    model, frozen = load_file(run / "model.safetensors"), "bert.embeddings.word_embeddings.weight"
    assert model.keys() == {*original, "classifier.weight", "classifier.bias"}
    assert [name for name in original if (model[name] == original[name]).all()] == [frozen]
    assert not (run / "frozen.safetensors").exists()
    assert singa_py.load(run).evaluate()["loss"] == result["test"]["loss"]

    export(run, tmp_path / "again", "transformers")
    job = tomllib.loads((tmp_path / "job.toml").read_text())
    job["data"]["root"], job["model"]["pretrained"] = str(tmp_path), str(tmp_path / "again")
    job["updater"] = {"type": "sgd", "lr": 1e-30}
    again = singa_py.train(job, tmp_path / "second", threads=1)
    assert again["test"]["loss"] == pytest.approx(result["test"]["loss"], abs=1e-6)

    (run / "sources/pretrained/config.json").write_text(json.dumps(synthetic.BERT | {"a": 1}))
    with pytest.raises(JobError, match="is damaged"):
        singa_py.load(run)


def test_lora_keeps_only_adapters_and_checks_its_original(tmp_path, monkeypatch):
    job, result, run = trained(LLAMA, tmp_path)
    assert all("lora_" in name for name in load_file(run / "model.safetensors"))
    assert not any("embed" in name for x in run.glob("checkpoints/*.*") for name in load_file(x))
    shutil.copytree(tmp_path / "base", tmp_path / "moved")
    weights = tmp_path / "base/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    with pytest.raises(JobError, match=r"its model\.safetensors differs"):
        singa_py.load(run).evaluate()
    with pytest.raises(JobError, match=r"pretrained/model\.safetensors: the data or file differs"):
        singa_py.train(job, run)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(JobError, match=r"new place with --set model\.pretrained"):
        singa_py.load(run).evaluate()
    monkeypatch.chdir(tmp_path)
    moved = singa_py.load(run, overrides=["model.pretrained=moved"])
    assert moved.evaluate()["loss"] == result["test"]["loss"]


@pytest.mark.parametrize("name", synthetic.JOBS)
def test_check_graph_and_report(name, tmp_path, capfd):
    job, _, run = trained(name, tmp_path)
    layer = "bert.encoder.layer.1" if name == BERT else "model.layers.1"
    status, table, _ = command(capfd, "check", job)
    assert not status and f"\n{layer} " in table and "parameters are trained" in table
    assert "attention" in command(capfd, "graph", job)[1]
    assert not command(capfd, "report", run, "-o", tmp_path / "report.html")[0]
    assert layer in (tmp_path / "report.html").read_text()


def test_exports_that_cannot_be_made_leave_nothing(tmp_path, capfd):
    _, _, run = trained(BERT, tmp_path)
    before = sorted(tmp_path.rglob("*"))
    for out, library, words in [
        ("out", "peft", "has no model.lora"),
        ("out", "sentence-transformers", 'is for "embed"'),
        ("base", "transformers", "is not an empty folder"),
    ]:
        status, _, message = command(capfd, "export", run, tmp_path / out, "--format", library)
        assert status == 2 and words in message
    assert sorted(tmp_path.rglob("*")) == before
