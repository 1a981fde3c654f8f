"""Real nodes on a simulated network, with simulated time. One seed decides everything."""

import heapq
import itertools
import random
from collections import defaultdict
from unittest import mock

import numpy as np

from singa_py.comm import Message
from singa_py.kernels.runtime import barrier
from singa_py.server.coordinator.coordinator import CoordinatorSetup
from singa_py.server.links import HEARTBEAT_SECONDS, Transport
from singa_py.server.reporting.recorder import Recorder
from singa_py.server.runtime.node import Dropped, Node
from singa_py.step.executor import Executor
from singa_py.step.layout import Layout, Slot
from singa_py.step.protocol import Push, RelayedPush, TaskParameters
from singa_py.step.stopwatch import PHASES
from singa_py.step.weights import Weights
from tests.simulation.folder import Folder

FIRST = "first"
_TICK_SECONDS = 0.1
_TASK_SECONDS = 0.01
_LONGEST_SECONDS = 900
_SPARE = defaultdict(list)
"""Weights with their captured plans, by model. They pass to later processes, old values and all."""


class Hang(AssertionError):
    pass


class _Stopwatch:
    seconds = _TASK_SECONDS
    """What each piece of computing takes."""

    def __init__(self, now=None):
        self.now = now

    def sleep(self, seconds):
        pass

    def enter(self, phase):
        return phase

    def count_as_waiting(self, seconds):
        pass

    def collect(self):
        return dict.fromkeys(PHASES, 0.0) | {"compute": self.seconds}


class _Display:
    def _ignore(self, *_):
        pass

    start = advance = say = close = _ignore


class Process:
    def __init__(self, world, name, slot, machine, leads):
        self.name, self.slot, self.machine, self.leads = name, slot, machine, leads
        self.stopwatch, self.born = _Stopwatch(lambda: world.now), world.now
        self.is_alive, self.is_awake, self.flips_bits = True, False, False
        self.is_tick_due = False
        self.busy_until = self.frozen_until = self.cut_off_until = 0.0
        self.inbox, self.forgotten = [], []
        self.node = None


class World:
    def __init__(self, training, layout, seed=0, machines=1, folder=None, **lead):
        self.training, self.layout, self.machines = training, layout, machines
        self.chance, self.folder, self._lead = random.Random(seed), folder or Folder(), lead
        self.now, self.delay, self.loss, self.repeats = 0.0, 0.001, 0.0, 0.0
        self.transfer = 0.0
        """The seconds for which a model or its gradient holds up a link."""
        self.processes, self.sent = {}, []
        """`sent` has (sender, receiver, message) for all that crossed, if `is_watched`."""
        self.is_watched = self.is_alone = self.is_fixed = False
        self.memory_probe = None
        """With one, workers that can take their steps in shared memory do so."""
        self._events, self._numbers, self._arrivals = [], itertools.count(), defaultdict(float)
        self._borrowed = []

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._numbers), action, arguments))

    def start_all(self, spread=0.0):
        for rank in range(self.layout.size):
            slot = Slot(*self.layout.role(rank), f"rank {rank}")
            self.at(self.chance.uniform(0, spread), self.start, slot, rank, rank == 0)
        return self

    def start(self, slot, rank, leads=False):
        name = f"{slot.id}#{next(self._numbers)}"
        machine = rank * self.machines // self.layout.size % self.machines
        process = self.processes[name] = Process(self, name, slot, machine, leads)
        process.rank, lead, is_replacement = rank, None, leads and FIRST in self.processes
        if leads:
            self.processes[FIRST] = process
            recorder = Recorder(self.training, self.folder, _Display(), lambda: self.now)
            lead = CoordinatorSetup(self.layout, recorder, **self._lead)

        def post(to, message):
            self._post(process, to, message)

        first, spans = name if leads else FIRST, self.machines > 1
        transport = Transport(
            name,
            first,
            str(machine),
            post,
            process.forgotten.append,
            spans,
            self.is_alone,
            self.is_fixed,
            self.memory_probe,
        )
        spare = self._borrow() if slot.role == "worker" else None
        with mock.patch.object(Node, "_new_weights", lambda *_, **__: spare):
            process.node = Node(
                self.training, transport, slot, 1, process.stopwatch, lambda _: None, lead
            )
        if is_replacement:
            process.node.coordinator.report_death("", "the coordinator died")
        process.node.say_hello()
        self.at(self.now + self.chance.uniform(0, HEARTBEAT_SECONDS), self._beat, process)
        if leads or self.training.job.train.mode == "local":
            self.at(self.now, self._tick, process)
        return process

    @property
    def live(self):
        return [x for name, x in self.processes.items() if x.is_alive and name != FIRST]

    # The others reach a barrier only after this process has yielded, so spinning is useless.
    @mock.patch.object(barrier, "_MOST_SPINS", 1)
    @mock.patch("singa_py.server.runtime.node.gc")
    def run(self, _):
        """Until the coordinator ends the run. Returns whether it is finished."""
        try:
            while (first := self.processes.get(FIRST)) is None or first.node.finished is None:
                self.now, _, action, arguments = heapq.heappop(self._events)
                if self.now > _LONGEST_SECONDS:
                    raise Hang(f"at step {first.node.step}, after {self.folder.faults[-5:]}")
                action(*arguments)
            return first.node.finished
        finally:
            self._events.clear()
            self.processes = {}
            _SPARE[self._kind] += self._borrowed

    @property
    def _kind(self):
        return self.training.model, self.is_alone and self.training.job.train.mode == "sync"

    def _borrow(self):
        if not _SPARE[self._kind]:
            model, whole_tables = self._kind
            weights = Weights(model.declarations, whole_tables, frozen=self.training.frozen.tensors)
            executor = Executor.for_training(self.training, weights, _Stopwatch())
            _SPARE[self._kind].append((weights, executor))
        self._borrowed.append(_SPARE[self._kind].pop())
        return self._borrowed[-1]

    def _post(self, sender, to, message):
        """Messages between two processes keep their order, but a repeat may come at any time."""
        if to == sender.name:
            self._receive(sender, sender.name, message)
            return
        chance, receiver = self.chance, self.processes.get(to)
        if sender.flips_bits and isinstance(message.header[2], Push | RelayedPush):
            message = _flipped(message)
        if self.is_watched:
            self.sent.append((sender, receiver, _copied(message)))
        if self.now < sender.cut_off_until or (self.loss and chance.random() < self.loss):
            return
        link = sender.name, receiver.name if receiver else to
        arrival = max(self._arrivals[link], self.now + chance.expovariate(1 / self.delay))
        if isinstance(message.header[2], TaskParameters | Push) and message.arrays[0].size:
            arrival += self.transfer
        self._arrivals[link] = arrival
        # The arrays are read only on arrival, so a sender that changes them too soon is found out.
        self.at(arrival, self._arrive, sender, to, message)
        if self.repeats and chance.random() < self.repeats:
            self.at(arrival + chance.expovariate(20), self._arrive, sender, to, _copied(message))

    def _arrive(self, sender, to, message):
        receiver = self.processes.get(to)
        if receiver is not None and receiver.is_alive and self.now >= receiver.cut_off_until:
            self._receive(receiver, sender.name, _copied(message))

    def _receive(self, process, sender, message):
        process.inbox.append((sender, message))
        self._wake(process)

    def _wake(self, process):
        if not process.is_awake:
            process.is_awake = True
            self.at(max(self.now, process.busy_until), self._serve, process)

    def _serve(self, process):
        """As the event loop does: every message that waits, the deadlines, then some computing."""
        if self.now < (until := max(process.frozen_until, process.busy_until)):
            self.at(until, self._serve, process)
            return
        node, age = process.node, self.now - process.born
        try:
            while process.inbox and process.is_alive and node.finished is None:
                node.handle(*process.inbox.pop(0), age)
        except Dropped:
            process.is_alive = False
        process.is_awake = False
        if process.is_alive and process.is_tick_due and node.finished is None:
            process.is_tick_due = False
            node.tick(age)
        if process.is_alive and node.has_tasks and node.advance(age):
            process.busy_until = self.now + process.stopwatch.seconds
            self._wake(process)

    def _beat(self, process):
        if process.is_alive:
            if self.now >= process.frozen_until:
                process.node.send_heartbeat()
            self.at(self.now + HEARTBEAT_SECONDS, self._beat, process)

    def _tick(self, process):
        if process.is_alive:
            process.is_tick_due = True
            self._wake(process)
            self.at(self.now + _TICK_SECONDS, self._tick, process)


def run_alone(training, folder=None, **lead):
    """As local mode: one process, and no fault."""
    world = World(training, Layout(1, 0), folder=folder, **lead)
    world.is_alone = True
    world.start_all().run()
    return world.folder


def _copied(message):
    return Message(message.header, tuple(array.copy() for array in message.arrays))


def _flipped(message):
    message = _copied(message)
    for array in message.arrays:
        if array.size and array.dtype != np.int64:
            array.view(np.uint8)[0] ^= 1
            break
    return message
