"""What cannot be imported is refused before training: all at once, with its line and a cure."""

import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from singa_py.pytorch.importer import ImportRefused, columns_for, import_module
from tests.pytorch.rule_rows import With, sample_for

SAMPLE = sample_for((6, 4))


def refusal(module, own_loss=False, sample=SAMPLE, extremes=None):
    with pytest.raises(ImportRefused) as caught:
        import_module(module, sample, own_loss, extremes)
    return caught.value


class Faulty(nn.Module):
    """The comment on each faulty line has words that its refusal must hold."""

    def __init__(self):
        super().__init__()
        self.lstm, self.conv = nn.LSTM(4, 4), nn.Conv3d(1, 1, 1)
        self.attention, self.table = nn.MultiheadAttention(4, 2), nn.Embedding(5, 4)

    def helper(self, x):
        return x.flip(0)  # flips along the batch

    def forward(self, x, n):
        if x.sum() > 0:  # reads a tensor's values
            x = x + 1
        x = x / x.abs().max().item()  # reads a tensor's values
        x = self.helper(x)
        x = self.conv(x[:, None, None])[:, 0, 0]  # conv3d is not supported
        x = x + x.lgamma()  # lgamma is not supported
        x = x + x.double().sin().float()  # torch.float64 is not supported
        x = self.lstm(x)[0]  # batch_first
        x = self.attention(x, x, x, need_weights=False)[0]  # attends along the batch
        x = x.reshape(6, -1, 4).transpose(0, 1)  # reshapes (batch, 6, 4) to (6, batch, 4)
        x = x + x[0]  # picks some of them
        x = x + (x[:, 0] @ x[:, 1].T).sum(1)[:, None, None]  # pairs each example with every other
        x = x + x.nonzero().sum()  # depends on a tensor's values
        x = x + torch.arange(len(x))[:, None, None]  # an example's place
        x = x + self.table(n)  # the id 9, outside 0 to 4
        x = x + (n * 2**23 % 7)[..., None]  # not exact
        if x.size(0) > 16:  # depends on how many there are
            x = x * 2
        self.unread = x.digamma()
        return x - x.mean(0)  # a prediction depends on the others


def test_all_problems_are_listed_at_once_with_their_lines():
    lines, first = inspect.getsourcelines(Faulty)
    comments = {n: line.partition("  # ")[2].strip() for n, line in enumerate(lines, first)}
    expected = {n: words for n, words in comments.items() if words}
    error = refusal(Faulty(), extremes={"n": (0, 9)})
    found = {n: " ".join(str(x) for x in error.problems if x.place.line == n) for n in expected}
    assert len(expected) == 17
    assert {
        n: text for n, text in found.items() if expected[n] not in text.partition("\n")[0]
    } == {}
    assert [str(x) for x in error.problems if x.place.line not in expected] == []
    assert "test_refusals.py:" in str(error) and "x = x + x.lgamma()" in str(error)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Remembering(nn.Module):
    state = 0

    def forward(self, x):
        self.state = (x + self.state).detach()
        return self.state


def packed(f, x, n):
    return f(nn.utils.rnn.pack_padded_sequence(x, n[:, 0] + 1, True, False))[0].data


def after_a_shape_from_values(x, n):
    if n.nonzero().size(0) > 2:
        x = x * 2
    return x.lgamma()


def hooked(w, x, n):
    y = x * w
    y.register_hook(lambda gradient: gradient * 2)
    return y


class WarmingUp(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.seen = 0

    def forward(self, x):
        self.seen, self.calls = self.seen + 1, self.calls + 1
        return x * (self.calls > 500)


class Anchored(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.start = nn.Parameter(torch.ones(4)), None

    def forward(self, x):
        if self.start is None:
            self.start = self.weight.detach().clone()
        return x * self.weight + (self.weight - self.start)


def changed_layer(change):
    layer = nn.Linear(4, 4)
    change(layer)
    return layer


def with_transposed_weight(layer):
    layer.back = nn.Parameter(layer.weight.t())


CASES = {
    "a warm-up": (WarmingUp(), "attribute 'calls'"),
    "a kept weight": (Anchored(), "two calls of forward"),
    "shared memory": (changed_layer(with_transposed_weight), "weight and back are two tensors"),
    "a clip that the sample does not reach": (
        changed_layer(lambda f: f.bias.register_hook(lambda x: x.clamp(-100, 100))),
        "gradient of bias differs",
    ),
    "a hook after accumulation": (
        changed_layer(lambda f: f.bias.register_post_accumulate_grad_hook(lambda x: None)),
        "bias has a hook",
    ),
    "a loop": (With(lambda x, n: torch.stack([row * 2 for row in x])), "loops over the examples"),
    "a fixed batch": (With(lambda x, n: x.view(32, -1)), "for a batch of any size"),
    "another width": (nn.Linear(5, 2), "fails on input: float32 (3, 6, 4)"),
    "doubles": (nn.Linear(4, 2).double(), "Call .float()"),
    "PyTorch's own layers": (
        nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv3d(1, 1, 1)),
        "the submodule 1 (Conv3d)",
    ),
    "packing": (With(packed, nn.GRU(4, 2)), "packed sequence"),
    "selected rows": (With(lambda x, n: x[n > 1]), "depends on a tensor's values"),
    "a form that PyTorch logs": (
        With(lambda x, n: x.quantile(torch.tensor(0.3), 1)),
        "use of quantile",
    ),
    "a shape, and more": (With(after_a_shape_from_values), "lgamma"),
    "a backward": (With(lambda w, x, n: Reversed.apply(x * w), (4,)), "backward of your own"),
    "a hook": (With(hooked, (4,)), "gradient of parts.0 differs"),
    "state": (Remembering(), "two calls of forward"),
    "Python's draws": (With(lambda x, n: x * (random.random() < 2)), "Python's or NumPy's random"),
    "a changed weight": (
        With(lambda w, x, n: x * w.data.clamp_(0, 1), (4,)),
        "changes the parameter",
    ),
    "max_norm": (With(lambda f, x, n: f(n), nn.Embedding(5, 2, max_norm=1)), "embedding_renorm"),
    "no rows": (With(lambda x, n: x.mean(0)), "no row for each example"),
    "only a number": (With(lambda x, n: x.mean()), "remove model.loss"),
}
LOSSES = {
    "a sum": (With(lambda w, x, n: (x * w).sum(), (4,)), "sum over the examples"),
    "a sum and a penalty": (
        With(lambda w, x, n: (x * w).square().sum() + w.abs().sum(), (4,)),
        "sum over the examples",
    ),
    "several numbers": (
        With(lambda x, n: (x.mean(), x.square().mean())),
        "which result of forward",
    ),
    "two masks": (
        With(lambda x, n: F.mse_loss(x[n > 1], x[n.flip(1) > 1])),
        "depends on a tensor's values",
    ),
    "a norm of selected rows": (
        With(lambda f, x, n: f(x[n > 1]).square().mean(), nn.BatchNorm1d(4)),
        "depends on a tensor's values",
    ),
    "a sum of selected rows": (With(lambda x, n: x[n > 1].sum()), "sum over the examples"),
    "broadcast targets": (
        With(lambda x, n: F.mse_loss(x[:, 0, :1], n[:, 0].float())),
        "(batch,) and (batch, 1)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES | LOSSES)
def test_refusal(name, capfd):
    module, words = (CASES | LOSSES)[name]
    assert words in str(refusal(module, own_loss=name in LOSSES))
    assert capfd.readouterr() == ("", "")


def takes(signature):
    space = {}
    exec(f"def forward(self, {signature}): pass", space)
    return type("Net", (nn.Module,), space)()


@pytest.mark.parametrize(
    ("signature", "available", "own_loss", "expected"),
    [
        ("image", "x y", False, "image:x"),
        ("image", "picture label", False, "image:picture"),
        ("y", "x y", False, "y:x"),
        ("*inputs", "x y", False, "x:x"),
        ("x, adj", "x x1 y", False, "x:x adj:x1"),
        ("x, mask=None", "x y", True, "x:x"),
        ("idx, targets=None", "x y", True, "idx:x targets:y"),
        ("idx, targets=None", "x y", False, "idx:x"),
        ("a, b", "x y", True, "a:x b:y"),
        ("ids=None, mask=None, *, labels=None", "ids labels other", True, "ids:ids labels:labels"),
        ("ids=None, mask=None", "ids extra y", False, "ids:ids"),
        ("src, tgt", "x y", False, None),
        ("ids=None", "a b", False, None),
    ],
)
def test_columns_for_arguments(signature, available, own_loss, expected):
    if expected is None:
        with pytest.raises(ImportRefused, match="but the data's columns are"):
            columns_for(takes(signature), available.split(), own_loss)
    else:
        found = columns_for(takes(signature), available.split(), own_loss)
        assert found == dict(pair.split(":") for pair in expected.split())


def test_a_column_of_another_type_is_refused():
    assert "float64" in str(refusal(nn.Linear(4, 2), sample={"x": np.zeros((2, 4))}))


def test_scores_are_not_taken_for_a_loss_when_it_was_forgotten():
    sample = {"x": SAMPLE["x"][:, 0], "y": SAMPLE["n"][:, 0]}
    assert "Set model.loss" in str(refusal(nn.Linear(4, 3), own_loss=True, sample=sample))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_parts_of_one_vector_are_accepted(reentrant):
    def forward(f, g, x, n):
        return checkpoint(g, f(x), use_reentrant=reentrant)

    module = With(forward, nn.Linear(4, 4), nn.Sequential(nn.Dropout(), nn.Linear(4, 2)))
    nn.utils.vector_to_parameters(torch.linspace(-1, 1, 30), module.parameters())
    assert {x.kind for x in import_module(module, SAMPLE).tensors.values()} == {"dense"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_told_so():
    assert "TorchScript" in str(refusal(torch.jit.script(nn.Linear(4, 2))))
