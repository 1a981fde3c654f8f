"""Endings that the trainer cannot be brought to, played by children of one line."""

import json
import os
import socket

import pytest

from singa_py.launch import supervisor

RESUMES = "The same command resumes from the last checkpoint."
WAITS = "import signal; signal.pause()"


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "stop_gently", lambda _: None)  # They are pytest's here.

    def run(*programs, patience=None):
        with supervisor.Supervisor(tmp_path) as running:
            for rank, program in enumerate(programs):
                running.start(f"child {rank}", ["-c", program])
            return running.watch(patience)

    return run


def test_a_child_that_exits_badly_ends_the_others(watch):
    assert watch(WAITS, "exit(3)") == (1, f"child 1 died with exit status 3. {RESUMES}")


def test_a_child_that_outstays_the_others_is_ended(watch):
    message = f"child 1 did not end within 0.1 s (cluster.timeout). {RESUMES}"
    assert watch("pass", WAITS, patience=0.1) == (1, message)


def test_the_process_list_of_another_run_stays(watch, tmp_path):
    theirs = json.dumps([{"host": socket.gethostname(), "pid": os.getpid()}])
    (tmp_path / "processes.json").write_text(theirs)
    assert watch("exit(1)").status == 1
    assert (tmp_path / "processes.json").read_text() == theirs
