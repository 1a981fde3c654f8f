"""A job's bidirectional LSTM on sentences of mixed lengths, in PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn


class SentenceObjective(nn.Module):
    """From a batch of ids, padded with 0, to its loss.

    Unless `is_packed`, the LSTM also reads the padding up to the batch's longest sentence. That
    changes the result, but lets oneDNN's kernel take the whole batch.
    """

    def __init__(self, layers: list[dict[str, Any]], is_packed: bool) -> None:
        super().__init__()
        embedding, lstm, linear = layers
        self.layers = nn.ModuleList(
            [
                nn.Embedding(embedding["rows"], embedding["units"]),
                nn.LSTM(embedding["units"], lstm["units"], bidirectional=True),
                nn.Linear(2 * lstm["units"], linear["units"]),
            ]
        )
        self.table, self._is_packed = None, is_packed

    def forward(self, ids: Tensor, y: Tensor) -> Tensor:
        embedding, lstm, linear = self.layers
        lengths = ids.count_nonzero(dim=1)
        x = embedding(ids[:, : lengths.max()].T)
        if self._is_packed:
            x = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        _, (final, _) = lstm(x)
        return nn.functional.cross_entropy(linear(torch.cat(final.unbind(), dim=1)), y)
