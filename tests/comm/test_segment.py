import os
import resource
import sys

import pytest

from singa_py.comm.segment import SharedSegment, try_segment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")


def test_openers_see_one_memory_which_outlives_its_maker():
    segment = SharedSegment(100)
    handle = segment.handle
    first, second = handle.open(), handle.open()
    del segment
    first[7] = 42
    assert second[:] == bytes(7) + b"\x2a" + bytes(92)
    assert not handle.is_reachable
    with pytest.raises(FileNotFoundError):
        handle.open()


def test_a_handle_opens_nothing_else_that_has_its_number(tmp_path):
    segment = SharedSegment(1)
    with open(tmp_path / "file", "wb") as file:
        for handle in (
            segment.handle._replace(descriptor=file.fileno()),
            segment.handle._replace(token="of an earlier one"),
        ):
            assert not handle.is_reachable
            with pytest.raises(FileNotFoundError):
                handle.open()
    assert segment.handle.is_reachable


def test_a_segment_past_a_limit_is_not_made():
    limits, open_before = resource.getrlimit(resource.RLIMIT_FSIZE), os.listdir("/proc/self/fd")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        assert try_segment(1 << 31) is None
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(os.listdir("/proc/self/fd")) <= len(open_before)


def test_a_segment_leaves_room_under_a_limit_on_addresses():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, limits[1]))
    try:
        assert try_segment(1 << 30) and not try_segment(1 << 39)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
