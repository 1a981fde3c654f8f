"""Opens the GPU that a worker is to compute on, or says before training why it cannot."""

from typing import TYPE_CHECKING

from singa_py.job import Training
from singa_py.kernels import devices
from singa_py.launch.order import Task

if TYPE_CHECKING:
    from singa_py.kernels.gpu.memory import Gpu


def choose_gpu(training: Training, task: Task, is_alone: bool) -> "Gpu | None":
    """Raises JobError. A process that is the whole run also keeps the updater's state there."""
    job, model = training.job, training.model
    if job.cluster.gpu is None or task.role != "worker":
        return None
    if not model.is_static:
        raise job.origin.error(
            "cluster.device",
            "a GPU runs plans, and this model builds a new graph for each grain. "
            'Set model.static = true if its graph is always the same, or use the device "cpu".',
        )
    try:
        gpu = devices.open_gpu(job.cluster.gpu, later=task.local_rank)
    except devices.Unavailable as error:
        message = f'{job.cluster.device} is not available: {error}, or use the device "cpu".'
        raise job.origin.error("cluster.device", message) from None
    size, name = model.declarations.size, f"gpu({gpu.number}), {gpu.driver.name}"
    floats = size("frozen") + 2 * size("dense") + 2 * training.grain * model.floats_per_example
    if is_alone and job.train.mode == "sync":
        floats += size("sparse") + len(job.updater.rule.states) * size("dense", "sparse")
    if 4 * floats > (free := gpu.driver.free_bytes()):
        raise job.origin.error(
            "cluster.device",
            f"training needs at least {4 * floats / 2**20:,.1f} MiB on {name}, which has "
            f"{free / 2**20:,.1f} free. Choose another GPU, or smaller layers or train.grain.",
        )
    print(f"worker {task.number or 0} computes on {name} (experimental)", flush=True)
    return gpu
