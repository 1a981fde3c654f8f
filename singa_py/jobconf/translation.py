"""Translates a whole job.conf: its top-level fields here, and its blocks in their own modules."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from singa_py.jobconf import cluster, net, updater
from singa_py.jobconf.block import Block, Document, Keys, Placed
from singa_py.jobconf.parse import parse

_EVERY = {
    "disp": "log_every",
    "validate": "eval_every",
    "test": "test_every",
    "checkpoint": "checkpoint_every",
}
_WITHOUT_EFFECT = {
    "warmup_steps": "SINGA does not train in them either",
    "reset_param_version": "loaded parameters carry no version",
    "resume": "the same command always resumes a run",
    "id": "a run is known by its folder",
    "debug": "`singa-py report` and --profile show what a run did",
    "num_openblas_threads": "--threads sets the threads, by default one a core",
}


class Translation(NamedTuple):
    file: str
    table: dict[str, Any]
    """What a TOML job would hold. It loads the same from any folder."""
    places: dict[str, str]
    """The position in the file that each dotted key of the table came from."""
    notices: list[str]


def is_job_conf(path: Path, text: str) -> bool:
    """Whether a text that is not TOML is a job.conf. The content counts too, for pipes."""
    return path.suffix == ".conf" or bool(re.search(r"\bneuralnet\s*(:\s*)?[{<]", text))


def translate(file: str, text: str, ranks: int | None = None) -> Translation:
    document = Document(file, text)
    job = parse(document, text)
    groups = job["cluster"].at_least("nworker_groups", 1)
    workers = job["cluster"].at_least("nworkers_per_group", 1)
    built = net.translate(job, workers)
    if paths := job["checkpoint_path"]:
        built.model["init_from"] = job.placed("checkpoint_path", list(map(os.path.abspath, paths)))
    layout = cluster.layout(job["cluster"], groups * workers, ranks)
    table = {
        "data": Placed({"root": os.getcwd(), **built.data}, built.place_of_data),
        "model": job.placed("neuralnet", built.model),
        "train": _length(job, groups)
        | built.train
        | cluster.mode(job["cluster"], groups)
        | _intervals(job, groups, built.data)
        | _snapshot(job, groups),
        "updater": job.placed("updater", updater.translate(job["updater"], groups, workers)),
        "cluster": job.placed("cluster", layout | cluster.device(job)),
    }
    for name, reason in _WITHOUT_EFFECT.items():
        job.ignore(name, reason)
    heading = f"{file}: translated from the SINGA job {job['name'] or Path(file).stem!r}."
    job.ignore_unread()
    places: dict[str, str] = {}
    return Translation(file, _unwrap(table, "", places), places, [heading, *document.notices()])


def _length(job: Block, groups: int) -> Keys:
    """In SINGA each group takes `train_steps` steps, whereas a job counts all groups' steps."""
    first = job.at_least("step", 0)
    steps = job.at_least("train_steps", first + 1) - first
    start = {"first_step": job.placed("step", first * groups)} if first else {}
    return {"steps": job.placed("train_steps", steps * groups), **start}


def _intervals(job: Block, groups: int, data: Keys) -> Keys:
    keys = {}
    for event, key in _EVERY.items():
        every, after = f"{event}_freq", f"{event}_after"
        if event in net.SPLITS and net.SPLITS[event] not in data:
            for name in (every, after):
                job.ignore(name, f"{event}_steps is 0")
        elif period := job.at_least(every, 0):
            keys[key] = job.placed(every, period * groups)
            if event != "checkpoint" and job[after] not in (0, period):
                job.ignore(after, f"it happens at every multiple of {every}")
    return keys


def _snapshot(job: Block, groups: int) -> Keys:
    """Write the model where SINGA would, because another job's checkpoint_path may name it."""
    if not (workspace := job["cluster"]["workspace"]):
        return {}
    step = "{step}" if groups == 1 else job["train_steps"]
    path = os.path.abspath(os.path.join(workspace, "checkpoint", f"step{step}-worker0"))
    keys = {"snapshot": job["cluster"].placed("workspace", path)}
    if job["checkpoint_freq"] and groups > 1:
        text = "with several worker groups, only the last step's model goes to the workspace."
        job.notice("checkpoint_freq", text)
    elif job["checkpoint_freq"]:
        keys["snapshot_every"] = job.placed("checkpoint_freq")
        if job["checkpoint_after"]:
            keys["snapshot_after"] = job.placed("checkpoint_after")
    return keys


def _unwrap(value: Any, key: str, places: dict[str, str]) -> Any:
    """`value` without its Placed wrappers, whose positions are added to `places`."""
    if isinstance(value, Placed):
        places[key] = value.place
        return _unwrap(value.value, key, places)
    if isinstance(value, dict):
        return {
            name: _unwrap(entry, f"{key}.{name}".lstrip("."), places)
            for name, entry in value.items()
        }
    if isinstance(value, list):
        return [_unwrap(entry, f"{key}[{index}]", places) for index, entry in enumerate(value)]
    return value
