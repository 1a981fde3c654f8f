"""What the table of operations leaves out: orders, masks, large means, layouts and bad shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py import graph as g
from singa_py.graph import Dim, Parameter
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input
from singa_py.graph.ops.nn.batch_norm import batch_moments
from singa_py.graph.plan.capture import capture, takes_many_grains
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime.program import Program
from singa_py.kernels.runtime.threads import set_threads
from tests.graph.ops import layer_op_cases as rows
from tests.graph.ops.op_cases import Case
from tests.graph.ops.test_ops import assert_matches_pytorch, evaluate
from tests.graph.plan.test_plan import assert_plan_equals_eager
from tests.reference import assert_same_bits, chain, fma, normal, run


class Model:
    """An op after a learned gain, which makes the gradient of its input count too."""

    def __init__(self, case, frozen=(), tied=False):
        self.case, self.frozen = case, frozen
        shapes = [shape[1:] for shape in case.shapes]
        self.all = [Parameter(normal(i, *shape) / 4) for i, shape in enumerate(shapes)]
        if tied:
            self.all[-1] = self.all[-2]
        self.parameters = {p: p for i, p in enumerate(self.all) if i not in frozen}

    def __call__(self, x, first):
        cg = g.current_graph()
        gain, *weights = (
            cg.add_const_parameters(p) if i in self.frozen else cg.add_parameters(p)
            for i, p in enumerate(self.all)
        )
        return g.sum(g.tanh(self.case.ours(g.mul(apply(Input(x)), gain), *weights)))


LARGER = {
    "lstm": Case(*rows.recurrent_row(15, "lstm", 21, 5, 50)),
    "gru": Case(*rows.recurrent_row(15, "gru", 21, 5, 50)),
    "attention": Case(*rows.attention_row(15, 37, 2, 18, True)),
    "layer_norm": Case(*rows.layer_norm_row(15, (9, 50), "weight", "bias")),
    "running batch_norm": Case(*rows.batch_norm_row(15, (19, 7, 9), False)),
    "avg_pool2d": Case(*rows.avg_pool_row(15, (19, 9, 9), 3, 2, 1)),
}


def operands(case):
    return [normal(i, *shape) / 4 for i, shape in enumerate(case.shapes)]


@pytest.mark.parametrize("name", LARGER)
def test_several_tiles_and_tasks_match_pytorch(name):
    set_threads(3)
    assert_matches_pytorch(LARGER[name], operands(LARGER[name]))


@pytest.mark.parametrize("name", LARGER)
@pytest.mark.parametrize(("grain", "threads"), [(1, 1), (4, 3), (14, 2)])
def test_a_plan_of_several_grains_equals_eager_evaluation(name, grain, threads):
    set_threads(threads)
    model, x = Model(LARGER[name]), normal(9, *LARGER[name].shapes[0])
    with separate_graph():
        assert takes_many_grains([model(x, 0)], len(x))
    assert_plan_equals_eager(model, x, grain)


@pytest.mark.parametrize("name", ["lstm", "gru", "layer_norm", "running batch_norm"])
def test_frozen_and_tied_weights(name):
    case = LARGER[name]
    x = normal(9, *case.shapes[0])
    assert_plan_equals_eager(Model(case, tied=True), x, 4)

    def gradients(frozen):
        model = Model(case, frozen)
        with separate_graph() as cg:
            cg.backward(g.sum_batch(model(x, 0)))
        return [parameter.gradient for parameter in model.all]

    everything = set(range(len(case.shapes)))
    for learned, expected in enumerate(gradients(())):
        assert_same_bits(gradients(everything - {learned})[learned], expected)


def test_batch_norm_from_the_batch_takes_one_grain_on_any_threads():
    case = Case(*rows.batch_norm_row(15, (19, 11, 9), True))
    model, x = Model(case), normal(9, *case.shapes[0])
    with separate_graph():
        assert not takes_many_grains([model(x, 0)], len(x))
    set_threads(1)
    alone = evaluate(case, operands(case))
    set_threads(3)
    together = evaluate(case, operands(case))
    for ours, expected in zip([together[0], *together[2]], [alone[0], *alone[2]], strict=True):
        assert_same_bits(ours, expected)
    assert_plan_equals_eager(model, x, 15)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_recurrence_in_several_bands_and_without_a_history(name):
    case = Case(*rows.recurrent_row(131, name, 5, 2, 19))
    model, x, program = Model(case), normal(9, *case.shapes[0]), Program()
    assert_plan_equals_eager(model, x, 32)
    with separate_graph() as cg:
        loss = model(x, 0)
        (planned,) = capture(program, [loss], None, {})
        program.run()
        assert_same_bits(planned.ravel(), cg.get_value(loss).ravel())


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_recurrence_follows_its_stated_order(name):
    x, weight_ih, weight_hh, bias_ih, bias_hh = arrays = operands(LARGER[name])
    value = evaluate(LARGER[name], arrays)[0]
    h = c = np.zeros_like(value[:, 0])

    def sigmoid(a):
        return run(elementwise.sigmoid, a)

    def tanh(a):
        return run(elementwise.tanh, a)

    for t in range(4):
        seen, kept = chain(x[:, t], weight_ih[0].T) + bias_ih, chain(h, weight_hh[0].T) + bias_hh
        if name == "lstm":
            i, f, candidate, o = np.split(seen + kept, 4, axis=1)
            c = fma(sigmoid(f), c, sigmoid(i) * tanh(candidate))
            h = sigmoid(o) * tanh(c)
        else:
            (xr, xz, xn), (hr, hz, hn) = np.split(seen, 3, axis=1), np.split(kept, 3, axis=1)
            n = tanh(fma(sigmoid(xr + hr), hn, xn))
            h = fma(sigmoid(xz + hz), h - n, n)
        assert_same_bits(value[:, t], h)


def test_the_gradient_of_a_recurrent_bias_keeps_the_sign_of_a_zero(cg):
    # At the first step the forget gate meets c = 0, so its gradient is a zero with the loss's sign.
    weights = [cg.add_parameters(Parameter(normal(i, 12, 3))) for i in range(2)]
    biases = [Parameter(normal(i, 12)) for i in range(2)]
    x = cg.add_input(Dim((1, 3), 5), normal(2, 5, 1, 3))
    cg.backward(-g.sum_batch(g.sum(g.lstm(x, *weights, *map(cg.add_parameters, biases)))))
    for bias in biases:
        assert_same_bits(bias.gradient[3:6], np.full(3, -0.0, np.float32))


@pytest.mark.parametrize("seen", [1, 6, 17, 36])
def test_later_positions_take_no_part_in_causal_attention(cg, seen):
    qkv = normal(0, 37, 108)
    qkv[seen:] = np.nan
    whole, prefix = (
        cg.forward(g.attention(cg.add_input(x.shape, x), 2)) for x in (qkv, qkv[:seen])
    )
    assert np.isfinite(prefix).all()
    assert_same_bits(whole[:seen], prefix)
    assert np.isnan(whole[seen:]).all()


def test_attention_survives_large_scores(cg):
    qkv = np.float32([[100, 100, 1], [100, -100, 2], [-100, 50, 3]])
    assert cg.forward(g.attention(cg.add_input(qkv.shape, qkv), 1)).tolist() == [[1], [1], [2]]


@pytest.mark.parametrize("shape", [(1, 3), (300, 19), (7, 2, 33), (16, 3, 32, 32)])
@pytest.mark.parametrize("mean", [0, 1e6])
def test_batch_moments_are_accurate_whatever_the_mean(cg, shape, mean):
    x = normal(0, *shape) + np.float32(mean)
    moments = batch_moments(cg.add_input(Dim(shape[1:], shape[0]), x))
    assert moments.dim == Dim((2, shape[1]))
    channels = np.float64(x).swapaxes(0, 1).reshape(shape[1], -1)
    means, variances = cg.forward(moments)
    np.testing.assert_allclose(means, channels.mean(1), rtol=1e-7, atol=1e-6)
    np.testing.assert_allclose(variances, channels.var(1), rtol=2e-6)


def test_a_constant_channel_has_its_own_mean_and_no_variance(cg):
    x = cg.add_input(Dim((1, 7), 99), np.full(693, 0.1))
    assert cg.forward(batch_moments(x)).tolist() == [[np.float32(0.1)], [0]]


def test_batch_norm_reads_and_writes_channels_last_images_in_place(cg):
    images = normal(0, 4, 5, 6, 3).transpose(0, 3, 1, 2)
    x, ones = apply(Input(images)), cg.add_input((3,), np.ones(3))
    op = cg._nodes.ops[g.batch_norm(x, ones, ones, batch_moments(x))._number]
    result = op.forward(Program(), [images, normal(1, 1, 3), normal(2, 1, 3), normal(3, 1, 2, 3)])
    assert np.shares_memory(result.saved[0], images)
    assert result.value.strides == images.strides


def test_a_plan_gives_the_moments_of_each_run(cg):
    program, x = Program(), np.zeros((2, 1), np.float32)
    (moments,) = capture(program, [batch_moments(apply(Input(x)))], 2, {})
    x[:, 0] = 1, 5
    program.run()
    assert moments.tolist() == [[[3], [4]]]


pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


@given(pairs, pairs, pairs, st.tuples(st.integers(0, 2), st.integers(0, 2)))
def test_any_average_window_matches_pytorch(kernel, stride, spare, padding):
    image = (3, kernel[0] + spare[0] - 1, kernel[1] + spare[1] - 1)
    padding = tuple(min(pad, size // 2) for pad, size in zip(padding, kernel, strict=True))
    case = Case(*rows.avg_pool_row(2, image, kernel, stride, padding))
    assert_matches_pytorch(case, operands(case))


@pytest.mark.parametrize(
    ("function", "dims", "options", "message"),
    [
        (g.lstm, [(3,), (8, 3), (8, 2)], {}, r"lstm of \(3,\).*\(time, features\)"),
        (g.lstm, [(5, 3), (6, 3), (6, 2)], {}, r"weight_hh .* \(8, 2\)"),
        (g.gru, [(5, 3), (6, 4), (6, 2)], {}, r"gru .* weight_ih .* \(6, 3\)"),
        (g.gru, [(5, 3), (6, 3), Dim((6, 2), 2)], {}, "weight_hh must be one"),
        (g.gru, [(5, 3), (6, 3), (6, 2), (6,), (5,)], {}, "one vector of 6"),
        (g.attention, [(5, 8)], {"heads": 1}, r"attention of \(5, 8\).*3 \* width"),
        (g.attention, [(12,)], {"heads": 1}, r"3 \* width"),
        (g.attention, [(5, 12)], {"heads": 3}, "width of 4 is not 3 equal heads"),
        (g.attention, [(5, 12)], {"heads": 0}, "0 equal heads"),
        (g.layer_norm, [(5, 3), (5,)], {}, "layer_norm .* one vector of 3"),
        (g.layer_norm, [(5, 3)], {"eps": -1}, "eps must be"),
        (g.batch_norm, [(3, 4), (3,), (4,), (2, 3)], {}, "batch_norm .* one vector of 3"),
        (g.batch_norm, [(3, 4), (3,), (3,), (3, 2)], {}, r"moments .* \(2, 3\)"),
        (g.batch_norm, [(3,), (3,), (3,), (2, 3)], {"eps": np.nan}, "eps must be"),
        (g.avg_pool2d, [(4, 4)], {"kernel": 2}, "avg_pool2d .*channels"),
        (g.avg_pool2d, [(1, 4, 4)], {"kernel": 2, "padding": 2}, "more than half"),
    ],
)
def test_a_misfit_is_refused_where_the_node_is_added(cg, function, dims, options, message):
    dims = [dim if isinstance(dim, Dim) else Dim(dim) for dim in dims]
    inputs = [cg.add_input(dim, np.zeros(dim.batch * dim.size)) for dim in dims]
    with pytest.raises(ValueError, match=message):
        function(*inputs, **options)


def test_ops_are_equal_exactly_when_they_compute_the_same(cg):
    def zeros(*shape):
        return cg.add_input(shape, np.zeros(shape))

    def ops():
        x, image, v, moments = zeros(6, 6), zeros(6, 4, 4), zeros(6), zeros(2, 6)
        weights = zeros(6, 6), zeros(6, 2)
        nodes = [
            *(g.gru(x, *weights, **bias) for bias in ({}, {"bias_ih": v}, {"bias_hh": v})),
            g.lstm(x, zeros(8, 6), zeros(8, 2)),
            *(g.attention(x, *options) for options in ([1], [2], [2, False])),
            *(g.layer_norm(x, *options) for options in ([v], [None, v], [v, None, 0.1])),
            *(g.batch_norm(x, v, v, moments, from_batch=way) for way in (True, False)),
            batch_moments(x),
            *(pool(image, size) for pool in (g.avg_pool2d, g.max_pool2d) for size in (2, 3)),
            g.conv2d(image, zeros(1, 6, 2, 2), stride=2),
        ]
        return [node._graph._nodes.ops[node._number] for node in nodes]

    assert len({*ops(), *ops()}) == len(ops())
