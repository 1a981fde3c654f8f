"""A worker that holds only some rows must compute what one with whole tables does."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

from singa_py import RunError
from singa_py.graph.partial_table import RowsMissing
from singa_py.job.building.training import prepare
from singa_py.job.spec.load import job_from_dict
from singa_py.kernels.indexing.row_index import RowIndex
from singa_py.kernels.indexing.sparse import Rows
from singa_py.random import Stream
from singa_py.step.buffers import MOST_BUFFERS
from singa_py.step.executor import Executor, from_batch, from_split
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights
from singa_py.tree import Span
from singa_py.workers.determinism import check_repeatable
from tests.reference import assert_same_bits

CODE = """\
import numpy as np
from singa_py import graph as g, nn

def load(root):
    ids = np.arange(600 * 3).reshape(600, 3) ** 2 % 997
    columns = {"a": ids, "b": ids[:, ::-1] // 2, "label": ids[:, 0] % 3}
    return {"train": columns, "test": {name: x[::-7] for name, x in columns.items()}}

def model(batch, scope, kind, rows):
    scope.facts.setdefault("calls", []).append(kind)
    words = scope.child("words").table("t", [rows, 4], nn.Normal(), sparse=True)
    tied = scope.child("again", tie="words").table("t", [rows, 4], nn.Normal(), sparse=True)
    biases = scope.table("biases", [500], nn.Uniform(1), sparse=True)
    scope.table("unused", [9, 2], nn.Constant(1), sparse=True)
    cg = g.current_graph()
    x = g.embedding(words, scope.ids("a")) * g.embedding(tied, scope.ids("b"))
    x = g.reshape(x, [12]) + g.sum(g.embedding(biases, scope.ids("b")))
    if kind == "constants":
        x = x + g.sum(g.embedding(words, [[998 if scope.training else 999]]))
        x = x + g.mean(cg.add_const_parameters(biases))
    if kind == "lookups":
        x = x + g.sum(cg.add_lookup(words, int(np.asarray(batch["a"]).sum()) % 1000))
    if kind == "peeks":
        cg.get_value(x)
    if kind == "decides":
        for _ in range(2):
            x = x + g.sum(cg.add_lookup(tied, int(abs(cg.get_value(x).flat[0]) * 1e4) % 1000))
    if kind == "reads":
        x = x * float(biases.value[499])
    if kind == "strays":
        x = x + g.sum(cg.add_lookup(words, rows))
    x = g.tanh(nn.Linear(12, name="first")(scope, scope.dropout(x, 0.25)))
    x = g.tanh(nn.Linear(12, name="second", tie="first")(scope, x))
    x = g.tanh(nn.Linear(5, name="third")(scope, x))
    return g.cross_entropy(nn.Linear(3, name="out")(scope, x), scope.ids("label"))
"""
STEP = Span(0, 5)


@pytest.fixture
def training_of(tmp_path):
    def training_of(kind="plain", static=True, rows=1000):
        (tmp_path / "code.py").write_text(CODE)
        options = {"kind": kind, "rows": rows}
        job = {
            "data": {"python": "code.py:load"},
            "model": {"python": "code.py:model", "static": static, "options": options},
            "train": {"batch": 590, "grain": 128, "steps": 2},  # a plan takes two grains at a time
            "updater": {"type": "sgd", "lr": 0.1},
        }
        return prepare(job_from_dict(job, tmp_path / "job.toml", ()))

    return training_of


def worker(training, whole_tables):
    weights = Weights(training.declarations, whole_tables)
    weights.load(training.initial_value)
    return weights, Executor.for_training(training, weights, Stopwatch())


def rows_of(whole, ids):
    return [Rows(some, table[some]) for table, some in zip(whole.tables, ids, strict=True)]


def arrays(sums):
    return [sums.dense, sums.metrics, *(x for table in sums.tables for x in table)]


def assert_same_sums(ours, expected):
    assert [x.tobytes() for x in arrays(ours)] == [x.tobytes() for x in arrays(expected)]


def pulling(whole, weights, ids, compute):
    """The result, and how often more rows were needed."""
    for rounds in range(9):
        weights.hold(rows_of(whole, ids))
        try:
            return compute(), rounds
        except RowsMissing as missing:
            assert not any(np.isin(a, b).any() for a, b in zip(ids, missing.ids, strict=True))
            ids = list(map(np.union1d, ids, missing.ids))
    raise AssertionError("it never had enough rows")


@pytest.mark.parametrize(
    ("kind", "static", "most_rounds"),
    [
        ("constants", True, 0),
        ("peeks", True, 0),
        ("constants", False, 0),
        ("lookups", False, 0),
        ("decides", False, 2),
        ("reads", False, 1),
    ],
)
def test_held_rows_give_the_bits_of_whole_tables(training_of, kind, static, most_rounds):
    training = training_of(kind, static)
    check_repeatable(training)
    (whole, reference), (weights, executor) = worker(training, True), worker(training, False)
    for step, subtree in enumerate([STEP, Span(0, 1)]):
        ids = executor.rows_needed(from_batch(training, step, subtree))
        for changed in (whole.dense, weights.dense, *whole.tables):  # rows are asked for ahead
            changed *= 0.5
        compute = partial(executor.train, from_batch(training, step, subtree))
        sums, rounds = pulling(whole, weights, ids, compute)
        assert_same_sums(sums, reference.train(from_batch(training, step, subtree)))
        assert rounds <= most_rounds
    ids = executor.rows_needed(from_split(training, "test", Span(0, 1)))
    metrics, rounds = pulling(
        whole, weights, ids, lambda: executor.evaluate(from_split(training, "test", Span(0, 1)))
    )
    assert (
        metrics.tobytes() == reference.evaluate(from_split(training, "test", Span(0, 1))).tobytes()
    )
    assert rounds <= most_rounds


@pytest.mark.parametrize("static", [False, True])
def test_just_the_rows_of_the_grains_are_needed_and_are_read_in_place(training_of, static):
    training = training_of(static=static)
    (whole, reference), (weights, executor) = worker(training, True), worker(training, False)
    subtree, columns = Span(4, 5), training.data["train"].columns
    a, b = (set(columns[name][training.batches.ids(0, 512, 590)].flat) for name in "ab")
    expected = [sorted(a | b), sorted(b), []]
    with pytest.raises(RowsMissing) as raised:
        executor.train(from_batch(training, 0, subtree))
    assert [x.tolist() for x in raised.value.ids] == expected
    assert [x.tolist() for x in executor.rows_needed(from_batch(training, 1, Span(3, 3)))] == [
        [],
        [],
        [],
    ]
    ids = executor.rows_needed(from_batch(training, 0, subtree))
    assert [x.tolist() for x in ids] == expected
    weights.hold(held := rows_of(whole, ids))
    calls = len(training.facts["calls"])
    executor.train(from_batch(training, 0, subtree))
    assert static or len(training.facts["calls"]) == calls  # the graph was built once
    for values in (held[0].values, whole.tables[0]):
        values += 1
    assert_same_sums(
        executor.train(from_batch(training, 0, subtree)),
        reference.train(from_batch(training, 0, subtree)),
    )


def test_a_row_outside_the_table_is_the_models_mistake_and_is_never_asked_for(training_of):
    training = training_of("strays", static=False)
    _, executor = worker(training, False)
    assert executor.rows_needed(from_batch(training, 0, STEP))[0].max() < 1000
    with pytest.raises(RunError, match=r"step 1: .*lookup of row 1000"):
        executor.train(from_batch(training, 0, STEP))


@pytest.mark.parametrize("static", [False, True])
def test_nothing_allocates_a_large_table(training_of, static):
    check_repeatable(training_of("peeks", static))  # loads the kernels
    tracemalloc.start()
    try:
        training = training_of("peeks", static, rows=50_000_000)
        check_repeatable(training)
        weights, executor = worker(training, False)
        names = training.model.declarations.of_kind("sparse")
        tables = zip(
            names, executor.rows_needed(from_batch(training, 0, STEP)), [4, 1, 2], strict=True
        )
        draw = training.initial_rows
        weights.hold([Rows(ids, draw(name, ids).reshape(-1, n)) for name, ids, n in tables])
        executor.train(from_batch(training, 0, STEP))
        training.initial_rows("words.t", range(49_999_000, 50_000_000))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_initial_rows_are_those_of_the_whole_draw(training_of):
    training, ids = training_of(rows=9000), np.array([8, 0, 3])
    for name, found in training.declarations.items():
        whole = found.initial(found.shape, Stream(0).split("initial").split(name))
        assert_same_bits(training.initial_rows(name, range(1, len(whole) - 1)), whole[1:-1])
        assert_same_bits(training.initial_rows(name, ids % len(whole)), whole[ids % len(whole)])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("subtree", [STEP, Span(0, 2)])
def test_each_later_bucket_is_announced_once_with_its_final_values(training_of, static, subtree):
    training = training_of(static=static)
    (_, executor), spans = worker(training, True), training.model.declarations.spans("dense")
    cuts = [spans[name].start for name in ("first.bias", "third.weight", "out.weight")]
    expected, seen = executor.train(from_batch(training, 0, subtree)), []
    sums = executor.train(
        from_batch(training, 0, subtree),
        cuts,
        lambda number, view: seen.append((number, view.copy())),
    )
    assert_same_sums(sums, expected)
    assert [number for number, _ in seen] == ([3, 2, 1] if static else [1, 2, 3])
    for number, view in seen:
        assert_same_bits(view, np.split(expected.dense, cuts)[number])


def test_a_plan_announces_a_bucket_before_it_computes_earlier_layers(training_of):
    training = training_of()
    (_, executor), spans = worker(training, True), training.model.declarations.spans("dense")
    executor.train(from_batch(training, 0, Span(0, 2))).dense.fill(
        np.nan
    )  # the next pass gets this buffer again
    cut, unwritten = spans["out.weight"].start, []
    executor.train(
        from_batch(training, 0, Span(0, 2)),
        [cut],
        lambda _, x: unwritten.append(np.isnan(x.base[:cut]).all()),
    )
    assert unwritten == [True]


def test_a_gradient_lasts_as_long_as_any_view_of_it_and_plans_stay_few(training_of):
    training = training_of()
    (weights, executor), kept = worker(training, True), []
    for _ in range(3 * MOST_BUFFERS):
        weights.dense *= 0.9
        buckets = {}
        head = executor.train(from_batch(training, 0, Span(0, 2)), [7], buckets.__setitem__).dense[
            :7
        ]
        kept.append((head, buckets[1], np.concatenate([head, buckets[1]])))
    assert len({copy.tobytes() for *_, copy in kept}) == len(kept)
    for head, tail, copy in kept:
        assert_same_bits(np.concatenate([head, tail]), copy)
    assert_same_bits(
        Executor.for_training(training, weights, Stopwatch())
        .train(from_batch(training, 0, Span(0, 2)))
        .dense,
        kept[-1][2],
    )
    assert len(training.facts["calls"]) == 2 + 2  # the samples, and a graph for each executor


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_the_index_finds_held_ids_and_no_others(count):
    held = np.arange(count) ** 2 << 20
    asked = np.concatenate([held[::-1], held + 1, [-1, 2**62]])
    expected = [*reversed(range(count)), *[-1] * (count + 2)]
    assert RowIndex(held).places(asked).tolist() == expected
