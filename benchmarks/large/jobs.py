"""Writes the benchmark's jobs, with their data, into a scratch folder."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w
from safetensors.numpy import save_file

from benchmarks.large import models

FROZEN_WIDTH, FROZEN_LAYERS = 5000, 4  # 400 MB of weights
_FROZEN_EXAMPLES = 20_000  # 400 MB of data
_TEXT_BYTES = 100_000_000
_ADAMW = {"type": "adamw", "lr": 1e-3}


class Job(NamedTuple):
    job_file: Path
    peer_data: Path
    """The same examples for PyTorch, if it trains this job too."""
    window: int = 1
    """Steps from one line of metrics to the next."""


def gpt2(folder: Path) -> Job:
    shape = 16, models.GPT2_CONTEXT + 1
    ids = np.random.default_rng(0).integers(models.GPT2_TOKENS, size=shape)
    return _on_arrays(folder, ids[:, :-1], ids[:, 1:], models.gpt2_small(), batch=4)


def resnet18(folder: Path) -> Job:
    x, y = _pictures(64, 3, 224)
    return _on_arrays(folder, x, y, models.resnet18(classes=1000), batch=16)


def mobilenet_block(folder: Path) -> Job:
    x, y = _pictures(256, 24, 56)
    return _on_arrays(folder, x, y, models.mobilenet_block(24, classes=10), batch=32)


def sentences(folder: Path, table: Path) -> Job:
    """`table` is a CSV file with the columns `sentence` and `label`. Id 0 is left for padding."""
    with table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    words: dict[str, int] = {}
    ids = [
        [words.setdefault(x, len(words) + 1) for x in row["sentence"].split(" ")] for row in rows
    ]
    classes, labels = np.unique([row["label"] for row in rows], return_inverse=True)
    padded = np.zeros((len(ids), max(map(len, ids))), np.int64)
    with (folder / "train.jsonl").open("w") as file:
        for row, own, label in zip(padded, ids, labels.tolist(), strict=True):
            row[: len(own)] = own
            print(json.dumps({"x": own, "y": label}), file=file)
    np.savez(folder / "peer.npz", x=padded, y=labels)
    layers = models.bidirectional_lstm(len(words) + 1, len(classes))
    data = {"train": "train.jsonl", "format": "sequences"}
    job = _write(folder, data, {"layers": layers}, 32, {"type": "adam", "lr": 1e-3})
    return job._replace(window=5)


def frozen(folder: Path) -> Job:
    """A small head on frozen layers."""
    random, shape = np.random.default_rng(0), (FROZEN_WIDTH, FROZEN_WIDTH)
    names = [f"frozen{number}" for number in range(FROZEN_LAYERS)]
    weights = {f"{x}.weight": random.standard_normal(shape, np.float32) / 70 for x in names}
    save_file(weights, folder / "frozen.safetensors")
    layers: models.Layers = []
    for name in names:
        keys = {"units": FROZEN_WIDTH, "bias": False, "frozen": True, "name": name}
        layers += [{"type": "linear", **keys}, {"type": "relu"}]
    layers.append({"type": "linear", "units": 10})
    x = random.standard_normal((_FROZEN_EXAMPLES, FROZEN_WIDTH), np.float32)
    y = random.integers(10, size=len(x))
    model = {"layers": layers, "init_from": "frozen.safetensors"}
    return _write(folder, _arrays(folder, x, y) | {"normalize": "standard"}, model, 256, _ADAMW)


def text(folder: Path) -> Job:
    """A small character model on lines of random letters."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), _TEXT_BYTES, np.uint8)
    letters[79::80] = ord("\n")
    letters.tofile(folder / "text.txt")
    layers = [
        {"type": "embedding", "units": 64},
        {"type": "lstm", "units": 128},
        {"type": "linear", "units": 26},
    ]
    data = {"train": "text.txt", "format": "text", "context": 64}
    return _write(folder, data, {"layers": layers}, 32, _ADAMW)


def _pictures(count: int, channels: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((count, channels, side, side), np.float32)
    y = random.integers(10, size=count)
    x[np.arange(count), y % channels] += 1  # something to learn, so that the loss must fall
    return x, y


def _arrays(folder: Path, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    return {"train": {"x": "x.npy", "y": "y.npy"}, "normalize": "none"}


def _on_arrays(
    folder: Path, x: np.ndarray, y: np.ndarray, layers: models.Layers, batch: int
) -> Job:
    np.savez(folder / "peer.npz", x=x, y=y)
    return _write(folder, _arrays(folder, x, y), {"layers": layers}, batch, _ADAMW)


def _write(
    folder: Path, data: dict[str, Any], model: dict[str, Any], batch: int, updater: dict[str, Any]
) -> Job:
    job = {
        "data": data,
        "model": model | {"loss": "cross_entropy"},
        "train": {"batch": batch, "steps": 1},
        "updater": updater,
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return Job(folder / "job.toml", folder / "peer.npz")
