"""Seeded schedules of delay, repetition, loss, partition, freezing, crashes, joins and stops.

python -m tests.simulation.schedules FIRST STOP    # runs the seeds from FIRST, up to STOP
"""

import random
import sys
from collections import Counter
from contextlib import suppress
from unittest import mock

from singa_py.comm.segment import SharedSegment
from singa_py.errors import StoppedUnsaved
from singa_py.server import links
from singa_py.server.checkpoint import checkpointer, state
from singa_py.server.reporting.recorder import Recorder
from singa_py.server.runtime import bursts
from singa_py.server.runtime.bursts import BurstRunner
from singa_py.step.layout import Layout, Slot
from singa_py.step.modes import steps_of
from tests.simulation.folder import Folder
from tests.simulation.jobs import MODELS, MODES, outcome, tiny_job, undisturbed
from tests.simulation.world import FIRST, World, run_alone

MOST_WORKERS = 256
SHARED_MEMORY = "shared memory"
"""In every fourth schedule, workers on one machine take their steps there, in bursts."""


class Faults:
    """Each acts on a world that is running."""

    def __init__(self, world):
        self._world, self._chance = world, world.chance

    def crash(self):
        """A supervisor may tell the coordinator, and replaces what the run cannot do without."""
        world, chance, victim = self._world, self._chance, self._victim()
        victim.is_alive = False
        if victim.leads and chance.random() < 0.5:
            del world.folder.checkpoints[-1:]  # it was still being written
        elif not victim.leads and chance.random() < 0.5:
            world.at(world.now + 0.01, self._report, victim)
        has_workers = any(x.slot.role == "worker" for x in world.live)
        is_needed = victim.rank < world.layout.shards or not has_workers or not world.folder.trail
        if is_needed or chance.random() < 0.7:
            delay = chance.choice([0.02, 1.0, 6.0])
            world.at(world.now + delay, world.start, victim.slot, victim.rank, victim.leads)

    def freeze(self):
        self._victim().frozen_until = self._world.now + self._duration()

    def partition(self):
        until = self._world.now + self._duration()
        for _ in range(self._chance.randint(1, 3)):
            self._victim().cut_off_until = until

    def lose(self):
        self._world.loss = self._chance.choice([0.03, 0.3])
        self._world.at(
            self._world.now + self._chance.uniform(0, 0.1), setattr, self._world, "loss", 0
        )

    def join(self):
        rank = self._world.layout.size + self._chance.randrange(10**6)
        self._world.start(Slot("worker", None, f"joiner {rank}"), rank)

    def slow_down(self):
        self._victim().stopwatch.seconds = self._chance.choice([0.03, 0.1, 1.0])

    def stall(self):
        """Its heartbeat goes on."""
        self._victim().busy_until = self._world.now + self._duration()

    def stop(self):
        """One that cannot reach the coordinator gives up and leaves, and is started again."""
        victim = self._victim()
        victim.node.asks_to_stop = True
        self._world.at(self._world.now + 60, self._start_again, victim)

    def _start_again(self, process):
        if process.is_alive and process.node.finished is not None:
            process.is_alive = False
            self._world.start(process.slot, process.rank)

    def _victim(self):
        return self._chance.choice(self._world.live)

    def _duration(self):
        return self._chance.choice([0.1, 2.0, 8.0, 25.0])

    def _report(self, victim):
        first = self._world.processes[FIRST]
        # A supervisor tells of a death before it starts the replacement.
        if first.is_alive and all(x.slot != victim.slot for x in self._world.live):
            first.node.coordinator.report_death(victim.slot.id, "it was killed")


KINDS = ["crash", "crash", "freeze", "partition", "lose", "join", "slow_down", "stall", "stop"]


def run_schedule(seed, mode=None):
    """Raises AssertionError, with the seed, unless the run ends as an undisturbed one does.

    A `mode`, one of MODES or SHARED_MEMORY, replaces the seed's choice and turns audits off.
    """
    try:
        return _run(seed, mode)
    except Exception as error:
        raise AssertionError(f"the schedule of seed {seed} fails: {error!r}") from error


def _choose(seed, forced):
    """A world that has not started, what must live as long as it, and its job."""
    chance = random.Random(seed)
    model, mode = chance.choice([*MODELS, "dense"]), chance.choice([*MODES, "sync", "sync"])
    workers, size = chance.choice([1, 2, 2, 3, 3, 4, 5, 7]), {"steps": 7}
    if seed % 100 == 99:
        workers, size = chance.choice([32, 100, MOST_WORKERS]), {"batch": 512, "steps": 4}
    servers = chance.choice([1, 2, 3] if workers > 7 else [0, 1, 1, 2, 3])
    audit, machines = chance.choice([0, 0, 0, 0.4, 1]), chance.choice([1, 1, 2, 3])
    if forced:
        mode, audit = forced, 0
    elif seed % 4 == 1 and sys.platform == "linux":
        mode = SHARED_MEMORY
    probe = SharedSegment(1) if mode == SHARED_MEMORY else None
    if probe:
        mode, workers, servers, audit, machines = "sync", max(2, workers), 0, 0, 1
        size["log_every"] = chance.choice([1, 4])  # a burst ends at each line of metrics
    training = tiny_job(model, mode, cluster={"audit": audit}, **size)
    world = World(training, Layout(workers, servers), seed, machines=machines)
    world.delay, world.repeats = chance.choice([1e-4, 1e-3, 1e-2]), chance.choice([0, 0.05, 0.3])
    world.memory_probe = probe and probe.handle
    return world, probe, chance, (model, mode, size)


def _run(seed, forced):
    world, probe, chance, (model, mode, size) = _choose(seed, forced)
    training = world.training
    faults, kinds = Faults(world), chance.choices(KINDS, k=chance.randint(0, 5))
    # Each strikes a little after some step has counted for the first time, or at the start.
    due = sorted((chance.randrange(training.steps), kind) for kind in kinds)
    count_steps, lead, seen = Recorder.count_steps, BurstRunner.lead, Counter()

    def strike(kind):
        if world.live and FIRST in world.processes:
            getattr(faults, kind)()
            seen[kind] += 1

    def arm(step):
        while due and due[0][0] <= step:
            world.at(world.now + chance.uniform(0, 0.03), strike, due.pop(0)[1])

    def check_step(recorder, before, work, steps):
        batches = steps_of(training, work)
        for later, metrics in enumerate(steps.metrics):  # a burst's steps come together
            examples = sum(training.batches.size(batch + later) for batch in batches)
            assert training.metric_layout.weight(metrics) == examples, "a grain did not count once"
        count_steps(recorder, before, work, steps)
        arm(before + len(batches) * len(steps.metrics))

    def count_burst(*arguments):
        seen["bursts"] += 1
        return lead(*arguments)

    world.start_all(spread=chance.choice([0, 0.02, 2.0]))
    arm(0)
    # Every third schedule loads and saves in pieces, as a large state does.
    piece = state.PIECE_FLOATS if seed % 3 else {"dense": 16, "sparse": 4000}[model]
    # Three in five pass welcomes and departures on through shards, as a large cluster does.
    fan_out = [1, 2, 2, links.FAN_OUT, links.FAN_OUT][seed % 5]
    with (
        mock.patch.object(state, "PIECE_FLOATS", piece),
        mock.patch.object(checkpointer, "PIECE_FLOATS", piece),
        mock.patch.object(links, "FAN_OUT", fan_out),
        mock.patch.object(Recorder, "count_steps", check_step),
        mock.patch.object(BurstRunner, "lead", count_burst),
        mock.patch.object(bursts, "BURST_SECONDS", chance.choice([0.05, 5.0])),
    ):
        with suppress(StoppedUnsaved):
            world.run()
        if world.folder.result is None:
            assert seen["stop"], "the run stopped unasked"
            due.clear()
            assert World(training, Layout(2, 1), seed, folder=world.folder).start_all().run()
    if probe and not kinds:
        assert seen["bursts"], "the workers did not share memory"
    expected = _replayed(training, world.folder) if "async" in MODES[mode].values() else None
    expected = expected or undisturbed(model, mode, **size)
    assert outcome(world.folder) == outcome(expected), "the result differs"
    seen["schedules with bursts"] = min(1, seen["bursts"])
    workers = world.layout.workers
    return seen + Counter({"schedules": 1, f"of {workers} workers": workers > 7})


def _replayed(training, folder):
    steps, batches, _, versions = zip(*folder.trail, strict=True)
    assert sorted(batches) == list(range(training.steps)), "a batch did not count once"
    if (bound := training.job.train.staleness) is not None:
        assert all(step - 1 - read <= bound for step, read in zip(steps, versions, strict=True))
    again = Folder()
    again.order = folder.trail
    return run_alone(training, again, replay=True)


if __name__ == "__main__":
    print(dict(sum(map(run_schedule, range(int(sys.argv[1]), int(sys.argv[2]))), Counter())))
