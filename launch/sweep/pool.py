"""Processes that each train one trial after another, so imports and kernels load only once."""

import gc
import math
import os
import select
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

from singa_py.errors import RunError
from singa_py.job import load_job, prepare
from singa_py.job.spec.load import resuming
from singa_py.launch.exits import (
    STOP_SIGNALS,
    STOPPED,
    Failure,
    describe,
    on_stop_signal,
    stop_gracefully,
)
from singa_py.launch.rank.modules import with_stored_module
from singa_py.launch.rank.process import run_process
from singa_py.launch.specs import ProcessSpec, RunSpec
from singa_py.launch.supervise.child import Child, describe_status
from singa_py.launch.supervise.control_socket import ControlSocket
from singa_py.server.runtime.event_loop import EventLoop
from singa_py.step.footprint import Load

_MEMORY_HINT = "If memory ran out, raise --threads, so that fewer trials run at once"


class TrialRequest(NamedTuple):
    overrides: list[str]
    out: str
    share: float
    """Of the trial's own steps, not its parent's. Below 1, it validates there, saves and stops."""
    threads: int


class Trained(NamedTuple):
    step: int
    """The step that the request's share stands for."""
    remarks: str


class SweepStopped(Exception):
    """A signal has come, and the running trials are saved."""


class TrialPool:
    """A context manager that forwards stop signals to its processes, and ends them on exit."""

    def __init__(self, job_file: str, job_text: str) -> None:
        self._spec = ProcessSpec(RunSpec(job_file, [], ""), job_text, number=0, layout=(1, 0))
        self._children: list[Child] = []
        self._is_stopping = False

    def __enter__(self) -> Self:
        stop_gracefully(self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.kill()

    def train(
        self, requests: Sequence[TrialRequest], at_once: int
    ) -> Iterator[tuple[int, Trained | Failure]]:
        """Yields each request's position with its outcome, as it ends."""
        waiting, busy = deque(enumerate(requests)), dict[Child, int]()
        while busy or (waiting and not self._is_stopping):
            while waiting and len(busy) < at_once and not self._is_stopping:
                child = next((x for x in self._children if x not in busy), None) or self._start()
                busy[child], request = waiting.popleft()
                child.request(request)
            for child in _readable(list(busy)):
                if (outcome := self._outcome(child)) is None:
                    continue
                position = busy.pop(child)
                if isinstance(outcome, Failure) and outcome.status == STOPPED:
                    self._stop()
                else:
                    yield position, outcome
        if self._is_stopping:
            raise SweepStopped

    def _start(self) -> Child:
        self._children.append(Child(train_trials, self._spec, self._children))
        return self._children[-1]

    def _outcome(self, child: Child) -> Trained | Failure | None:
        is_alive, reply = child.receive(), child.heartbeat
        if not is_alive:
            self._children.remove(child)
            status = child.kill()
            hint = f". {_MEMORY_HINT}" if status == -signal.SIGKILL else ""
            message = f"its process {describe_status(status)}{hint}."
            return Failure(STOPPED if status == STOPPED else RunError.status, message)
        if reply.exit_reason == "done":
            return Trained(reply.status, reply.message)
        return Failure(reply.status, reply.message) if reply.exit_reason else None

    def _stop(self, _: object = None) -> None:
        self._is_stopping = True
        for child in self._children:
            child.send_signal(signal.SIGTERM)


def _readable(children: list[Child]) -> list[Child]:
    by_descriptor, poll = {x.connection.socket.fileno(): x for x in children}, select.poll()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poll.poll()] if children else []


def train_trials(control: ControlSocket) -> NoReturn:
    """A child's main function. It answers each request, until the sweep ends it."""
    trainer = _TrialTrainer(control.spec)
    on_stop_signal(trainer.stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    while True:
        try:
            trained = trainer.train(TrialRequest(*control.next_request()))
        except Exception as error:
            control.report("failed", *describe(error))
        else:
            control.report("done", *trained)
        gc.collect()  # a model's buffers are in cycles, and the next trial needs their memory


class _TrialTrainer:
    def __init__(self, spec: ProcessSpec) -> None:
        self._spec, self._is_stopping = spec, False
        self._loop: EventLoop | None = None

    def train(self, request: TrialRequest) -> Trained:
        job_file, out = self._spec.run.job_file, Path(request.out)
        run = RunSpec(job_file, request.overrides, request.out, is_quiet=True)
        spec = self._spec._replace(run=run, threads=request.threads)
        job = load_job(Path(job_file), request.overrides, spec.job_text)
        try:
            with with_stored_module(job, spec) as (job, spec):
                training = prepare(resuming(job, out), out=out)
                first = training.inherited_steps
                step = first + math.ceil((training.steps - first) * request.share)
                run = spec.run._replace(stop_at=step, validates_at_stop=True)
                run_process(training, Load.whole(job), spec._replace(run=run), None, self._attach)
        finally:
            self._loop = None
            if self._is_stopping:
                os._exit(STOPPED)
        return Trained(step, "\n".join(training.remarks))

    def stop(self, _: object) -> None:
        self._is_stopping = True
        if self._loop is None:  # there is nothing to save
            os._exit(STOPPED)
        self._loop.interrupt()

    def _attach(self, loop: EventLoop) -> None:
        self._loop = loop
