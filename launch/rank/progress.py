"""How training is going: a bar on a terminal or in a notebook, and plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable

from singa_py.launch.watching.events import Event, tell

# Each step keeps this much of the earlier losses' weight: an average over about 50 steps.
LOSS_MEMORY = 0.98
_MEASURED_SECONDS = 5.0  # of steps, before their speed is trusted for an estimate
_LONG_SECONDS = 90.0
_UNITS = [("minutes", 60, 100), ("hours", 3600, 48)]  # each with the count at which it ends


class Progress:
    """Shows progress towards `total_steps` on standard output.

    Drawing happens inside `advance`, when it is due, so no thread competes with training.
    """

    def __init__(
        self,
        total_steps: int,
        clock: Callable[[], float] = time.monotonic,
        is_in_notebook: bool = False,
    ) -> None:
        self._total_steps = total_steps
        self._clock = clock
        self._weighted_loss = self._weight = 0.0
        self._has_estimated = False
        self._without_bar: _PlainOutput | _CellOutput = (
            _CellOutput(total_steps) if is_in_notebook else _PlainOutput()
        )
        self._display: _PlainOutput | _CellOutput | _Bar = self._without_bar
        self._latest: tuple[int, float] | None = None
        """The last step, and when it ended."""

    def start(self, steps_done: int) -> None:
        if isinstance(self._display, _CellOutput):
            self._display.show(steps_done, f"step {steps_done}/{self._total_steps}")
        elif sys.stdout and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            self._display = _Bar(self._total_steps, steps_done)
        now = self._clock()
        self._first_step, self._due = steps_done, now + self._display.interval
        self._time_from(steps_done, now)

    def close(self) -> None:
        """Remove a terminal's bar, or bring a cell's up to date. `say` still works afterwards."""
        if isinstance(self._display, _CellOutput) and self._latest:
            self._display.show(self._latest[0], self._describe(*self._latest))
        self._display.close()
        self._display, self._latest = self._without_bar, None

    def advance(self, step: int, examples: int, loss: float) -> None:
        """Note that `step` steps are done, the last on `examples` examples with this mean loss."""
        self._weighted_loss = LOSS_MEMORY * self._weighted_loss + examples * loss
        self._weight = LOSS_MEMORY * self._weight + examples
        self._timed_examples += examples
        now = self._clock()
        self._latest = step, now
        if not self._has_estimated and step > self._first_step + 1:
            self._estimate(step, now)
        if now >= self._due or step == self._total_steps:
            self._display.show(step, self._describe(step, now))
            self._due = now + self._display.interval
        if step == self._first_step + 1:
            # The first step may compile kernels, so it says nothing about the speed of the rest.
            self._time_from(step, now)

    def say(self, text: str) -> None:
        """Print a line of plain text above the bar."""
        self._display.say(text)

    def _time_from(self, step: int, now: float) -> None:
        self._start_step, self._start_time, self._timed_examples = step, now, 0

    def _seconds_left(self, step: int, now: float) -> float:
        return (
            (now - self._start_time) * (self._total_steps - step) / max(step - self._start_step, 1)
        )

    def _estimate(self, step: int, now: float) -> None:
        """Say once, and early, how long a long run will take. A bar's figure does not stay."""
        left = self._seconds_left(step, now)
        if now - self._start_time >= _MEASURED_SECONDS and left >= _LONG_SECONDS:
            self._has_estimated = True
            self.say(
                f"At this speed, training will take about {_in_words(left)} more, not counting "
                "evaluation. Ctrl-C saves the run, and the same command resumes it."
            )

    def _describe(self, step: int, now: float) -> str:
        elapsed = max(now - self._start_time, 1e-9)  # a coarse clock may not have ticked
        left = round(self._seconds_left(step, now))
        return (
            f"step {step}/{self._total_steps}  loss {self._weighted_loss / self._weight:#.4g}  "
            f"{self._timed_examples / elapsed:,.0f} examples/s  "
            f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
        )


def _in_words(seconds: float) -> str:
    name, unit = next((x[:2] for x in _UNITS if seconds < x[1] * x[2]), ("days", 86400))
    count = seconds / unit
    return f"{count:.1f} {name}" if count < 10 and name != "minutes" else f"{count:,.0f} {name}"


class Silence:
    """Stands in for `Progress`, and shows nothing."""

    def start(self, steps_done: int) -> None: ...
    def advance(self, step: int, examples: int, loss: float) -> None: ...
    def say(self, text: str) -> None: ...
    def close(self) -> None: ...


class _PlainOutput:
    interval = 5.0

    def show(self, step: int, status: str) -> None:
        self.say(status)

    def say(self, text: str) -> None:
        print(text, flush=True)

    def close(self) -> None:
        """There is nothing to remove."""


class _CellOutput:
    """The notebook's own process draws, since no other knows the cell."""

    interval = 0.25

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps

    def show(self, step: int, status: str) -> None:
        tell(Event("progress", (step, self._total_steps, status)))

    def say(self, text: str) -> None:
        tell(Event("text", text))

    def close(self) -> None:
        """The bar stays in the cell."""


class _Bar:
    interval = 0.25

    def __init__(self, total_steps: int, first_step: int) -> None:
        # Imported here because it is slow to load, and batch jobs never need it.
        import rich.console
        import rich.progress
        import rich.table

        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None, table_column=rich.table.Column(ratio=1)),
            rich.progress.TextColumn(
                "{task.description}", markup=False, table_column=rich.table.Column()
            ),
            console=rich.console.Console(),
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
            expand=True,
            transient=True,
        )
        self._task = self._bar.add_task(
            f"step {first_step}/{total_steps}", total=total_steps, completed=first_step
        )
        self._bar.start()
        self._bar.console.show_cursor()  # a killed run could not give the cursor back

    def show(self, step: int, status: str) -> None:
        self._bar.update(self._task, completed=step, description=status, refresh=True)

    def say(self, text: str) -> None:
        self._bar.console.out(text, highlight=False)

    def close(self) -> None:
        self._bar.stop()
