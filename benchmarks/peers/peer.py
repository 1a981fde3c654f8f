"""What the peers share: their arguments, their batches and their log. None of it is singa-py's.

Their small liberties all favour them: they keep the learning rate fixed, drop an epoch's short
last batch and flush subnormals to zero. They train until they are ended.
"""

import argparse
import json
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("job", type=lambda path: tomllib.loads(Path(path).read_text()))
    arguments.add_argument("examples", type=Path, help="as `workloads` saves them")
    arguments.add_argument("--out", type=Path, required=True)
    arguments.add_argument("--log-every", type=int, required=True)
    return arguments


class Examples:
    """Inputs are floats, ids, or pictures (N, 1, H, W) of bytes that still need `scaling`."""

    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        arrays = dict(np.load(path))
        if (text := arrays.get("text")) is not None:
            windows = sliding_window_view(text, job["data"]["context"])
            arrays = {"x": windows[:-1], "y": windows[1:]}
        self.x, self.y, self._batch = arrays["x"], arrays["y"], job["train"]["batch"]
        self.scaling: list[float] | None = None
        """What to subtract, and what then to divide by."""
        if "scaling" in arrays:
            self.scaling = arrays["scaling"].tolist()

    def convert(self, to_tensor: Callable[[np.ndarray], Any]) -> None:
        self.x, self.y = to_tensor(self.x), to_tensor(self.y)

    def rows_of(self, embedding: dict[str, Any]) -> int:
        return int(embedding.get("rows") or self.x.max() + 1)

    def batches(self, rank: int = 0, ranks: int = 1) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """This rank's share of each step's shuffled batch."""
        random, steps = np.random.default_rng(0), len(self.y) // self._batch
        while True:
            order = random.permutation(len(self.y))[: steps * self._batch]
            for chosen in order.reshape(steps, ranks, -1)[:, rank]:
                yield self.x[chosen], self.y[chosen]


class Log:
    """Writes metrics.jsonl as singa-py does."""

    def __init__(self, out: Path, every: int, parameters: int) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._path, self._every, self._parameters = out / "metrics.jsonl", every, parameters
        self._losses: list[Any] = []
        self._step, self._since = 0, time.perf_counter()

    def count_step(self, loss: Any) -> None:
        """`loss` is read only when a line is due, so JAX can run ahead until then."""
        self._step += 1
        self._losses.append(loss)
        if self._step % self._every:
            return
        line = {"step": self._step, "loss": sum(map(float, self._losses)) / self._every}
        now = time.perf_counter()
        facts = {"parameters": self._parameters, "seconds": {"wall": now - self._since}}
        with self._path.open("a") as file:
            print(json.dumps(line | facts), file=file)
        self._losses, self._since = [], now
