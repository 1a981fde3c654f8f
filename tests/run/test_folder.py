import errno
import itertools
import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from singa_py.errors import JobError, RunError
from singa_py.run import Checkpoint, RunFolder, digest, read_tensors

JOB = {
    "model": {"kernel": (3, 3)},
    "updater": {"lr": 0.1},
    "cluster": {"workers": 1},
    "fingerprints": {"train": "aa"},
}
WEIGHTS = {"0.weight": np.arange(6, dtype=np.float32).reshape(2, 3).T}


def identity(job):
    return {
        f"{table}.{key}": value
        for table in job.keys() - {"cluster"}
        for key, value in job[table].items()
    }


def run_in(path, **changes):
    return RunFolder(path, JOB | changes, identity)


def state_at(step):
    tensors = {"model/0.weight": WEIGHTS["0.weight"] + step, "updater/count": np.array(step)}
    return Checkpoint(step, 4, tensors, {"loss": step / 7, "best": math.inf})


def assert_is_state_at(checkpoint, step):
    expected = state_at(step)
    assert (checkpoint.step, checkpoint.numerics) == (step, 4)
    assert checkpoint.progress == expected.progress
    assert digest(checkpoint.tensors) == digest(expected.tensors)


def train(path, steps, **changes):
    """What the command does: resume, log each step, save every second one, finish."""
    with run_in(path, **changes) as folder:
        folder.list_processes([{"role": "worker", "rank": 0, "host": "here", "pid": 1}])
        checkpoint = folder.resume(pytest.fail)
        for step in range(checkpoint.step + 1 if checkpoint else 1, steps + 1):
            folder.log({"step": step})
            if step % 2 == 0:
                folder.save(state_at(step))
                folder.wait()
        return folder.finish(WEIGHTS, {}, {"steps": steps})


def checkpoint_file(path, step):
    return path / "checkpoints" / f"step-{step:09d}.safetensors"


def saved_steps(path):
    return sorted(int(file.stem[5:]) for file in path.glob("checkpoints/*.safetensors"))


def logged_steps(path):
    return [json.loads(line)["step"] for line in (path / "metrics.jsonl").read_text().splitlines()]


def contents(path):
    return {
        str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()
    }


def refusal_to_enter(path, **changes):
    """The message with which the folder is refused, having checked that nothing changed."""
    before = contents(path)
    with pytest.raises(JobError) as refusal, run_in(path, **changes):
        pass
    assert contents(path) == before
    return str(refusal.value)


@contextmanager
def room_for(size):
    """Make the system fail writes past `size` bytes of a file, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_finished_run_holds_the_documented_files(tmp_path):
    path = tmp_path / "runs" / "first"
    result = train(path, 10)
    assert sorted(contents(path)) == [
        ".singa-py.lock",
        "checkpoints/step-000000006.safetensors",
        "checkpoints/step-000000008.safetensors",
        "checkpoints/step-000000010.safetensors",
        "dates.jsonl",
        "job.toml",
        "metrics.jsonl",
        "model.json",
        "model.safetensors",
        "result.json",
    ]
    assert result == {"format": 4, "digest": digest(WEIGHTS), "steps": 10}
    assert json.loads((path / "result.json").read_text()) == result
    assert read_tensors(path / "model.safetensors")["0.weight"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (path / "model.safetensors").stat().st_mode == (path / "metrics.jsonl").stat().st_mode
    assert tomllib.loads((path / "job.toml").read_text()) == JOB | {"model": {"kernel": [3, 3]}}


def test_model_loads_into_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    load_file = pytest.importorskip("safetensors.torch").load_file
    train(tmp_path, 2)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False))
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert model[0].weight.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_finishing_again_changes_nothing(tmp_path):
    result = train(tmp_path, 4)
    before = contents(tmp_path)
    assert train(tmp_path, 4) == result
    assert contents(tmp_path) == before


def test_numbers_that_json_lacks_become_null(tmp_path):
    with run_in(tmp_path) as folder:
        folder.log({"step": 1, "loss": -math.inf})
        folder.finish(WEIGHTS, {}, {"test": {"loss": math.nan}})
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"step": 1, "loss": None}
    assert json.loads((tmp_path / "result.json").read_text())["test"] == {"loss": None}


def test_processes_are_listed_only_while_the_run_lasts(tmp_path):
    processes = [{"role": "server", "rank": 1, "host": "here", "pid": 12}]
    with pytest.raises(RunError), run_in(tmp_path) as folder:
        folder.list_processes(processes)
        assert json.loads((tmp_path / "processes.json").read_text()) == processes
        raise RunError
    assert not (tmp_path / "processes.json").exists()


def test_moved_run_resumes_on_another_cluster(tmp_path):
    train(tmp_path / "old", 4)
    path = (tmp_path / "old").rename(tmp_path / "new")
    with run_in(path, cluster={"workers": 3}) as folder:
        assert_is_state_at(folder.resume(pytest.fail), 4)
    assert tomllib.loads((path / "job.toml").read_text())["cluster"] == {"workers": 3}


def test_run_resumes_when_jobs_gain_a_key_with_a_default(tmp_path):
    train(tmp_path, 4)
    with RunFolder(tmp_path, JOB, lambda job: {"train.new": 0} | identity(job)) as folder:
        assert_is_state_at(folder.resume(pytest.fail), 4)


def test_different_job_is_refused_even_before_any_checkpoint(tmp_path):
    with run_in(tmp_path):
        pass
    changes = {"updater": {"lr": 0.01, "momentum": 0.9}, "fingerprints": {"train": "bb"}}
    assert refusal_to_enter(tmp_path, **changes).splitlines() == [
        f"{tmp_path} holds the run of a different job:",
        '  fingerprints.train: the data or file differs: was "aa", now "bb"',
        "  updater.lr: was 0.1, now 0.01",
        "  updater.momentum: was not set, now 0.9",
        "To resume that run, undo these changes. "
        "To start a new one, choose another folder with --out, or delete this one. "
        "With --from, the new run goes on from a checkpoint of this one.",
    ]
    assert train(tmp_path, 2)["steps"] == 2


@pytest.mark.parametrize("name", ["notes.txt", "job.toml", "model.safetensors"])
def test_folder_of_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("seed = 1\n")
    assert "is not empty and does not hold a singa-py run" in refusal_to_enter(tmp_path)


@pytest.mark.parametrize(
    ("name", "reason"), [("file", "is not a folder"), ("file/run", "Not a directory")]
)
def test_file_in_the_way_is_refused(tmp_path, name, reason):
    (tmp_path / "file").write_text("mine")
    assert reason in refusal_to_enter(tmp_path / name)
    assert contents(tmp_path) == {"file": b"mine"}


def test_place_that_takes_no_writes_is_refused(tmp_path):
    with pytest.raises(JobError, match="Cannot keep the run in"), room_for(0), run_in(tmp_path):
        pass
    assert train(tmp_path, 2)["steps"] == 2


def test_damaged_job_file_is_refused(tmp_path):
    train(tmp_path, 2)
    with (tmp_path / "job.toml").open("ab") as file:
        file.write(b"[\xff")
    assert "job.toml is damaged" in refusal_to_enter(tmp_path)


def test_folder_is_locked_until_its_holder_is_killed(tmp_path):
    program = (
        "import sys; from singa_py.run import RunFolder\n"
        f"with RunFolder(sys.argv[1], {JOB!r}, dict) as folder:\n"
        "    folder.list_processes([]); print('held', flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", program, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert "is in use by another singa-py run" in refusal_to_enter(tmp_path)
        holder.kill()
    with run_in(tmp_path):
        assert not (tmp_path / "processes.json").exists()


@pytest.mark.parametrize(
    ("name", "stamp"),
    [
        ("job.toml", b"format 4"),
        ("result.json", b'"format": 4'),
        ("model.safetensors", b'"singa_py_format":"4'),
        ("checkpoints/step-000000002.safetensors", b'"singa_py_format":"4'),
        ("checkpoints/step-000000006.safetensors", b'"singa_py_format":"4'),
    ],
)
def test_newer_format_is_refused_and_left_alone(tmp_path, name, stamp):
    train(tmp_path, 6)
    file = tmp_path / name
    file.write_bytes(file.read_bytes().replace(stamp, stamp[:-1] + b"5", 1))
    assert refusal_to_enter(tmp_path).startswith(f"{file} has format 5")


@pytest.mark.parametrize("name", ["result.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [b"", b"[]", b'{"a": "\xff"}'])
def test_damaged_outputs_are_written_again(tmp_path, name, damage):
    train(tmp_path, 2)
    before = contents(tmp_path)
    (tmp_path / name).write_bytes(damage)
    train(tmp_path, 2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b'numerics\\": 4', b'numerics\\": 5'),
        lambda content: content.replace(b"0.weight", b"1.weight"),
        lambda content: content.replace(b"[3,2]", b"[2,3]"),
        lambda content: safetensors.numpy.save({"w": np.zeros(1)}),
    ],
    ids=["empty", "truncated", "value", "state", "name", "shape", "no metadata"],
)
def test_damaged_checkpoint_is_reported_and_the_one_before_taken(tmp_path, damage):
    train(tmp_path, 6)
    file = checkpoint_file(tmp_path, 6)
    file.write_bytes(damage(file.read_bytes()))
    notices = []
    with run_in(tmp_path) as folder:
        assert_is_state_at(folder.resume(notices.append), 4)
    [notice] = notices
    assert notice.startswith(f"Checkpoint {file} is damaged")
    assert Path(f"{file}.damaged").exists()
    assert logged_steps(tmp_path) == [1, 2, 3, 4]


def test_damaged_checkpoints_do_not_crowd_out_new_ones(tmp_path):
    train(tmp_path, 8)
    for step in (4, 6, 8):
        checkpoint_file(tmp_path, step).write_bytes(b"")
    notices = []
    with run_in(tmp_path) as folder:
        assert folder.resume(notices.append) is None
        folder.save(state_at(2))
    assert (len(notices), saved_steps(tmp_path), logged_steps(tmp_path)) == (3, [2], [])


def test_checkpoint_of_another_job_is_refused(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    train(ours, 2)
    train(theirs, 4, updater={"lr": 0.5})
    shutil.copy(checkpoint_file(theirs, 4), checkpoint_file(ours, 4))
    with pytest.raises(JobError, match=r"different job:\n  updater.lr: was 0.5, now 0.1"):
        train(ours, 4)
    assert saved_steps(ours) == [2, 4]


def test_checkpoints_are_ordered_by_number_and_other_files_kept(tmp_path):
    with run_in(tmp_path) as folder:
        (tmp_path / "checkpoints" / "best").write_text("mine")
        for step in range(10**9 - 3, 10**9 + 1):
            folder.save(state_at(step))
        assert_is_state_at(folder.resume(pytest.fail), 10**9)
    assert saved_steps(tmp_path) == [10**9 - 2, 10**9 - 1, 10**9]
    assert (tmp_path / "checkpoints" / "best").read_text() == "mine"


@pytest.mark.parametrize("tail", [b'{"step":3}\n', b'{"st', b'{"step":2}', b"\0\0\xff\n"])
def test_resume_cuts_later_and_torn_metrics(tmp_path, tail):
    train(tmp_path, 2)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    train(tmp_path, 4)
    assert logged_steps(tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: folder.save(state_at(8)),
        lambda folder: folder.save(state_at(6)),
        lambda folder: folder.log({"step": 7}),
        lambda folder: folder.finish(WEIGHTS, {}, {}),
    ],
    ids=["save", "save again", "log", "finish"],
)
def test_full_disk_leaves_earlier_files_whole(tmp_path, write):
    train(tmp_path, 6)
    before = contents(tmp_path)
    with (
        pytest.raises(RunError, match=f"{os.strerror(errno.EFBIG)}.*same command"),
        run_in(tmp_path) as folder,
        room_for(20),
    ):
        write(folder)
        folder.wait()
    assert "File too large" in json.loads((tmp_path / "status.json").read_text())["error"]
    (tmp_path / "status.json").unlink()
    assert contents(tmp_path) == before


def test_save_syncs_metrics_then_file_then_directory_before_pruning(tmp_path, monkeypatch):
    train(tmp_path, 6)
    synced = []
    with run_in(tmp_path) as folder:
        monkeypatch.setattr(
            os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, saved_steps(tmp_path)))
        )
        folder.save(state_at(8))
    assert synced == [
        ((tmp_path / "metrics.jsonl").stat().st_ino, [2, 4, 6]),
        (checkpoint_file(tmp_path, 8).stat().st_ino, [2, 4, 6]),
        ((tmp_path / "checkpoints").stat().st_ino, [2, 4, 6, 8]),
    ]


def test_same_command_recovers_from_a_kill_around_any_write(tmp_path, monkeypatch):
    """A copy of the folder taken at some moment is what a kill at that moment leaves."""
    path = tmp_path / "run"
    numbers = itertools.count()
    copies = []

    def copy_folder(descriptor):
        copies.append(shutil.copytree(path, tmp_path / str(next(numbers))))

    monkeypatch.setattr(os, "fsync", copy_folder)
    result = train(path, 8)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    assert [".singa-py.alive", ".singa-py.lock", "job.toml.partial"] in [
        sorted(contents(copy)) for copy in copies
    ]
    for copy in copies:
        assert train(copy, 8) == result
        assert logged_steps(copy) == list(range(1, 9))
        assert saved_steps(copy)[-3:] == [4, 6, 8]
        assert not list(copy.rglob("*.partial"))
