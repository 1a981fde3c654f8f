"""While a module is built, PyTorch's random ops give our streams' values."""

import pytest

from singa_py.random import Stream

torch = pytest.importorskip("torch")
init = torch.nn.init

DRAWS = {
    "linear": lambda: torch.nn.Linear(80, 100).weight,
    "embedding": lambda: torch.nn.Embedding(80, 100).weight,
    "kaiming": lambda: init.kaiming_normal_(torch.empty(80, 100)),
    "truncated": lambda: init.trunc_normal_(torch.empty(80, 100), a=-1, b=2),
    "orthogonal": lambda: init.orthogonal_(torch.empty(80, 100), gain=2),
    "sparse": lambda: init.sparse_(torch.empty(80, 100), 0.5),
    "transposed": lambda: torch.empty(80, 100).t().uniform_(2, 3),
    "rand": lambda: torch.rand(8000),
    "randn_like": lambda: torch.randn_like(torch.empty(8000, dtype=torch.float64)),
    "normal": lambda: torch.normal(3.0, 2.0, (8000,)),
    "normal of tensors": lambda: torch.normal(torch.full((8000,), 3.0), 2.0),
    "randint": lambda: torch.randint(3, 9, (8000,)),
    "randperm": lambda: torch.randperm(8000),
    "bernoulli": lambda: torch.bernoulli(torch.full((8000,), 0.3)),
    "bernoulli_": lambda: torch.empty(8000).bernoulli_(0.3),
    "exponential": lambda: torch.empty(8000).exponential_(2),
}


def drawn(draw, seed=0, pytorch_seed=0):
    from singa_py.pytorch.initial import DrawsFrom

    torch.manual_seed(pytorch_seed)
    with DrawsFrom(Stream(seed)):
        return draw().detach()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_only_our_seed_counts_and_the_distribution_is_pytorchs(draw):
    ours = drawn(draw)
    assert torch.equal(ours, drawn(draw, pytorch_seed=1))
    assert not torch.equal(ours, drawn(draw, seed=1))
    theirs = draw().detach()
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    moments = [torch.stack(torch.std_mean(x.double())) for x in (ours, theirs)]
    torch.testing.assert_close(*moments, rtol=0, atol=0.06 * moments[1][0])


def test_each_op_has_its_own_part_of_the_stream():
    both = drawn(lambda: torch.stack([torch.randn(5), torch.rand(5)]), seed=3)
    stream = Stream(3)
    assert both.tolist() == [
        stream.split(0).normal(5).tolist(),
        stream.split(1).uniform(5).tolist(),
    ]


@pytest.mark.parametrize("shape", [(64, 64), (96, 24), (24, 96)])
def test_orthogonal_is_lapacks_but_for_rounding(shape):
    ours = drawn(lambda: init.orthogonal_(torch.empty(shape)))
    matrix, is_wide = torch.tensor(Stream(0).split(0).normal(shape)).double(), shape[0] < shape[1]
    q, r = torch.linalg.qr(matrix.T if is_wide else matrix)
    expected = (q * r.diag().sign()).float()
    torch.testing.assert_close(ours.T if is_wide else ours, expected, atol=1e-4, rtol=0)


def test_a_generator_of_the_users_keeps_its_values():
    def draw():
        return torch.randn(5, generator=torch.Generator().manual_seed(7))

    assert torch.equal(drawn(draw), draw())
