"""Opens the GPU that a worker is to compute on, or says before training why it cannot."""

import contextlib
import gc
from typing import TYPE_CHECKING

import numpy as np

from singa_py.graph.partial_table import RowsMissing
from singa_py.job import Training
from singa_py.kernels import backends
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.packed import ONLY_ON_CPU
from singa_py.kernels.runtime.program import aligned, ceil_div
from singa_py.launch.specs import ProcessSpec
from singa_py.step.executor import Executor
from singa_py.step.passes import Selection
from singa_py.step.weights import Weights
from singa_py.tree import Span

if TYPE_CHECKING:
    from singa_py.kernels.gpu.program import Gpu


def check_device(training: Training) -> None:
    """Raises JobError if the job asks for a GPU, and none could run its model. It opens none."""
    job = training.job
    if job.cluster.gpu is None:
        return
    if not training.model.is_static:
        raise job.origin.error(
            "cluster.device",
            "a GPU runs plans, and this model builds a new graph for each grain. "
            'Set model.static = true if its graph is always the same, or use the device "cpu".',
        )
    if training.model.sample_lengths:
        raise job.origin.error("cluster.device", ONLY_ON_CPU)


def choose_gpu(training: Training, spec: ProcessSpec, is_alone: bool) -> "Gpu | None":
    """Open the job's GPU, or return None for the CPU. Raises JobError if it cannot be used."""
    job = training.job
    if job.cluster.gpu is None:
        return None
    check_device(training)
    try:
        gpu = backends.open_gpu(job.cluster.gpu, later=spec.local_rank)
    except devices.Unavailable as error:
        message = f'{job.cluster.device} is not available: {error}, or use the device "cpu".'
        raise job.origin.error("cluster.device", message) from None
    name, free = f"gpu({gpu.number}), {gpu.driver.name}", gpu.driver.free_bytes()
    try:
        _try_for_size(training, gpu, is_whole_run=is_alone and job.train.mode == "sync")
    except devices.NoRoom:
        raise job.origin.error(
            "cluster.device",
            f"training needs more than the {free / 2**20:,.1f} MiB that are free on {name}. "
            "Choose another GPU, or smaller layers or train.batch.",
        ) from None
    except Exception as error:
        if training.code is None:
            raise
        raise job.origin.error("model.python", training.code.describe(error)) from error
    gc.collect()  # the trial plan has reference cycles, and training needs its memory
    print(f"worker {spec.number or 0} computes on {name} (experimental)", flush=True)
    return gpu


def _try_for_size(training: Training, gpu: "Gpu", is_whole_run: bool) -> None:
    """Allocate a step's memory as a trial, before a run folder fixes the job's sizes.

    When the scheduler assigns the work, a pass may be as small as one grain.
    """
    model, grain, size = training.model, training.grain, training.model.declarations.size
    floats, rows = size("frozen") + 2 * size("dense"), training.batches.size(0)
    if is_whole_run:
        floats += size("sparse") + len(training.job.updater.rule.states) * size("dense", "sparse")
    subtree = Span(0, ceil_div(rows, grain) if is_whole_run else 1)
    while subtree.size > model.grains_per_pass(grain):
        subtree = subtree.halves()[0]
    chosen = np.arange(min(rows, subtree.size * grain, training.batches.examples))
    _reserved = gpu.allocate(4 * max(1, floats))
    with devices.using(gpu), contextlib.suppress(RowsMissing):
        executor = Executor(model, Weights(model.declarations, whole_tables=False), grain)
        examples = Selection(training.data["train"], chosen, (0, 0))
        executor.compiled_plan(examples, aligned((size("dense"),)))
