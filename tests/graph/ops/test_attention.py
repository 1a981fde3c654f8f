"""What the table of operations leaves out of attention: blocks, orders, dropout and refusals."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from singa_py import graph as g
from singa_py.graph import Dim
from singa_py.graph.check.runner import OpRunner, RecordingProgram
from singa_py.kernels.nn.attention import Dropout
from singa_py.kernels.nn.rotary import angles_for, frequencies_for
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime.threads import set_threads
from singa_py.random import Stream
from tests.graph.ops.attention_cases import options_row, torch_attention
from tests.graph.ops.op_cases import Case
from tests.graph.ops.test_ops import assert_matches_pytorch, evaluate
from tests.reference import assert_same_bits, fma, normal, run

TIME = 101  # several blocks of queries, and of keys, at every vector width
MASK = np.random.default_rng(0).random((TIME, 1, 53)) < 0.7
LARGER = [
    options_row("all", [(2, TIME, 216)], 4, True, bias=(1, 4, TIME, TIME), kv_heads=1, rotary=1e4),
    options_row(
        "another time",
        [(3, 53, 10), (3, TIME, 10), (3, TIME, 74)],
        2,
        False,
        lengths=np.array([TIME, 1, 40]),
        mask=MASK.transpose(1, 2, 0),
    ),
]


def operands(case):
    return [x if isinstance(x, np.ndarray) else normal(i, *x) for i, x in enumerate(case.shapes)]


@pytest.mark.parametrize("row", LARGER, ids=lambda row: row[0])
def test_several_blocks_match_pytorch_and_have_the_same_bits_on_any_threads(row):
    case = Case(*row)
    assert_matches_pytorch(case, operands(case))
    runner, outcomes = OpRunner(case.ours, operands(case)), []
    for threads, fill in (1, 0.0), (5, np.nan):
        set_threads(threads)
        outcomes.append(runner.planned(RecordingProgram(fill), runner.all_rows, 2))
    for key, expected in outcomes[0].items():
        assert_same_bits(outcomes[1][key], expected)


times = st.sampled_from([1, 2, 15, 17, 33, 48, 49, 97])
sizes = st.sampled_from([2, 6, 16, 26])


@settings(max_examples=40)
@given(times, times, sizes, sizes, st.sets(st.sampled_from(range(6))))
def test_any_options_and_sizes_match_pytorch(time, key_time, size, value_size, chosen):
    causal, is_grouped, is_rotary, has_lengths, has_bias, has_mask = (i in chosen for i in range(6))
    key_time, kv_heads = time if causal else key_time, 1 if is_grouped else 2
    options = {"kv_heads": kv_heads} | ({"rotary": 100} if is_rotary else {})
    if has_mask:
        options["mask"] = normal(7, time, key_time) > -0.5
    shapes = [(2, time, 2 * size), *((2, key_time, kv_heads * x) for x in (size, value_size))]
    lengths = np.array([key_time // 2, key_time]) if has_lengths else None
    bias = (1, 2, time, key_time) if has_bias else None
    case = Case(*options_row("", shapes, 2, causal, lengths, bias, **options))
    assert_matches_pytorch(case, operands(case))


def by_lanes(terms):
    lanes = np.zeros((len(terms), 16), np.float32)
    for j in range(terms.shape[1]):
        lanes[:, j % 16] += terms[:, j]
    while (half := lanes.shape[1] // 2) > 0:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes


def chains(a, b, takes=True):
    total, takes = np.zeros((len(a), b.shape[1]), np.float32), np.broadcast_to(takes, a.shape)
    for k in range(len(b)):
        total = np.where(takes[:, k, None], fma(a[:, k, None], b[None, k], total), total)
    return total


@pytest.mark.parametrize("causal", [True, False])
def test_attention_follows_its_stated_order(causal):
    case = Case(*options_row("one head", [(1, TIME, 15)], 1, causal))
    (qkv,) = operands(case)
    value, (gradient,), (of_qkv,) = evaluate(case, [qkv])
    (q, k, v), scale = np.split(qkv[0], 3, axis=1), np.float32(1 / math.sqrt(5))
    sees = np.tri(TIME, dtype=bool) | (not causal)
    scores = np.where(sees, chains(q, k.T), -np.inf)
    powers = run(elementwise.exp, (scores - scores.max(1, keepdims=True)) * scale)
    weights = powers / by_lanes(powers)
    assert_same_bits(value[0], chains(weights, v, sees))
    slopes = chains(gradient, v.T)
    slopes = (slopes - by_lanes(slopes * weights)) * weights * scale
    of_k, of_v = (
        chains(a.T[:, ::-1], b[::-1], sees.T[:, ::-1])
        for a, b in ((slopes, q), (weights, gradient))
    )
    assert_same_bits(of_qkv[0], np.concatenate([chains(slopes, k, sees), of_k, of_v], axis=1))


def test_keys_past_the_length_take_no_part():
    q, k, v = (normal(i, 1, 40, 8) for i in range(3))
    k[:, 35:] = v[:, 35:] = np.nan
    padded = Case("", [], lambda *qkv: g.attention(qkv, 2, False, lengths=[35]), None)
    short = Case("", [], lambda *qkv: g.attention(qkv, 2, False), None)
    value, _, gradients = evaluate(padded, [q, k, v])
    expected, _, of_short = evaluate(short, [q, k[:, :35], v[:, :35]])
    assert_same_bits(value, expected)
    for ours, theirs in zip(gradients, of_short, strict=True):
        assert_same_bits(ours[:, : theirs.shape[1]], theirs)
        assert np.isfinite(ours).all() and not ours[:, theirs.shape[1] :].any()


def test_each_example_has_its_own_mask(cg):
    lengths, qkv = np.array([3, 0, 5]), cg.add_input(Dim((5, 12), 3), normal(0, 3, 5, 12))
    mask = cg.add_input(Dim((5,), 3), np.arange(5) < lengths[:, None])
    masked = cg.forward(g.attention(qkv, 2, False, mask=mask))
    assert np.array_equal(masked, cg.forward(g.attention(qkv, 2, False, lengths=lengths)))
    assert masked[0].all() and not masked[1].any()


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_takes_the_draw_of_each_example_query_head_and_key(p):
    stream, heads, time = Stream(3), 2, 50
    places = (np.arange(time) * heads + np.arange(heads)[:, None]) * 2**34
    draws = stream.uniform(time, step=7, example=np.arange(4, 7)[:, None, None], start=places)
    factors = (draws < np.float32(1 - p)) / (1 - p or 1)
    dropout = Dropout(p, stream.key, np.array([7, 4]))

    def theirs(t, qkv, bias):
        return torch_attention(t, *qkv.chunk(3, 2), heads, True, bias, t.tensor(factors))

    case = Case(
        "dropout",
        [(3, time, 18), (1, time, time)],
        lambda qkv, bias: g.attention(qkv, heads, bias=bias, dropout=dropout),
        theirs,
    )
    assert_matches_pytorch(case, operands(case))


def test_attention_keeps_no_square_of_scores():
    class Measured(RecordingProgram):
        largest = 0

        def buffer(self, *shape):
            self.largest = max(self.largest, math.prod(shape))
            return super().buffer(*shape)

    set_threads(1)
    runner, program = OpRunner(lambda x: g.attention(x, 2), [normal(0, 2, 1000, 12)]), Measured(0)
    runner.planned(program, runner.all_rows, 2)
    assert 0 < program.largest < 1000 * 1000 / 2


def test_the_rotary_table_is_accurate_at_late_positions():
    frequencies = frequencies_for(500000.0, 64)
    np.testing.assert_allclose(frequencies, 500000.0 ** (-np.arange(32) / 32), rtol=1e-15)
    radians = np.float64(np.arange(9000, dtype=np.float32)[:, None] * np.float32(frequencies))
    expected = np.stack([np.cos(radians), np.sin(radians)], axis=1)
    np.testing.assert_allclose(angles_for(frequencies, 9000), expected, rtol=0, atol=4e-8)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(5, 4), (5, 4)], {}, "a tuple of queries, keys and values"),
        ([(5, 4), (6, 4), (6, 4)], {}, "needs causal=False"),
        ([(5, 4), (5, 2), (5, 2)], {}, r"the keys must be 2 heads \(kv_heads\)"),
        ([(5, 4), (5, 4), (6, 4)], {}, "a row for each key"),
        ([(5, 3), (5, 4), (5, 4)], {}, "width of 3 is not 2 equal heads"),
        ([(5, 12)], {"kv_heads": 3}, "must divide the 2 heads"),
        ([(5, 10)], {"kv_heads": 1}, r"10 is not 2 \+ 2 \* 1 equal heads"),
        ([(5, 12)], {"mask": (3, 5, 5)}, r"must broadcast to .* \(2, 5, 5\)"),
        ([(5, 12)], {"bias": (1, 2, 5, 5)}, "must broadcast"),
        ([(5, 12)], {"lengths": [6]}, "each length must be 0 to 5"),
        ([(5, 12)], {"lengths": [[1, 2]]}, "one length for each example"),
        ([(5, 12)], {"scale": 0}, "finite scale above 0"),
        ([(5, 18)], {"rotary": 100}, "even head size, not 3"),
        ([(5, 12)], {"rotary": True}, "a base such as 10000"),
        ([(5, 12)], {"rotary": [1, 0.1]}, "at most 1 frequencies"),
        ([(5, 12)], {"dropout": 0.1}, r"scope.attention_dropout\(p\)"),
    ],
)
def test_a_misfit_is_refused(cg, shapes, options, message):
    def zeros(shape):
        return cg.add_input(shape, np.zeros(shape))

    options = {key: zeros(x) if key in ("mask", "bias") else x for key, x in options.items()}
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        g.attention([zeros(shape) for shape in shapes], 2, **options)
