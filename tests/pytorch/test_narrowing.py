"""Rows that nothing reads are not computed. Each import also checks itself against PyTorch."""

import pytest

from singa_py.random import Stream

torch = pytest.importorskip("torch")


class Head(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.scale = read, torch.nn.Parameter(torch.rand(4))
        self.norm, self.linear = torch.nn.LayerNorm(4), torch.nn.Linear(4, 4)

    def forward(self, x):
        dropped = torch.nn.functional.dropout(self.linear(x).tanh(), 0.3, self.training)
        return self.read(self.norm(x + dropped * self.scale))


@pytest.mark.parametrize(
    ("read", "first_narrowed"),
    [
        (lambda y: y[:, 0], "linear"),
        (lambda y: y[:, -1], "mul"),
        (lambda y: y[:, 0] + y.mean(1), None),
    ],
    ids=["first", "last", "all"],
)
def test_a_slice_moves_up(read, first_narrowed):
    from singa_py.pytorch.importer import import_module

    program = import_module(Head(read), {"x": Stream(0).normal((3, 5, 4))})
    ops = [instruction.op for instruction in program.training.instructions]
    later = [op for op in ops[ops.index("slice") :] if op in ("linear", "mul", "layer_norm")]
    assert next(iter(later), None) == first_narrowed
