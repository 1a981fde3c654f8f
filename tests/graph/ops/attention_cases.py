"""Rows for the table of operations: attention with its options. See `layer_op_cases.py`."""

import numpy as np

from singa_py import graph as g


def rotated(t, x, rotary):
    """As `apply_rotary_pos_emb` of transformers, for (batch, heads, time, size)."""
    time, size = x.shape[2:]
    if not isinstance(rotary, list):
        rotary = [rotary ** (-2 * i / size) for i in range(size // 2)]
    angles = t.outer(t.arange(time).double(), t.tensor(rotary, dtype=t.float64)).repeat(1, 2)
    turned, rest = x[..., : angles.shape[1]], x[..., angles.shape[1] :]
    low, high = turned.chunk(2, -1)
    return t.cat([turned * angles.cos() + t.cat([-high, low], -1) * angles.sin(), rest], -1)


def torch_attention(t, q, k, v, heads, causal, bias=None, weights=None, **options):
    """Attention of (batch, time, width) in PyTorch. `weights` multiplies the attention weights."""
    kv_heads, batch = options.get("kv_heads", heads), max(len(q), len(k))
    q, k, v = (
        x.expand(batch, -1, -1).unflatten(2, (count, -1)).transpose(1, 2)
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    if rotary := options.get("rotary"):
        q, k = rotated(t, q, rotary), rotated(t, k, rotary)
    sees = t.ones(batch, 1, q.shape[2], k.shape[2], dtype=t.bool)
    sees = sees.tril() if causal else sees
    if "mask" in options:
        sees = sees & t.tensor(options["mask"] != 0)
    if "lengths" in options:
        sees = sees & (t.arange(k.shape[2]) < options["lengths"][:, None, None, None])
    added = sees if bias is None else t.where(sees, bias[:, *[None] * (4 - bias.ndim)], -t.inf)

    def attend(values):
        return t.nn.functional.scaled_dot_product_attention(
            q, k, values, added, scale=options.get("scale"), enable_gqa=True
        )

    if weights is None:
        return attend(v).transpose(1, 2).flatten(2)
    identity = t.eye(k.shape[2]).double().expand(batch, kv_heads, -1, -1)
    out = (attend(identity) * weights) @ v.repeat_interleave(heads // kv_heads, 1)
    return out.transpose(1, 2).flatten(2)


def options_row(name, shapes, heads, causal, lengths=None, bias=None, **options):
    """`shapes` are those of qkv, or of its three parts. `bias` is a shape too."""
    extras = {key: x for key, x in (("bias", bias), ("lengths", lengths)) if x is not None}

    def ours(*operands):
        keys = options | dict(zip(extras, operands[len(shapes) :], strict=True))
        if "mask" in keys:
            keys["mask"] = g.current_graph().add_input(keys["mask"].shape, keys["mask"])
        return g.attention(operands[:3] if len(shapes) == 3 else operands[0], heads, causal, **keys)

    def theirs(t, *operands):
        keys = options | dict(zip(extras, operands[len(shapes) :], strict=True))
        parts, kv_heads = operands[:3], options.get("kv_heads", heads)
        if len(shapes) == 1:
            size = shapes[0][2] // (heads + 2 * kv_heads)
            parts = operands[0].split([heads * size, kv_heads * size, kv_heads * size], 2)
        return torch_attention(t, *parts, heads, causal, **keys)

    return f"attention with {name}", [*shapes, *extras.values()], ours, theirs


def attention_rows(n):
    lengths = np.arange(n) * 3 % 7  # the first example has no key
    mask = np.random.default_rng(0).random((2, 4, 6)) < 0.6
    mask[1, 2] = False  # a query that sees no key
    apart = [(n, 4, 6), (n, 6, 6), (n, 6, 10)]
    return [
        options_row("three operands", apart, 2, False, scale=0.3),
        options_row("shared queries", [(1, 2, 6), *apart[1:]], 2, False),
        options_row("lengths", [(n, 6, 12)], 2, True, lengths),
        options_row("a mask", apart, 2, False, mask=mask),
        options_row("a mask of queries", apart, 2, False, mask=mask[0, :, :1]),
        options_row("a shared bias", apart, 2, False, bias=(1, 2, 4, 6), mask=mask),
        options_row("a bias for each example", [(n, 5, 12)], 2, True, bias=(n, 5, 5)),
        options_row("a bias of keys", apart, 2, False, lengths, bias=(1, 2, 1, 6)),
        options_row("grouped heads", [(n, 5, 32)], 4, True, kv_heads=2, rotary=100),
        options_row("some frequencies", apart, 2, False, rotary=[0.7]),
    ]
