"""One process of a run, without its sockets, threads or clock: its roles and their messages."""

import gc
import math
import os
import socket
from collections.abc import Callable

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.errors import JobError, PeerLost, RunError
from singa_py.job import Training
from singa_py.kernels.runtime import devices
from singa_py.server.checkpoint.checkpointer import Waiting
from singa_py.server.coordinator.coordinator import Coordinator, Lead, PeerFailed
from singa_py.server.coordinator.membership import EPOCHS_A_COORDINATOR
from singa_py.server.links import Link, Wire
from singa_py.server.roster import identity_of
from singa_py.server.runtime.bursts import Lockstep
from singa_py.server.runtime.shared_memory import Commons
from singa_py.server.runtime.shortcut import Shortcut
from singa_py.server.shard.shard import Shard
from singa_py.server.shard.store import Store
from singa_py.step.executor import Nodes
from singa_py.step.layout import Seat
from singa_py.step.partition import cut_parameters, section_cuts
from singa_py.step.protocol import (
    Beat,
    Body,
    Departed,
    End,
    Failed,
    ForCoordinator,
    ForMember,
    ForWorker,
    Header,
    Hello,
    Order,
    Parameters,
    Profiled,
    Pulse,
    Refusal,
    Spell,
    Stranger,
    Welcome,
)
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Memory, Weights
from singa_py.workers.context import Bench
from singa_py.workers.outbox import Outbox
from singa_py.workers.pulls import Pulls
from singa_py.workers.worker import Worker

_NOTICE_SECONDS = 10.0


class Dropped(RunError):
    """An audit found this process wrong. The run goes on without it."""


class Member:
    def __init__(
        self,
        training: Training,
        wire: Wire,
        seat: Seat,
        threads: int,
        stopwatch: Stopwatch,
        notify: Callable[[str], None],
        lead: Lead | None,
    ) -> None:
        self._training, self._wire, self._stopwatch, self._notify = (
            training,
            wire,
            stopwatch,
            notify,
        )
        self._seat, self._threads = seat, threads
        self._link = Link(wire.first, 0, wire.post)
        self._shard: Shard | None = None
        self._worker: Worker | None = None
        self._heard_at, self._has_noticed, self._lost_after = 0.0, False, math.inf
        self._is_computing = self._has_computed = self.asks_to_stop = False
        self.step = 0
        self.name: str | None = None
        self.finished: bool | None = None
        """Once the run has ended: False if it was stopped."""
        # In step, nothing reads old values, so a shard may update its worker's weights in place.
        self._shares_weights = seat.role == "worker" and training.job.train.mode == "sync"
        self._holds_tables = self._shares_weights and wire.is_alone
        if seat.role == "worker":
            self._private = self._equip(self._holds_tables)
        self._lockstep: Lockstep | None = None
        self._spell: Waiting[None] | None = None
        self._identity = identity_of(training)
        self.coordinator = lead and Coordinator(training, lead, wire)

    @property
    def steps_done(self) -> int:
        """Safe from another thread. In a spell, no message tells of the steps."""
        if self.coordinator:
            return self.coordinator.step
        return lockstep.version if (lockstep := self._lockstep) and self._spell else self.step

    def greet(self) -> None:
        place = socket.gethostname(), self._wire.node, os.getpid()
        has_taken_part, door = self.name is not None, self._wire.door
        self._link.send(
            Hello(self._identity, self._seat, *place, self._threads, has_taken_part, door)
        )

    def beat(self) -> None:
        """Safe from another thread, so that a busy process is not taken for a frozen one."""
        link, has_computed, self._has_computed = self._link, self._has_computed, False
        link.send(
            Beat(link.sent, link.has_lost, has_computed or self._is_computing, self.asks_to_stop)
        )
        if self.coordinator:
            self.coordinator.pulse()

    def handle(self, sender: Peer, message: Message[Header], now: float) -> None:
        (epoch, number, body), arrays = message.header, message.arrays
        if isinstance(body, ForCoordinator):
            if self.coordinator:
                self._stopwatch.enter("update")
                self.coordinator.handle(sender, message.header, arrays, now)
        elif isinstance(body, ForMember):
            self._heard_at, self._has_noticed = now, False
            self._obey(epoch, body, arrays)
        elif epoch != self._link.epoch:
            return
        elif isinstance(body, ForWorker):
            if self._worker:
                if isinstance(body, Parameters):
                    self.step = max(self.step, body.task.work.version)
                self._stopwatch.enter("communication")
                self._worker.handle(sender, body, arrays)
        elif self._shard and (not number or self._link.accepts(number)):
            if isinstance(body, Spell) and self._lockstep:
                self._spell = self._follow(self._lockstep, body)
                return
            if isinstance(body, Order) and body.commit:
                self.step = body.commit.version
            self._stopwatch.enter("update")
            self._shard.handle(sender, body, arrays)

    @property
    def has_tasks(self) -> bool:
        if self._spell or (self.coordinator and self.coordinator.can_go_on):
            return True
        return self._worker is not None and self._worker.has_tasks

    def advance(self, now: float) -> bool:
        """Compute a little, if there is anything to compute."""
        if self.coordinator and self.coordinator.can_go_on:
            self.coordinator.go_on()
            return True
        if self._spell:
            next(self._spell, None)
            return True
        if self._worker is None:
            return False
        self._stopwatch.enter("communication")
        self._is_computing = True
        has_computed = self._worker.advance(now)
        self._has_computed, self._is_computing = self._has_computed or has_computed, False
        return has_computed

    def tick(self, now: float) -> None:
        if self.coordinator:
            self.coordinator.tick(now)
            return
        silence, timeout = now - self._heard_at, self._training.job.cluster.timeout
        place = f"the coordinator at {self._wire.first}" if self._wire.first else "rank 0"
        if self.asks_to_stop and silence > _NOTICE_SECONDS:
            self.finished = False
        elif silence > self._lost_after:
            raise PeerLost(f"rank 0 has been silent for {silence:.0f} s after step {self.step}")
        elif silence > timeout:
            raise RunError(
                f"heard nothing from {place} for {timeout:g} s (cluster.timeout). See that it "
                "runs, and that --join, --bind and --advertise name addresses that both can reach."
            )
        elif silence > _NOTICE_SECONDS and not self._has_noticed:
            self._has_noticed = True
            self._notify(f"waiting for {place}, for {timeout:g} s at most (cluster.timeout)")

    def tell(self, notes: Profiled) -> None:
        self._link.send(notes)

    def fail(self, failure: Failed) -> None:
        """End the whole run."""
        if self.coordinator:
            self.coordinator.end(False, failure)
        else:
            self._link.send(failure)

    def _obey(self, epoch: int, body: ForMember, arrays: tuple[np.ndarray, ...]) -> None:
        match body:
            case Departed(peer=peer):
                self._wire.forget(peer)
            case Pulse(sent=sent, step=step, lost_after=lost_after):
                self._lost_after = lost_after
                self.step = step
                if epoch == self._link.epoch:
                    self._link.expect(sent)
            case Welcome() if not 0 <= self._link.epoch - epoch < EPOCHS_A_COORDINATOR:
                self._begin(epoch, body, *arrays)
            case Welcome(number=number) if epoch == self._link.epoch and self._worker:
                # It was dropped for its silence, and its number may have gone to another.
                self._worker.renumber(number)
                self.name = f"worker {number}"
            case Stranger():
                self.greet()
            case Refusal(reason=reason, by_audit=by_audit):
                raise Dropped(reason) if by_audit else JobError(f"refused, as {reason}")
            case End(finished=finished, failure=failure):
                if failure is not None:
                    raise PeerFailed(failure)
                self.finished = finished

    def _follow(self, lockstep: Lockstep, spell: Spell) -> Waiting[None]:
        yield from lockstep.follow(spell)
        self.step, self._spell = lockstep.version, None

    def _begin(self, epoch: int, welcome: Welcome, frozen: np.ndarray) -> None:
        training, declared = self._training, self._training.model.declarations
        handle = None if welcome.shard is None else welcome.commons
        try:
            memory = handle.open() if handle else None
        except FileNotFoundError:
            return  # that epoch is over already
        except OSError as error:
            raise RunError(
                f"cannot share memory with worker 0: {error.strerror}. Use --servers 1."
            ) from None
        self._link = link = Link(self._wire.first, epoch, self._wire.post)
        self._drop_roles()
        self.step, self.name = welcome.step, f"{self._seat.role} {welcome.number}"
        cuts = section_cuts(declared, welcome.section_floats)
        parts = cut_parameters(declared, len(welcome.shards), cuts)
        commons = Commons(training, parts, memory) if memory else None
        in_place = self._holds_tables or commons is not None

        def send(to: Peer, message: Message[Body]) -> None:
            before = self._stopwatch.enter("communication")
            self._wire.post(to, Message((epoch, 0, message.header), message.arrays))
            self._stopwatch.enter(before)

        if self._seat.role == "worker":
            weights, nodes = (
                self._equip(True, (commons.dense, commons.tables)) if commons else self._private
            )
            devices.to_host(weights.frozen, to_write=True)[:] = frozen
            outbox = Outbox(training.job, parts, cuts, welcome.shards, send)
            pulls = Pulls(parts, welcome.shards, send) if parts[0].tables and not in_place else None
            bench = Bench(
                welcome.number,
                training,
                weights,
                nodes,
                self._stopwatch,
                send,
                outbox,
                pulls,
                in_place,
            )
            self._worker = Worker(bench, parts, cuts)
        if welcome.shard is not None:
            part = parts[welcome.shard]
            dense = weights.dense[part.dense] if self._shares_weights else None
            tables = part.views_of(weights.tables) if in_place else None
            store = Store(part, training, dense, tables)
            self._shard = Shard(part, store, training, send, link.send_numbered)
            self._lockstep = Lockstep(bench, store, part, commons) if commons else None
            if self.coordinator and in_place:
                self.coordinator.shortcut = self._lockstep or Shortcut(bench, store)
        self.beat()

    def _drop_roles(self) -> None:
        """Their memory is needed again."""
        had_commons = self._lockstep is not None
        self._shard = self._worker = self._lockstep = self._spell = None
        if self.coordinator:
            self.coordinator.shortcut = None
        if had_commons:
            gc.collect()  # one view in a cycle would keep all of the last epoch's commons

    def _equip(self, whole_tables: bool, memory: Memory | None = None) -> tuple[Weights, Nodes]:
        weights = Weights(self._training.model, whole_tables, memory)
        devices.make_resident(weights.frozen)
        if self._holds_tables:  # so no step sends a message
            devices.make_resident(weights.dense, *weights.tables)
        return weights, Nodes(self._training, weights, self._stopwatch)
