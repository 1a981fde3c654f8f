"""The table of operations. A row gets the tests against PyTorch, finite differences and plans."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py import graph as g
from singa_py.graph.ops.losses import cross_entropy
from tests.graph.layer_op_cases import layer_rows

BATCH = 5
LABELS = np.array([3, 0, 18, 3, 7])


class Case(NamedTuple):
    name: str
    shapes: list
    """Of the operands, with the batch first: BATCH, or 1 for one that all examples share."""
    ours: Callable
    theirs: Callable
    """Takes the module torch, then the operands."""


def each(*shape):
    return (BATCH, *shape)


def shared(*shape):
    return (1, *shape)


def conv_case(image, filters, stride, padding):
    return Case(
        f"conv2d {image} {filters} {stride} {padding}",
        [each(*image), shared(*filters), shared(filters[0])],
        lambda x, w, b: g.conv2d(x, w, b, stride, padding),
        lambda t, x, w, b: t.nn.functional.conv2d(x, w[0], b[0], stride, padding),
    )


def pool_case(image, kernel, stride, padding):
    return Case(
        f"max_pool2d {image} {kernel} {stride} {padding}",
        [each(*image)],
        lambda x: g.max_pool2d(x, kernel, stride, padding),
        lambda t, x: t.nn.functional.max_pool2d(x, kernel, stride, padding),
    )


CASES = [
    Case("add", [each(3, 7), shared(3, 7)], g.add, lambda t, a, b: a + b),
    Case("sub", [shared(19), each(19)], g.sub, lambda t, a, b: a - b),
    Case("mul", [each(19), each(19)], g.mul, lambda t, a, b: a * b),
    Case("square", [each(4)], g.square, lambda t, x: x**2),
    Case("relu", [each(19)], g.relu, lambda t, x: x.relu()),
    Case("tanh", [each(19)], g.tanh, lambda t, x: x.tanh()),
    Case("sigmoid", [each(19)], g.sigmoid, lambda t, x: x.sigmoid()),
    Case("sum", [each(5, 7)], g.sum, lambda t, x: x.sum((1, 2))[:, None]),
    Case("sum_batch", [each(5, 7)], g.sum_batch, lambda t, x: x.sum(0, keepdim=True)),
    Case("reshape", [each(2, 6)], lambda x: g.reshape(x, (4, 3)), lambda t, x: x.reshape(-1, 4, 3)),
    Case(
        "slice",
        [each(12)],
        lambda x: x[3:7] * x[-4:] - x[:4],
        lambda t, x: x[:, 3:7] * x[:, -4:] - x[:, :4],
    ),
    Case(
        "concat",
        [each(2, 3), shared(2, 9)],
        lambda *x: g.concat(x, -1),
        lambda t, a, b: t.cat([a, b.expand(BATCH, 2, 9)], -1),
    ),
    Case("stack", [each(2, 3), each(2, 3)], lambda *x: g.stack(x, 1), lambda t, *x: t.stack(x, 2)),
    Case(
        "transpose",
        [each(2, 3, 4)],
        lambda x: g.transpose(x, (1, -1, 0)),
        lambda t, x: x.permute(0, 2, 3, 1),
    ),
    Case("matmul", [each(3, 7), each(7, 2)], g.matmul, lambda t, a, b: a @ b),
    Case("matmul shared", [each(3, 7), shared(7, 2)], g.matmul, lambda t, a, b: a @ b),
    Case("matmul vector", [shared(3, 7), each(7)], g.matmul, lambda t, a, b: b @ a[0].T),
    Case(
        "linear",
        [each(3, 17), shared(19, 17), shared(19)],
        g.linear,
        lambda t, x, w, b: x @ w[0].T + b[0],
    ),
    Case("linear to one", [each(1), shared(1, 1)], g.linear, lambda t, x, w: x @ w[0].T),
    conv_case((1, 6, 6), (5, 1, 3, 3), 1, 1),
    conv_case((3, 9, 8), (17, 3, 3, 2), 2, (1, 0)),
    conv_case((2, 11, 7), (3, 2, 2, 1), (3, 2), 2),
    conv_case((9, 5, 5), (1, 9, 5, 5), 1, 0),
    pool_case((9, 7, 6), 2, None, 0),
    pool_case((3, 7, 8), 3, 2, 1),
    pool_case((17, 5, 9), (3, 2), (1, 3), (0, 1)),
    Case(
        "cross_entropy",
        [each(19)],
        lambda x: cross_entropy(x, LABELS),
        lambda t, x: t.nn.functional.cross_entropy(x, t.tensor(LABELS), reduction="none")[:, None],
    ),
]
CASES += [Case(*row) for row in layer_rows(BATCH)]
