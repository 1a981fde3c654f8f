"""Functions of one element, running sums and noise, on the hidden values of a transformer."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.speed.op_rows import Each, Row
from singa_py import graph
from singa_py.graph.ops.nn.noise import noise_like
from singa_py.graph.ops.pointwise.activations import hardswish
from singa_py.random import Stream

_HIDDEN = [Each(8, 128, 512)]


def _noisy(x: graph.Expression, gaussian: bool) -> graph.Expression:
    return x + noise_like(x, Stream(0), np.zeros(2, np.int64), gaussian)


ROWS = [
    Row("relu", _HIDDEN, graph.relu, torch.relu),
    Row("gelu", _HIDDEN, graph.gelu, functional.gelu),
    Row("silu", _HIDDEN, graph.silu, functional.silu),
    Row("hardswish", _HIDDEN, hardswish, functional.hardswish),
    Row("leaky_relu", _HIDDEN, graph.leaky_relu, functional.leaky_relu),
    Row("elu", _HIDDEN, graph.elu, functional.elu),
    Row("softplus", _HIDDEN, graph.softplus, functional.softplus),
    Row("sin", _HIDDEN, graph.sin, torch.sin),
    Row("cos", _HIDDEN, graph.cos, torch.cos),
    Row("erf", _HIDDEN, graph.erf, torch.erf),
    Row("cumsum, last axis", _HIDDEN, graph.cumsum, lambda x: x.cumsum(-1)),
    Row("cumsum, over time", _HIDDEN, lambda x: graph.cumsum(x, 0), lambda x: x.cumsum(1)),
    Row(
        "noise, normal",
        _HIDDEN,
        lambda x: _noisy(x, True),
        lambda x: x + torch.randn_like(x),
        is_random=True,
    ),
    Row(
        "noise, uniform",
        _HIDDEN,
        lambda x: _noisy(x, False),
        lambda x: x + torch.rand_like(x),
        is_random=True,
    ),
]
