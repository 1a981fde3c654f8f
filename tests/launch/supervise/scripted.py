"""A child that acts out what the trainer cannot be brought to do, and starts quickly."""

import os
import signal
import time
from pathlib import Path


class Host:
    name, step = None, 0

    def __init__(self):
        self.deaths = []

    def report_death(self, slot_id, cause):
        self.deaths.append((slot_id, cause))

    def abort(self, status, message):
        """A supervisor passes a failure on just before it ends the child, which may yet read it."""


def run_script(control):
    """Runs the spec's `job_text` as Python, where `life` counts the spec's processes from 1."""
    spec, host = control.spec, Host()
    lives = Path(spec.run.out, spec.slot_id)
    with lives.open("a") as file:
        file.write("x")

    def reach(step, frozen_after=600):
        host.step = step
        control.attach(host, frozen_after)

    def until(condition):
        while not condition():
            time.sleep(0.01)

    def end(*report):
        control.report(*report)
        os._exit(0)

    def fail(*report):
        control.report(*report)
        control.wait_to_be_killed()

    def die(number=signal.SIGKILL):
        os.kill(os.getpid(), number)

    life = lives.stat().st_size
    exec(spec.job_text, globals() | locals())
    control.wait_to_be_killed()
