"""The self-check catches planted errors, passes sound models, and leaves the module as it was."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from singa_py.pytorch import instructions
from singa_py.pytorch.importer import ImportRefused, import_module
from singa_py.pytorch.importer.rules import RULES, noise
from tests.pytorch.rule_rows import With, heads, sample_for

SAMPLE = sample_for((6, 8))


def zeros(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def after(*layers):
    return nn.Sequential(nn.Linear(8, 8), *layers)


def changed_arguments(name, change):
    rule = RULES[name]
    return RULES, name, lambda call, *args: rule(call, *change(*args))


def wrong_slope(call, x):
    return x.map("tanh").detach() + (x - x.detach())


def attending(p):
    return With(
        lambda f, x, n: F.scaled_dot_product_attention(*[heads(f(x))] * 3, dropout_p=p), after()
    )


PLANTED = {
    "a value, by 0.05%": (
        after(nn.Tanh()),
        (RULES, "tanh", lambda call, x: x.map("tanh") * 1.0005),
        "output",
    ),
    "the other gelu": (
        after(nn.GELU()),
        changed_arguments("gelu", lambda x, _: (x, "tanh")),
        "output",
    ),
    "a gradient alone": (after(nn.Tanh()), (RULES, "tanh", wrong_slope), "gradient of 0."),
    "behind zeros": (
        after(nn.Tanh(), zeros(nn.Linear(8, 2))),
        (RULES, "tanh", wrong_slope),
        "gradient of 0.",
    ),
    "of zeros": (zeros(after(nn.Tanh())), (RULES, "tanh", lambda call, x: x.map("sin")), "output"),
    "under dropout": (after(nn.Dropout(), nn.Tanh()), (RULES, "tanh", wrong_slope), "gradient"),
    "dropout's rate": (
        after(nn.Dropout(0.3)),
        changed_arguments("dropout", lambda x, p, on: (x, 1 - p, on)),
        "in training",
    ),
    "attention's dropout": (
        attending(0.2),
        changed_arguments("scaled_dot_product_attention", lambda *a: (*a[:4], 0.0, *a[5:])),
        "in training",
    ),
    "dropout between LSTMs": (
        With(lambda f, x, n: f(x)[0], nn.LSTM(8, 3, 2, dropout=0.2, batch_first=True)),
        changed_arguments("lstm", lambda *a: (*a[:5], 0.0, *a[6:])),
        "in training",
    ),
    "noise": (
        With(lambda f, x, n: f(x) + torch.randn_like(x), after()),
        (RULES, "randn_like", lambda call, x: noise._randn_like(call, x) * 1.01),
        "in training",
    ),
    "a momentum": (
        after(nn.BatchNorm1d(6)),
        changed_arguments("batch_norm", lambda *a: (*a[:6], 0.11, a[7])),
        "new value of 1.running",
    ),
    "evaluation alone": (
        after(nn.BatchNorm1d(6)),
        changed_arguments("batch_norm", lambda *a: a if a[5] else (*a[:3], a[3] * 0, *a[4:])),
        "in evaluation",
    ),
    "an instruction": (
        after(nn.Sigmoid()),
        (instructions.PURE_OPS, "sigmoid", instructions.PURE_OPS["hardsigmoid"]),
        "output",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (i > 3)) for i, x in enumerate(PLANTED)]
)
def test_a_planted_error_is_refused(name, monkeypatch):
    module, planted, words = PLANTED[name]
    monkeypatch.setitem(*planted)
    with pytest.raises(ImportRefused, match=f"{re.escape(words)}.* differs from PyTorch's"):
        import_module(module, SAMPLE)


def deep():
    """Batch norm without residual paths makes gradients, and so rounding, grow with each layer."""
    return nn.Sequential(
        *(f for _ in range(25) for f in (nn.Linear(8, 8), nn.BatchNorm1d(6), nn.ReLU()))
    )


SOUND = {
    "deep": deep,
    "cancelling": lambda: With(lambda f, x, n: F.layer_norm(f(x) + 1000, [8]), after()),
    "steep": lambda: With(lambda f, x, n: (f(x) * 3000).sin() + (f(x) * 300).softmax(1), after()),
    "masked scores": lambda: With(
        lambda f, x, n: f(x).masked_fill(n[..., None] == 1, -torch.inf), after()
    ),
    "a root of a weight": lambda: With(
        lambda f, x, n: f(x) / (1e-6 - f.bias.detach().relu()).sqrt(), zeros(nn.Linear(8, 8))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_but_sensitive_model_is_accepted(name):
    torch.manual_seed(0)
    assert import_module(SOUND[name](), SAMPLE).output_shape == (6, 8)


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.kept = nn.Linear(8, 8), nn.BatchNorm1d(6), nn.Dropout().eval()
        self.seen, self.calls, self.through_a_closure = [], 0, lambda x: self.first(x)
        self.norm.register_buffer("average", torch.zeros(8))

    def forward(self, x):
        x = self.norm(self.kept(F.dropout(self.through_a_closure(x), training=self.training)))
        self.seen.append(x)
        self.calls += 1
        if self.training:
            self.norm.average = 0.9 * self.norm.average + 0.1 * x.detach().mean((0, 1))
        return x.view(len(x), -1, 8) - self.norm.average


def test_the_module_is_left_as_it_was():
    module = Busy()
    module.first.weight.grad = torch.ones(8, 8)
    tensors, values = module.state_dict(keep_vars=True), copy.deepcopy(module.state_dict())
    addresses, generator = [x.data_ptr() for x in tensors.values()], torch.get_rng_state()
    program = import_module(module, SAMPLE)
    assert program.crosses_examples and program.tensors["norm.average"].kind == "running"
    assert [x.op for x in program.training.instructions].count("dropout") == 1
    for name, x in module.state_dict(keep_vars=True).items():
        assert x is tensors[name] and torch.equal(x, values[name])
    assert [x.data_ptr() for x in tensors.values()] == addresses
    assert (module.first.weight.grad == 1).all() and module.first.bias.grad is None
    assert [part.training for part in module.modules()] == [True, True, True, False]
    assert (module.seen, module.calls, "len" in globals()) == ([], 0, False)
    assert (
        torch.equal(torch.get_rng_state(), generator) and torch.backends.mha.get_fastpath_enabled()
    )


def test_the_check_is_on_the_given_examples(monkeypatch):
    rule = RULES["tanh"]
    monkeypatch.setitem(RULES, "tanh", lambda call, x: rule(call, x) * (x > -50))
    x = SAMPLE["x"].copy()
    x[-1, 0, 0] = np.float32(-99)
    with pytest.raises(ImportRefused, match="differs"):
        import_module(nn.Tanh(), {"x": x})
