"""Losses of 256 examples with 1,000 outputs each."""

import functools

import numpy as np
from torch.nn import functional

from benchmarks.speed.op_rows import Each, Row
from singa_py import graph

_PROBABILITIES = np.random.default_rng(0).dirichlet(np.ones(1000), 256).astype(np.float32)

ROWS = [
    Row(name, [Each(256, 1000), _PROBABILITIES], ours, functools.partial(theirs, reduction="none"))
    for name, ours, theirs in [
        ("cross_entropy, soft labels", graph.cross_entropy, functional.cross_entropy),
        ("l1_loss", graph.l1_loss, functional.l1_loss),
        ("huber_loss", graph.huber_loss, functional.huber_loss),
    ]
]
