"""Writes the jobs of the larger modules, with generated data, into a scratch folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from benchmarks.large.jobs import Job

MODELS = Path(__file__).with_name("models.py")
_CLASSES = 10


def mobilenet(folder: Path) -> Job:
    x, y = _pictures(256, side=128)
    return _write(folder, "mobilenet", {"classes": _CLASSES}, x, y, batch=32)


def unet(folder: Path) -> Job:
    x, _ = _pictures(64, side=128)
    options = {"classes": 3, "width": 16, "depth": 3}
    return _write(folder, "UNet", options, x, x.argmax(1), batch=8)


def vit(folder: Path) -> Job:
    x, y = _pictures(512, side=32)
    options = {"classes": _CLASSES, "side": 32, "patch": 4, "width": 192, "depth": 6}
    return _write(folder, "Vit", options, x, y, batch=32)


def gpt(folder: Path) -> Job:
    options = {"tokens": 4096, "context": 128, "width": 256, "depth": 4}
    # Some ids are far commoner than others, as words are.
    ids = np.random.default_rng(0).zipf(1.2, (512, options["context"] + 1)) % options["tokens"]
    return _write(folder, "Gpt", options, ids[:, :-1], ids[:, 1:], batch=16)


WRITERS: dict[str, Callable[[Path], Job]] = {x.__name__: x for x in (mobilenet, unet, vit, gpt)}


def _pictures(count: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x, y = random.standard_normal((count, 3, side, side), np.float32), np.arange(count) % _CLASSES
    x[np.arange(count), y % 3] += 1  # something to learn, so that the loss must fall
    return x, y


def _write(
    folder: Path, name: str, options: dict[str, Any], x: np.ndarray, y: np.ndarray, batch: int
) -> Job:
    np.savez(folder / "examples.npz", x=x, y=y)
    job = {
        "data": {"train": "examples.npz"},
        "model": {"torch": f"{MODELS}:{name}", "options": options, "loss": "cross_entropy"},
        "train": {"batch": batch, "steps": 1},
        "updater": {"type": "adamw", "lr": 1e-3},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return Job(folder / "job.toml", folder / "examples.npz")
