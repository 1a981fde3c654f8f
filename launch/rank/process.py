"""Sets up one process of a run: its threads, its host and, for the coordinator, the run folder."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from singa_py.comm import Channel
from singa_py.job import Training
from singa_py.job.spec.identity import identity
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.kernels.runtime.threads import set_threads
from singa_py.launch.exits import STOPPED, say
from singa_py.launch.rank.device import choose_gpu
from singa_py.launch.rank.progress import Progress
from singa_py.launch.specs import ProcessSpec
from singa_py.machine import keep_freed_memory
from singa_py.run import RunFolder
from singa_py.server.coordinator.coordinator import CoordinatorSetup
from singa_py.server.reporting.recorder import Recorder
from singa_py.server.runtime.event_loop import EventLoop
from singa_py.step.layout import Layout, Slot
from singa_py.step.protocol import Header
from singa_py.workers.determinism import check_repeatable

COMPILING = "compiling kernels for this machine. They are kept, so later runs start at once."


def run_process(
    training: Training,
    task: ProcessSpec,
    channel: Channel[Header] | None,
    before_running: Callable[[EventLoop], None],
) -> int:
    """Play the task's part, or every part if there is no channel, and return the exit status."""
    set_threads(task.threads)
    keep_freed_memory()
    order, lead = task.run, None
    with ExitStack() as held:
        if task.layout is not None:
            Kernel.before_compiling = lambda: say(COMPILING)
            held.callback(setattr, Kernel, "before_compiling", None)
        held.enter_context(devices.using(choose_gpu(training, task, is_alone=channel is None)))
        if task.layout is not None:
            check_repeatable(training)
            keep = training.job.train.keep_checkpoints
            folder = held.enter_context(RunFolder(Path(order.out), training.record, identity, keep))
            folder.keeps_trail = order.replay
            progress = held.enter_context(closing(Progress(training.steps)))
            recorder = Recorder(training, folder, progress)
            lead = CoordinatorSetup(Layout(*task.layout), recorder, order.stop_at, order.replay)
        seat = Slot(task.role, task.number, task.lineage)
        host = EventLoop(training, channel, seat, task.threads, say, lead)
        if lead and order.after_fault:
            host.report_death("", order.after_fault)
        before_running(host)
        return 0 if host.run() else STOPPED
