"""Sets up one process of a run: its threads, its signals and, on the first rank, the run folder."""

from contextlib import ExitStack, closing
from pathlib import Path

from singa_py.comm import Channel
from singa_py.job import Training
from singa_py.job.identity import identity
from singa_py.kernels.threads import set_threads
from singa_py.launch.ending import STOPPED, stop_gently
from singa_py.launch.progress import Progress
from singa_py.nn.weights import Weights
from singa_py.run import RunFolder
from singa_py.server.host import Host
from singa_py.server.layout import COORDINATOR
from singa_py.server.protocol import Header
from singa_py.server.recorder import Recorder
from singa_py.workers.rehearsal import check_repeatable


def run_process(
    training: Training, out: Path, channel: Channel[Header] | None, threads: int
) -> int:
    """Play this rank's part, or every part if there is no channel, and return the exit status."""
    set_threads(threads)
    weights, recorder = Weights(training.model), None
    with ExitStack() as held:
        if channel is None or channel.me == COORDINATOR:
            check_repeatable(training)
            folder = held.enter_context(RunFolder(out, training.record, identity))
            progress = held.enter_context(closing(Progress(training.steps)))
            recorder = Recorder(training, weights, folder, progress)
        host = Host(training, weights, channel, recorder)
        stop_gently(lambda _: host.interrupt())
        return 0 if host.run(threads) else STOPPED
