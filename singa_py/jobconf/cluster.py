"""Translates the cluster block into a training mode and the keys of [cluster]."""

from singa_py.jobconf.block import Block, Keys
from singa_py.kernels import backends
from singa_py.kernels.runtime import devices

_WITHOUT_EFFECT = {
    "start_port": "ports are chosen freely, or by --bind",
    "poll_time": "a process wakes when a message arrives",
    "share_memory": "processes share no memory",
}


def mode(cluster: Block, groups: int) -> Keys:
    replicas = cluster.at_least("nserver_groups", 1)
    if groups % replicas:
        problem = f"{replicas} does not divide the {groups} worker group(s) evenly. Use a divisor."
        raise cluster.error("nserver_groups", problem)
    if replicas == 1:
        cluster.ignore("sync_freq", "there is one server group")
    if groups == 1:
        return {}
    steps = f"Steps are counted over all groups, so there are {groups} times train_steps."
    if replicas == 1:
        text = f'Downpour, as mode "async", whose result depends on timing. {steps}'
        cluster.notice("nworker_groups", text)
        return {"mode": "async", "groups": cluster.placed("nworker_groups")}
    text = f'distributed Hogwild, as mode "local", in which all groups merge at once. {steps}'
    cluster.notice("nserver_groups", text)
    merging = cluster.renamed(groups="nserver_groups", period="sync_freq")
    return {"mode": "local", **merging, "merge": "sum"}


def layout(cluster: Block, workers: int, ranks: int | None) -> Keys:
    """The keys of [cluster]. Under MPI every rank that is not a server is a worker."""
    keys = {}
    if workers > 1 and ranks is None:
        keys["workers"] = workers
    servers = cluster["nserver_groups"] * cluster.at_least("nservers_per_group", 1)
    if cluster["server_worker_separate"]:
        # Under MPI, at least one rank must be left as a worker.
        keys["servers"] = servers if ranks is None else min(servers, ranks - 1)
    elif servers != workers:
        reason = "each worker hosts a shard unless server_worker_separate is true"
        cluster.ignore("nservers_per_group", reason)
    for name in ("nworkers_per_procs", "nservers_per_procs"):
        if cluster[name] != 1:
            cluster.ignore(name, "each worker and server is a process of its own")
    for name, reason in _WITHOUT_EFFECT.items():
        cluster.ignore(name, reason)
    return keys


def device(job: Block) -> Keys:
    """The keys of [cluster] for the list `gpu`."""
    if not (numbers := job["gpu"]):
        return {}
    try:
        backends.require_some_gpu()
    except devices.Unavailable as error:
        job.notice("gpu", f"training on the CPU instead, as {error}.")
        return {}
    if len(set(numbers)) > 1:
        job.notice("gpu", "the workers share the first GPU. Under mpirun, each takes its own.")
    return {"device": job.placed("gpu", f"gpu({numbers[0]})")}
