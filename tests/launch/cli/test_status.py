import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from singa_py.errors import JobError, RunError
from singa_py.launch.cli.status import status
from tests.run.folders import folder_at, with_rows
from tests.run.sample_runs import SAMPLES

JOB = {"train": {"steps": 5000}}
WORKER = {"role": "worker", "rank": 0, "host": "node\x1b[2J", "pid": 12}
TOLD = {
    "step": 1234,
    "steps": 5000,
    "state": "waiting for workers",
    "waiting_for": "gradients from the workers",
    "processes": [WORKER | {"health": "frozen", "grains_per_second": 7.25}],
}
HOLDER = f"""
import sys
from tests.run.folders import folder_at, with_rows
with folder_at(sys.argv[1], **{JOB!r}) as folder:
    folder.save(with_rows(1000, {{}}))
    folder.wait()
    folder.log_fault(7, "worker 1 was killed by SIGKILL")
    folder.write_status({TOLD!r})
    print("held", flush=True)
    sys.stdin.read()
"""


def seen(path, *keys):
    found = json.loads(status(path, as_json=True))
    return tuple(found[key] for key in keys or ("state", "step", "checkpoint"))


def test_run_is_followed_from_running_to_killed_to_resumed(tmp_path, monkeypatch):
    path = tmp_path / "run"
    command = [sys.executable, "-c", HOLDER, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=SAMPLES.parents[2], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        with monkeypatch.context() as patch:
            patch.delattr(fcntl, "flock")
            assert seen(path) == ("running", 1234, 1000)
        assert seen(path, "processes") == (TOLD["processes"],)
        *lines, fault = status(path, as_json=False).splitlines()
        assert lines[0] == (
            f"{path}: running (waiting for workers), step 1,234 of 5,000, "
            "last checkpoint at step 1,000"
        )
        assert lines[1] == "Its coordinator waits for gradients from the workers."
        assert lines[-3:] == [r"worker 0  node\x1b[2J   12  frozen       7.2", "", "1 fault(s):"]
        assert fault.endswith("step 7: worker 1 was killed by SIGKILL")

        os.utime(path / "status.json", (0, 0))
        assert "alive, but busy or frozen" in status(path, as_json=False)
        assert seen(shutil.copytree(path, tmp_path / "copy"), "state") == ("killed",)
        assert seen(path, "state") == ("running",)
        holder.kill()
    assert seen(path) == ("killed", 1234, 1000)
    assert seen(path, "processes")[0][0]["health"] == "unknown"

    with (path / "faults.jsonl").open("ab") as file:
        file.write(b'{"time": "torn')
    for _ in range(2):
        with folder_at(path, **JOB):
            pass
    assert seen(path) == ("stopped", 1000, 1000)
    [(_, killed)] = seen(path, "faults")
    assert killed["step"] == 1234 and "ended without notice" in killed["text"]


def test_failed_run_gives_its_cause_until_it_finishes(tmp_path):
    with pytest.raises(RunError), folder_at(tmp_path, **JOB) as folder:
        folder.write_status(TOLD)
        raise RunError("step 1235: the loss is NaN in \udcff")
    assert seen(tmp_path) == ("failed", 1234, None)
    assert "the loss is NaN" in status(tmp_path, as_json=False)
    with folder_at(tmp_path, **JOB) as folder:
        folder.write_status(TOLD)
        folder.save(with_rows(5000, {}))
        folder.finish({}, {}, {})
    assert seen(tmp_path, "state", "step", "error", "faults") == ("finished", 5000, None, [])
    assert seen(tmp_path, "processes")[0][0]["health"] == "ended"


@pytest.mark.parametrize(
    ("host", "is_ours", "state"),
    [(None, True, "running"), (None, False, "killed"), ("elsewhere", True, "unknown")],
)
def test_folder_of_format_1(tmp_path, host, is_ours, state):
    assert seen(SAMPLES / "format-1/finished") == ("finished", 24, 24)
    path = shutil.copytree(SAMPLES / "format-1/stopped", tmp_path / "run")
    assert seen(path) == ("stopped", 13, 13)
    listed = {"host": host or socket.gethostname(), "pid": os.getpid() if is_ours else 2**30}
    (path / "processes.json").write_text(json.dumps([WORKER | listed]))
    (path / "status.json").write_bytes(b"\xff")
    assert seen(path) == (state, 13, 13)


def test_other_folders_are_refused_and_left_empty(tmp_path):
    for path, problem in ((tmp_path, "is not the folder of a run"), (tmp_path / "no", "not exist")):
        with pytest.raises(JobError, match=problem):
            status(path, as_json=False)
    assert not list(tmp_path.iterdir())
