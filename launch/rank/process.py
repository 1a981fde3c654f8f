"""Sets up one process of a run: its job, threads and event loop, and the coordinator's folder."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from singa_py.comm import Channel
from singa_py.job import Job, Training, TrainingSpec, prepare
from singa_py.job.building.frozen import find_stand_in
from singa_py.job.building.snapshots import refuse_snapshots_in_runs
from singa_py.job.building.summary import Summary
from singa_py.job.building.training import from_summary
from singa_py.job.spec.identity import identity
from singa_py.job.spec.load import resuming
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.threads import set_threads
from singa_py.launch.exits import STOPPED, say
from singa_py.launch.rank.device import choose_gpu
from singa_py.launch.rank.progress import Progress, Silence
from singa_py.launch.specs import ProcessSpec
from singa_py.launch.watching.events import Event, tell
from singa_py.machine import keep_freed_memory
from singa_py.run import RunFolder, metrics
from singa_py.server.coordinator.coordinator import CoordinatorSetup
from singa_py.server.reporting.recorder import Recorder
from singa_py.server.runtime.event_loop import EventLoop
from singa_py.server.runtime.summary_request import request_summary
from singa_py.step.footprint import Load
from singa_py.step.layout import Layout, Slot
from singa_py.step.memory import fitted
from singa_py.step.protocol import Header
from singa_py.workers.determinism import check_repeatable

COMPILING = "compiling kernels for this machine. They are kept, so later runs start at once."


def load_training(job: Job, spec: ProcessSpec, channel: Channel[Header] | None) -> TrainingSpec:
    """A worker reads the data and builds the model. A dedicated server asks for their summary.

    A first server with no worker of its own to trust reads the data once, to know which workers
    have the right files, and then keeps only the summary.
    """
    out = Path(spec.run.out) if spec.run.out else None
    job = resuming(job, out)
    if spec.role == "worker" or channel is None:
        return prepare(job, out=out)
    if spec.checks_data:
        set_threads(spec.threads)
        Kernel.before_compiling = _say_compiling
        training = prepare(job, out=out)
        if training.code:  # this check takes a worker's memory
            check_repeatable(fitted(training, Load(1, 0, 0, job.cluster.workers or 1)))
        if not training.summary.can_be_sent:
            return training
        return from_summary(job, Summary.decode(training.summary.encode()), training.stand_in)
    summary = request_summary(channel, _slot(spec), job.cluster.timeout, say, job.origin.inputs)
    if summary is None:
        return prepare(job, out=out)
    return from_summary(job, summary, find_stand_in(job, out))


def run_process(
    training: TrainingSpec,
    load: Load,
    spec: ProcessSpec,
    channel: Channel[Header] | None,
    before_running: Callable[[EventLoop], None],
) -> int:
    """Take this process's role, or every role if there is no channel. Returns the exit status."""
    set_threads(spec.threads)
    keep_freed_memory()
    run, setup = spec.run, None
    with ExitStack() as held:
        if spec.role == "worker" and spec.number == 0 and not run.is_quiet:
            Kernel.before_compiling = _say_compiling
            held.callback(setattr, Kernel, "before_compiling", None)
        training = fitted(training, load)
        if isinstance(training, Training) and spec.role == "worker":
            held.enter_context(devices.using(choose_gpu(training, spec, is_alone=channel is None)))
            if spec.number == 0:  # the run folder is made only after worker 0 is ready
                check_repeatable(training)
        if spec.layout is not None:
            if not run.replay:
                refuse_snapshots_in_runs(training.job, training.steps, Path(run.out))
            folder = held.enter_context(
                RunFolder(Path(run.out), training.record, identity, training.keep, training.length)
            )
            folder.keep_sources(training.summary.sources)
            folder.keep_inputs(() if run.replay else training.job.origin.inputs)
            folder.keeps_trail = run.replay
            if training.branch and not run.replay:
                folder.keep_parent(training.branch.parent)
            if not run.replay and (frozen := training.frozen.copy_for_run()):
                folder.keep_frozen(frozen)
            progress = (
                Silence()
                if run.is_quiet
                else Progress(training.steps, is_in_notebook=run.is_in_notebook)
            )
            held.callback(progress.close)
            validate_at = run.stop_at if run.validates_at_stop else None
            watch = partial(_tell_metrics, spec.threads) if run.is_watched else None
            recorder = Recorder(training, folder, progress, time.monotonic, validate_at, watch)
            setup = CoordinatorSetup(Layout(*spec.layout), recorder, run.stop_at, run.replay)
        loop = EventLoop(training, channel, _slot(spec), spec.threads, say, setup)
        if setup and run.after_fault:
            loop.report_death("", run.after_fault)
        before_running(loop)
        return 0 if loop.run() else STOPPED


def _tell_metrics(threads: int, line: Mapping[str, object]) -> bool:
    must_stop = tell(Event("metrics", json.loads(metrics.encode(line))))
    set_threads(threads)  # the caller may have loaded a run in this process
    return must_stop


def _say_compiling() -> None:
    say(COMPILING)


def _slot(spec: ProcessSpec) -> Slot:
    return Slot(spec.role, spec.number, spec.slot_id)
