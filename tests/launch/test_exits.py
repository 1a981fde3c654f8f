import errno
import subprocess
import sys

import pytest

from singa_py.errors import JobError
from singa_py.launch.exits import describe


@pytest.mark.parametrize(
    ("error", "start"),
    [
        (OSError(errno.ENOSPC, "No space left", "runs/a"), "runs/a: No space left"),
        (TimeoutError("rank 1 is late"), "rank 1 is late"),
        (MemoryError(), "out of memory. Use fewer"),
        (MemoryError("8 TiB"), "out of memory (8 TiB). Use fewer"),
    ],
)
def test_the_machines_troubles_take_one_line(error, start):
    status, message = describe(error)
    assert status == 1 and message.startswith(start) and "\n" not in message


def test_our_own_fault_keeps_its_traceback():
    with pytest.raises(KeyError) as raised:
        {}["key"]
    status, message = describe(raised.value)
    assert status == 1 and message.startswith("internal error\nTraceback")


@pytest.mark.parametrize(
    ("cause", "limit"),
    [
        (OSError(errno.EMFILE, ""), "ulimit -n"),
        (RuntimeError("can't start new thread"), "ulimit -u"),
        (Exception("Unknown error: Failed to launch worker thread: Resource"), "ulimit -u"),
    ],
)
def test_a_limit_is_named_whatever_the_handler_blamed(cause, limit):
    error = JobError("Free some space.")
    error.__context__ = cause
    assert limit in describe(error).message


def test_a_mapped_file_that_shrinks_is_explained(tmp_path):
    program = (
        "import mmap, sys; from singa_py.launch.exits import explain_bus_errors\n"
        "explain_bus_errors(); file = open(sys.argv[1], 'w+b'); file.truncate(4096)\n"
        "mapped = mmap.mmap(file.fileno(), 0); file.truncate(0); mapped[0]"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / "a"], capture_output=True)
    assert ended.returncode == 1 and b"SIGBUS (probably a mapped file" in ended.stderr
