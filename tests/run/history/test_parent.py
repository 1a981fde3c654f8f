"""Branches: each against a straight run, or against arithmetic done apart."""

import shutil
import tomllib

import numpy as np
import pytest

import singa_py
from singa_py.data.batches import Batches
from singa_py.errors import JobError
from singa_py.job import load_job, prepare
from singa_py.launch.cli.diff import diff
from singa_py.launch.cli.replay import replay
from singa_py.report.page import write_report
from singa_py.run.history.parent import ancestry
from singa_py.run.view import RunView
from tests.run.history.small_runs import (
    ADAM,
    JOB,
    LOCAL,
    NO_STOPPING,
    SAMPLES,
    STALE,
    assert_same_run,
    contents,
    copy_of_sample,
    result,
    train,
)
from tests.training import harness

KEEP = "train.keep_every=4"
THEN_SLOWER = "updater.schedule={type='piecewise', steps=[12], rates=[0.01]}"
JOBS = {
    "stopping": (),
    "average": (ADAM, "train.average=0.5"),
    "frozen": (NO_STOPPING, ADAM, "model.layers[2].frozen=true"),
    "stale": (ADAM, *STALE),
    "local": (ADAM, *LOCAL, "train.merge=nesterov"),
}


def branch(parent, out, *overrides, **options):
    return train(out, *overrides, f"train.branch_from={parent}", **options)


def replayed(run, *overrides):
    return replay(run, 0, None, ["cluster.threads=1", *overrides], None)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "first", KEEP)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_branch_is_the_straight_run_with_its_rates(job, tmp_path):
    first = train(tmp_path / "first", *job, KEEP, "train.steps=15")
    before = contents(first)
    slower = branch(f"{first}@12", tmp_path / "slower", *job, "updater.lr=0.01")
    assert_same_run(slower, train(tmp_path / "piecewise", *job, THEN_SLOWER))
    longer, straight = branch(first, tmp_path / "longer", *job), train(tmp_path / "straight", *job)
    assert_same_run(longer, straight)
    assert result(slower)["digest"] != result(straight)["digest"]
    assert diff([longer, straight], print) == 0
    assert contents(first) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "layout"),
    [
        ("stopping", harness.Layout(2)),
        ("stale", harness.Layout(2, servers=1)),
        ("local", harness.Layout(2, mpi=True)),
    ],
    ids=str,
)
def test_lengthening_and_branching_on_other_layouts(job, layout, tmp_path):
    first = train(tmp_path / "first", *JOBS[job], "train.steps=15")
    straight, flags = train(tmp_path / "straight", *JOBS[job]), [f"--set={x}" for x in JOBS[job]]
    harness.train(JOB, tmp_path / "branch", layout, *flags, "--from", first)
    assert_same_run(tmp_path / "branch", straight)
    assert_same_run(harness.train(JOB, first, layout, *flags).out, straight)


def test_a_branch_outlives_its_parent(tmp_path):
    job = *JOBS["frozen"], "train.checkpoint_every=3"
    first = train(tmp_path / "first", *job, stop_at=7)
    run = branch(first, tmp_path / "branch", *job, stop_at=10)
    straight = shutil.move(train(first, *job, "train.steps=30"), tmp_path / "straight")
    branch(straight, run, *job, stop_at=12)  # moved, and long past step 7
    branch(first, run, *job)  # gone
    assert ancestry(run) == [f"{first}@7"]
    moved = shutil.move(run, tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints")
    train(moved, job=moved / "job.toml")
    assert_same_run(train(moved, "train.steps=30", job=moved / "job.toml"), straight)
    with pytest.raises(JobError, match="resumes with the --from"):
        train(moved, *job, "train.steps=30")


def test_replay_and_report_follow_the_ancestry(parent, tmp_path, capfd):
    second = branch(f"{parent}@8", tmp_path / "second", "updater.lr=0.1", KEEP)
    third = branch(f"{second}@16", tmp_path / "third", "train.batch=16", ADAM)
    assert ancestry(third) == [f"{second}@16", f"{parent}@8"]
    assert replayed(third) == 0
    reached = [
        x.split(" reached")[0] for x in capfd.readouterr().out.splitlines() if "reached" in x
    ]
    legs = [("1 to 8", parent), ("9 to 16", second), ("17 to 24", third)]
    assert reached == [f"The replay of steps {steps} of {run}" for steps, run in legs]
    shutil.rmtree(second)
    assert replayed(third) == 0
    write_report([third], tmp_path / "report.html")
    assert "second@16, a branch of first@8" in (tmp_path / "report.html").read_text()


def test_another_batch_goes_on_from_the_same_example(parent, tmp_path):
    changes = ["train={batch=16, epochs=3}", f"train.branch_from={parent}@12"]
    training, theirs = prepare(load_job(JOB, changes)), prepare(load_job(JOB)).batches
    expected = np.concatenate([theirs.ids(t, 0, theirs.size(t)) for t in range(12, 24)])
    ours: Batches = training.batches
    taken = [ours.ids(t, 0, ours.size(t)) for t in range(12, training.steps)]
    assert np.concatenate(taken).tolist() == expected.tolist()
    assert result(train(tmp_path, *changes))["steps"] == 18


def test_a_new_updater_takes_a_first_step_of_its_own(parent, tmp_path):
    """Adam's first update moves each weight by the rate, if it counts from 1."""
    run = RunView(branch(f"{parent}@12", tmp_path, ADAM, stop_at=13))
    before, after = (run.checkpoint(step).tensors["model/4.weight"] for step in (12, 13))
    np.testing.assert_allclose(abs(after - before), 0.05, rtol=1e-3)


@pytest.mark.parametrize(
    "change", ["seed=9", "model.layers[2].frozen=true", "model.layers[0].sparse=false", "data"]
)
def test_a_branch_begins_with_its_parents_predictions(change, parent, tmp_path):
    if change == "data":  # another scale, and a category that sorts before the known ones
        header, *rows = (SAMPLES / "train.csv").read_text().splitlines()
        cells = dict(zip(header.split(","), rows[0].split(","), strict=True)) | {"item": "0"}
        (tmp_path / "new.csv").write_text("\n".join([header, ",".join(cells.values()), *rows[9:]]))
        change = f"data.train={tmp_path / 'new.csv'}"
    run = branch(f"{parent}@4", tmp_path / "run", change, KEEP)
    data = SAMPLES / "train.csv"
    ours, theirs = (singa_py.load(f"{x}@4").predict(data).values for x in (run, parent))
    assert ours.tolist() == theirs.tolist()
    assert singa_py.load(run).evaluate()["loss"] == result(run)["validation"]["loss"]


def test_a_frozen_layer_may_train_in_a_branch(tmp_path):
    first = train(tmp_path / "first", *JOBS["frozen"], "train.steps=8")
    run = branch(first, tmp_path / "run", NO_STOPPING, ADAM, KEEP)
    start, end = (RunView(run).checkpoint(step).tensors["model/2.weight"] for step in (8, 24))
    assert (start == singa_py.load(first)._trained.saved["2.weight"]).all()
    assert (start != end).all()


def test_a_table_from_init_from_keeps_its_unchanged_rows(parent, tmp_path):
    job = f"model.init_from={parent}", "seed=5"
    first = train(tmp_path / "first", *job, "train.steps=1")
    assert_same_run(branch(first, tmp_path / "run", *job), train(tmp_path / "straight", *job))
    with pytest.raises(JobError, match=r"model.init_from, and this job has other ones"):
        branch(first, tmp_path / "other", "seed=5")


@pytest.mark.parametrize("name", [f"format-{number}/stopped" for number in (1, 2, 3)])
def test_runs_of_older_formats_are_branched_from(name, parent, tmp_path):
    run = branch(copy_of_sample(name, tmp_path), tmp_path / "run")
    assert result(run) == result(parent)


def test_from_python_with_arrays(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    job = tomllib.loads("model = {layers=[{type='linear', units=1}], loss='mse'}")
    job |= {"data": {"train": (x, x[:, :1])}, "updater": {"type": "adam"}}
    short, longer = (job | {"train": {"batch": 8, "epochs": n}} for n in (1, 3))
    singa_py.train(short, tmp_path / "first", threads=1)
    ours = singa_py.train(longer, tmp_path / "run", threads=1, branch_from=tmp_path / "first")
    assert ours == singa_py.train(longer, tmp_path / "first", threads=1)


@pytest.mark.parametrize(
    ("named", "change", "message"),
    [
        (
            "@5",
            "seed=3",
            "no checkpoint of step 5. Name one that it kept: 4, 8, 12, 16, 18, 20, 24",
        ),
        ("-gone", "seed=3", "does not exist"),
        ("@8", "model.layers[2].units=5", r"'2.weight' has the shape \(3, 4\), but .* \(5, 4\)"),
        ("@8", "model.layers[0].units=5", "has the shape"),
        ("@8", "model.layers[2].bias=false", "it has the tensor '2.bias'"),
        ("@8", "train={batch=8, steps=24, mode='stale', staleness=1}", "cannot change it"),
        ("", "seed=3", "train.steps: .* has trained that long already"),
    ],
)
def test_what_cannot_be_a_branch_is_refused_before_any_work(
    named, change, message, parent, tmp_path
):
    with pytest.raises(JobError, match=message):
        branch(f"{parent}{named}", tmp_path / "run", change)
    assert not (tmp_path / "run").exists()


def test_a_branch_needs_its_own_folder_and_its_own_step(parent, tmp_path):
    with pytest.raises(JobError, match="needs a folder of its own"):
        branch(parent, parent)
    branch(f"{parent}@20", tmp_path)
    with pytest.raises(JobError, match=r"fingerprints.parent"):
        branch(f"{parent}@16", tmp_path)
