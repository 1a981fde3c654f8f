"""One process's roles (worker, shard, coordinator) and the routing of its messages to them.

A node has no socket, thread or clock. `EventLoop` drives it in a real run, and the simulation in
the tests drives the same class.
"""

import gc
import math
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from singa_py.comm import Message, Peer
from singa_py.errors import JobError, PeerLost, RunError
from singa_py.halves import widened
from singa_py.job import Training, TrainingSpec
from singa_py.kernels.runtime import devices
from singa_py.run.files import MODULE
from singa_py.server.coordinator.coordinator import Coordinator, CoordinatorSetup, PeerFailed
from singa_py.server.coordinator.membership import GENERATIONS_PER_COORDINATOR
from singa_py.server.links import CoordinatorLink, Transport, spread
from singa_py.server.roster import VERSIONS, identity_of
from singa_py.server.runtime.bursts import BurstRunner, SingleProcess
from singa_py.server.runtime.shared_memory import (
    SharedBuffers,
    SharedMemoryCollective,
    share_memory,
)
from singa_py.server.shard.shard import Shard
from singa_py.server.shard.store import Store
from singa_py.step.executor import Executor
from singa_py.step.gradient import Parameters
from singa_py.step.layout import Slot
from singa_py.step.partition import ShardSpec, bucket_cuts, cut_parameters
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
    ModuleReply,
    ProfileData,
    Refusal,
    SummaryReply,
    TaskParameters,
    UnknownSender,
    Welcome,
)
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.waiting import Waiting
from singa_py.step.weights import Weights
from singa_py.workers.context import WorkerContext
from singa_py.workers.outbox import Outbox
from singa_py.workers.pulls import Pulls
from singa_py.workers.worker import Worker

_NOTICE_SECONDS = 10.0


class Dropped(RunError):
    """An audit found this process wrong. The run goes on without it."""


def refused(refusal: Refusal) -> Exception:
    return (
        Dropped(refusal.reason) if refusal.by_audit else JobError(f"refused, as {refusal.reason}")
    )


def module_reply(inputs: Sequence[str]) -> Message[Header]:
    """Of a job's `inputs`, only the module is ever sent. Its data stays on this machine."""
    files = [path for path in inputs if os.path.basename(path) == MODULE]
    return Message((0, 0, ModuleReply()), tuple(np.fromfile(path, np.uint8) for path in files))


class Silence:
    """Tells the user when the coordinator stays silent, and gives up in the end."""

    def __init__(self, coordinator: Peer, timeout: float, notify: Callable[[str], None]) -> None:
        self._who = f"the coordinator at {coordinator}" if coordinator else "rank 0"
        self._timeout, self._notify = timeout, notify
        self._heard_at, self._has_notified = 0.0, False

    def end(self, now: float) -> None:
        self._heard_at, self._has_notified = now, False

    def seconds(self, now: float) -> float:
        return now - self._heard_at

    def check(self, now: float) -> None:
        who, timeout = self._who, self._timeout
        if self.seconds(now) > timeout:
            raise RunError(
                f"heard nothing from {who} for {timeout:g} s (cluster.timeout). See that it "
                "runs, and that --join, --bind and --advertise name addresses that both can reach."
            )
        if self.seconds(now) > _NOTICE_SECONDS and not self._has_notified:
            self._has_notified = True
            self._notify(f"waiting for {who}, for {timeout:g} s at most (cluster.timeout)")


class Node:
    def __init__(
        self,
        training: TrainingSpec,
        transport: Transport,
        slot: Slot,
        threads: int,
        stopwatch: Stopwatch,
        notify: Callable[[str], None],
        setup: CoordinatorSetup | None,
    ) -> None:
        """A worker needs a whole `Training`. With `setup`, the node hosts the coordinator."""
        self._training, self._transport, self._stopwatch = training, transport, stopwatch
        self._slot, self._threads, self._identity = slot, threads, identity_of(training)
        self._link = CoordinatorLink(transport.coordinator, 0, transport.post)
        self._silence = Silence(transport.coordinator, training.job.cluster.timeout, notify)
        self._lost_after = math.inf
        self._is_computing = self._has_computed = self.asks_to_stop = False
        self.step = 0
        self.name: str | None = None
        self.finished: bool | None = None
        """Set when the run has ended: True if it is finished, and False if it was stopped."""
        # In mode "sync" nobody reads old weights, so a shard may update its worker's in place.
        self._updates_in_place = slot.role == "worker" and training.job.train.mode == "sync"
        self._is_whole_run = self._updates_in_place and transport.is_alone
        if slot.role == "worker":
            self._private_weights = self._new_weights(whole_tables=self._is_whole_run)
        self._shard: Shard | None = None
        self._worker: Worker | None = None
        self._bursts: BurstRunner | None = None
        self._following: Waiting[None] | None = None
        """The burst that this node is taking part in, unless it leads it."""
        self.coordinator = setup and Coordinator(
            training, setup, transport, partial(share_memory, training)
        )

    @property
    def steps_done(self) -> int:
        """Safe from another thread."""
        counted = self.coordinator.step if self.coordinator else self.step
        # A burst's steps are counted only at its end.
        return max(counted, bursts.version) if (bursts := self._bursts) else counted

    @property
    def has_tasks(self) -> bool:
        if self._following or (self.coordinator and self.coordinator.can_go_on):
            return True
        return self._worker is not None and self._worker.has_tasks

    def say_hello(self) -> None:
        place = socket.gethostname(), self._transport.machine, os.getpid()
        has_taken_part, probe = self.name is not None, self._transport.memory_probe
        self._link.send(
            Hello(self._identity, self._slot, *place, self._threads, has_taken_part, probe)
        )

    def send_heartbeat(self) -> None:
        """Safe from another thread, so that a busy process is not taken for a frozen one."""
        link, has_computed, self._has_computed = self._link, self._has_computed, False
        has_computed |= self._is_computing
        link.send(Heartbeat(link.sent, link.has_lost, has_computed, self.asks_to_stop))
        if self.coordinator:
            self.coordinator.send_heartbeats()

    def send_profile(self, data: ProfileData) -> None:
        self._link.send(data)

    def fail(self, failure: Failed) -> None:
        """End the whole run."""
        if self.coordinator:
            self.coordinator.end(False, failure)
        else:
            self._link.send(failure)

    def handle(self, sender: Peer, message: Message[Header], now: float) -> None:
        (generation, number, body), arrays = message.header, message.arrays
        if isinstance(body, Hello) and body.wants_summary and body.identity == VERSIONS:
            self._send_summary(sender)
        elif isinstance(body, Hello) and body.wants_module and body.identity == VERSIONS:
            self._transport.post(sender, module_reply(self._training.job.origin.inputs))
        elif isinstance(body, ForCoordinator):
            if self.coordinator:
                self._stopwatch.enter("update")
                self.coordinator.handle(sender, message.header, arrays, now)
        elif isinstance(body, ForNode):
            self._silence.end(now)
            self._obey(generation, body)
        elif generation != self._link.generation:
            return
        elif isinstance(body, ForWorker):
            if self._worker:
                if isinstance(body, TaskParameters) and body.task:
                    self.step = max(self.step, body.task.work.version)
                self._stopwatch.enter("communication")
                self._worker.handle(sender, body, arrays)
        elif self._shard and (not number or self._link.accepts(number)):
            if isinstance(body, Burst) and self._bursts:
                self._following = self._follow(self._bursts, body)
                return
            if isinstance(body, Dispatch) and body.commit:
                self.step = body.commit.version
            self._stopwatch.enter("update")
            self._shard.handle(sender, body, arrays)

    def advance(self, now: float) -> bool:
        """Compute a little. False if there is nothing to compute."""
        if self.coordinator and self.coordinator.can_go_on:
            self.coordinator.go_on()
            return True
        if self._following:
            next(self._following, None)
            return True
        if self._worker is None:
            return False
        self._stopwatch.enter("communication")
        self._is_computing = True
        has_computed = self._worker.advance(now)
        self._has_computed, self._is_computing = self._has_computed or has_computed, False
        return has_computed

    def tick(self, now: float) -> None:
        """Check the deadlines, and the files that a worker computes with."""
        if self._worker:
            self._training.frozen.require_unchanged()
        silence = self._silence.seconds(now)
        if self.coordinator:
            self.coordinator.tick(now)
        elif self.asks_to_stop and silence > _NOTICE_SECONDS:
            self.finished = False
        elif silence > self._lost_after:
            raise PeerLost(f"rank 0 has been silent for {silence:.0f} s after step {self.step}")
        else:
            self._silence.check(now)

    def _send_summary(self, server: Peer) -> None:
        summary = self._training.summary
        encoded = summary.encode() if summary.can_be_sent else b""
        reply: Message[Header] = Message(
            (0, 0, SummaryReply()), (np.frombuffer(encoded, np.uint8),)
        )
        self._transport.post(server, reply)

    def _obey(self, generation: int, body: ForNode) -> None:
        match body:
            case Departed(peers=peers, others=others):
                spread(body, others, generation, self._transport.post)
                for peer in peers:
                    self._transport.forget(peer)
            case CoordinatorHeartbeat(sent=sent, step=step, lost_after=lost_after):
                self._lost_after, self.step = lost_after, step
                if generation == self._link.generation:
                    self._link.expect(sent)
                    if self._shard:
                        self._shard.report_stalled_audits()
            case Welcome(others=others) if self._is_new(generation):
                spread(body, others, generation, self._transport.post)
                self._begin(generation, body)
            case Welcome(number=number) if generation == self._link.generation and self._worker:
                # We were dropped for our silence, and our old number may have gone to another.
                self._worker.context.number, self.name = number, f"worker {number}"
            case UnknownSender():
                self.say_hello()
            case Refusal():
                raise refused(body)
            case End(finished=finished, failure=failure):
                if failure is not None:
                    raise PeerFailed(failure)
                self.finished = finished

    def _is_new(self, generation: int) -> bool:
        """True for a later generation of the same coordinator, and for any of another."""
        return not 0 <= self._link.generation - generation < GENERATIONS_PER_COORDINATOR

    def _follow(self, bursts: BurstRunner, burst: Burst) -> Waiting[None]:
        yield from bursts.follow(burst)
        self.step, self._following = bursts.version, None

    def _send(self, to: Peer, message: Message[Body]) -> None:
        before = self._stopwatch.enter("communication")
        self._transport.post(
            to, Message((self._link.generation, 0, message.header), message.arrays)
        )
        self._stopwatch.enter(before)

    def _begin(self, generation: int, welcome: Welcome) -> None:
        """Drop the roles of the last generation, and take up those of this one."""
        handle = None if welcome.shard is None else welcome.shared_memory
        try:
            memory = handle.open() if handle else None
        except FileNotFoundError:
            return  # that generation is over already
        except OSError as error:
            raise RunError(
                f"cannot share memory with worker 0: {error.strerror}. Use --servers 1."
            ) from None
        self._link = CoordinatorLink(self._transport.coordinator, generation, self._transport.post)
        self._drop_roles()
        self.step, self.name = welcome.step, f"{self._slot.role} {welcome.number}"
        declared = self._training.declarations
        cuts = bucket_cuts(declared, welcome.bucket_floats)
        specs = cut_parameters(declared, len(welcome.shards), cuts)
        shared = SharedBuffers(self._training, specs, memory) if memory else None
        if self._slot.role == "worker":
            self._worker = self._new_worker(welcome, specs, cuts, shared)
        if welcome.shard is not None:
            self._host_shard(specs[welcome.shard], welcome.shards, shared)
        self.send_heartbeat()

    def _new_worker(
        self,
        welcome: Welcome,
        specs: list[ShardSpec],
        cuts: list[int],
        shared: SharedBuffers | None,
    ) -> Worker:
        training = self._training
        assert isinstance(training, Training)
        weights, executor = (
            self._new_weights(True, shared.weights) if shared else self._private_weights
        )
        in_place = self._is_whole_run or shared is not None
        outbox = Outbox(training.job, specs, cuts, welcome.shards, self._transport.me, self._send)
        pulls = (
            Pulls(specs, welcome.shards, self._send) if specs[0].tables and not in_place else None
        )
        context = WorkerContext(
            welcome.number,
            training,
            weights,
            executor,
            self._stopwatch,
            self._send,
            outbox,
            pulls,
            in_place,
        )
        return Worker(context, specs, cuts, welcome.shards)

    def _host_shard(
        self, spec: ShardSpec, shards: list[Peer], shared: SharedBuffers | None
    ) -> None:
        context = self._worker.context if self._worker and self._updates_in_place else None
        if context is None:
            model = spec.allocate()
        elif context.reads_in_place:
            model = spec.view_of(context.weights.memory)
        else:
            model = spec.allocate()._replace(dense=context.weights.dense[spec.dense])
        store = Store(spec, self._training, model)
        self._shard = Shard(
            spec, store, self._training.job, shards, self._send, self._link.send_numbered
        )
        if context and shared:
            collective = SharedMemoryCollective(shared, spec, self._stopwatch)
            self._bursts = BurstRunner(context, store, collective)
        elif context and self._is_whole_run:
            alone = SingleProcess(self._training, store.optimizer.blocks)
            self._bursts = BurstRunner(context, store, alone)
        if self.coordinator:
            self.coordinator.bursts = self._bursts

    def _drop_roles(self) -> None:
        had_bursts = self._bursts is not None
        self._shard = self._worker = self._bursts = self._following = None
        if self.coordinator:
            self.coordinator.bursts = None
        if had_bursts:
            gc.collect()  # one view in a cycle would keep all of the old shared memory

    def _new_weights(
        self, whole_tables: bool, memory: Parameters[np.ndarray] | None = None
    ) -> tuple[Weights, Executor]:
        training = self._training
        assert isinstance(training, Training)
        frozen = training.frozen.tensors
        if devices.program().on_gpu:  # whose kernels take only float32
            frozen = {name: widened(tensor) for name, tensor in frozen.items()}
            devices.make_resident(*frozen.values())
        weights = Weights(training.declarations, whole_tables, memory, frozen)
        if self._is_whole_run:  # no step sends a message, so they can stay on a GPU
            devices.make_resident(weights.dense, *weights.tables)
        return weights, Executor.for_training(training, weights, self._stopwatch)
