"""Functions of one element, on the hidden values of a transformer's block."""

import torch
from torch.nn import functional

from benchmarks.speed.op_rows import Each, Row
from singa_py import graph

_HIDDEN = [Each(8, 128, 512)]

ROWS = [
    Row("relu", _HIDDEN, graph.relu, torch.relu),
    Row("gelu", _HIDDEN, graph.gelu, functional.gelu),
]
