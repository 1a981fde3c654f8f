"""Losses of 256 examples with 1,000 outputs each."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from benchmarks.speed.op_rows import Each, Row
from singa_py import graph

_PROBABILITIES = np.random.default_rng(0).dirichlet(np.ones(1000), 256).astype(np.float32)


def _row(
    name: str, ours: Callable[..., graph.Expression], theirs: Callable[..., torch.Tensor]
) -> Row:
    return Row(
        name, [Each(256, 1000), _PROBABILITIES], ours, functools.partial(theirs, reduction="none")
    )


ROWS = [
    _row("cross_entropy, soft labels", graph.cross_entropy, functional.cross_entropy),
    _row("l1_loss", graph.l1_loss, functional.l1_loss),
    _row("huber_loss", graph.huber_loss, functional.huber_loss),
]
