"""A job's module, one of the benchmark's, in PyTorch, with its loss."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.modules import models
from benchmarks.peers.peer import Examples


class ModuleObjective(nn.Module):
    table = None

    def __init__(self, examples: Examples, options: Namespace) -> None:
        super().__init__()
        model = options.job["model"]
        build = getattr(models, model["torch"].rpartition(":")[2])
        self.layers: nn.Module = build(**model["options"])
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
