"""Rows for the table of operations: recurrence, attention, normalisation and average pooling.

Each is (name, shapes, ours, theirs), for a batch of `n`.
"""

import numpy as np

from singa_py import graph as g
from singa_py.graph.ops.nn.batch_norm import batch_moments
from tests.graph.ops.attention_cases import attention_rows
from tests.graph.ops.recurrent_cases import recurrent_rows


def recurrent_row(n, kind, time, features, units, biases=("bias_ih", "bias_hh")):
    sums = {"lstm": 4, "gru": 3}[kind] * units
    names = ("weight_ih", "weight_hh", *biases)

    def ours(x, *weights):
        return getattr(g, kind)(x, **dict(zip(names, weights, strict=True)))

    def theirs(t, x, *weights):
        layer = getattr(t.nn, kind.upper())(features, units, batch_first=True).double()
        state = {name: t.zeros_like(value) for name, value in layer.named_parameters()}
        state |= {f"{name}_l0": weight[0] for name, weight in zip(names, weights, strict=True)}
        return t.func.functional_call(layer, state, x)[0]

    shapes = [(n, time, features), (1, sums, features), (1, sums, units)]
    name = f"{kind} {time} {features} {units} {' '.join(biases)}"
    return name, shapes + [(1, sums)] * len(biases), ours, theirs


def attention_row(n, time, heads, size, causal):
    def theirs(t, qkv):
        q, k, v = qkv.unflatten(2, (3, heads, size)).permute(2, 0, 3, 1, 4)
        out = t.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return out.transpose(1, 2).flatten(2)

    name, shapes = f"attention {time} {heads} {size} {causal}", [(n, time, 3 * heads * size)]
    return name, shapes, lambda qkv: g.attention(qkv, heads, causal), theirs


def layer_norm_row(n, shape, *names):
    def ours(x, *vectors):
        return g.layer_norm(x, eps=0.01, **dict(zip(names, vectors, strict=True)))

    def theirs(t, x, *vectors):
        given = {name: vector[0] for name, vector in zip(names, vectors, strict=True)}
        return t.nn.functional.layer_norm(x, shape[-1:], eps=0.01, **given)

    shapes = [(n, *shape)] + [(1, shape[-1])] * len(names)
    return f"layer_norm {shape} {' '.join(names)}", shapes, ours, theirs


def batch_norm_row(n, shape, from_batch):
    running = np.float32([np.linspace(-1, 1, shape[0]), np.linspace(0.5, 2, shape[0])])

    def ours(x, weight, bias):
        cg = g.current_graph()
        moments = batch_moments(x) if from_batch else cg.add_input(running.shape, running)
        return g.batch_norm(x, weight, bias, moments, 0.01, from_batch)

    def theirs(t, x, weight, bias):
        moments = t.tensor(running).double()
        return t.nn.functional.batch_norm(x, *moments, weight[0], bias[0], from_batch, eps=0.01)

    shapes = [(n, *shape), (1, shape[0]), (1, shape[0])]
    return f"batch_norm {shape} {from_batch}", shapes, ours, theirs


def avg_pool_row(n, image, *window):
    return (
        f"avg_pool2d {image} {window}",
        [(n, *image)],
        lambda x: g.avg_pool2d(x, *window),
        lambda t, x: t.nn.functional.avg_pool2d(x, *window),
    )


def layer_rows(n):
    return [
        recurrent_row(n, "lstm", 4, 3, 19),
        recurrent_row(n, "lstm", 1, 1, 1, ()),
        recurrent_row(n, "lstm", 3, 2, 4, ("bias_hh",)),
        recurrent_row(n, "gru", 3, 3, 17),
        recurrent_row(n, "gru", 4, 2, 3, ("bias_ih",)),
        recurrent_row(n, "gru", 2, 2, 5, ("bias_hh",)),
        attention_row(n, 19, 2, 5, True),
        attention_row(n, 6, 1, 35, True),
        attention_row(n, 17, 3, 1, False),
        attention_row(n, 1, 2, 3, True),
        *attention_rows(n),
        *recurrent_rows(n),
        layer_norm_row(n, (3, 19), "weight", "bias"),
        layer_norm_row(n, (35,)),
        layer_norm_row(n, (2, 2, 5), "weight"),
        layer_norm_row(n, (16,), "bias"),
        batch_norm_row(n, (19,), True),
        batch_norm_row(n, (1, 7), True),
        batch_norm_row(n, (3, 5, 7), True),
        batch_norm_row(n, (17,), False),
        batch_norm_row(n, (3, 5, 7), False),
        ("relu6", [(n, 20)], lambda x: g.relu6(x * 8), lambda t, x: t.nn.functional.relu6(x * 8)),
        avg_pool_row(n, (9, 7, 6), 2),
        avg_pool_row(n, (3, 7, 8), 3, 2, 1),
        avg_pool_row(n, (17, 5, 9), (3, 2), (1, 3), (0, 1)),
    ]
