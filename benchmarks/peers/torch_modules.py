"""A job's own module in PyTorch, with its loss."""

import runpy
from argparse import Namespace
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.peers.peer import Examples


class ModuleObjective(nn.Module):
    table = None

    def __init__(self, examples: Examples, options: Namespace) -> None:
        super().__init__()
        model = options.job["model"]
        file, _, name = model["torch"].rpartition(":")
        self.layers: nn.Module = runpy.run_path(file)[name](**model["options"])
        self._is_channels_last = options.channels_last
        if options.channels_last:
            self.layers.to(memory_format=torch.channels_last)
            # The pictures are stored so too, and no step has to convert them.
            examples.x = np.ascontiguousarray(examples.x.transpose(0, 2, 3, 1))
        self._loss: Callable[[Tensor, Tensor], Tensor] = self._eager_loss
        if options.compiled:
            self._loss = torch.compile(self._eager_loss, dynamic=False, fullgraph=True)

    def _eager_loss(self, x: Tensor, y: Tensor) -> Tensor:
        scores = self.layers(x.permute(0, 3, 1, 2) if self._is_channels_last else x)
        if scores.dim() == 3:  # for each token
            scores, y = scores.flatten(0, 1), y.flatten()
        return nn.functional.cross_entropy(scores, y)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._loss(x, y)
