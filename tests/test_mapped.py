"""A write to a mapped file is seen, however it is done, and nothing is made of what was read."""

import os

import numpy as np
import pytest

from singa_py import RunError
from singa_py.launch.supervise.supervisor import Restarts
from singa_py.mapped import FileWatch
from singa_py.run import read_tensors, tensors


def write_keeping_times(path):
    """As `cp -p` of a file with the same size and time. A file system's clock may be coarse."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"?")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"".join(tensors.encode({"w": np.ones(1 << 19, np.float32)})))
    return path


@pytest.mark.parametrize("move", [os.rename, os.link])
def test_a_write_under_another_name_is_seen_and_the_new_name_is_harmless(path, move):
    watch, other = FileWatch(str(path)), path.with_name("other")
    move(path, other)
    assert not watch.has_changed
    other.chmod(0o600)
    path.unlink(missing_ok=True)
    path.write_bytes(b"another file")
    assert not watch.has_changed
    write_keeping_times(other)
    assert watch.has_changed


def test_a_write_while_a_model_is_being_saved_fails_the_save(path):
    pieces = tensors.encode(read_tensors(path))
    next(pieces)
    write_keeping_times(path)
    with pytest.raises(RunError, match="weights was changed"):
        list(pieces)


def test_no_restart_follows_a_write(path):
    restarts = Restarts(3, [FileWatch(str(path))])
    assert restarts.roll_back("a fault") is None
    write_keeping_times(path)
    for failure in (restarts.roll_back("SIGBUS"), restarts.replace("SIGBUS", "slot", True)):
        assert failure.status == 1 and "weights was changed" in failure.message
