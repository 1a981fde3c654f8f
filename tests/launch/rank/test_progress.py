import re
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from singa_py.launch.rank.progress import Progress


def started(total_steps, steps_done, clock=time.monotonic):
    progress = Progress(total_steps, clock)
    progress.start(steps_done)
    return closing(progress)


def ticking(*times):
    """A clock that gives one reading on entry and one for each step."""
    return iter(times).__next__


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Call it to make standard output a terminal 80 columns wide."""

    def attach(kind="xterm"):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setenv("TERM", kind)
        monkeypatch.setenv("COLUMNS", "80")

    return attach


def test_lines_come_every_five_seconds_and_at_the_last_step(capsys):
    with started(12, 0, ticking(*range(13))) as progress:
        for step in range(1, 13):
            progress.advance(step, 2000, 0.5)
    assert capsys.readouterr().out.splitlines() == [
        "step 5/12  loss 0.5000  2,000 examples/s  0:00:07 left",
        "step 10/12  loss 0.5000  2,000 examples/s  0:00:02 left",
        "step 12/12  loss 0.5000  2,000 examples/s  0:00:00 left",
    ]


def test_speed_leaves_out_earlier_runs_and_the_first_step(capsys):
    with started(10_000, 1000, ticking(0, 4, 14)) as progress:
        progress.advance(1001, 100, 1.0)
        progress.advance(1002, 100, 1.0)
    estimate, status = capsys.readouterr().out.splitlines()
    assert "will take about 25 hours more" in estimate
    assert status == "step 1002/10000  loss 1.000  10 examples/s  24:59:40 left"


@pytest.mark.parametrize(
    ("steps", "estimates"),
    [(90, []), (126, ["2 minutes"]), (9006, ["2.5 hours"]), (10**6, ["12 days"])],
)
def test_a_long_run_says_once_how_long_it_will_take(capsys, steps, estimates):
    with started(steps, 0, ticking(0, *range(100, 120))) as progress:
        for step in range(1, 21):
            progress.advance(step, 8, 1.0)
    assert re.findall("will take about (.*) more", capsys.readouterr().out) == estimates


def test_loss_is_smoothed_by_age_and_examples(capsys):
    with started(2, 0, ticking(0, 1, 2)) as progress:
        progress.advance(1, 100, 3.0)
        progress.advance(2, 2, 1.0)
    assert "loss 2.960 " in capsys.readouterr().out  # (98 * 3 + 2 * 1) / (98 + 2)


def test_single_step_within_one_tick_of_the_clock(capsys):
    with started(1, 0, ticking(0, 0)) as progress:
        progress.advance(1, 8, 2.0)
    assert capsys.readouterr().out.startswith("step 1/1  loss 2.000")


def test_bar_is_redrawn_only_when_due_and_starts_no_thread(capsys, terminal):
    terminal()
    threads = threading.active_count()
    with started(8, 2, ticking(*(tick / 8 for tick in range(7)))) as progress:
        assert threading.active_count() == threads
        for step in range(3, 9):
            progress.advance(step, 10, 0.25)
    shown = capsys.readouterr().out
    assert "━" in shown
    assert set(re.findall(r"step (\d)/8", shown)) == {"2", "4", "6", "8"}
    assert "step 8/8  loss 0.2500  80 examples/s  0:00:00 left" in shown


@pytest.mark.parametrize("on_terminal", [False, True])
def test_text_is_said_as_it_is(capsys, terminal, on_terminal):
    if on_terminal:
        terminal()
    text = "[bold]runs/[/x] :smile: 12 " + "long " * 30 + "end"
    with started(1, 0) as progress:
        progress.say(text)
    assert text + "\n" in capsys.readouterr().out


def test_dumb_terminal_gets_lines(capsys, terminal):
    terminal("dumb")
    with started(1, 0, ticking(0, 1)) as progress:
        progress.advance(1, 8, 2.0)
    assert capsys.readouterr().out == "step 1/1  loss 2.000  8 examples/s  0:00:00 left\n"


def test_pipe_gets_each_line_at_once_and_never_loads_rich():
    program = (
        "import os, sys; from singa_py.launch.rank.progress import Progress\n"
        "progress = Progress(1); progress.start(0)\n"
        "progress.say(str('rich' in sys.modules)); os._exit(0)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
