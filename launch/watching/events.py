"""What a coordinator tells the caller of `singa_py.train`, who may be in another process."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple


class Event(NamedTuple):
    kind: Literal["metrics", "progress", "text"]
    content: Any
    """A line of metrics; the step, the last step and a description; or a line to print."""

    @property
    def is_answered(self) -> bool:
        """Training waits for the answer, which says whether to stop."""
        return self.kind == "metrics"


LISTENER: ContextVar[Callable[[Event], bool]] = ContextVar("listener")
"""The caller's `Watcher`, or in a child the control socket that leads to it."""


def tell(event: Event) -> bool:
    return LISTENER.get()(event)
