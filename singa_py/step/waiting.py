"""How code that must wait is written: as a generator, which the event loop resumes.

Such code reads from top to bottom and still has no socket, thread or clock. At each pause it
yields what it waits for, in words that `singa-py status` shows.
"""

from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Waiting = Generator[str, None, _Result]

NOTHING_AWAITED = ""
"""Yielded only to let the event loop read its messages."""
AT_BARRIER = "the other workers, in shared memory"


def needs_no_message(awaited: str) -> bool:
    """Whether to resume the generator at once. Any other is resumed by a message or a tick."""
    return awaited in (NOTHING_AWAITED, AT_BARRIER)
