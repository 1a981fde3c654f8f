import errno

import pytest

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
