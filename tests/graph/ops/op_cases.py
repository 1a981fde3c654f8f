"""The table of operations. A row gets the test against PyTorch, and all those of `check_op`."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py import graph as g
from tests.graph.ops.everyday_op_cases import everyday_rows
from tests.graph.ops.image_op_cases import image_rows
from tests.graph.ops.layer_op_cases import layer_rows

BATCH = 5
LABELS = np.array([3, 0, 18, 3, 7])


class Case(NamedTuple):
    name: str
    shapes: list
    """Of the operands, with the batch first: BATCH, or 1 for one that all examples share.
    An array in place of a shape holds ids."""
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


def same(name, shapes, function):
    """A case that PyTorch spells as we do, once the batch axes are lined up."""

    def theirs(t, *operands):
        rank = max(x.ndim for x in operands)
        return function(*(x[:, *[None] * (rank - x.ndim)] for x in operands))

    return Case(name, shapes, function, theirs)


def gelu_case(form):
    return Case(
        f"gelu {form}",
        [each(19)],
        lambda x: g.gelu(x * 3, form),
        lambda t, x: t.nn.functional.gelu(x * 3, approximate=form),
    )


def reduction_case(name, shape, axes, keepdims):
    return Case(
        f"{name} {shape} {axes} {keepdims}",
        [each(*shape)],
        lambda x: getattr(g, name)(x, axes, keepdims),
        lambda t, x: getattr(x, name.replace("max", "amax").replace("min", "amin"))(
            [a + 1 for a in axes], keepdims
        ),
    )


def softmax_case(name, shape, axis):
    return Case(
        f"{name} {shape} {axis}",
        [each(*shape)],
        lambda x: getattr(g, name)(x, axis),
        lambda t, x: getattr(x, name)(axis + 1),
    )


def matmul_case(left, right):
    def theirs(t, a, b):
        examples = range(max(len(a), len(b)))
        return t.stack([t.atleast_1d(a[i % len(a)] @ b[i % len(b)]) for i in examples])

    return Case(f"matmul {left} {right}", [left, right], operator.matmul, theirs)


CASES = [
    Case(
        "cross_entropy with weights and smoothing",
        [each(2, 19), np.array([[3, -100], [0, 0], [18, 1], [-100, -100], [7, 16]])],
        lambda x, labels: g.cross_entropy(x, labels, range(1, 20), 0.2),
        lambda t, x, labels: t.nn.functional.cross_entropy(
            x.transpose(1, 2),
            labels,
            t.arange(1.0, 20).double(),
            reduction="none",
            label_smoothing=0.2,
        ),
    ),
    Case(
        "binary_cross_entropy",
        [each(19), each(19)],
        lambda x, y: g.binary_cross_entropy(x * 9, y > 0, 2.5),
        lambda t, x, y: t.nn.functional.binary_cross_entropy_with_logits(
            x * 9, (y > 0) + 0 * y, reduction="none", pos_weight=t.tensor(2.5)
        ),
    ),
    same("add", [each(3, 7), shared(3, 7)], operator.add),
    same("sub", [shared(19), each(19)], operator.sub),
    same("mul", [each(19), each(19)], operator.mul),
    same("div", [each(19), each(19)], lambda a, b: a / (2 + b)),
    same("add a bias", [each(4, 3, 19), shared(19)], operator.add),
    same("sub crosswise", [each(3, 1), shared(2, 1, 19)], operator.sub),
    same("mul by each one's number", [each(1), each(3, 7)], operator.mul),
    same("mul by a shared column", [each(3, 7), shared(3, 1)], operator.mul),
    same("div of a shared row", [shared(1, 7), each(3, 1)], lambda a, b: a / (b - 2)),
    same("numbers", [each(19)], lambda x: 3 / (2 - x) + -x * 0.3 - np.float32(2) * x / 7 + 1),
    same("whole powers", [each(19)], lambda x: x**5 + (x - 2) ** -2 + x**0 + x**1 + x**2.0),
    same("other powers", [each(19)], lambda x: (x + 2) ** 1.7 + (x + 2) ** -0.3 + (x + 2) ** 0.5),
    same("abs", [each(19)], abs),
    Case("square", [each(4)], g.square, lambda t, x: x**2),
    Case("relu", [each(19)], g.relu, lambda t, x: x.relu()),
    Case("tanh", [each(19)], g.tanh, lambda t, x: x.tanh()),
    Case("sigmoid", [each(19)], g.sigmoid, lambda t, x: x.sigmoid()),
    Case("exp", [each(19)], g.exp, lambda t, x: x.exp()),
    Case("log", [each(19)], lambda x: g.log(x + 2), lambda t, x: (x + 2).log()),
    Case("sqrt", [each(19)], lambda x: g.sqrt(x + 2), lambda t, x: (x + 2).sqrt()),
    gelu_case("none"),
    gelu_case("tanh"),
    Case(
        "maximum",
        [each(3, 7), shared(7)],
        lambda a, b: g.maximum(a, b + 0.011),
        lambda t, a, b: t.maximum(a, b + 0.011),
    ),
    Case(
        "minimum",
        [shared(1, 7), each(3, 7)],
        lambda a, b: g.minimum(a + 0.011, b),
        lambda t, a, b: t.minimum(a + 0.011, b),
    ),
    Case("clamp", [each(19)], lambda x: g.clamp(x, -0.6, 0.6), lambda t, x: x.clamp(-0.6, 0.6)),
    Case(
        "where",
        [each(3, 1), each(3, 7), shared(7)],
        lambda c, a, b: g.where(c > 0, a, b),
        lambda t, c, a, b: t.where(c > 0, a, b) + 0 * c,
    ),
    Case(
        "where with a number",
        [each(19)],
        lambda x: g.where(x <= 0, 2, x),
        lambda t, x: t.where(x <= 0, 2, x),
    ),
    Case("sum", [each(5, 7)], g.sum, lambda t, x: x.sum((1, 2))[:, None]),
    *(
        reduction_case(name, shape, axes, keepdims)
        for name in ("sum", "mean", "max", "min")
        for shape, axes, keepdims in [
            ((3, 19), (1,), False),
            ((3, 2, 9), (0,), True),
            ((2, 3, 4), (2, 0), False),
            ((2, 3, 2, 3), (0, 2), True),
        ]
    ),
    Case("sum_batch", [each(5, 7)], g.sum_batch, lambda t, x: x.sum(0, keepdim=True)),
    Case("mean_batch", [each(5, 7)], g.mean_batch, lambda t, x: x.mean(0, keepdim=True)),
    *(
        softmax_case(name, *where)
        for name in ("softmax", "log_softmax")
        for where in [((2, 35), 1), ((3, 2, 4), 0)]
    ),
    Case(
        "reshape", [each(2, 6)], lambda x: g.reshape(x, (-1, 3)), lambda t, x: x.reshape(-1, 4, 3)
    ),
    Case("matmul_T", [each(2, 3), each(4, 3)], lambda x, w: x @ w.T, lambda t, x, w: x @ w.mT),
    Case(
        "transpose",
        [each(2, 3, 4)],
        lambda x: g.transpose(x, (1, -1, 0)),
        lambda t, x: x.permute(0, 2, 3, 1),
    ),
    Case(
        "slices",
        [each(12)],
        lambda x: x[3:7] * x[-4:] - x[::3],
        lambda t, x: x[:, 3:7] * x[:, -4:] - x[:, ::3],
    ),
    Case(
        "index",
        [each(3, 2, 9)],
        lambda x: x[-1, ..., None, 7::-2],
        lambda t, x: x[:, -1, :, None, 1::2].flip(3),
    ),
    Case("index to one element", [each(3, 2)], lambda x: x[1, 0], lambda t, x: x[:, 1, :1]),
    Case(
        "take", [each(2, 4, 3)], lambda x: g.take(x, [3, 0, -1], 1), lambda t, x: x[:, :, [3, 0, 3]]
    ),
    Case(
        "take each one's own",
        [each(2, 19), LABELS],
        lambda x, ids: g.take(x, ids, -1),
        lambda t, x, ids: x[range(BATCH), :, ids],
    ),
    Case(
        "take from a shared table",
        [shared(4, 3), np.arange(BATCH * 6).reshape(BATCH, 2, 3) ** 2 % 7 % 4],
        g.take,
        lambda t, x, ids: x[0][ids],
    ),
    Case(
        "concat",
        [each(2, 3), shared(2, 9)],
        lambda *x: g.concat(x, -1),
        lambda t, a, b: t.cat([a, b.expand(BATCH, 2, 9)], -1),
    ),
    Case("stack", [each(2, 3), each(2, 3)], lambda *x: g.stack(x, 1), lambda t, *x: t.stack(x, 2)),
    *(
        matmul_case(a, b)
        for a, b in [
            (each(3, 7), each(7, 2)),
            (each(3, 7), shared(7, 19)),
            (shared(19, 7), each(7)),
            (shared(3, 7), each(7, 2)),
            (each(7), shared(7, 3)),
            (each(7), each(7)),
            (each(2, 3, 7), shared(7)),
            (each(2, 3, 4), each(2, 4, 5)),
            (each(2, 3, 4), shared(2, 4, 5)),
            (shared(2, 1, 3, 4), each(2, 3, 4, 2)),
            (each(3, 1, 2, 4), each(2, 4, 5)),
        ]
    ),
    Case(
        "matmul of views",
        [each(4, 2, 3), each(4, 2, 6)],
        lambda q, k: g.transpose(q, (1, 0, 2)) @ g.transpose(k[..., ::2], (1, 2, 0)),
        lambda t, q, k: t.einsum("bihd,bjhd->bhij", q, k[..., ::2]),
    ),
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
    pool_case((32, 4, 6), 2, None, 0),
    pool_case((3, 7, 8), 3, 2, 1),
    pool_case((17, 5, 9), (3, 2), (1, 3), (0, 1)),
    Case(
        "cross_entropy",
        [each(19), LABELS],
        g.cross_entropy,
        lambda t, x, labels: t.nn.functional.cross_entropy(x, labels, reduction="none")[:, None],
    ),
]
CASES += [Case(*row) for row in layer_rows(BATCH)]
CASES += [Case(*row) for row in image_rows(BATCH)]
CASES += [Case(*row) for row in everyday_rows(BATCH)]
