"""Every GPU kernel runs in numba's simulator, and gives the bits of the CPU's."""

import functools
import gc
from fractions import Fraction

import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph.check.runner import OpRunner, RecordingProgram
from singa_py.kernels import backends
from singa_py.kernels.indexing import picks, rows
from singa_py.kernels.indexing.sparse import Rows, sum_rows
from singa_py.kernels.matmul import product, sparse_product
from singa_py.kernels.nn import losses, pictures, update
from singa_py.kernels.nn.attention import Dropout
from singa_py.kernels.nn.convolutions import winograd
from singa_py.kernels.nn.windows import Window
from singa_py.kernels.pointwise import doubles, slopes, sums
from singa_py.kernels.pointwise.elementwise import Elementwise
from singa_py.kernels.random import philox
from singa_py.kernels.random.gaussian import make_gaussian
from singa_py.kernels.runtime import devices
from singa_py.random import Stream
from tests.graph.ops.op_cases import CASES
from tests.kernels.gpu.machine import SIMULATED, gpu_kernels, needs_the_extra

pytestmark = needs_the_extra

EDGES = np.float32([0, -0.0, 1e-45, -1e-39, 1, -1, 88.7, -87.4, 3e38, np.inf, -np.inf, np.nan])
WORK = {}
"""Functions of a program, which return arrays to compare once it has run."""


def work(function):
    WORK[function.__name__] = function


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def instances(kind):

    return [x for x in gc.get_objects() if type(x) is kind]


@work
def formulas(program):
    known = gpu_kernels()
    x = [np.append(np.roll(EDGES, i), 3 * floats(21, seed=i)).reshape(3, 11) for i in range(3)]
    x[1] = x[1][:, ::-1]
    found = [f for f in instances(Elementwise) if f.kernel.name in known]
    results = [f(program, *x[: f._arity]) for f in sorted(found, key=lambda f: f.kernel.name)]
    with_slopes = slopes.gelu, slopes.tanh_gelu, slopes.silu, slopes.erf
    return [*results, *(array for f in with_slopes for array in f(program, x[0]))]


@work
def float64_functions(program):
    x = np.append(EDGES, floats(9))
    results = [f(x) for f in (doubles.exp, doubles.log, doubles.log1p, doubles.tanh)]
    return [*results, doubles.power(x, x[::-1])]


@work
def conversions(program):
    ids, step = np.empty(len(EDGES), np.int64), np.empty(1, np.float32)
    picks.to_ids(program, ids, EDGES)
    philox.step_as_float(program, step, np.array([2**24 + 3]))
    return [ids, step]


@work
def updaters(program):
    results, numbers = [], np.array([0.7, 0.01, 0.1, 0.9, 0.99, 1e-8, 0.3, 1.7, 0.2, 0.4])
    for rule in sorted(instances(update.Rule), key=lambda rule: rule._kernel.name):
        for gradient in floats(15, seed=9), Rows(np.array([4, 1]), floats(2, 3)):
            arrays = [abs(floats(15, seed=i)) for i in range(1 + len(rule.states))]
            arrays[-1][3] = 1e-36
            rule(program, arrays, gradient, numbers[: update.NUMBERS])
            results += arrays
    x, squares = floats(60), np.empty(3)
    update.divide_and_square(program, squares, x, np.array([0, 37, 38, 60]), 7.0)
    return [*results, x, squares]


@work
def draws(program):
    stream, out = Stream(2**63 + 5), program.buffer(2, 7)
    philox.uniform(program, out, stream.key, np.array([3, 2**32 - 2]))
    philox.uniform(program, noise := program.buffer(2, 7), stream.key, np.array([4, 0]))
    make_gaussian(program, noise, out)
    place = {"step": [1, 2], "start": 2**40 + 1}
    others = stream.uniform(5, **place), stream.normal(3, **place), stream.integers(2, 0, 99)
    return [out, noise, *others]


@work
def data(program):
    results, ids = [], np.array([3, 0, 3])
    for table in floats(4, 2, 3, 5), np.arange(120, dtype=np.uint8).reshape(4, 2, 3, 5):
        results.append(x := program.buffer(3, 2, 3, 5))
        rows.gather_scaled(program, x, table, ids, floats(30), floats(30, seed=1))
    chances = np.float32([[0, 0.99, 0.2], [0.5, 0.3, 0.7], [0.99, 0, 0.1]])
    pictures.crop_and_flip(program, out := program.buffer(3, 2, 2, 4), x, chances, 1, True)
    return [*results, out]


@work
def metrics(program):
    scores, labels, totals = floats(5, 7), np.array([6, -100, 0, 2, 2]), np.empty(3)
    scores[3, 4] = np.nan
    losses.hits(program, hits := program.buffer(5), scores, labels)
    losses.label_weights(program, weights := program.buffer(5), labels, floats(7))
    sums.metric_sums(program, totals, floats(5, 3), 2)
    return [hits, weights, totals, picks.first_largest(program, scores)]


@work
def tables(program):
    ids, dense = np.array([4, 1, 4, 4, 0, 1, 4]), np.zeros((3, 5, 19), np.float32)
    rows.take_rows(program, taken := program.buffer(7, 19), floats(5, 19), ids)
    rows.add_rows(program, dense, ids, values := floats(7, 19), 3)
    devices.make_resident(values)
    parts = [Rows(ids, values), Rows(ids[::-1].copy(), floats(7, 19, seed=1))]
    return [taken, dense, sum_rows(parts, [np.arange(7) // 2] * 2).values]


@work
def sparse_inputs(program):
    x, present = sparse_product.SparseBatch(11, 6, 66), floats(11, 6) > -0.3
    x.fill(np.append(0, present.sum(1).cumsum()), present.nonzero()[1], floats(int(present.sum())))
    results = [program.buffer(11, 3), program.buffer(1, 3, 6), program.buffer(6, 3, 6)]
    sparse_product.sparse_product(program, results[0], x, floats(3, 6))
    for out in results[1:]:
        sparse_product.sparse_grain_product(program, out, floats(11, 3), x, 2)
    return results


@work
def products(program):
    """Across the edges of tiles and of the range of k, with a chain that ends in -0."""
    a, b = floats(35, 19), floats(33, 19).T
    a[34], b[:, 32] = 1e-30, -1e-30
    results = [program.buffer(35, 33), program.buffer(3, 5), program.buffer(1, 5, 3)]
    product.product(program, results[0], a, b)
    product.product(program, results[1], floats(2, 3).T, floats(2, 5), floats(5), True)
    product.grain_product(program, results[2], floats(13, 5).T, floats(13, 3), grain=3)
    return results


@work
def winograd_passes(program):
    x, filters, gradient = floats(1, 3, 3, 16), floats(16, 16, 3, 3), floats(1, 3, 3, 16, seed=1)
    out, of_filters = program.buffer(*x.shape), program.buffer(1, *filters.shape)
    window = Window((3, 3), (1, 1), (1, 1))
    winograd.image_gradient(program, out, gradient, filters, window, floats(16))
    winograd.filter_gradient(program, of_filters, x, gradient, window, grain=1)
    return out, of_filters


@work
def large_product(program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("singa_py.kernels.gpu.product._is_large", lambda *_: True)
        product.product(program, out := program.buffer(70, 67), floats(70, 2), floats(2, 67))
    return [out]


_BUILT_ONLY = set(WORK)  # those that follow run their programs themselves


def of_graph(function, shapes):
    def run(program):
        operands = [
            x if isinstance(x, np.ndarray) else floats(*x, seed=i) for i, x in enumerate(shapes)
        ]
        runner, program.fill = OpRunner(function, operands), np.nan
        examples = runner.all_rows[: None if runner.crosses_examples else 3]
        outcome = runner.planned(
            program, examples, 2 if runner.takes_many_grains else len(examples)
        )
        return list(outcome.values())

    return run


def attention_with_options(qkv, bias):
    dropout = Dropout(0.3, (1, 2), np.array([3, 4]))
    options = {"kv_heads": 1, "rotary": 9, "bias": bias, "mask": bias < 9, "dropout": dropout}
    return g.attention(qkv, 2, False, lengths=[2], **options)


_SIMULATED_CASES = [
    "cross_entropy with weights and smoothing",
    "max (2, 3, 4) (2, 0) False",
    "softmax (2, 35) 1",
    "log_softmax (3, 2, 4) 0",
    "take from a shared table",
    "matmul (5, 3, 7) (5, 7, 2)",
    "lstm 3 2 4 bias_hh",
    "gru 2 2 5 bias_hh",
    "lstm with state, cell, reverse, with_cells",
    "gru with state, reverse",
    "layer_norm (35,) ",
    "rms_norm (35,)",
    "group_norm (38,) 2 bias",
    "cumsum (19,) 0",
    "batch_norm (19,) True",
]
WORK |= {x.name: of_graph(x.ours, x.shapes) for x in CASES if x.name in _SIMULATED_CASES}
WORK |= {
    "conv2d": of_graph(
        lambda x, w: g.conv2d(x, w, None, (2, 1), 1), [(3, 2, 4, 3), (1, 3, 2, 3, 2)]
    ),
    "max_pool2d": of_graph(lambda x: g.max_pool2d(g.relu(x), 2, 1, 1), [(2, 17, 2, 3)]),
    "depthwise": of_graph(
        lambda x, w, b: g.conv2d(x, w, b, (2, 1), 1, groups=17),
        [(2, 17, 1, 5), (1, 17, 1, 2, 2), (1, 17)],
    ),
    "upsample": of_graph(lambda x: g.upsample(x, 3, mode="bilinear"), [(2, 17, 2, 2)]),
    "relu6": of_graph(lambda x: g.relu6(x * 9), [(2, 9)]),
    "batch_norm and relu6": of_graph(
        lambda x, w, b: g.relu6(g.batch_norm(x, w * 9, b, g.batch_moments(x))),
        [(3, 2, 3), (1, 2), (1, 2)],
    ),
    "avg_pool2d": of_graph(lambda x: g.avg_pool2d(x, 2), [(2, 3, 3, 4)]),
    "attention": of_graph(lambda x: g.attention(x, 1, True), [(2, 5, 9)]),
    "attention with options": of_graph(attention_with_options, [(1, 2, 8), (1, 1, 2)]),
    "wide lstm": of_graph(g.lstm, [(2, 2, 1), (1, 140, 1), (1, 140, 35)]),
}


def bits(arrays):
    """A GPU's NaN has other bits than a CPU's."""
    return [
        np.where(x != x, np.nan, x).astype(x.dtype).tobytes() for x in map(devices.to_host, arrays)
    ]


def computed(name, program):
    arrays = WORK[name](program)
    if name in _BUILT_ONLY:
        program.run()
    return bits(arrays)


@functools.cache
def simulated_run(name):
    """The results, and the kernels that ran."""
    launched = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SIMULATED, "1")
        patch.setattr(devices, "opened", {})
        with devices.using(gpu := backends.open_gpu(0)):
            prepare = gpu.driver.prepare
            gpu.driver.prepare = lambda *call: launched.add(call[0].name) or prepare(*call)
            return computed(name, devices.program()), launched


@pytest.mark.parametrize("name", WORK)
def test_same_bits_as_the_cpu(name):
    assert simulated_run(name)[0] == computed(name, RecordingProgram(np.nan))


def test_those_were_all_the_kernels():
    assert set(_SIMULATED_CASES) <= WORK.keys()
    assert gpu_kernels().keys() - {x for name in WORK for x in simulated_run(name)[1]} == set()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_can_be_planned_for_a_gpu(case, simulated):
    with devices.using(backends.open_gpu(0)):
        program = devices.program()
        program.run = lambda: None
        of_graph(case.ours, case.shapes)(program)
    assert program.position > 0


def test_the_simulators_fma_rounds_once():
    from singa_py.kernels.gpu.primitives import fma

    # Rounded to float64 first, the first two would be ties, and go the wrong way.
    hard = [(1 + 2**-12, 1 + 2**-12, 2**-70), (1 + 2**-12, 1 + 3 * 2**-12, -(2**-70))]
    for a, b, c in [*hard, *floats(200, 3).tolist(), (2**-75, 2**-75, 2**-149)]:
        exact, ours = Fraction(a) * Fraction(b) + Fraction(c), fma(a, b, c)
        others = [np.nextafter(ours, np.float32(way)) for way in (-np.inf, np.inf)]
        assert all(
            abs(exact - Fraction(float(ours))) <= abs(exact - Fraction(float(x))) for x in others
        )
    assert all(fma(a, b, c) != np.float32(a * b + c) for a, b, c in hard)
