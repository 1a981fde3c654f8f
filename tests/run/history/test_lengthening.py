"""A run that is made longer ends as one that was that long from the start."""

import shutil

import pytest

from singa_py.errors import JobError
from singa_py.launch.cli.diff import diff
from singa_py.run import RunFolder
from singa_py.run.view import RunView
from tests.run.history.small_runs import (
    ADAM,
    LOCAL,
    NO_STOPPING,
    STALE,
    assert_same_run,
    contents,
    copy_of_sample,
    result,
    train,
)

COSINE = "updater.schedule={type='cosine', warmup=6}"
JOBS = {
    "adam": (NO_STOPPING, ADAM),
    "evaluated": (NO_STOPPING, "train.eval_every=13", "data.test=validation.csv"),
    "stopping": ("train.early_stopping.every=4",),
    "impatient": ("train.early_stopping={every=10, patience=1, min_delta=1e9}",),
    "average": ("train.average=0.5", "train.early_stopping.every=5"),
    "step schedule": ("updater.schedule={type='step', step_size=5, warmup=2}",),
    "stale": (ADAM, *STALE),
    "local": (ADAM, *LOCAL, "train.merge=nesterov", "train.keep_checkpoints=1"),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_lengthened_run_is_the_straight_one(job, tmp_path):
    for steps in (3, 13, 20, 23):
        train(tmp_path / "run", *job, f"train.steps={steps}")
        if steps in (13, 23):
            straight = train(tmp_path / str(steps), *job, f"train.steps={steps}")
            assert_same_run(tmp_path / "run", straight)
            assert diff([tmp_path / "run", straight], print) == 0


def test_the_best_model_outlasts_a_better_one_at_the_earlier_end(tmp_path):
    job = "train.early_stopping={every=2, patience=99, goal='max'}", "updater.lr=0.01"
    assert result(train(tmp_path / "run", *job, "train.steps=3"))["best_step"] == 3
    train(tmp_path / "two", *job, "train.steps=2")
    best, model = (RunView(tmp_path / x).checkpoint(n).tensors for x, n in [("run", 3), ("two", 2)])
    assert (best["best/2.weight"] == model["model/2.weight"]).all()


def test_more_epochs_take_only_the_new_steps(tmp_path, capfd):
    train(tmp_path, "train={batch=8, epochs=1}")
    first = result(tmp_path)["steps"]
    train(tmp_path, "train={batch=8, epochs=2}")
    assert result(tmp_path)["steps"] == 2 * first
    assert f"after step {first}\n" in capfd.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("dies_in", ["keep_sources", "save", "finish"])
@pytest.mark.parametrize("job", ["stopping", "local"])
def test_a_crash_while_lengthening_loses_nothing(job, dies_in, tmp_path, monkeypatch):
    short, longer = (*JOBS[job], "train.steps=13"), (*JOBS[job], "train.steps=17")
    run = train(tmp_path / "run", *short)
    original = shutil.copytree(run, tmp_path / "original")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, dies_in, lambda *_: 1 / 0)
        train(run, *longer)
    assert not (run / "result.json").exists()
    if dies_in != "finish":
        assert_same_run(train(shutil.copytree(run, tmp_path / "back"), *short), original)
    assert_same_run(train(run, *longer), train(tmp_path / "straight", *longer))


@pytest.mark.parametrize(("job", "stop_at", "steps"), [((COSINE,), 5, 30), ((), 9, 15)])
def test_a_stopped_run_may_get_any_length_that_shares_its_steps(job, stop_at, steps, tmp_path):
    train(tmp_path / "run", *job, stop_at=stop_at)
    both = (train(tmp_path / name, *job, f"train.steps={steps}") for name in ("run", "straight"))
    assert_same_run(*both)


@pytest.mark.parametrize(
    ("job", "change", "message"),
    [
        ((COSINE, "train.keep_every=6"), ("train.steps=30",), "step 8 would .* --from .*run@6,"),
        ((), ("train.steps=18",), "has reached step 24.* kept the steps 12, 18, 24"),
        ((), ("train.steps=30", "updater.lr=1"), "(?s)train.steps: was 24.*updater.lr.*--from"),
    ],
)
def test_other_steps_so_far_are_refused(job, change, message, tmp_path):
    run = train(tmp_path / "run", *job)
    before = contents(run)
    with pytest.raises(JobError, match=message):
        train(run, *job, *change)
    assert contents(run) == before


def test_a_finished_run_without_checkpoints_is_not_overwritten(tmp_path):
    shutil.rmtree(train(tmp_path) / "checkpoints")
    with pytest.raises(JobError, match="as it has no checkpoint"):
        train(tmp_path, "train.steps=30")
    assert result(tmp_path)["steps"] == 24


@pytest.mark.parametrize("number", [1, 2, 3])
def test_runs_of_older_formats_are_lengthened(number, tmp_path):
    run = train(copy_of_sample(f"format-{number}/finished", tmp_path), "train.steps=30")
    assert result(run) == result(train(tmp_path / "straight", "train.steps=30"))


@pytest.mark.parametrize(("job", "kept"), [((), [7, 14, 21, 24]), (LOCAL, [8, 16, 24])])
def test_keep_every_keeps_its_checkpoints(job, kept, tmp_path):
    train(tmp_path, *job, "train.keep_every=7", "train.keep_checkpoints=1")
    assert sorted(RunView(tmp_path).saved) == kept


def test_epochs_lengthen_and_branch_a_run_by_its_own_job_file(tmp_path, capfd):
    run = train(tmp_path / "run", "train={batch=8, epochs=1}")
    own, straight = run / "job.toml", train(tmp_path / "straight", "train={batch=8, epochs=3}")
    branch = train(tmp_path / "branch", f"train.branch_from={run}", "train.epochs=3", job=own)
    assert_same_run(branch, straight)
    assert_same_run(train(run, "train.epochs=3", "cluster.workers=2", job=own), straight)
    assert "no effect" not in capfd.readouterr().out


def test_epochs_that_lose_to_steps_are_told_with_the_cure(tmp_path, capfd):
    job, told = "train={batch=8, steps=8, epochs=3}", "For 3 epochs, add --set train.steps=24."
    run = train(tmp_path / "run", job)
    assert told in capfd.readouterr().out
    with pytest.raises(JobError, match="epochs has no effect"):
        train(tmp_path / "branch", job, f"train.branch_from={run}")
