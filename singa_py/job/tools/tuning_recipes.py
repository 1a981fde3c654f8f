"""The lengths, rates and adapters that `singa-py init` writes for a pretrained model."""

import math
from typing import Any, NamedTuple

import numpy as np

from singa_py.kernels.runtime.program import ceil_div
from singa_py.pretrained.families import AnyFamily
from singa_py.pretrained.families.family import Decoder

# A larger body needs smaller steps. Each rate is for bodies of up to so many parameters.
_ENCODER_RATES = {5e6: 3e-4, 15e6: 1.5e-4, 30e6: 8e-5, 60e6: 5e-5, 150e6: 3e-5, math.inf: 1e-5}
_PICTURE_RATES = {"resnet": 3e-4, "vit": 5e-5, "dinov2": 1e-5}
_LARGEST_WHOLE_DECODER = 60e6
_MANY_CLASSES = 20  # their new head needs more and larger steps, to tell them all apart
_FEW_EXAMPLES = 2_000
_VERY_FEW_EXAMPLES = 500
_MOST_EPOCHS = 30
_MOST_WARMUP = 500
_TOKENS_STEP = 64


class Recipe(NamedTuple):
    model: dict[str, Any]
    train: dict[str, Any]
    updater: dict[str, Any]


def _body_size(config: dict[str, Any]) -> int:
    """About the parameters of a transformer's layers."""
    width = config.get("hidden_size") or config.get("dim") or config.get("n_embd") or 768
    depth = config.get("num_hidden_layers") or config.get("n_layers") or config.get("n_layer") or 12
    return 12 * int(width) ** 2 * int(depth)


def token_limit(lengths: np.ndarray, task: str) -> int | None:
    """A limit that spares the time and memory of a few very long examples, if there are any."""
    least, share = (512, 0.99) if task == "generate" else (256, 0.95)
    usual = int(np.sort(lengths)[int(share * (len(lengths) - 1))])
    limit = max(least, ceil_div(usual + 1, _TOKENS_STEP) * _TOKENS_STEP)
    return limit if limit < lengths.max() else None


def recipe_for(
    family: AnyFamily, config: dict[str, Any], task: str, examples: int, classes: int
) -> Recipe:
    """`classes` is 0 unless the task is "classify"."""
    model: dict[str, Any] = {}
    has_many = classes > _MANY_CLASSES
    batch = 16 if examples < _FEW_EXAMPLES and task != "embed" else 32
    # A small set is seen more often, since any set needs some number of steps.
    if task == "generate":
        batch, epochs, steps = 8, 2 if examples < _FEW_EXAMPLES else 1, 60
    elif task == "embed":
        epochs, steps = 2 if examples < 10_000 else 1, 30
    elif family.reads == "pictures":
        epochs, steps = 3 if examples < 20_000 else 2, 60 + 4 * classes
    else:
        epochs = (5 if has_many else 3) if examples < 20_000 else 2 + has_many
        epochs, steps = epochs - (examples >= 50_000), max(20, 10 + 10 * classes)
    if classes and examples < _FEW_EXAMPLES:  # they are soon learned by heart, and then too surely
        # With two classes, a few sure mistakes make the test loss worse than guessing's.
        is_frail = classes == 2 and examples < _VERY_FEW_EXAMPLES and family.reads == "text"
        model["loss"] = {"type": "cross_entropy", "label_smoothing": 0.3 if is_frail else 0.1}
    batch = min(batch, examples)
    per_epoch = ceil_div(examples, batch)
    epochs = min(_MOST_EPOCHS, max(epochs, ceil_div(steps, per_epoch)))

    if family.reads == "pictures":
        rate = _PICTURE_RATES[config["model_type"]]
    elif isinstance(family, Decoder) and _body_size(config) > _LARGEST_WHOLE_DECODER:
        model["lora"] = {"rank": 8, "alpha": 16, "targets": list(family.lora_targets)}
        rate = 1e-3 if task == "generate" else 5e-4
    elif isinstance(family, Decoder):
        rate = 1e-4
    else:
        rate = next(x for size, x in _ENCODER_RATES.items() if _body_size(config) <= size)
        rate *= 2 if has_many else 0.25 if task == "embed" else 1
    warmup = min(_MOST_WARMUP, ceil_div(epochs * per_epoch, 14))
    schedule = {"type": "linear", "warmup": warmup}
    updater = {"type": "adamw", "lr": float(f"{rate:.2g}"), "clip_norm": 1.0, "schedule": schedule}
    return Recipe(model, {"epochs": epochs, "batch": batch}, updater)
