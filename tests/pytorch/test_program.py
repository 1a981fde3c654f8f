"""The stored program: what it says of the module, that it never varies, and that it is data."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from singa_py.errors import JobError
from singa_py.graph.computation import separate_graph
from singa_py.nn.model import Model
from singa_py.pytorch.function import ModuleFunction
from singa_py.pytorch.importer import import_module, state_of
from singa_py.pytorch.program import decode, encode
from tests.pytorch.rule_rows import With, sample_for
from tests.pytorch.running import NamedInputs, planned_output, traced


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.out.weight = self.words.weight
        self.rare, self.unused = nn.Embedding(5, 4, sparse=True), nn.Linear(1, 1, bias=False)
        self.norm, self.fixed = (
            nn.BatchNorm1d(4, momentum=0.2),
            nn.BatchNorm1d(4, affine=False).eval(),
        )
        self.norm.bias.requires_grad = False
        self.register_buffer("places", torch.arange(6.0)[:, None], persistent=False)

    def forward(self, n, labels=None):
        h = self.words(n - 1) + self.rare(n) + (self.places * torch.linspace(0.1, 2, 4)).sin()
        logits = self.out(self.fixed(self.norm(h.mT)).mT)
        return logits if labels is None else F.cross_entropy(logits.mT, labels)


def data(rows):
    generator = np.random.default_rng(rows)
    return {
        "n": generator.integers(1, 5, (rows, 6)),
        "labels": generator.integers(5, size=(rows, 6)),
    }


@pytest.fixture(scope="module")
def module():
    return Net()


@pytest.fixture(scope="module")
def program(module):
    return import_module(module, data(5), own_loss=True)


def test_it_says_what_becomes_of_each_tensor(program):
    assert {name: spec.kind for name, spec in program.tensors.items()} == {
        **dict.fromkeys(["words.weight", "out.bias", "norm.weight"], "dense"),
        **dict.fromkeys(
            ["norm.bias", "unused.weight", "fixed.running_mean", "fixed.running_var"], "frozen"
        ),
        **dict.fromkeys(["norm.running_mean", "norm.running_var"], "running"),
        **dict.fromkeys(["places", "fixed.num_batches_tracked"], "constant"),
        "rare.weight": "sparse",
        "norm.num_batches_tracked": "counter",
    }
    tensors = program.tensors
    assert tensors["words.weight"].names == ("words.weight", "out.weight")
    assert (tensors["places"].names, tensors["norm.num_batches_tracked"].per_step) == ((), 1)
    assert tensors["norm.running_var"].momentum == 0.2
    assert (program.output_shape, program.output_columns, program.crosses_examples) == (
        (6, 5),
        ("n",),
        True,
    )


def test_it_is_a_static_model_with_a_row_for_each_layer(program):
    model = Model(ModuleFunction(program), True, 0, {}, NamedInputs(data(2)))
    assert model.output_shape == (6, 5) and model.declarations.ties == {
        "out.weight": "words.weight"
    }
    kinds = {visit.name: visit.kind for visit in model.visits}
    assert list(kinds) == ["words", "rare", "norm", "fixed", "out"] and kinds["out"] == "Linear"


def test_it_does_not_depend_on_the_weights_or_the_sample(program):
    assert encode(import_module(Net(), data(1), own_loss=True)) == encode(program)


def test_a_table_of_sines_is_rounded_from_float64_and_so_the_same_on_any_cpu(program):
    angles = np.float32(np.arange(6)[:, None]) * np.float32(np.linspace(0.1, 2, 4))
    expected = np.float32(np.sin(np.float64(angles)))
    assert expected.tobytes() in [constant.data for constant in program.constants]


def test_a_computed_id_outside_its_table_is_an_error(module, program):
    columns = data(3)
    columns["n"][1, 2] = 0
    with pytest.raises(JobError, match="an embedding got the index -1, outside 0 to 4"):
        planned_output(program, state_of(module), columns)


def first(stored, op):
    return next(x for x in stored["training"]["instructions"] if x["op"] == op)


DAMAGE = {
    "a later version": (lambda x: x.update(version=99, more=1), "Upgrade"),
    "an unknown key": (lambda x: x.update(code="print(1)"), "unknown field"),
    "an unknown op": (lambda x: first(x, "add").update(op="__import__"), "no op '__import__'"),
    "a later input": (lambda x: first(x, "add").update(inputs=[0, 999]), "reads a later one"),
    "a negative input": (lambda x: first(x, "add").update(inputs=[0, -1]), "damaged"),
    "code for a number": (lambda x: first(x, "add").update(inputs=[0, "exit()"]), "convert"),
    "an unknown setting": (lambda x: first(x, "linear").update(settings={"a": 1}), "damaged"),
    "an unknown tensor": (lambda x: first(x, "tensor").update(settings={"name": "a"}), "damaged"),
    "a lost constant": (lambda x: x.update(constants=[]), "damaged"),
    "a short constant": (lambda x: x["constants"][0].update(data="AAAA"), "not a constant"),
    "another shape": (lambda x: x["tensors"]["out.bias"].update(shape=[2]), "bias must be"),
    "no loss": (lambda x: x["training"].update(results={}), "missing"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_program_is_refused(name, program):
    damage, words = DAMAGE[name]
    damage(stored := json.loads(encode(program)))
    with pytest.raises(ValueError, match=words):
        Model(
            ModuleFunction(decode(json.dumps(stored).encode())), True, 0, {}, NamedInputs(data(2))
        )


def ops_of(program):
    return [x.op for x in program.training.instructions if x.op not in ("tensor", "input")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (
            With(
                lambda w, x, n: (x.transpose(0, 1).reshape(-1, 8) @ w.T).relu().view(6, -1, 2),
                (2, 8),
            ),
            "linear relu",
        ),
        (
            With(lambda f, x, n: f(x, x, x)[0], nn.MultiheadAttention(8, 2, 0.1, batch_first=True)),
            "linear attention linear",
        ),
        (With(lambda f, x, n: f(x.transpose(0, 1))[0][-1], nn.LSTM(8, 3)), "lstm slice reshape"),
    ],
)
def test_views_cancel_and_leave_the_ops_of_a_list_of_layers(module, expected):
    assert ops_of(import_module(module, sample_for((6, 8)))) == expected.split()


def missing_targets(y, n):
    """The rows that are left out would give NaN, forward and backward."""
    y, targets = y[..., 0], torch.where(n > 1, n, torch.nan)
    known = targets[~targets.isnan()]
    distances = (y[~targets.isnan()] - known).abs().log()
    total = F.l1_loss(y[~targets.isnan()], known, reduction="sum") + distances.sum()
    return total / known.size(0)


OWN_LOSSES = {
    "for each element": lambda y, n: y.square(),
    "a mean": lambda y, n: y.square().mean(0).sum() / 2 + y.abs().sum() / len(y),
    "added in place": lambda y, n: torch.tensor(0.0).add_(y.exp().sum() / float(len(y))),
    "stacked means": lambda y, n: torch.stack([y.mean(), y.exp().mean()]).sum(),
    "unignored tokens": lambda y, n: F.cross_entropy(y.mT, n, ignore_index=0),
    "class weights": lambda y, n: F.nll_loss(y.view(-1, 8), n.view(-1), torch.arange(8.0)),
    "a mask": lambda y, n: (y[..., 0] * (n > 1)).sum() / ((n > 1).sum() + 1e-8),
    "selected rows": lambda y, n: y[n > 1].square().mean(),
    "selected labels": lambda y, n: F.cross_entropy(y[n > 1], n[n > 1] - 2),
    "selected elements": lambda y, n: y.exp().masked_select(n[..., None] > 1).mean(),
    "missing targets": missing_targets,
    "labels and a mean": lambda y, n: F.cross_entropy(y.mT, n) + y.square().mean(),
}


def dice(y, n):
    scores = y[..., 0].sigmoid()
    return 1 - (2 * (scores * n).sum() + 1) / (scores.sum() + n.sum() + 1)


LOSSES_OF_A_GRAIN = {
    "Dice": dice,
    "two selections": lambda y, n: y[n > 1].square().mean() + y[n < 2].exp().mean(),
    "a variance": lambda y, n: y.var(0).mean() + y.square().sum() * (0.5 / len(y)),
    "a covariance": lambda y, n: (y[:, 0].T @ y[:, 1] / len(y)).square().sum(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES_OF_A_GRAIN)
def test_a_loss_that_is_not_linear_in_its_sums_sees_a_grain(name):
    module = With(lambda w, x, n: LOSSES_OF_A_GRAIN[name](x * w, n), (8,))
    assert import_module(module, sample_for((6, 8)), own_loss=True).crosses_examples


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_loss_adds_up_over_grains_to_that_of_the_batch(name):
    module = With(lambda w, x, n: OWN_LOSSES[name](x * w, n) + w.square().sum(), (8,))
    columns, total, weight = sample_for((6, 8), rows=7), 0.0, 0.0
    program = import_module(module, columns, own_loss=True)
    for grain in (slice(0, 1), slice(1, 3), slice(3, 7)):
        inputs = NamedInputs({name: x[grain] for name, x in columns.items()})
        with separate_graph() as cg:
            results, _ = traced(program, state_of(module), inputs, training=True)
            total += cg.get_value(results["loss"]).sum()
            weight += cg.get_value(results["weight"]).sum() if "weight" in results else inputs.rows
    assert not program.crosses_examples
    assert total / weight == pytest.approx(
        module(*map(torch.tensor, columns.values())).mean().item(), rel=1e-5
    )
