"""A job's encoded examples for transformers, and the batches that each trainer takes of them."""

import csv
import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.batches import Batches
from singa_py.data.ragged import flat
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.job import load_job, prepare

JOBS = "banking-minilm", "sst-distilbert", "e2e-smollm2", "cifar-resnet18"
RANDOM, GROUPED, LARGEST = "random", "grouped", "largest"
"""The kinds of batches. The last is the grouped batch that needs the most memory."""

_TEST_EXAMPLES = 4  # rows of a table, or pictures of each class
_SAMPLED_BATCHES = 400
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
    padded_shares: dict[str, float]
    """For each kind, the padded tokens of the peer's batch, over their mean in that kind."""
    window: int = 1

    def share_of_mean(self, first: int, stop: int) -> float:
        """The real tokens of these steps of ours, over those of as many mean batches."""
        rows = [self.ours.ids(x, 0, self.ours.size(x)) for x in range(first, stop)]
        mean = self.tokens.mean() * self.ours.batch * (stop - first)
        return float(self.tokens[np.concatenate(rows)].sum() / mean)


def grouped_by_length(batches: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The same examples, in batches of like lengths."""
    grouped = []
    for start in range(0, len(batches), _BATCHES_SORTED_TOGETHER):
        group = batches[start : start + _BATCHES_SORTED_TOGETHER]
        by_length = group.ravel()[np.argsort(tokens[group.ravel()], kind="stable")]
        grouped.append(by_length.reshape(group.shape))
    return np.concatenate(grouped)


def typical(batches: np.ndarray, tokens: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The batch whose padded, real and labelled tokens are nearest to their means.

    A step's time is about linear in those, so a few steps on it stand for a whole epoch.
    """
    sizes = np.stack([tokens[batches].max(1), tokens[batches].sum(1), labels[batches].sum(1)], 1)
    rows: np.ndarray = batches[np.square(sizes / sizes.mean(0) - 1).sum(1).argmin()]
    return rows


def make_workload(job_file: Path, scratch: Path) -> Workload:
    training = prepare(load_job(job_file))
    data, ours = training.data["train"], training.batches
    arrays = {name: np.asarray(flat(data.columns[name])) for name in (INPUT, TARGET)}
    arrays[TARGET] = arrays[TARGET].astype(np.int64)
    whole = range(min(_SAMPLED_BATCHES, len(data) // ours.batch))
    orders = {RANDOM: np.stack([ours.ids(step, 0, ours.batch) for step in whole])}
    if data.time_axes:
        tokens = data.ragged(INPUT).counts
        arrays |= {INPUT: arrays[INPUT].astype(np.int64), "starts": data.ragged(INPUT).starts}
        orders[GROUPED] = grouped_by_length(orders[RANDOM], tokens)
    else:
        assert data.scaling is not None
        tokens, shape = np.ones(len(data), np.int64), arrays[INPUT].shape[1:]
        arrays["scaling"] = np.reshape(data.scaling.spread(shape), (2, *shape))[..., :1, :1]
    labels = np.ones(len(data), np.int64)
    if training.job.model.task == "generate":
        labels = np.add.reduceat(arrays[TARGET] != IGNORED, arrays["starts"][:-1], dtype=np.int64)
    shares = {}
    for kind, batches in orders.items():
        arrays[kind] = typical(batches, tokens, labels)
        shares[kind] = float(tokens[arrays[kind]].max() / tokens[batches].max(1).mean())
    usual = orders.get(GROUPED, orders[RANDOM])
    arrays[LARGEST] = usual[tokens[usual].max(1).argmax()]
    if training.model.output_shape:
        arrays["classes"] = np.array(training.model.output_shape[-1])
    np.savez(peer_data := scratch / "peer.npz", allow_pickle=False, **arrays)
    parameters = training.declarations.size("dense", "sparse")
    return Workload(job_file, peer_data, parameters, training.steps, tokens, ours, shares)


def shortened(job_file: Path, steps: int, scratch: Path) -> list[str]:
    """The flags for a few steps on the whole training set, and a test on a few examples."""
    data = load_job(job_file).data
    test = data.path(str(data.test))
    short = scratch / test.name
    if test.is_dir():
        for kind in test.iterdir():
            (short / kind.name).mkdir(parents=True)
            for picture in sorted(kind.iterdir())[:_TEST_EXAMPLES]:
                shutil.copy(picture, short / kind.name)
    else:
        with test.open(newline="") as whole, short.open("w", newline="") as part:
            csv.writer(part).writerows(itertools.islice(csv.reader(whole), 1 + _TEST_EXAMPLES))
    return [f"--set=train.steps={steps}", f"--set=data.test={json.dumps(str(short))}"]
