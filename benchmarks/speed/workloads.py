"""The jobs that are timed, with their targets, their data and their arithmetic."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from singa_py.job import Training, load_job, prepare
from singa_py.report.layers import multiply_adds

_TRANSFORMER = Path(__file__).parents[2] / "configs" / "shakespeare-transformer.toml"
_CLICKS, _CLICK_FIELDS, _CLICK_IDS = 512_000, 26, 1_000_000


class Goal(NamedTuple):
    window: int
    """Steps from one line of metrics to the next: about a tenth of a second's worth."""
    over_pytorch: float
    over_ddp: float


GOALS = {
    "adult": Goal(100, 4, 5),
    "fashion-mlp": Goal(16, 1.6, 1.7),
    "fashion-cnn": Goal(3, 1.6, 1.8),
    "shakespeare-lstm": Goal(2, 1.4, 1.4),
    "clicks": Goal(12, 3.2, 3),
    "transformer": Goal(2, 1.9, 1.3),
}


@dataclass(frozen=True)
class Workload:
    job_file: Path
    overrides: list[str]
    peer_data: Path
    window: int
    parameters: int
    multiply_adds: int
    """The multiply-adds of one step, forward and backward."""


def locate_job(name: str, jobs: Path, scratch: Path) -> tuple[Path, list[str]]:
    """A job's file and its --set overrides. Generated data is written to `scratch`."""
    job_file, root = jobs / f"{name}.toml", None
    if name == "clicks":
        root = _generate_clicks(scratch)
    elif name == "transformer":
        lstm = tomllib.loads((jobs / "shakespeare-lstm.toml").read_text())
        job_file, root = _TRANSFORMER, jobs / lstm["data"]["root"]
    return job_file, [f"data.root={json.dumps(str(root.resolve()))}"] if root else []


def make_workload(name: str, jobs: Path, scratch: Path) -> Workload:
    """Also writes the examples to `scratch`, in the form that the peers read."""
    job_file, overrides = locate_job(name, jobs, scratch)
    training = prepare(load_job(job_file, overrides))
    peer_data = scratch / "examples.npz"
    _save_examples(training, peer_data)
    parameters = training.model.declarations.size("dense", "sparse")
    work = training.batches.batch * _multiply_adds(training)
    return Workload(job_file, overrides, peer_data, GOALS[name].window, parameters, work)


def _generate_clicks(folder: Path) -> Path:
    """Uniform ids, which are the worst case for every cache. A quarter of the rows are clicks."""
    x = np.random.default_rng(0).integers(_CLICK_IDS, size=(_CLICKS, _CLICK_FIELDS))
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", (x[:, 0] % 4 == 0).astype(np.int64))
    return folder


def _save_examples(training: Training, path: Path) -> None:
    """Save the encoded examples. Pictures stay bytes, as in singa-py; floats are scaled."""
    data = training.data["train"]
    x, y = np.asarray(data.columns["x"]), np.asarray(data.columns["y"])
    if training.job.data.format == "text":
        np.savez(path, text=np.concatenate([x[:, 0], y[-1]]).astype(np.int64))
    elif data.scaling is None:
        np.savez(path, x=x, y=y.reshape(-1))
    elif x.dtype == np.uint8:
        pictures = x.reshape(len(x), 1, *x.shape[-2:])
        scaling = np.ravel([data.scaling.shift, data.scaling.scale])
        np.savez(path, x=pictures, y=y.reshape(-1), scaling=scaling)
    else:
        np.savez(path, x=(x - data.scaling.shift) / data.scaling.scale, y=y.reshape(-1))


def _multiply_adds(training: Training) -> int:
    """Count an example's products with their gradients. The input data needs no gradient."""
    nodes, total = training.model.sample_graph._nodes, 0
    for node in nodes:
        if forward := multiply_adds(node, nodes):
            total += forward * (2 + nodes[node.inputs[0]].needs_gradient)
    return total // training.model.sample_rows
