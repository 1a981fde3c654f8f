"""`replay`, and `diff` on runs that were trained."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

import singa_py
from singa_py.errors import JobError, UserError
from singa_py.launch.cli.diff import diff
from singa_py.launch.cli.replay import replay
from singa_py.optim.updaters import Updater
from singa_py.run import RunFolder, checkpoints
from tests.run.folders import flip_bit
from tests.run.sample_runs import JOB, SAMPLES
from tests.training.harness import CHECKOUT, WAIT

MODES = {
    "sync": {},
    "stale": {"staleness": 2},
    "local": {"groups": 3, "period": 2, "merge": "nesterov"},
    "async": {"groups": 3},
}


def train(out, mode="sync", sparse=True, lr=0.3, **layout):
    job = tomllib.loads(JOB.read_text())
    job["data"]["root"] = str(SAMPLES)
    job["train"] |= {"mode": mode, **MODES[mode]}
    job["model"]["layers"][0]["sparse"] = sparse
    job["updater"]["lr"] = lr
    singa_py.train(job, out, threads=1, **layout)
    return out


def contents(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


@pytest.fixture
def again(tmp_path, monkeypatch):
    """Replays in this process, and checks that it leaves no trace."""
    (scratch := tmp_path / "scratch").mkdir()

    def again(run, start=0, end=None, *overrides):
        before = contents(run)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(tempfile, "tempdir", str(scratch))
                return replay(run, start, end, ["cluster.threads=1", *overrides], None)
        finally:
            assert contents(run) == before and not list(scratch.iterdir())

    return again


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("replay") / "run")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_replays_whole_and_between_checkpoints(mode, sparse, again, tmp_path, capsys):
    run = train(tmp_path / "run", mode, sparse)
    digest = json.loads((run / "result.json").read_text())["digest"]
    assert again(run) == 0
    assert capsys.readouterr().out.endswith(f"reached the recorded digest {digest}\n")
    assert again(run, 12, 18) == again(run, 18) == 0
    if sparse:
        lines = []
        assert diff([run, train(tmp_path / "other", mode, lr=0.2)], lines.append) == 1
        assert "updater.lr: 0.3 against 0.2" in lines[0] and "first recorded difference" in lines[1]


def test_async_run_of_several_workers_replays_on_other_layouts(again, tmp_path):
    run = train(tmp_path / "run", "async", workers=3, servers=1)
    assert again(run) == again(run, 12, 24) == 0
    mpiexec = Path(sys.executable).with_name("mpiexec")
    launches = [([], ["--workers=2", "--from=12", "--to=18"])]
    launches += [([mpiexec, "-n", "2"], ["--to=18"])] * mpiexec.exists()
    for launcher, flags in launches:
        command = [*launcher, sys.executable, "-m", "singa_py", "replay", run, *flags]
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=WAIT)
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.count("reached the recorded state") == 1

    flip_bit(run / "trail.bin", -1)
    with pytest.raises(JobError, match=r"trail\.bin lacks step 24"):
        again(run)
    assert again(run, 12, 18) == 0


@pytest.mark.parametrize("version", sorted(path.name for path in SAMPLES.glob("format-*")))
def test_stored_runs_replay_finished_stopped_and_resumed(version, again, tmp_path):
    samples = shutil.copytree(SAMPLES, tmp_path / "samples")
    finished, stopped = samples / version / "finished", samples / version / "stopped"
    assert again(finished) == again(finished, 12, 18) == 0
    assert again(stopped) == 0
    singa_py.train(samples / "job.toml", stopped, threads=1)
    assert again(stopped, 0, 18) == 0
    assert diff([finished, stopped], print) == 0


def test_computing_otherwise_is_caught_with_its_step(run, again, monkeypatch, capsys):
    calls, clip_factor = iter(range(1, 99)), Updater.clip_factor
    monkeypatch.setattr(
        Updater, "clip_factor", lambda *given: clip_factor(*given) / (1 + (next(calls) == 7))
    )
    status, message = again(run)
    assert status == 1 and "did not reach what the run recorded" in message
    output = capsys.readouterr().out
    assert "first recorded difference is at step 8: the gradient of " in output
    assert "Final models: " in output


def test_one_wrong_bit_of_updater_state_is_caught(run, again, capsys):
    saved, job_text = checkpoints.read(checkpoints.newest_first(run / "checkpoints")[18])
    name = max(name for name in saved.tensors if name.startswith("updater/"))
    saved.tensors[name] = saved.tensors[name].copy()
    saved.tensors[name].view("u4")[..., 0] ^= 1
    older = dataclasses.replace(saved, numerics=0)
    checkpoints.write(run / "checkpoints", older, job_text, saved.chain.deltas)
    status, message = again(run, 12, 18)
    assert status == 1 and "numerics version 0" in message
    output = capsys.readouterr().out
    assert "The trails agree on steps 13 to 18." in output and f"{name} differs first" in output


def test_moved_data_is_found_and_other_data_refused(run, again, tmp_path):
    moved = shutil.copytree(SAMPLES, tmp_path / "moved")
    assert again(run, 18, None, f"data.root={moved}") == 0
    (moved / "train.csv").write_text((moved / "train.csv").read_text().replace(".5,", ".75,", 1))
    with pytest.raises(JobError, match=r"not the job that .* ran:\n  fingerprints\.train"):
        again(run, 0, None, f"data.root={moved}")


def test_what_cannot_be_replayed_is_refused(run, again):
    def refusal(*arguments):
        with pytest.raises(JobError) as refused:
            again(run, *arguments)
        return str(refused.value)

    assert "no checkpoint of step 5. Name one that it kept: 12, 18, 24." in refusal(5)
    assert "ends at step 12" in refusal(18, 12)
    assert "updater.lr: was 0.3, now 0.1" in refusal(0, None, "updater.lr=0.1")
    shutil.rmtree(run / "checkpoints/rows")
    assert "is damaged" in refusal(0, 18)
    shutil.rmtree(run / "checkpoints")
    os.remove(run / "result.json")
    assert "no checkpoint to reach" in refusal()


def test_signal_gives_no_verdict(run, again, monkeypatch):
    monkeypatch.setattr(RunFolder, "log", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(UserError, match="stopped by a signal") as stopped:
        again(run, 0, 18)
    assert stopped.value.status == 75
