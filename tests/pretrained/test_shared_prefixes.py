"""Examples that begin alike compute that prefix once, for the same loss and gradient."""

import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph import Ids, Parameter
from singa_py.graph.computation import separate_graph
from singa_py.graph.lengths import Lengths
from singa_py.graph.ops.nn.kept_tokens import Suffixes
from singa_py.job import prepare
from singa_py.job.spec.load import job_from_dict
from singa_py.pretrained.tasks import Network
from singa_py.step.executor import Executor, Fit, from_batch, from_split
from singa_py.step.weights import Weights
from singa_py.tree import Span
from tests.pretrained import synthetic
from tests.reference import assert_same_bits, normal

GPT2 = {"model_type": "gpt2", "vocab_size": 64, "n_embd": 12, "n_layer": 2, "n_head": 2}
GPT2 |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
GRAINS = Span(0, 4)


def test_a_prefix_ends_at_another_id_a_label_the_last_token_or_the_group():
    texts = [[5, 6, 7], [5, 6, 8, 7], [5, 6, 8, 7], [5, 6, 7, 9], [6, 6], [5, 6, 7]]
    lengths, labels = Lengths([*map(len, texts)]), np.full(20, -100)
    labels[12] = 3
    suffixes = Suffixes(Ids.of(np.concatenate(texts), lengths), Ids.of(labels, lengths), group=5)
    assert suffixes.counts.tolist() == [3, 2, 1, 3, 2, 3]
    stand_ins = [x.tolist() for x in np.split(suffixes.stand_ins, lengths.starts[1:-1])]
    assert stand_ins == [[0, 1, 2], [0, 1, 3, 4], [0, 1, 3, 5], [0, 6, 7, 8], [9, 10], [11, 12, 13]]
    assert suffixes.source_positions.array.ravel()[:9].tolist() == [0, 1, 2, 2, 3, 3, 1, 2, 3]
    assert suffixes.twins.originals.tolist() == [*[-1] * 5, 4, 1, 2, -1, -1, -1, 0, 1, 2]


def test_attention_after_a_prefix_of_any_length_has_the_bits_of_the_whole_example():
    """The suffixes begin and end at every place in a block of queries."""
    texts = [list(range(130)), *([*range(n), *[130] * (1 + n * 7 % 60)] for n in range(1, 100))]
    lengths, table = Lengths([*map(len, texts)]), Parameter(normal(0, 131, 16))
    ids = Ids.of(np.concatenate(texts), lengths)
    suffixes = Suffixes(ids, Ids.of(np.full(lengths.tokens, -100), lengths), group=len(texts))
    results = []
    for shares in (True, False):
        with separate_graph() as cg:
            x = g.embedding(table, ids)
            x = suffixes.pick(x) if shares else x
            keys_and_values = x[:, 8:12], x[:, 12:]
            if shares:
                keys_and_values = map(suffixes.with_prefixes, keys_and_values)
            mixed = g.attention((x[:, :8], *keys_and_values), 2, kv_heads=1, rotary=50)
            mixed = mixed if shares else suffixes.pick(mixed)
            cg.backward(g.sum_batch(g.sum(g.tanh(mixed))))
            results.append((np.concatenate(cg.get_value(mixed)), table.gradient.copy()))
        table.zero_gradient()
    (value, gradient), (whole_value, whole_gradient) = results
    assert_same_bits(value, whole_value)
    np.testing.assert_allclose(gradient, whole_gradient, atol=1e-5 * abs(whole_gradient).max())


def executor_for(folder, model, **options):
    """Grains of 3 examples, of which the last has only one."""
    job = {
        "data": synthetic.write_prompts(folder),
        "model": {"pretrained": "base", "task": "generate", **model},
        "train": {"batch": 10, "grain": 3, "steps": 2},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    training = prepare(job_from_dict(job, folder / "job.toml"))
    weights = Weights(training.declarations, frozen=training.frozen.tensors)
    weights.dense[:] = normal(0, len(weights.dense)) / 3
    return training, Executor(training.model, weights, training.grain, **options)


def two_steps(training, executor):
    """The second runs a plan on other prefixes than it was built on."""
    steps = (executor.train(from_batch(training, step, GRAINS)) for step in range(2))
    dense, metrics = zip(*((x.dense.copy(), x.metrics) for x in steps), strict=True)
    return np.stack(dense), np.stack(metrics)


@pytest.mark.parametrize(
    ("config", "model"),
    [(synthetic.LLAMA, {"lora": {"rank": 2}}), (GPT2, {})],
    ids=["llama", "gpt2"],
)
def test_only_the_gradient_rounds_otherwise_and_on_no_layout(tmp_path, monkeypatch, config, model):
    synthetic.write_checkpoint(tmp_path / "base", config)
    dense, metrics = two_steps(*executor_for(tmp_path, model))
    for options in {"eager": True}, {"fit": Fit(grains=1, recomputed=1)}:
        assert_same_bits(two_steps(*executor_for(tmp_path, model, **options))[0], dense)

    training, executor = executor_for(tmp_path, model | {"fast_algorithms": False})
    forward_only, _ = two_steps(training, executor)
    evaluated = executor.evaluate(from_split(training, "test", GRAINS))

    monkeypatch.setattr(Network, "_examples_that_share", lambda *_: None)
    training, executor = executor_for(tmp_path, model)
    unshared, its_metrics = two_steps(training, executor)
    assert_same_bits(forward_only, unshared)
    np.testing.assert_array_equal(metrics, its_metrics)
    np.testing.assert_array_equal(
        evaluated, executor.evaluate(from_split(training, "test", GRAINS))
    )
    np.testing.assert_allclose(dense, unshared, rtol=0, atol=2e-6 * abs(unshared).max())
    assert (dense != unshared).any()


@pytest.mark.parametrize(
    ("config", "model"),
    [
        (synthetic.LLAMA, {"lora": {"dropout": 0.5}}),
        (synthetic.LLAMA | {"attention_dropout": 0.5}, {}),
        *((GPT2 | {key: 0.5}, {}) for key in ("resid_pdrop", "embd_pdrop", "attn_pdrop")),
    ],
)
def test_with_dropout_each_example_keeps_its_own_tokens(tmp_path, config, model):
    synthetic.write_checkpoint(tmp_path / "base", config)
    runs = (executor_for(tmp_path, model | {"fast_algorithms": x}) for x in (True, False))
    assert_same_bits(*(two_steps(*run)[0] for run in runs))
