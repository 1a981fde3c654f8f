"""A plan must equal eager evaluation, grain by grain, bit for bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from singa_py import graph as g
from singa_py.graph import Parameter
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input
from singa_py.graph.ops.linalg import linear
from singa_py.graph.ops.nn.noise import dropout
from singa_py.graph.plan import fusion
from singa_py.graph.plan.capture import capture, nodes_for, takes_many_grains
from singa_py.graph.plan.recomputation import segments
from singa_py.kernels.matmul import skipping
from singa_py.kernels.pointwise import swiglu
from singa_py.kernels.runtime import arena
from singa_py.kernels.runtime.arena import DryRun
from singa_py.kernels.runtime.threads import set_threads
from singa_py.random import Stream
from tests.kernels.runtime.poison import poisoning
from tests.reference import assert_same_bits, normal, tree


class Model:
    """The same graph for any rows. Weights of one shape are tied, through one node or two."""

    def __init__(self, moves):
        self.moves, self.parameters = moves, {}

    def parameter(self, *shape):
        return self.parameters.setdefault(shape, Parameter(normal(sum(shape), *shape) / 2))

    def weight(self, *shape):
        parameter = self.parameter(*shape)
        if shape not in self.nodes or len(shape) % 2:
            self.nodes[shape] = g.current_graph().add_parameters(parameter)
        return self.nodes[shape]

    def __call__(self, rows, first):
        self.nodes, self.counter, values = {}, np.array([7, first]), [apply(Input(rows))]
        for move, back in self.moves:
            earlier = [v for v in values if v.dim.shape == values[-1].dim.shape]
            values.append(MOVES[move](self, values[-1], earlier[back % len(earlier)]))
        return g.sum(g.mul(values[-1], self.weight(*values[-1].dim.shape)))


def conv(m, x, _):
    return g.conv2d(x, m.weight(3, x.dim.shape[0], 3, 2), m.weight(3), 1, 1)


def width(x):
    return x.dim.shape[-1]


def dense(m, x, units):
    return g.linear(x, m.weight(units, width(x)), m.weight(units))


def depthwise(m, x, _):
    channels = x.dim.shape[0]
    return g.conv2d(x, m.weight(channels, 1, 3, 2), m.weight(channels), 1, 1, groups=channels)


def pooled_signal(m, x, _):
    signal = g.conv1d(x[:, 0], m.weight(3, x.dim.shape[0], 2), padding=2, dilation=2)
    return g.max_pool1d(g.relu(signal), 2)[:, None]


def normalise(m, x, from_batch=False):
    """The weight is large enough for results above 6."""
    channels = x.dim.shape[0]
    running = g.current_graph().add_input((2, channels), np.full((2, channels), 0.01))
    moments = g.batch_moments(x) if from_batch else running
    weight = m.weight(channels) * 20 if from_batch else m.weight(channels)
    return g.batch_norm(x, weight, m.weight(channels), moments, from_batch=from_batch)


MOVES = {
    "depthwise": depthwise,
    "transposed": lambda m, x, y: g.conv_transpose2d(x, m.weight(x.dim.shape[0], 2, 2, 1)),
    "pooled signal": pooled_signal,
    "norm": lambda m, x, y: normalise(m, x),
    "relu6": lambda m, x, y: g.relu6(x),
    "pad": lambda m, x, y: g.pad(x, (2, 0, 0, 1), "replicate"),
    "resize": lambda m, x, y: g.adaptive_max_pool2d(g.upsample(x, 7, mode="bilinear"), 4),
    "conv": conv,
    "conv, relu": lambda m, x, y: g.relu(conv(m, x, y)),
    "pool": lambda m, x, y: g.max_pool2d(x, 3, 2, 1),
    "relu, pool": lambda m, x, y: g.max_pool2d(g.relu(x), 2, 1, 1),
    "linear": lambda m, x, y: g.linear(x, m.weight(5, x.dim.shape[-1]), m.weight(5)),
    "feed forward": lambda m, x, y: y + dense(m, g.gelu(dense(m, g.layer_norm(x), 7)), width(x)),
    "two branches": lambda m, x, y: dense(m, g.silu(x), width(x)) + dense(m, x, width(x)) + y,
    "swiglu": lambda m, x, y: g.silu(x) * y + g.tanh(y) * g.silu(y),
    "relu": lambda m, x, y: g.relu(x),
    "tanh": lambda m, x, y: g.tanh(x),
    "sigmoid": lambda m, x, y: g.sigmoid(x),
    "add": lambda m, x, y: g.add(x, y),
    "gate": lambda m, x, y: g.mul(g.tanh(y), x),
    "shift": lambda m, x, y: g.sub(x, m.weight(*x.dim.shape)),
    "dropout": lambda m, x, y: dropout(x, 0.3, Stream(1), m.counter),
    "reshape": lambda m, x, y: g.reshape(x, x.dim.shape[::-1]),
    "bias": lambda m, x, y: x + m.weight(x.dim.shape[-1]),
    "scale": lambda m, x, y: m.weight(x.dim.shape[0], 1, 1) * x / (1 + y**2),
    "numbers": lambda m, x, y: 1 - g.clamp(-x, -2, 2) * 0.5,
    "functions": lambda m, x, y: g.log(g.sqrt(abs(x) + 1) + g.exp(g.tanh(y))),
    "gelu": lambda m, x, y: g.gelu(x) + g.gelu(y, "tanh"),
    "maximum": lambda m, x, y: g.maximum(x, m.weight(*x.dim.shape[1:])),
    "where": lambda m, x, y: g.where(x > y, x, m.weight(1)),
    "less the mean": lambda m, x, y: x - g.mean(y, (0, 2), keepdims=True),
    "sum": lambda m, x, y: g.sum(x, 1, keepdims=True),
    "max": lambda m, x, y: x * g.max(y, 0),
    "softmax": lambda m, x, y: g.softmax(x, 1) + g.log_softmax(y),
    "slice": lambda m, x, y: x[::-1, :, ::2],
    "index": lambda m, x, y: x + y[-1, ..., None, 0],
    "take": lambda m, x, y: g.take(x, [0, -1, 0], 1),
    "transpose": lambda m, x, y: g.transpose(x, (2, 0, 1)),
    "concat": lambda m, x, y: g.concat([x, m.weight(1, *x.dim.shape[1:]), y]),
    "stack": lambda m, x, y: g.stack([x[0], m.weight(*x.dim.shape[1:]), y[-1]], -1),
    "times a weight": lambda m, x, y: x @ m.weight(x.dim.shape[-1], 5),
    "a weight times": lambda m, x, y: m.weight(x.dim.shape[0], 5, x.dim.shape[1]) @ x,
    "product": lambda m, x, y: g.tanh(x) @ g.transpose(y[0]),
    "transposed weight": lambda m, x, y: x @ g.transpose(m.weight(7, x.dim.shape[-1])),
    "rearranged weights": lambda m, x, y: x * g.concat([m.weight(9)[1:], m.weight(40)])[: width(x)],
    "derived weight": lambda m, x, y: g.linear(x, g.tanh(m.weight(4, 2) @ m.weight(2, width(x)))),
    "derived, used twice": lambda m, x, y: (w := g.softmax(m.weight(width(x)))) * x + w * y,
    "constant ids": lambda m, x, y: x + g.embedding(m.parameter(3, width(x)), [[2]]),
}


def eager(model, x, grain):
    losses, gradients = [], []
    for first in range(0, len(x), grain):
        with separate_graph() as cg:
            loss = model(x[first : first + grain], first)
            cg.backward(g.sum_batch(loss))
            losses.append(cg.get_value(loss).reshape(-1, 1))
        gradients.append([p.gradient for p in model.parameters.values()])
        for parameter in model.parameters.values():
            parameter.zero_gradient()
    return np.concatenate(losses), [tree(each) for each in zip(*gradients, strict=True)]


def assert_plan_equals_eager(model, x, grain, cuts=(), adds=False):
    """Buffers are NaN outside their lifetimes, and the nodes between `cuts` are recomputed."""
    buffer, recomputed = np.zeros_like(x), list(map(range, cuts, cuts[1:]))
    with separate_graph():
        loss = model(buffer, 0)
    gradients = {p: np.empty_like(p.value) for p in model.parameters.values()}
    program, (losses,) = poisoning(
        lambda program: capture(program, [loss], grain, gradients, adds=adds, recomputed=recomputed)
    )
    # A plan must read its inputs and parameters afresh on every run.
    program.run()
    buffer[:] = x
    for parameter, gradient in gradients.items():
        parameter.value *= 0.9
        gradient[:] = parameter.value if adds else np.nan
    program.run()
    expected_losses, expected_gradients = eager(model, x, grain)
    assert_same_bits(losses, expected_losses)
    for (parameter, ours), expected in zip(gradients.items(), expected_gradients, strict=True):
        assert_same_bits(ours, parameter.value + expected if adds else expected)


@settings(max_examples=250)
@given(
    st.lists(st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 9)), min_size=1, max_size=8),
    st.integers(1, 13),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sets(st.integers(0, 30), max_size=5),
    st.booleans(),
    st.sampled_from([0, 100, 1 << 16]),
)
def test_random_graphs(moves, rows, grain, threads, cuts, adds, small):
    set_threads(threads)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "_SMALL_FLOATS", small)
        assert_plan_equals_eager(Model(moves), normal(0, rows, 2, 6, 5), grain, sorted(cuts), adds)


@pytest.mark.parametrize("before", ["conv", "transpose", "slice"])
def test_a_gated_silu_is_fused_in_any_layout(before, monkeypatch):
    calls, real = [], swiglu.swiglu_gradients
    monkeypatch.setattr(swiglu, "swiglu_gradients", lambda *x: calls.append(1) or real(*x))
    set_threads(3)
    model = Model([("bias", 0), (before, 0), ("tanh", 0), ("swiglu", -2)])
    assert_plan_equals_eager(model, normal(0, 23, 2, 16, 15), grain=4, cuts=[0, 12])
    assert calls


@pytest.mark.parametrize(("stride", "padding", "threads"), [(1, 1, 1), (1, 0, 2), (2, 1, 3)])
def test_layers_wide_enough_to_skip_zeros(stride, padding, threads, monkeypatch):
    def block(m, x, _):
        filters = m.weight(72, x.dim.shape[0], 3, 3)
        return g.max_pool2d(g.relu(g.conv2d(x, filters, m.weight(72), stride, padding)), 2)

    def layer(m, x, _):
        return g.relu(g.linear(g.reshape(x, (x.dim.size,)), m.weight(40, x.dim.size), m.weight(40)))

    monkeypatch.setattr(linear, "_SMALLEST_SKIPPED", 0)
    monkeypatch.setitem(MOVES, "block", block)
    monkeypatch.setitem(MOVES, "layer", layer)
    set_threads(threads)
    model = Model([(move, 0) for move in ("block", "block", "layer", "dropout", "layer")])
    assert_plan_equals_eager(model, normal(0, 70, 2, 16, 12), grain=32)


@pytest.mark.parametrize(
    ("kernel", "groups", "grain"), [(3, 1, 5), (3, 2, 2), (1, 1, 5), (1, 1, 2)]
)
def test_many_filters_skip_the_zeros_of_a_small_picture(kernel, groups, grain, monkeypatch):
    def wide(m, x, _):
        filters = m.weight(256 * groups, x.dim.shape[0] // groups, kernel, kernel)
        return g.conv2d(g.relu(x), filters, None, 1, kernel // 2, groups=groups)

    calls, real = [], skipping.grain_products
    monkeypatch.setattr(skipping, "grain_products", lambda *x: calls.append(1) or real(*x))
    monkeypatch.setitem(MOVES, "wide", wide)
    monkeypatch.setitem(MOVES, "narrow", lambda m, x, _: x[:6])
    # Filters that are used twice have a gradient for each grain.
    model = Model([("wide", 0), ("narrow", 0), ("wide", 0)])
    assert_plan_equals_eager(model, normal(0, 5, 6, 4, 5), grain)
    assert calls


@pytest.mark.parametrize(("rows", "grain", "threads"), [(13, 2, 1), (13, 1, 3), (5, 8, 2)])
def test_pooled_convolutions_in_many_pieces(rows, grain, threads, monkeypatch):
    monkeypatch.setattr(fusion, "_FLOATS_PER_THREAD", 1)
    set_threads(threads)
    moves = "conv", "pool", "conv", "relu, pool", "conv", "relu, pool"  # the last filters are tied
    moves += "depthwise", "pool", "pooled signal"
    assert_plan_equals_eager(Model([(move, 0) for move in moves]), normal(0, rows, 2, 6, 5), grain)


@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("from_batch", [False, True])
def test_an_activation_is_fused_into_batch_norm(activation, from_batch, monkeypatch):
    monkeypatch.setitem(MOVES, "norm", lambda m, x, y: normalise(m, x, from_batch))
    model = Model([(move, 0) for move in ("depthwise", "norm", activation, "conv")])
    x = normal(0, 5, 19, 6, 5)
    assert_plan_equals_eager(model, x, grain=5 if from_batch else 2)
    with separate_graph() as cg:
        fusion.optimise(cg._nodes, {model(x, 0)._number}, on_gpu=False)
        assert [op.activation for op in cg._nodes.ops if op.name == "batch_norm"] == [activation]


def test_graphs_that_must_go_a_grain_at_a_time(monkeypatch):
    def drop_weights(m, x, _):
        return x * dropout(m.weight(5), 0.3, Stream(1), m.counter)

    monkeypatch.setitem(MOVES, "centre", lambda m, x, y: g.sub(x, g.sum_batch(x)))
    monkeypatch.setitem(MOVES, "drop weights", drop_weights)
    x = normal(0, 4, 2, 6, 5)
    for move, many in [("derived weight", True), ("centre", False), ("drop weights", False)]:
        model = Model([("shift", 0), (move, 0)])
        with separate_graph():
            assert takes_many_grains([model(x, 0)], len(x)) == many
        assert_plan_equals_eager(model, x, grain=4)


def planned_floats(model, x, grain=None, learns=True, recomputes=False):
    with separate_graph():
        loss = model(x, 0)
    gradients = {p: np.empty_like(p.value) for p in model.parameters.values()} if learns else {}
    recomputed = segments(nodes_for([loss])) if recomputes else ()
    _losses = capture(dry_run := DryRun(), [loss], grain, gradients, recomputed=recomputed)
    return dry_run.placement().nbytes // 4


def test_a_plan_keeps_only_what_backward_reads_and_less_if_it_recomputes():
    model, x = Model([("numbers", 0), ("tanh", 0)] * 50), normal(0, 64, 2, 6, 5)
    model.moves.insert(0, ("shift", 0))
    assert planned_floats(model, x, learns=False) < 4 * x.size
    assert 50 * x.size < planned_floats(model, x) < 210 * x.size
    assert planned_floats(model, x, recomputes=True) < 40 * x.size


def test_a_transposed_weight_needs_no_gradient_for_each_grain():
    def model(x, _):
        return g.sum(apply(Input(x)) @ g.transpose(g.current_graph().add_parameters(weight)))

    weight = Parameter(normal(1, 200, 200))
    model.parameters = {"weight": weight}
    assert planned_floats(model, normal(0, 16, 200), grain=1) < 2 * weight.value.size


@pytest.mark.parametrize(("grain", "adds"), [(6, False), (6, True), (2, False), (4, True)])
@pytest.mark.parametrize("is_whole_first", [False, True])
def test_a_table_that_is_also_the_output_matrix(grain, adds, is_whole_first):
    def model(x, first):
        whole = g.current_graph().add_parameters(table) if is_whole_first else None
        rows = [g.embedding(table, ids[first : first + len(x)] // n) for n in (1, 2)]
        hidden = apply(Input(x)) * rows[0] + rows[1]
        whole = whole if is_whole_first else g.current_graph().add_parameters(table)
        return g.sum(g.tanh(g.linear(hidden, whole)))

    table, ids, x = Parameter(normal(1, 90, 50)), np.array([3, 8, 3, 0, 8, 3]), normal(0, 6, 50)
    model.parameters = {"table": table}
    assert_plan_equals_eager(model, x, grain, adds=adds)
    if not is_whole_first:  # then the plan holds no second table
        assert planned_floats(model, x) < table.value.size
