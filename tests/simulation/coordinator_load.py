"""The messages, bytes and CPU time of the coordinator's process, as a simulated cluster grows.

python -m tests.simulation.coordinator_load [--servers-per-worker 0] [--audit] [WORKERS]...

Every process is a real node. The coordinator's also hosts shard 0, and without servers worker 0,
and all of that counts. So do encoding and decoding, but there are no sockets.
"""

import gc
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import click
import numpy as np

from benchmarks.harness.markdown import heads, row
from singa_py.comm.message import Codec
from singa_py.job import load_job, prepare
from singa_py.server.coordinator.session import Session
from singa_py.step.layout import Layout
from singa_py.step.protocol import Header
from tests.simulation.jobs import in_mode
from tests.simulation.world import FIRST, World
from tests.training.harness import write_job

JOINING, STEP, EVALUATION = "joining and the first step", "a step", "an evaluation"
SAVING, WAITING = "saving and ending", "a second of waiting"
PHASES = STEP, EVALUATION, SAVING, WAITING, JOINING
_CODEC = Codec(Header, str, 1 << 30)


class MeteredWorld(World):
    """Charges what the coordinator's process sends, receives and computes to the present phase."""

    def __init__(self, training, layout):
        super().__init__(training, layout, machines=layout.size)
        self.phase, self.used = JOINING, defaultdict(Counter)

    def wait_a_second(self):
        """The last worker stalls, so that only heartbeats and deadlines are left."""
        self.live[-1].busy_until = self.now + 1.5
        self.at(self.now + 0.3, setattr, self, "phase", WAITING)
        self.at(self.now + 1.3, setattr, self, "phase", JOINING)

    def _charge(self, action, *arguments, sign=1):
        start = time.process_time()
        result = action(*arguments)
        self.used[self.phase]["seconds"] += sign * (time.process_time() - start)
        return result

    def _count(self, sender, message):
        envelope, chunks = _CODEC.encode(sender.name, message)
        sizes = [chunk.nbytes for chunk in chunks]
        self.used[self.phase].update(messages=1, bytes=len(envelope) + sum(sizes))
        return envelope, sizes

    def _serve(self, process):
        if process.leads:
            self._charge(super()._serve, process)
        else:
            super()._serve(process)

    def _beat(self, process):
        if process.leads:
            self._charge(super()._beat, process)
        else:
            super()._beat(process)

    def _post(self, sender, to, message):
        if sender.leads and to != sender.name:
            self._count(sender, message)
            self._charge(super()._post, sender, to, message, sign=-1)
        else:
            super()._post(sender, to, message)

    def _arrive(self, sender, to, message):
        if self.processes.get(to) is self.processes[FIRST]:
            self._charge(_CODEC.decode, *self._count(sender, message))
        super()._arrive(sender, to, message)


def _job(workers, mode, audit):
    """Two updates and an evaluation, each with one grain or one group for every worker."""
    x = np.random.default_rng(0).normal(size=(2 * workers, 2)).astype(np.float32)
    job = {
        "model": {"layers": [{"type": "linear", "units": 1}], "loss": "mse"},
        "train": {"batch": workers, "grain": 1, "steps": 2},
        "updater": {"type": "sgd", "lr": 0.01},
    }
    groups = {}
    if mode == "local":
        job["train"] |= {"batch": 1, "steps": 2 * workers}
        groups = {"groups": workers, "period": 1}
    with tempfile.TemporaryDirectory() as folder:
        splits = {"train": (x, x[:, 0]), "validation": (x[:workers], x[:workers, 0])}
        training = prepare(load_job(write_job(Path(folder), job, **splits)))
    never = dict.fromkeys(["log_every", "eval_every", "checkpoint_every"], 10**6)
    return in_mode(training, mode, {"audit": audit}, **never, **groups)


def measure(layout, mode="sync", audit=0):
    """For each of PHASES, a count of "messages", "bytes" and "seconds"."""
    world = MeteredWorld(_job(layout.workers, mode, audit), layout)

    def beginning(phase, method):
        def marked(session, *arguments):
            if session.version:
                world.phase = phase
            else:
                world.wait_a_second()
            return method(session, *arguments)

        return marked

    with ExitStack() as stack:
        for name, phase in {"_train": STEP, "_evaluate": EVALUATION, "_save": SAVING}.items():
            marked = beginning(phase, getattr(Session, name))
            stack.enter_context(mock.patch.object(Session, name, marked))
        # A collection would walk the objects of every process, at the coordinator's expense.
        gc.disable()
        stack.callback(gc.enable)
        assert world.start_all().run()
    return world.used


@click.command(context_settings={"show_default": True})
@click.argument("workers", type=click.IntRange(2), nargs=-1)
@click.option("--servers-per-worker", "share", type=click.FloatRange(0), default=1 / 16)
@click.option("--mode", type=click.Choice(["sync", "local"]), default="sync")
@click.option("--audit", is_flag=True, help="Have all work computed twice.")
def main(workers, share, mode, audit):
    """With 0 servers per worker, each worker hosts a shard."""
    measure(Layout(2, 1), mode)  # loads the kernels
    heads("Workers", "Servers", *(f"{phase.capitalize()}: messages, kB, ms" for phase in PHASES))
    for count in workers or (16, 64, 256, 1024):
        layout = Layout(count, int(np.ceil(count * share)))
        used = measure(layout, mode, int(audit))
        cells = (
            f"{x['messages']:,}; {x['bytes'] / 1e3:,.1f}; {1e3 * x['seconds']:,.1f}"
            for x in map(used.get, PHASES)
        )
        row(f"{count:,}", layout.servers, *cells)


if __name__ == "__main__":
    main()
