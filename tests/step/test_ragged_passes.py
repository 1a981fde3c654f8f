"""Plans over sequences give the bits of eager evaluation, however the work is cut."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py import nn
from singa_py.data.feed import Dataset, Feed
from singa_py.data.ragged import RaggedRows, time_axes
from singa_py.job.building.summary import Summary
from singa_py.job.building.training import prepare
from singa_py.job.spec.load import job_from_dict
from singa_py.kernels.runtime import threads
from singa_py.nn.model import Model
from singa_py.step.executor import Executor, Fit, from_batch, from_split
from singa_py.step.shares import grain_costs, split_by_cost, split_by_speed
from singa_py.step.weights import Weights
from singa_py.tree import Span
from tests.step.test_executor import assert_same_sums, pulling

CODE = """\
import numpy as np
from singa_py import graph as g, nn

def load(root):
    random = np.random.default_rng(0)
    counts = [*random.integers(1, 9, 48), *[40] * 9, *random.integers(1, 9, 8)]
    words = [random.integers(0, 300, count) for count in counts]
    return {"train": {
        "x": [random.standard_normal((count % 5 + 1, 3)) for count in counts],
        "words": words,
        "tags": [ids % 4 for ids in words],
    }}

def model(batch, scope):
    words = nn.Embedding(48, sparse=True, name="words")(scope, scope.ids("words"))
    places = scope.table("places", [40, 48], nn.Normal(), sparse=True)
    x = nn.Positions(name="positions")(scope, words) + g.embedding(places, g.positions(words))
    x = x + nn.Embedding(48, rows=900, name="dense")(scope, scope.ids("words"))
    x = x * g.mean(nn.Linear(48, name="other")(scope, scope.input("x")), 0)
    hidden = scope.dropout(g.gelu(nn.Linear(300, name="up")(scope, x)), 0.2)
    x = nn.LayerNorm(name="norm")(scope, x + nn.Linear(48, name="down")(scope, hidden))
    return g.cross_entropy(nn.Linear(4, name="out")(scope, x), scope.ids("tags"))
"""
GRAINS = Span(0, 8)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ragged")
    (folder / "code.py").write_text(CODE)
    job = {
        "data": {"python": "code.py:load"},
        "model": {"python": "code.py:model", "static": True},
        "train": {"batch": 16, "grain": 2, "steps": 5, "shuffle": False},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    return prepare(job_from_dict(job, folder / "job.toml", ()))


@pytest.mark.parametrize(
    ("units", "tokens", "grains"),
    [(16, 30, 128), (2**16, 10, 26), (2**16, 60, 5), (2**16, 600, 1)],
)
def test_a_pass_grows_with_large_weights_until_their_products_have_rows(units, tokens, grains):
    def model(batch, scope):
        hidden = nn.Linear(units, name="up")(scope, scope.input("x"))
        return nn.Linear(1, name="down")(scope, hidden)

    x = RaggedRows.of(np.zeros((2 * tokens, 512), np.float32), np.full(2, tokens))
    data = Dataset({"x": x}, None, {}, time_axes=time_axes([{"x": x}]))
    assert Model(model, True, 0, {}, Feed(data, data.sample(), 1)).grains_per_pass(4) == grains


def executor(training, whole_tables=True, **options):
    weights = Weights(training.declarations, whole_tables)
    weights.load(training.initial_value)
    return weights, Executor(training.model, weights, training.grain, **options)


@pytest.mark.parametrize(("count", "fit"), [(1, None), (3, None), (2, Fit(2, recomputed=9))])
def test_plans_give_the_bits_of_eager_evaluation(training, count, fit):
    (_, eager), (_, planned) = executor(training, eager=True), executor(training, fit=fit)
    batches = [from_batch(training, step, GRAINS) for step in range(5)]
    fits = [x.dataset.fits_one_pass(x.chosen, training.grain) for x in batches]
    assert fits[0] and not all(fits), "some batch must have too many tokens for one pass"
    expected = [eager.train(x)._replace(dense=eager.train(x).dense.copy()) for x in batches]
    everything = from_split(training, "train", Span(0, 33))
    threads.set_threads(count)
    for examples, sums in zip(batches, expected, strict=True):
        assert_same_sums(planned.train(examples), sums)
    assert planned.evaluate(everything).tobytes() == eager.evaluate(everything).tobytes()


def test_a_worker_with_some_rows_of_a_table_gets_those_of_the_tokens(training):
    (whole, reference), (weights, partial) = executor(training), executor(training, False)
    for step in (3, 0):
        examples = from_batch(training, step, GRAINS)
        ids = partial.rows_needed(examples)
        words = examples.dataset.ragged("words").tokens_of(examples.chosen)
        assert ids[0].tolist() == sorted(set(words))
        sums, _ = pulling(whole, weights, ids, lambda examples=examples: partial.train(examples))
        assert_same_sums(sums, reference.train(examples))


def test_workers_get_equal_tokens_and_not_equal_grains(training):
    costs = grain_costs(training, 3)
    assert costs[:4].tolist() == [82] * 4 and costs[5:].max() < 27
    assert split_by_cost(costs, [1.0, 1.0]) == [Span(0, 3), Span(3, 8)]
    sent = Summary.decode(training.summary.encode())
    assert sent.tokens["train"].tolist() == training.summary.tokens["train"].tolist()


@given(
    st.lists(st.integers(1, 500), min_size=1, max_size=20),
    st.lists(st.sampled_from([1.0, 1.0, 0.5, 3.0]), min_size=1, max_size=6),
)
def test_a_split_by_tokens_covers_all_and_ends_no_later(costs, slownesses):
    def end(spans):
        return max(sum(costs[a:b]) * slow for (a, b), slow in zip(spans, slownesses, strict=True))

    spans = split_by_cost(np.array(costs), slownesses)
    assert [leaf for span in spans for leaf in range(*span)] == list(range(len(costs)))
    assert end(spans) <= end(split_by_speed(len(costs), slownesses))
