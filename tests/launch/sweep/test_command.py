import csv
import json
import os
import signal
import statistics
import subprocess
import sys
import time

import pytest

import singa_py
from singa_py.launch.cli.commands import EXAMPLE_JOB

VALIDATED = ["--set", "data.validation_share=0.2"]
SHORT = ["--set", "train.epochs=2"]
HALVING = [
    *VALIDATED,
    *("--set", "train.epochs=8", "--set", "train.checkpoint_every=5", "--halving"),
    *("--try", "updater.lr=1e-5,1e-2,1e-4,3e-3,1e-3", "--seeds", "2"),
]


def start(out, *flags, job=EXAMPLE_JOB, cpus=None):
    return subprocess.Popen(
        [sys.executable, "-m", "singa_py", "sweep", str(job), "--out", str(out), *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | ({"SLURM_CPUS_ON_NODE": str(cpus)} if cpus else {}),
    )


def sweep(out, *flags, status=0, **keys):
    process = start(out, *flags, **keys)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def rows_of(out):
    with (out / "results.csv").open() as file:
        return list(csv.DictReader(file))


def result_of(run):
    return json.loads((run / "result.json").read_text())


@pytest.fixture(scope="module")
def halved(tmp_path_factory):
    sweep(out := tmp_path_factory.mktemp("halved"), *HALVING)
    return out


def test_the_table_has_the_mean_and_spread_of_ordinary_runs(tmp_path):
    output = sweep(tmp_path, *SHORT, "--try", "updater.lr=1e-4,1e-2,1e30", "--folds", "3")
    slow, good, wild = rows_of(tmp_path)
    results = [result_of(tmp_path / f"updater.lr=1e-2,fold={i}of3") for i in (1, 2, 3)]
    losses = [result["validation"]["loss"] for result in results]
    assert float(good["validation_loss_mean"]) == pytest.approx(statistics.mean(losses))
    assert float(good["validation_loss_std"]) == pytest.approx(statistics.stdev(losses))
    assert len(set(losses)) == 3
    assert sum(x["validation"]["count"] for x in results) + results[0]["test"]["count"] == 1797
    assert [slow["remark"], good["remark"], wild["remark"]] == ["", "best", "3 failed"]
    assert "updater.lr=1e30,fold=1of3 failed" in output
    assert (tmp_path / "results.txt").read_text() in output
    assert "Best by validation loss: updater.lr=1e-2" in (tmp_path / "report.html").read_text()


def test_without_validation_trials_are_unchanged_and_none_wins(tmp_path):
    output = sweep(tmp_path / "sweep", "--try", "updater.lr=1e-2,1e-3")
    assert "No winner" in output
    assert [row["remark"] for row in rows_of(tmp_path / "sweep")] == ["", ""]
    alone = singa_py.train(EXAMPLE_JOB, tmp_path / "alone")
    assert result_of(tmp_path / "sweep" / "updater.lr=1e-2")["digest"] == alone["digest"]


def test_the_test_set_never_chooses(tmp_path):
    # The test set's labels are the opposite, so the better a model, the worse it tests.
    for name, flip in {"train": 0, "test": 1}.items():
        rows = [f"{i % 2 + i / 1000},{'ab'[i % 2 ^ flip]}" for i in range(200)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,y", *rows]))
    (job := tmp_path / "job.toml").write_text(
        'data = { train = "train.csv", test = "test.csv", validation_share = 0.2 }\n'
        'model = { layers = [{ type = "linear", units = 2 }], loss = "cross_entropy" }\n'
        'train = { epochs = 5, batch = 16 }\nupdater = { type = "sgd", lr = 0.1 }\n'
    )
    sweep(tmp_path / "sweep", "--try", "updater.lr=1e-6,1", job=job)
    idle, learned = rows_of(tmp_path / "sweep")
    assert float(idle["test_loss_mean"]) < float(learned["test_loss_mean"])
    assert learned["remark"] == "best"


def test_halving_ends_with_the_digest_of_a_straight_run(halved, tmp_path):
    remarks = {row["updater.lr"]: row["remark"] for row in rows_of(halved)}
    assert remarks == {
        "1e-5": "dropped after 1/4 of its steps",
        "1e-2": "best",
        "1e-4": "dropped after 1/4 of its steps",
        "3e-3": "",
        "1e-3": "dropped after 1/2 of its steps",
    }
    winner = halved / "updater.lr=1e-2"
    straight = singa_py.train(winner / "job.toml", tmp_path / "straight")
    assert straight["digest"] == result_of(winner)["digest"]


@pytest.mark.slow
def test_a_sweep_that_is_stopped_and_killed_ends_the_same_on_other_cores(halved, tmp_path):
    for number, trials in [(signal.SIGKILL, 2), (signal.SIGTERM, 6), (signal.SIGKILL, 10)]:
        process = start(tmp_path, *HALVING)
        while len(list(tmp_path.glob("*/checkpoints"))) < trials and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == (75 if number == signal.SIGTERM else -number), output
    sweep(tmp_path, *HALVING, cpus=1)
    for name in ("results.csv", "results.txt"):
        assert (tmp_path / name).read_text() == (halved / name).read_text()


def test_a_trial_whose_process_dies_is_reported_and_the_others_go_on(tmp_path):
    (tmp_path / "model.py").write_text(
        "import os\nfrom singa_py import graph, nn\n\n"
        "def model(batch, scope, dies):\n"
        "    if dies == 'loudly':\n        raise ValueError('on purpose')\n"
        "    if dies:\n        os._exit(3)\n"
        "    scores = nn.Linear(10, name='out')(scope, scope.input('x'))\n"
        "    return graph.cross_entropy(scores, scope.ids('y'))\n"
    )
    (job := tmp_path / "job.toml").write_text(
        f"data = {{ train = '{EXAMPLE_JOB.with_name('digits.csv')}', validation_share = 0.2 }}\n"
        'model = { python = "model.py:model", static = true }\n'
        'train = { steps = 3, batch = 16 }\nupdater = { type = "sgd", lr = 0.1 }\n'
    )
    tried = "model.options.dies=true,false,loudly"
    process = start(tmp_path / "out", "--try", tried, job=job, cpus=1)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert "Traceback" in output
    last = (tmp_path / "out" / "results.txt").read_text().splitlines()[-1]
    assert last.startswith("model.options.dies=loudly failed")
    assert "ValueError: on purpose" in last
    assert "died with exit status 3" in output
    assert [row["remark"] for row in rows_of(tmp_path / "out")] == ["1 failed", "best", "1 failed"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--try", "updater.rat=1,2"], "updater.rat"), (["--halving"], "--folds")],
)
def test_a_refusal_comes_before_any_work(tmp_path, flags, message):
    assert message in sweep(tmp_path / "out", *flags, status=2)
    assert not (tmp_path / "out").exists()


def test_other_files_and_other_sweeps_are_left_alone(halved, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert "no sweep" in sweep(tmp_path, status=2)
    assert (tmp_path / "results.csv").read_text() == "mine"
    assert "another sweep" in sweep(halved, *HALVING, "--try", "train.batch=32,64", status=2)


@pytest.mark.slow
def test_halving_compares_branches_by_their_own_steps(halved, tmp_path):
    parent = f"train.branch_from={halved / 'updater.lr=1e-2'}"
    flags = *VALIDATED, "--set", parent, "--set", "train.epochs=12", "--halving"
    sweep(tmp_path, *flags, "--try", "updater.lr=10,1e-3")
    wild, good = rows_of(tmp_path)
    assert [wild["remark"], good["remark"]] == ["dropped after 1/2 of its steps", "best"]
    assert float(wild["validation_loss_mean"]) > 1


@pytest.mark.slow
def test_there_is_a_table_if_the_last_settings_fail(tmp_path):
    late = "updater.schedule={type='piecewise', steps=[25], rates=[1e30]}"
    flags = *VALIDATED, *SHORT, "--set", late, "--halving"
    assert "could have won" in sweep(tmp_path, *flags, "--try", "updater.lr=1e-2,1e-4")
    remarks = [row["remark"] for row in rows_of(tmp_path)]
    assert remarks == ["1 failed", "dropped after 1/2 of its steps"]


@pytest.mark.slow
def test_scores_of_different_validation_sets_get_a_remark(halved, tmp_path):
    remark = "different validation sets"
    assert remark in sweep(tmp_path, *SHORT, "--try", "data.validation_share=0.1,0.3")
    assert remark not in (halved / "results.txt").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="children are forked only on Linux")
def test_the_imports_of_a_sweep_leave_it_able_to_fork():
    code = (
        "from singa_py.launch.exits import start_no_blas_threads; start_no_blas_threads()\n"
        "import singa_py.launch.sweep.command\n"
        "from singa_py.launch.supervise.child import _can_fork; assert _can_fork()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_warning_about_a_later_setting_is_told_and_common_remarks_only_once(tmp_path):
    for name, period in {"clean": 7, "leaky": 2}.items():
        rows = [f"{i % period},{'ab'[i % 2]}" for i in range(200)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,y", *rows]))
    (job := tmp_path / "job.toml").write_text(
        'model = { layers = [{ type = "linear", units = 2 }], loss = "cross_entropy" }\n'
        'train = { steps = 2, batch = 16 }\nupdater = { type = "sgd", lr = 0.1 }\n'
    )
    output = sweep(tmp_path / "out", "--try", "data.train=clean.csv,leaky.csv", job=job, cpus=1)
    assert output.count("gives the target away") == output.count("Target: y") == 1
