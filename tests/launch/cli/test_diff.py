"""On folders that are written directly. test_replay.py has runs that were trained."""

import numpy as np
import pytest
from click.testing import CliRunner

from singa_py.launch.cli.commands import _commands
from singa_py.run import Checkpoint
from tests.run.folders import flip_bit, folder_at, record
from tests.run.sample_runs import SAMPLES


def state(step, w=0.0, progress=None, rows=None, **tensors):
    tensors |= {"model/w": np.float32([[1, step], [w, 4]])}
    rows = {
        key: (np.int64(list(values)), np.float32(list(values.values()))[:, None])
        for key, values in (rows or {}).items()
    }
    return Checkpoint(step, 1, tensors, progress or {}, rows)


@pytest.fixture
def write(tmp_path):
    def write(name, saves=(), steps=(), model=None, job=None, **trail):
        with folder_at(tmp_path / name, **(job or {})) as folder:
            folder.name_tensors(["w", "b"])
            record(folder, steps, **trail)
            for checkpoint in saves:
                folder.save(checkpoint)
            if model is not None:
                folder.finish({"w": np.float32(model)}, {}, {})
        return folder.path

    return write


def diff(a, b):
    done = CliRunner().invoke(_commands, ["diff", str(a), str(b)], standalone_mode=False)
    assert done.exception is None
    return done.return_value, done.stdout.splitlines()


def test_first_step_tensor_and_key_are_named(write):
    a = write("a", [state(10), state(20)], range(1, 1001), [1, 0.0], {"updater": {"lr": 0.1}})
    b = write(
        "b",
        [state(10), state(20, w=0.25, **{"extra/x": np.float32([1])})],
        range(1, 901),
        [1, -0.0],
        {"updater": {"lr": 0.2}},
        marks=lambda step: (step, -step + (step >= 14) * 2**40),
    )
    assert diff(a, b) == (
        1,
        [
            "The jobs differ:",
            "  updater.lr: 0.1 against 0.2",
            "The trails agree on steps 1 to 13.",
            "The first recorded difference is at step 14: the gradient of b.",
            "Checkpoints of step 10: the same.",
            "Checkpoints of step 20: model/w differs first at [1, 0], 0.0 against 0.25; "
            "also extra/x.",
            "Final models: w differs first at [1], 0.0 against -0.0.",
            "The runs differ.",
        ],
    )


def test_step_is_not_called_the_first_where_a_trail_has_a_gap(write):
    a, b = write("a", steps=range(1, 9)), write("b", steps=range(5, 9), rate=0.25)
    assert diff(a, b)[1][1:3] == [
        "They differ at step 5: the rate is 0.5 against 0.25.",
        "Step 1 is not in both trails, so they may diverge earlier.",
    ]


def test_record_of_mode_local_stands_for_a_round(tmp_path):
    for name, last_mark in (("a", 1), ("b", 2)):
        with folder_at(tmp_path / name, train={"mode": "local"}) as folder:
            folder.name_tensors(["w"])
            for start, end, mark in ((0, 6, 1), (6, 12, 1), (12, 15, last_mark)):
                folder.record_step(end, start, 0, start, 1.0, np.int64([mark]))
    assert diff(tmp_path / "a", tmp_path / "b")[1][1:3] == [
        "The trails agree on steps 1 to 12.",
        "The first recorded difference is at the round of steps 13 to 15: the gradient of w.",
    ]


def test_metrics_stand_in_for_a_trail(write):
    a, b = write("a"), write("b")
    for path, norm in ((a, 2), (b, 3)):
        lines = '{"step":5,"gradient_norm":1}\n', f'{{"step":9,"gradient_norm":{norm}}}\n'
        (path / "metrics.jsonl").write_text("".join(lines))
    status, lines = diff(a, b)
    assert (status, lines[1]) == (
        1,
        "They differ at step 9: the gradient's norm is 2.0 against 3.0.",
    )


def test_damaged_record_is_not_taken_for_a_difference(write):
    a, b = (write(name, steps=range(1, 9), model=[1]) for name in "ab")
    flip_bit(b / "trail.bin", -50)
    status, lines = diff(a, b)
    assert (status, lines[1]) == (0, "The trails agree on steps 1 to 6, 8.")


def test_equal_trails_prove_nothing(write, capfd):
    a, b = (write(name, steps=range(1, 9)) for name in "ab")
    assert diff(a, b)[0] == 2
    assert "no parameters that can be compared" in capfd.readouterr().err
    a, b = write("a", model=[1]), write("b", model=[2])
    assert diff(a, b)[0] == 1


def test_rows_are_compared_whatever_files_hold_them(write):
    key = "model/table"
    a = write("a", [state(1, rows={key: {3: 9, 8: 2}}), state(2, rows={key: {3: 1, 5: 7}})])
    same = write("same", [state(2, rows={key: {3: 1, 5: 7, 8: 2}, "updater/mean/table": {4: 0}})])
    assert diff(a, same)[0] == 0
    status, lines = diff(a, write("other", [state(2, rows={key: {3: 1, 5: 7, 8: 2.5}})]))
    assert status == 1 and f"{key} differs first at [8, 0], 2.0 against 2.5" in lines[-2]
    status, lines = diff(a, write("fewer", [state(2, rows={key: {3: 1, 5: 7}})]))
    assert status == 2 and f"rows of {key} that only one has" in lines[-1]
    whole = {key: np.float32([0, 0, 0, 1, 0, 6, 0, 0, 2])[:, None]}
    assert "[5, 0], 7.0 against 6.0" in diff(a, write("whole", [state(2, **whole)]))[1][-2]


@pytest.mark.parametrize(("mode", "status"), [("async", 0), ("stale", 1)])
def test_only_what_depends_on_timing_is_passed_over(write, mode, status):
    def run(name, n, failures=0):
        progress = {"async": [n], "early_stopping": {"failures": failures}}
        saved = state(3, progress=progress, **{"past/2/w": np.float32([n])})
        return write(name, [saved], job={"train": {"mode": mode}})

    a = run("a", 1)
    assert diff(a, run("b", 2))[0] == status
    assert 'early_stopping is {"failures": 0} against' in diff(a, run("c", 1, 1))[1][-2]


def test_run_that_is_only_behind_is_not_the_same():
    stopped, finished = SAMPLES / "format-1/stopped", SAMPLES / "format-1/finished"
    status, lines = diff(stopped, finished)
    assert status == 1 and "Checkpoints of step 12: the same." in lines
    assert f"{stopped} is saved up to step 13 and {finished} has finished" in lines[-1]
    assert diff(stopped, stopped)[0] == diff(finished, finished)[0] == 0


def test_trouble_has_status_2(write, tmp_path, capfd):
    a, b = (write(name, [state(2)]) for name in "ab")
    flip_bit(next(b.glob("checkpoints/step-*")), -1)
    status, lines = diff(a, b)
    assert status == 2 and "damaged" in lines[-1]
    a, b = (write(name, model=[1]) for name in "ab")
    flip_bit(b / "model.safetensors", -1)
    assert diff(a, b)[0] == diff(a, tmp_path / "absent")[0] == 2
    errors = capfd.readouterr().err
    assert "model.safetensors is damaged" in errors and "absent does not exist" in errors
