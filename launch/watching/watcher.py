"""The caller's end of the events: it calls `on_metrics`, and draws in a notebook's cell."""

import copy
import html
import re
import sys
from collections.abc import Callable
from typing import Any, Self

from singa_py.errors import UserError
from singa_py.launch.exits import STOPPED
from singa_py.launch.watching.events import LISTENER, Event

OnMetrics = Callable[[dict[str, Any]], object]
_SCORES = re.compile(r"step \d+ (validation|test)\b")


def is_in_notebook() -> bool:
    """IPython in a terminal has no kernel, and gets the terminal's bar."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Watcher:
    """Listens for the length of a `with` block, on the thread that entered it."""

    def __init__(self, on_metrics: OnMetrics | None) -> None:
        self.stopped_at: dict[str, Any] | None = None
        """The line at which `on_metrics` asked to stop, or raised."""
        self.error: BaseException | None = None
        self._on_metrics, self._step, self._cell = on_metrics, 0, _Cell()

    def __enter__(self) -> Self:
        self._token = LISTENER.set(self._take)
        return self

    def __exit__(self, *_: object) -> None:
        LISTENER.reset(self._token)

    def _take(self, event: Event) -> bool:
        if event.kind == "metrics":
            return self._take_metrics(event.content)
        if event.kind == "progress":
            self._cell.show(*event.content)
        else:
            self._cell.say(event.content)
        return False

    def _take_metrics(self, line: dict[str, Any]) -> bool:
        assert self._on_metrics is not None
        step = line["step"]
        # After a fault the run goes back to a checkpoint, and logs some lines a second time.
        if step > self._step and self.stopped_at is None:
            self._step = step
            try:
                if self._on_metrics(copy.deepcopy(line)):
                    self.stopped_at = line
            except BaseException as error:
                if isinstance(error, UserError) and error.status == STOPPED:
                    raise  # a second Ctrl-C, which stops at once
                self.stopped_at, self.error = line, error
        return self.stopped_at is not None and step >= self._step


class _Cell:
    """One display that changes in place: a bar, and the newest scores of each split."""

    def __init__(self) -> None:
        self._display: Any = None
        self._scores: dict[str, str] = {}

    def show(self, step: int, steps: int, status: str) -> None:
        text = "\n".join([status, *self._scores.values()])
        bar = f'<progress value="{step}" max="{steps}" style="width: 100%"></progress>'
        forms = {"text/plain": text, "text/html": f"{bar}<pre>{html.escape(text)}</pre>"}
        if self._display is None:
            display = sys.modules["IPython.display"].display
            self._display = display(forms, raw=True, display_id=True)
        else:
            self._display.update(forms, raw=True)

    def say(self, text: str) -> None:
        if scores := _SCORES.match(text):
            self._scores[scores[1]] = text
        else:
            print(text, flush=True)
