"""Attention, beside `scaled_dot_product_attention`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.speed.op_rows import Each, Row, Weight
from singa_py import graph
from singa_py.kernels.nn.attention import Dropout

_SIZE = 64  # of a head
_BASE = 10_000.0
_LENGTHS = np.array([128, 40, 75, 101])
_MASK = (np.random.default_rng(0).random((4, 128, 128)) < 0.8).astype(np.float32)
_DROPOUT = Dropout(0.1, (1, 2), np.zeros(2, np.int64))
_ANGLES = torch.outer(torch.arange(256), _BASE ** -torch.arange(0, 1, 2 / _SIZE)).repeat(1, 2)
_COSINES, _SINES = _ANGLES.cos(), _ANGLES.sin()


def _by_head(x: Tensor, size: int = _SIZE) -> Tensor:
    return torch.unflatten(x, 2, (-1, size)).transpose(1, 2)


def _attend(*parts: Tensor, size: int = _SIZE, **options: Any) -> Tensor:
    queries, keys, values = (_by_head(x, size) for x in parts)
    mixed = functional.scaled_dot_product_attention(queries, keys, values, **options)
    return mixed.transpose(1, 2).flatten(2)


def _rotated(x: Tensor) -> Tensor:
    heads = _by_head(x)
    low, high = heads.chunk(2, -1)
    return (heads * _COSINES + torch.cat([-high, low], -1) * _SINES).transpose(1, 2).flatten(2)


def _plain(batch: int, time: int, heads: int, size: int, causal: bool) -> Row:
    return Row(
        f"attention, {'causal' if causal else 'full'}, {time} x {heads} x {size}",
        [Each(batch, time, heads * size)] * 3,
        lambda *qkv: graph.attention(qkv, heads, causal),
        lambda *qkv: _attend(*qkv, size=size, is_causal=causal),
    )


_SENTENCES = [Each(4, 128, 4 * _SIZE)] * 3

ROWS = [
    _plain(1, 1024, 2, 64, causal=True),
    _plain(16, 64, 4, 32, causal=True),
    _plain(1, 512, 4, 64, causal=False),
    _plain(4, 128, 4, 64, causal=False),
    _plain(32, 16, 4, 16, causal=False),
    Row(
        "attention with lengths",
        [*_SENTENCES, _LENGTHS],
        lambda q, k, v, lengths: graph.attention((q, k, v), 4, False, lengths=lengths),
        lambda q, k, v, lengths: _attend(
            q, k, v, attn_mask=torch.arange(128) < lengths[:, None, None, None]
        ),
    ),
    Row(
        "attention with a mask",
        [*_SENTENCES, _MASK],
        lambda q, k, v, mask: graph.attention((q, k, v), 4, False, mask=mask),
        lambda q, k, v, mask: _attend(q, k, v, attn_mask=mask[:, None] != 0),
    ),
    Row(
        "attention with a learned bias",
        [*_SENTENCES, Weight(4, 128, 128)],
        lambda q, k, v, bias: graph.attention((q, k, v), 4, False, bias=bias),
        lambda q, k, v, bias: _attend(q, k, v, attn_mask=bias),
    ),
    Row(
        "attention with dropout",
        _SENTENCES,
        lambda *qkv: graph.attention(qkv, 4, False, dropout=_DROPOUT),
        lambda *qkv: _attend(*qkv, dropout_p=_DROPOUT.p),
        is_random=True,
    ),
    Row(
        "attention, grouped and rotary",
        [Each(1, 256, 8 * _SIZE), *[Each(1, 256, 2 * _SIZE)] * 2],
        lambda *qkv: graph.attention(qkv, 8, kv_heads=2, rotary=_BASE),
        lambda q, k, v: _attend(_rotated(q), _rotated(k), v, is_causal=True, enable_gqa=True),
    ),
]
