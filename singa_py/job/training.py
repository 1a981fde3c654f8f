"""A job with its data read and every check passed: all that a process needs to take part."""

import difflib
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from singa_py.data import normalize
from singa_py.data.batches import Batches, Dataset
from singa_py.data.examples import Examples, class_labels, fingerprint, regression_targets
from singa_py.job.identity import resolved
from singa_py.job.schema import Job, default_grain
from singa_py.job.sources import load_examples
from singa_py.nn.losses import LOSSES, Loss
from singa_py.nn.network import LayerMisfit, Network
from singa_py.random import Stream
from singa_py.run import digest, read_tensors

MOST_STEPS = 2**32  # a step is one word of a random draw's address


@dataclass(frozen=True, eq=False)
class Training:
    job: Job
    network: Network
    loss: Loss
    data: dict[str, Dataset]
    batches: Batches
    steps: int
    grain: int
    initial: dict[str, np.ndarray]
    """The tensors that `model.init_from` gives."""
    record: dict[str, Any]
    """The job as the run folder stores it."""


def prepare(job: Job) -> Training:
    """Raises JobError for anything that could be known to be wrong before training."""
    examples, train = load_examples(job), job.train
    inputs = {split: _with_channels(examples[split].x) for split in examples}
    shuffle = Stream(job.seed).split("shuffle") if train.shuffle else None
    batches = Batches(len(inputs["train"]), train.batch, shuffle)
    grain = train.grain or default_grain(train.batch)
    steps = train.steps or (train.epochs or 1) * batches.per_epoch
    if steps > MOST_STEPS:
        key = "train.steps" if train.steps else "train.epochs"
        raise job.origin.error(
            key, f"{steps:,} steps is past the limit. Use {MOST_STEPS:,} at most."
        )
    network = _network(job, inputs["train"].shape[1:])
    _check_memory(job, network, min(grain, max(map(len, inputs.values()))))
    targets = {split: _targets(job, network, examples[split]) for split in examples}
    initial = _initial_tensors(job, network)
    scaling = normalize.fit(job.data.normalize, inputs["train"])
    fingerprints = {split: fingerprint(examples[split]) for split in examples}
    if initial:
        fingerprints["init_from"] = digest(initial)
    return Training(
        job,
        network,
        LOSSES[job.model.loss],
        {split: Dataset(inputs[split], targets[split], scaling) for split in examples},
        batches,
        steps,
        grain,
        initial,
        resolved(job, steps=steps, grain=grain, fingerprints=fingerprints),
    )


def _with_channels(x: np.ndarray) -> np.ndarray:
    """Images (N, H, W) have one channel."""
    return x[:, None] if x.ndim == 3 else x


def _network(job: Job, example_shape: tuple[int, ...]) -> Network:
    try:
        network = Network(job.model.layers, example_shape, job.seed)
    except LayerMisfit as error:
        cure = "Change this layer, or those before it."
        raise job.origin.error(f"model.layers[{error.position}]", f"{error}. {cure}") from error
    if len(network.output_shape) != 1:
        raise job.origin.error(
            "model.layers",
            f"each example ends with shape {network.output_shape}, but the loss takes a vector. "
            'Put { type = "flatten" } before the first linear layer.',
        )
    if not network.sizes(frozen=False):
        raise job.origin.error(
            "model.layers",
            "there is nothing to train. Add a linear or conv2d layer that is not frozen.",
        )
    return network


def _check_memory(job: Job, network: Network, grain: int) -> None:
    trained, frozen = (sum(network.sizes(frozen).values()) for frozen in (False, True))
    weights = frozen + trained * (2 + len(job.updater.state_names))
    needed = 4 * (weights + 2 * grain * network.floats_per_example)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise job.origin.error(
            "model.layers",
            f"training needs at least {needed / 2**30:,.0f} GiB, and this machine has "
            f"{memory / 2**30:,.0f}. Use smaller layers, or a smaller train.grain.",
        )


def _targets(job: Job, network: Network, examples: Examples) -> np.ndarray:
    (width,) = network.output_shape
    if job.model.loss == "mse":
        return regression_targets(examples, width)
    return class_labels(examples, width)[:, None]


def _initial_tensors(job: Job, network: Network) -> dict[str, np.ndarray]:
    """A layer that the file leaves out starts at random; a tensor that fits nothing is an error."""
    path, declared = job.model.init_from, network.declarations
    if path is None:
        return {}

    def refuse(problem: str) -> Exception:
        return job.origin.error("model.init_from", f"{path} {problem}")

    tensors = read_tensors(path)
    if not tensors:
        raise refuse("holds no tensors. Name another file.")
    for name, tensor in sorted(tensors.items()):
        if name not in declared:
            nearest = difflib.get_close_matches(name, declared, n=1, cutoff=0)[0]
            raise refuse(
                f"holds {name!r}, which the model lacks (the nearest is {nearest!r}). "
                "Give its layer that `name`, or take the tensor out of the file."
            )
        if tensor.shape != declared[name].shape:
            raise refuse(
                f"holds {name!r} with shape {tensor.shape}, but the model's has "
                f"{declared[name].shape}. Change the layer, or take the tensor out of the file."
            )
        with np.errstate(over="ignore"):
            tensors[name] = tensor.astype(np.float32, copy=False)
        if not np.isfinite(tensors[name]).all():
            raise refuse(f"holds NaN or infinity in {name!r}. Name another file.")
    return tensors
