"""Whether the ops that are being added may take faster algorithms, which round differently.

An op reads this when it is added to the graph, and keeps the choice in a field. It must choose from
one example's shapes or one grain's ids alone, so that no pass, thread or CPU changes a bit.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_are_fast = ContextVar("fast_algorithms", default=False)


def allows_fast_algorithms() -> bool:
    return _are_fast.get()


@contextlib.contextmanager
def fast_algorithms(allowed: bool) -> Iterator[None]:
    """Apply a job's `model.fast_algorithms` to the ops that are added inside the block."""
    token = _are_fast.set(allowed)
    try:
        yield
    finally:
        _are_fast.reset(token)
