"""A job's encoded examples for transformers, and the batches that each trainer takes of them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.batches import Batches
from singa_py.data.ragged import flat
from singa_py.job import load_job, prepare

JOBS = "banking-minilm", "sst-distilbert", "e2e-smollm2", "cifar-resnet18"
RANDOM, GROUPED, LARGEST = "random", "grouped", "largest"
"""The orders of batches. The last repeats the grouped batch that needs the most memory."""

_BATCHES_SORTED_TOGETHER = 50  # as in transformers' `LengthGroupedSampler`


@dataclass(frozen=True)
class Workload:
    job_file: Path
    peer_data: Path
    parameters: int
    """Those that are trained."""
    steps: int
    tokens: np.ndarray
    """Of each example. A picture counts as one."""
    ours: Batches
    orders: dict[str, np.ndarray]
    """The rows of each step of a peer, which then starts again."""
    window: int = 1

    def share_of_mean(self, order: str | None, first: int, stop: int) -> float:
        """The real tokens of these steps, over those of as many mean batches. None is our order."""
        if order is None:
            rows = [self.ours.ids(x, 0, self.ours.size(x)) for x in range(first, stop)]
        else:
            rows = list(self.orders[order].take(range(first, stop), 0, mode="wrap"))
        mean = self.tokens.mean() * self.ours.batch * (stop - first)
        return float(self.tokens[np.concatenate(rows)].sum() / mean)


def grouped_by_length(batches: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The same examples, in batches of like lengths.

    Neighbouring steps have lengths from all over the range, so that a few are a fair sample.
    """
    grouped = []
    for start in range(0, len(batches), _BATCHES_SORTED_TOGETHER):
        group = batches[start : start + _BATCHES_SORTED_TOGETHER]
        by_length = group.ravel()[np.argsort(tokens[group.ravel()], kind="stable")]
        scattered = (0.5 + np.arange(len(group)) * (5**0.5 - 1) / 2) % 1
        grouped.append(by_length.reshape(group.shape)[scattered.argsort().argsort()])
    return np.concatenate(grouped)


def make_workload(job_file: Path, scratch: Path) -> Workload:
    training = prepare(load_job(job_file))
    data, ours = training.data["train"], training.batches
    arrays = {name: np.asarray(flat(data.columns[name])) for name in (INPUT, TARGET)}
    arrays[TARGET] = arrays[TARGET].astype(np.int64)
    whole = range(min(training.steps, len(data) // ours.batch))
    orders = {RANDOM: np.stack([ours.ids(step, 0, ours.batch) for step in whole])}
    if data.time_axes:
        tokens = data.ragged(INPUT).counts
        arrays |= {INPUT: arrays[INPUT].astype(np.int64), "starts": data.ragged(INPUT).starts}
        orders[GROUPED] = grouped_by_length(orders[RANDOM], tokens)
    else:
        assert data.scaling is not None
        tokens, shape = np.ones(len(data), np.int64), arrays[INPUT].shape[1:]
        arrays["scaling"] = np.reshape(data.scaling.spread(shape), (2, *shape))[..., :1, :1]
    usual = orders.get(GROUPED, orders[RANDOM])
    orders[LARGEST] = usual[tokens[usual].max(1).argmax(), None]
    if training.model.output_shape:
        arrays["classes"] = np.array(training.model.output_shape[-1])
    np.savez(peer_data := scratch / "peer.npz", allow_pickle=False, **arrays, **orders)
    parameters = training.declarations.size("dense", "sparse")
    return Workload(job_file, peer_data, parameters, training.steps, tokens, ours, orders)
