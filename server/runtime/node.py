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
from singa_py.server.coordinator.coordinator import Coordinator, CoordinatorSetup, PeerFailed
from singa_py.server.coordinator.membership import GENERATIONS_PER_COORDINATOR
from singa_py.server.links import CoordinatorLink, Transport
from singa_py.server.roster import identity_of
from singa_py.server.runtime.bursts import Lockstep
from singa_py.server.runtime.shared_memory import SharedBuffers
from singa_py.server.runtime.shortcut import Shortcut
from singa_py.server.shard.shard import Shard
from singa_py.server.shard.store import Store
from singa_py.step.executor import Executor
from singa_py.step.layout import Slot
from singa_py.step.partition import bucket_cuts, cut_parameters
from singa_py.step.protocol import (
    Body,
    Burst,
    CoordinatorHeartbeat,
    Departed,
    Dispatch,
    End,
    Failed,
    ForCoordinator,
    ForNode,
    ForWorker,
    Header,
    Heartbeat,
    Hello,
    ProfileData,
    Refusal,
    TaskParameters,
    UnknownSender,
    Welcome,
)
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Memory, Weights
from singa_py.workers.context import WorkerContext
from singa_py.workers.outbox import Outbox
from singa_py.workers.pulls import Pulls
from singa_py.workers.worker import Worker

_NOTICE_SECONDS = 10.0


class Dropped(RunError):
    """An audit found this process wrong. The run goes on without it."""


class Node:
    def __init__(
        self,
        training: Training,
        transport: Transport,
        slot: Slot,
        threads: int,
        stopwatch: Stopwatch,
        notify: Callable[[str], None],
        lead: CoordinatorSetup | None,
    ) -> None:
        self._training, self._transport, self._stopwatch, self._notify = (
            training,
            transport,
            stopwatch,
            notify,
        )
        self._slot, self._threads = slot, threads
        self._link = CoordinatorLink(transport.first, 0, transport.post)
        self._shard: Shard | None = None
        self._worker: Worker | None = None
        self._heard_at, self._has_noticed, self._lost_after = 0.0, False, math.inf
        self._is_computing = self._has_computed = self.asks_to_stop = False
        self.step = 0
        self.name: str | None = None
        self.finished: bool | None = None
        """Once the run has ended: False if it was stopped."""
        # In step, nothing reads old values, so a shard may update its worker's weights in place.
        self._shares_weights = slot.role == "worker" and training.job.train.mode == "sync"
        self._holds_tables = self._shares_weights and transport.is_alone
        if slot.role == "worker":
            self._private = self._equip(self._holds_tables)
        self._lockstep: Lockstep | None = None
        self._burst: Waiting[None] | None = None
        self._identity = identity_of(training)
        self.coordinator = lead and Coordinator(training, lead, transport)

    @property
    def steps_done(self) -> int:
        """Safe from another thread. In a spell, no message tells of the steps."""
        if self.coordinator:
            return self.coordinator.step
        return lockstep.version if (lockstep := self._lockstep) and self._burst else self.step

    def greet(self) -> None:
        place = socket.gethostname(), self._transport.node, os.getpid()
        has_taken_part, memory_probe = self.name is not None, self._transport.memory_probe
        self._link.send(
            Hello(self._identity, self._slot, *place, self._threads, has_taken_part, memory_probe)
        )

    def beat(self) -> None:
        """Safe from another thread, so that a busy process is not taken for a frozen one."""
        link, has_computed, self._has_computed = self._link, self._has_computed, False
        link.send(
            Heartbeat(
                link.sent, link.has_lost, has_computed or self._is_computing, self.asks_to_stop
            )
        )
        if self.coordinator:
            self.coordinator.pulse()

    def handle(self, sender: Peer, message: Message[Header], now: float) -> None:
        (generation, number, body), arrays = message.header, message.arrays
        if isinstance(body, ForCoordinator):
            if self.coordinator:
                self._stopwatch.enter("update")
                self.coordinator.handle(sender, message.header, arrays, now)
        elif isinstance(body, ForNode):
            self._heard_at, self._has_noticed = now, False
            self._obey(generation, body, arrays)
        elif generation != self._link.generation:
            return
        elif isinstance(body, ForWorker):
            if self._worker:
                if isinstance(body, TaskParameters):
                    self.step = max(self.step, body.task.work.version)
                self._stopwatch.enter("communication")
                self._worker.handle(sender, body, arrays)
        elif self._shard and (not number or self._link.accepts(number)):
            if isinstance(body, Burst) and self._lockstep:
                self._burst = self._follow(self._lockstep, body)
                return
            if isinstance(body, Dispatch) and body.commit:
                self.step = body.commit.version
            self._stopwatch.enter("update")
            self._shard.handle(sender, body, arrays)

    @property
    def has_tasks(self) -> bool:
        if self._burst or (self.coordinator and self.coordinator.can_go_on):
            return True
        return self._worker is not None and self._worker.has_tasks

    def advance(self, now: float) -> bool:
        """Compute a little, if there is anything to compute."""
        if self.coordinator and self.coordinator.can_go_on:
            self.coordinator.go_on()
            return True
        if self._burst:
            next(self._burst, None)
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
        place = f"the coordinator at {self._transport.first}" if self._transport.first else "rank 0"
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

    def tell(self, notes: ProfileData) -> None:
        self._link.send(notes)

    def fail(self, failure: Failed) -> None:
        """End the whole run."""
        if self.coordinator:
            self.coordinator.end(False, failure)
        else:
            self._link.send(failure)

    def _obey(self, generation: int, body: ForNode, arrays: tuple[np.ndarray, ...]) -> None:
        match body:
            case Departed(peer=peer):
                self._transport.forget(peer)
            case CoordinatorHeartbeat(sent=sent, step=step, lost_after=lost_after):
                self._lost_after = lost_after
                self.step = step
                if generation == self._link.generation:
                    self._link.expect(sent)
            case Welcome() if (
                not 0 <= self._link.generation - generation < GENERATIONS_PER_COORDINATOR
            ):
                self._begin(generation, body, *arrays)
            case Welcome(number=number) if generation == self._link.generation and self._worker:
                # It was dropped for its silence, and its number may have gone to another.
                self._worker.renumber(number)
                self.name = f"worker {number}"
            case UnknownSender():
                self.greet()
            case Refusal(reason=reason, by_audit=by_audit):
                raise Dropped(reason) if by_audit else JobError(f"refused, as {reason}")
            case End(finished=finished, failure=failure):
                if failure is not None:
                    raise PeerFailed(failure)
                self.finished = finished

    def _follow(self, lockstep: Lockstep, burst: Burst) -> Waiting[None]:
        yield from lockstep.follow(burst)
        self.step, self._burst = lockstep.version, None

    def _begin(self, generation: int, welcome: Welcome, frozen: np.ndarray) -> None:
        training, declared = self._training, self._training.model.declarations
        handle = None if welcome.shard is None else welcome.shared
        try:
            memory = handle.open() if handle else None
        except FileNotFoundError:
            return  # that epoch is over already
        except OSError as error:
            raise RunError(
                f"cannot share memory with worker 0: {error.strerror}. Use --servers 1."
            ) from None
        self._link = link = CoordinatorLink(self._transport.first, generation, self._transport.post)
        self._drop_roles()
        self.step, self.name = welcome.step, f"{self._slot.role} {welcome.number}"
        cuts = bucket_cuts(declared, welcome.bucket_floats)
        specs = cut_parameters(declared, len(welcome.shards), cuts)
        shared = SharedBuffers(training, specs, memory) if memory else None
        in_place = self._holds_tables or shared is not None

        def send(to: Peer, message: Message[Body]) -> None:
            before = self._stopwatch.enter("communication")
            self._transport.post(to, Message((generation, 0, message.header), message.arrays))
            self._stopwatch.enter(before)

        if self._slot.role == "worker":
            weights, executor = (
                self._equip(True, (shared.dense, shared.tables)) if shared else self._private
            )
            devices.to_host(weights.frozen, to_write=True)[:] = frozen
            outbox = Outbox(training.job, specs, cuts, welcome.shards, send)
            pulls = Pulls(specs, welcome.shards, send) if specs[0].tables and not in_place else None
            context = WorkerContext(
                welcome.number,
                training,
                weights,
                executor,
                self._stopwatch,
                send,
                outbox,
                pulls,
                in_place,
            )
            self._worker = Worker(context, specs, cuts)
        if welcome.shard is not None:
            spec = specs[welcome.shard]
            dense = weights.dense[spec.dense] if self._shares_weights else None
            tables = spec.views_of(weights.tables) if in_place else None
            store = Store(spec, training, dense, tables)
            self._shard = Shard(spec, store, training, send, link.send_numbered)
            self._lockstep = Lockstep(context, store, spec, shared) if shared else None
            if self.coordinator and in_place:
                self.coordinator.shortcut = self._lockstep or Shortcut(context, store)
        self.beat()

    def _drop_roles(self) -> None:
        """Their memory is needed again."""
        had_shared = self._lockstep is not None
        self._shard = self._worker = self._lockstep = self._burst = None
        if self.coordinator:
            self.coordinator.shortcut = None
        if had_shared:
            gc.collect()  # one view in a cycle would keep all of the last epoch's commons

    def _equip(self, whole_tables: bool, memory: Memory | None = None) -> tuple[Weights, Executor]:
        weights = Weights(self._training.model, whole_tables, memory)
        devices.make_resident(weights.frozen)
        if self._holds_tables:  # so no step sends a message
            devices.make_resident(weights.dense, *weights.tables)
        return weights, Executor(self._training, weights, self._stopwatch)
