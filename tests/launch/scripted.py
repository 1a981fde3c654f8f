"""A child that plays out what the trainer cannot be brought to do, and starts quickly."""

import os
import signal
import time
from pathlib import Path

from singa_py.launch.order import Task


class Host:
    name, step = None, 0

    def __init__(self):
        self.deaths = []

    def report_death(self, lineage, cause):
        self.deaths.append((lineage, cause))

    def abort(self, status, message):
        """A supervisor passes a failure on just before it ends the child, which may yet read it."""


def play(lifeline):
    """Runs the task's `job_text` as Python, where `life` counts this place's processes from 1."""
    task, host = Task.from_json(lifeline.task), Host()
    lives = Path(task.order.out, task.lineage)
    with lives.open("a") as file:
        file.write("x")

    def reach(step, frozen_after=600):
        host.step = step
        lifeline.attach(host, frozen_after)

    def until(condition):
        while not condition():
            time.sleep(0.01)

    def end(*report):
        lifeline.report(*report)
        os._exit(0)

    def fail(*report):
        lifeline.report(*report)
        lifeline.wait_to_be_ended()

    def die(number=signal.SIGKILL):
        os.kill(os.getpid(), number)

    life = lives.stat().st_size
    exec(task.job_text, globals() | locals())
    lifeline.wait_to_be_ended()
