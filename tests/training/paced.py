"""A small job whose pace and faults a test controls through files, so that nothing is timed."""

import numpy as np

from tests.training.harness import write_job

MODEL = """
import os
import time
from pathlib import Path

from singa_py import graph as g, nn

HERE = Path(__file__).parent


def model(batch, scope):
    if (HERE / "slow").exists():
        time.sleep(0.2)
    if (HERE / "broken").exists():
        raise ValueError("the model is broken")
    hidden = g.tanh(nn.Linear(8, name="hidden")(scope, scope.input("x")))
    if (HERE / f"wrong-{os.getpid()}").exists():
        hidden = hidden * 1.5
    return g.cross_entropy(nn.Linear(3, name="scores")(scope, hidden), scope.ids("y"))
"""
JOB = {
    "data": {"normalize": "none"},
    "model": {"python": "model.py:model"},
    "train": {"batch": 8, "grain": 4, "steps": 160, "checkpoint_every": 2, "log_every": 10},
    "updater": {"type": "adam", "lr": 0.01},
}


class Paced:
    """Until `hurry`, it has more than 30 s of steps to go through, and sleeps through them."""

    def __init__(self, folder):
        x = (np.arange(200, dtype=np.float32).reshape(40, 5) * 7 % 11) / 11
        self.job = write_job(folder, JOB, train=(x, np.arange(40) % 3))
        (folder / "model.py").write_text(MODEL)
        (folder / "slow").touch()
        self.out = folder / "run"

    def hurry(self):
        self.job.with_name("slow").unlink()

    def mislead(self, pid):
        self.job.with_name(f"wrong-{pid}").touch()

    def break_model(self):
        self.job.with_name("broken").touch()
