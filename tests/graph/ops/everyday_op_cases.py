"""Rows for the table of operations: activations, running sums, norms within an example and losses.

Each is (name, shapes, ours, theirs), for a batch of `n`.
"""

import numpy as np

from singa_py import graph as g
from singa_py.graph.ops.pointwise import activations
from singa_py.graph.ops.shape.computed_ids import add_at


def function_row(n, name, *settings):
    def theirs(t, x):
        return (getattr(t.nn.functional, name, None) or getattr(t, name))(x * 4, *settings)

    ours = getattr(activations, name)
    return f"{name} {settings}", [(n, 19)], lambda x: ours(x * 4, *settings), theirs


def add_at_row(n):
    def theirs(t, x, ids):
        return x.new_zeros(n, 2, 3, 5).scatter_add(2, ids[:, None, :, None].expand_as(x), x)

    ids = np.random.default_rng(0).integers(3, size=(n, 4))
    return "add_at", [(n, 2, 4, 5), ids], lambda x, ids: add_at(x, ids, 3), theirs


def cumsum_row(n, shape, axis):
    name = f"cumsum {shape} {axis}"
    return name, [(n, *shape)], lambda x: g.cumsum(x, axis), lambda t, x: x.cumsum(axis + 1)


def norm_row(n, name, shape, settings, *names):
    size = shape[-1] if name == "rms_norm" else shape[0]

    def ours(x, *vectors):
        return getattr(g, name)(x, *settings, **dict(zip(names, vectors, strict=True)), eps=0.01)

    def theirs(t, x, *vectors):
        given = {name: vector[0] for name, vector in zip(names, vectors, strict=True)}
        if name == "rms_norm":
            return t.nn.functional.rms_norm(x, [size], **given, eps=0.01)
        if "bias" in given:  # PyTorch has no gradient for a bias without a weight
            given.setdefault("weight", t.ones(size).double())
        return getattr(t.nn.functional, name)(x, *settings, **given, eps=0.01)

    shapes = [(n, *shape)] + [(1, size)] * len(names)
    return " ".join(map(str, [name, shape, *settings, *names])), shapes, ours, theirs


def error_row(n, name, **settings):
    return (
        name,
        [(n, 2, 9), (n, 2, 9)],
        lambda x, y: getattr(g, name)(x, y + 0.011, **settings),
        lambda t, x, y: getattr(t.nn.functional, name)(x, y + 0.011, reduction="none", **settings),
    )


def soft_labels_row(n, weights, smoothing):
    def theirs(t, x, y):
        weight = weights and t.tensor(weights).double()
        return t.nn.functional.cross_entropy(
            x.mT, y.softmax(-1).mT, weight, reduction="none", label_smoothing=smoothing
        )

    return (
        f"cross_entropy with soft labels {weights} {smoothing}",
        [(n, 2, 3), (n, 2, 3)],
        lambda x, y: g.cross_entropy(x, g.softmax(y), weights, smoothing),
        theirs,
    )


def everyday_rows(n):
    return [
        *(function_row(n, name) for name in ("silu", "sin", "cos", "erf")),
        *(function_row(n, name) for name in ("leaky_relu", "elu", "softplus")),
        *(function_row(n, name) for name in ("hardswish", "hardsigmoid")),
        ("floor", [(n, 19)], lambda x: x * activations.floor(x), lambda t, x: x * x.floor()),
        add_at_row(n),
        function_row(n, "leaky_relu", -0.3),
        function_row(n, "elu", 1.7),
        function_row(n, "softplus", 5.0),
        cumsum_row(n, (19,), 0),
        cumsum_row(n, (3, 4, 5), 1),
        norm_row(n, "rms_norm", (3, 19), (), "weight"),
        norm_row(n, "rms_norm", (35,), ()),
        norm_row(n, "group_norm", (6, 5, 14), (3,), "weight", "bias"),
        norm_row(n, "group_norm", (38,), (2,), "bias"),
        norm_row(n, "group_norm", (4, 3), (1,), "weight"),
        norm_row(n, "instance_norm", (17, 5), ()),
        norm_row(n, "instance_norm", (1, 2, 3), (), "weight", "bias"),
        error_row(n, "l1_loss"),
        error_row(n, "huber_loss", delta=0.7),
        soft_labels_row(n, None, 0.0),
        soft_labels_row(n, (0.5, 2.0, 1.0), 0.2),
    ]
