"""A row for each rule of the importer, and for the layers of torch.nn, in groups.

A row is a module or a function of `x`, or of `x` and the whole numbers `n`, each from 0 to 4.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence as pack
from torch.nn.utils.rnn import pad_packed_sequence
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten


class With(nn.Module):
    """A function of some layers or parameters, and then of `x` and `n`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(
            nn.Parameter(torch.randn(x)) if isinstance(x, tuple) else x for x in parts
        )

    def forward(self, x, n):
        return self.function(*self.parts, x, n)


def changed(x, change):
    x = x.clone()
    change(x)
    return x


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def stale_view(x):
    x = x * 2
    view = x[:, 1]
    x.add_(1)
    return view * x[:, 0]


def own_rows(x, n):
    return x[torch.arange(len(x)), n[:, 0]]


def on_selected_rows(layer, x, n):
    x = x.clone()
    x[n > 2] += layer(x[n > 2]).relu()
    return x


def packed(layer, x, n):
    first = None if layer.bidirectional else x[None, :, 0, :3].contiguous()
    y, finals = layer(pack(x.transpose(0, 1), n[:, 0] + 1, enforce_sorted=False), first)
    finals = torch.cat(finals, 2) if isinstance(finals, tuple) else finals
    y, _ = pad_packed_sequence(y, True, padding_value=-1, total_length=7)
    return torch.cat([y.flatten(1), *finals], 1)


def stepped(cell, x, n):
    state = None
    for t in range(3):
        state = cell(x[:, t], state)
    return torch.cat(state, 1) if isinstance(state, tuple) else state


def states(layer, x, n):
    out, last = layer(x if layer.batch_first else x.transpose(0, 1))
    parts = [out if layer.batch_first else out.transpose(0, 1)]
    parts += [y.transpose(0, 1) for y in (last if isinstance(last, tuple) else [last])]
    return torch.cat([y.flatten(1) for y in parts], 1)


def heads(x):
    return x.unflatten(2, (2, 4)).transpose(1, 2)


def by_hand(x, n, fill=-math.inf, p=0.0):
    scores = heads(x) @ heads(x.cos()).transpose(-2, -1) / 2
    scores = scores.masked_fill(torch.ones(6, 6).tril() == 0, fill)
    return F.dropout(scores.softmax(-1), p) @ heads(x.sin())


def padding(n):
    return (n == 0) & (torch.arange(6) > 0)


def causal():
    return nn.Transformer.generate_square_subsequent_mask(6)


def saturated(x):
    """Probabilities of which some are 0 or 1. ONNX Runtime's sigmoid is too rough near those."""
    return torch.where(x.abs() > 1, (x > 0) + 0 * x, x.sigmoid())


def row_losses(loss):
    """A loss of each example alone, so that it can be an output."""
    return lambda x, n: loss(x[:, 0], x[:, 1].detach(), n[:, 0])


SEQUENCE, IMAGE = (6, 8), (4, 7, 8)


def views():
    return {
        "view": lambda x: x.view(x.size(0), 4, -1),
        "len": lambda x: x.reshape(len(x), -1),
        "tokens as rows": lambda x: x.view(-1, 8).softmax(1).view_as(x),
        "time first": lambda x: (
            x.transpose(0, 1).reshape(-1, 8).cumsum(1).view(6, -1, 8).permute(1, 0, 2)
        ),
        "heads as rows": lambda x: heads(x).reshape(-1, 6, 4).cumsum(1).unflatten(0, (-1, 2)),
        "batch last": lambda x: x.permute(1, 2, 0).flatten(0, 1).softmax(0).t(),
        "uneven reshape": lambda x: x.mT.reshape(-1, 6, 8),
        "squeeze": lambda x: x[:, None, :, :1].squeeze(1).squeeze(),
        "movedim": lambda x: x.movedim(0, 2).swapaxes(0, 2).contiguous(),
        "expand": lambda x: x[:, :1].expand(-1, 3, -1) + x[:, 1:4, :1].expand_as(x[:, :3]),
        "repeat": lambda x: x.repeat(1, 2, 3) + x.tile(2, 3).repeat_interleave(1, 1),
        "repeat_interleave": lambda x: x.repeat_interleave(2, dim=2),
        "repeated batch": lambda x: x.repeat(2, 1, 1).sin().view(2, -1, 6, 8).sum(0),
        "joined batches": lambda x: torch.sub(*torch.cat([x, x * 2]).softmax(1).chunk(2)),
        "slices": lambda x: x[:, 1:-1:2, ..., -3:] + x.narrow(1, 2, 2)[:, :, 2:5],
        "chunk": lambda x: torch.mul(*x.chunk(2, -1)),
        "split": lambda x: torch.cat(x.split([1, 2, 3], 1)[::-1] + x.split(4, 1), 1),
        "unbind": lambda x: torch.stack(x.unbind(1)[::2], -1),
        "stack first": lambda x: torch.stack([x, x.sin()]).mean(0),
        "cat with empty": lambda x: torch.cat([torch.tensor([]), x, x[:, :0]], 1),
        "token": With(
            lambda token, x, n: torch.cat([token.expand(len(x), -1, -1), x], 1), (1, 1, 8)
        ),
        "flip": lambda x: x.flip(1, 2) * x,
        "roll": lambda x: x.roll((2, -3), (1, 2)),
        "pad": lambda x: F.pad(x, (1, 2, -1, 1), value=0.5) + aten.constant_pad_nd(x, [3, 0]),
        "pad modes": lambda x: sum(
            F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")
        ),
        "unfold": lambda x: x.unfold(2, 3, 2).sum(2)[..., :2] + x.unfold(1, 2, 2)[:, 0, :6],
        "diagonal": lambda x: x.diagonal(1, 1, 2)[:, :4] + x.diagonal(-2, 1, 2),
        "diag_embed": lambda x: torch.diag_embed(x[:, 0]),
        "tril": lambda x: x.tril(1) + x.triu(2),
        "detach": lambda x: x * x.detach() + x.data,
        "new": lambda x: (
            x.new_ones(len(x), 1, 8) * x + torch.full_like(x, 2) + torch.zeros(len(x), 6, 1)
        ),
        "constants": lambda x: (
            x * torch.linspace(0, 1, 8).exp() + torch.eye(6, 8) + torch.tensor(2.0).item()
        ),
        "types": lambda x, n: (x * 3).long().float() + x.bool() + n[..., None].type_as(x) + x,
        "in place": lambda x: x.clone().mul_(2).add_(x.sin()).clamp_(max=1).unsqueeze_(1).relu_(),
        "assign a slice": lambda x: assigned(
            x, (slice(None), slice(1, 3), slice(2, 5)), x[:, :2, :3].sin()
        ),
        "assign every other": lambda x: assigned(x, (..., slice(0, None, 2)), x[..., 1::2].cos()),
        "assign a number": lambda x: assigned(x, (slice(None), 0), 1.5),
        "change a view": lambda x: changed(x, lambda y: y.mT[:, 2].mul_(x[:, :, 0])),
        "change a diagonal": lambda x: changed(x, lambda y: y.diagonal(0, 1, 2).zero_()),
        "stale view": stale_view,
    }


def pointwise():
    names = "abs cos erf erfc exp exp2 expm1 neg sigmoid sin sinh cosh tanh square atan asinh"
    rows = {name: getattr(torch, name) for name in names.split()}
    for name in ["floor", "ceil", "trunc", "round", "sign", "frac"]:
        rows[name] = lambda x, name=name: getattr(torch, name)(x * 2) * x
    for name in [
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "tan",
        "asin",
        "acos",
        "atanh",
        "logit",
    ]:
        rows[name] = lambda x, name=name: getattr(torch, name)(x.sigmoid() * 0.8 + 0.1)
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"]:
        rows[name] = lambda x, n, name=name: getattr(torch, name)(n, n.flip(1))[..., None] * x
    return rows | {
        "arithmetic": lambda x: (
            (1 - x) * 2 / (3 + x * x) - torch.add(x, x.sin(), alpha=3) + 2 / x.exp()
        ),
        "powers": lambda x: x**3 + x.abs() ** 1.5 + 2**x + (x * x + 1) ** -2,
        "learned power": With(lambda p, x, n: x.clamp(min=0.1) ** p, (8,)),
        "division": lambda x, n: (
            ((n - 2) // 3 + (n - 2) % 3 + (n - 2).fmod(2) + n.div(2, rounding_mode="trunc"))[
                ..., None
            ]
            * x
        ),
        "booleans": lambda x: ((x > 0) & (x < 1) | ~(x > -1) ^ (x > 2)).logical_not() * x,
        "where": lambda x: torch.where(x > 0, x, x.exp()) + torch.where(x > 1, 1.0, x),
        "masked_fill": lambda x, n: x.masked_fill(n[..., None] == 1, -2),
        "not finite": lambda x: (
            x * (1 / x.detach().relu()).isinf() + x.detach().log().isnan() + x.nan_to_num()
        ),
        "extremes": lambda x: (
            torch.max(x.round(), x.flip(1).round())
            + torch.minimum(x, x.flip(1))
            + torch.maximum(x, x)
        ),
        "clamp": lambda x: (
            x.clamp(-1, 0.5) + x.clamp_min(0.2) + x.clamp_max(0.1) + x.clip(min=x.flip(1))
        ),
        "relu6": lambda x: F.relu6(x * 4),
        "searchsorted": lambda x: x * torch.searchsorted(x.abs().cumsum(2), x, right=True),
        "hypot": lambda x: torch.hypot(x, x.flip(1)),
        "atan2": lambda x: torch.atan2(x, x.flip(1)),
        "lerp": lambda x: torch.lerp(x, x.sin(), 0.3) + torch.addcmul(x, x, x.cos(), value=2),
        "logaddexp": lambda x: torch.logaddexp(x, x.flip(2)),
        "bucketize": lambda x: torch.bucketize(x.detach(), torch.tensor([-1.0, 0, 1])) * x,
    }


def activations():
    plain = """ReLU ReLU6 ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh Hardshrink
        Softshrink Tanhshrink Softsign Softplus LogSigmoid Sigmoid Tanh LeakyReLU GLU Identity
        Flatten"""
    layers = [getattr(nn, name)() for name in plain.split()]
    layers += [nn.GELU("tanh"), nn.CELU(0.5), nn.Softplus(2, 1), nn.Threshold(0.5, -1), nn.PReLU(6)]
    layers += [nn.Softmax(1), nn.Softmin(2), nn.LogSoftmax(-1), nn.Unflatten(2, (2, 4)), nn.PReLU()]
    layers += [nn.ReLU(inplace=True), nn.SiLU(inplace=True), nn.Hardswish(inplace=True)]
    return {repr(layer): With(lambda f, x, n: f(x * 4), layer) for layer in layers}


def reductions():
    return {
        "sum": lambda x: (
            x.sum(1) + x.sum((1, 2))[:, None] + x.view(-1, 8).sum(1).view(-1, 6)[:, :1]
        ),
        "mean": lambda x: x.mean(-1, keepdim=True),
        "max": lambda x: x.max(1).values + x.min(1)[0] + x.max(1)[1],
        "amax with ties": lambda x: (
            x.clamp(-0.5, 0.5).amax(1) + torch.cat([x, x], 1).amin((1, 2))[:, None]
        ),
        "argmax": lambda x: x.argmax(1) * x[:, 0] + x.argmin(1),
        "max of a weight": With(lambda w, x, n: x * w.max() + w.min() + w.norm(), (3, 2)),
        "any": lambda x: ((x > 1).any(1) + (x > -1).all(1)) * x[:, 0],
        "var": lambda x: (
            x.var(1)
            + x.std(1, unbiased=False)
            + sum(torch.var_mean(x, 1))
            + sum(torch.std_mean(x, 1))
        ),
        "norm": lambda x: (
            x.norm(dim=1) + x.norm(1, 1) + x.norm(3, 1) + torch.linalg.norm(x, math.inf, 1)
        ),
        "normalize zeros": lambda x: F.normalize(x * (x[..., :1] > 0), dim=-1),
        "logsumexp": lambda x: x.logsumexp(2),
        "cumsum": lambda x, n: x.cumsum(1) * (n != 0).cumsum(1)[..., None],
        "prod": lambda x: x.prod(1) + x.cumprod(1)[:, 3],
        "running extremes": lambda x: x.cummax(1).values * x.cummin(2).values + x.logcumsumexp(1),
        "ranks": lambda x: x.kthvalue(2, 1).values + x.quantile(0.3, 1),
        "median": lambda x: x.median(1).values,
        "topk": lambda x: x.topk(3).values + x.topk(3, largest=False).indices,
        "sort": lambda x: x.sort(1).values + x.argsort(1, descending=True),
        "similarity": lambda x: (
            nn.CosineSimilarity(2)(x, x.flip(1)) + nn.PairwiseDistance()(x, x.flip(1))
        ),
        "cdist": lambda x: torch.cdist(x, x[:, :2].sin()),
    }


def indexing():
    pairs = torch.triu_indices(6, 6, 1)
    return {
        "a list": lambda x: x[:, [0, -1, 2]],
        "two lists": lambda x: x[:, pairs[0], pairs[1]],
        "a constant mask": lambda x: x[:, :, torch.arange(8) % 3 == 0],
        "own row": own_rows,
        "own token": lambda x, n: x.view(-1, 8)[torch.arange(n.numel()), n.flatten()].view(-1, 6),
        "a table": With(lambda table, x, n: table[n - 2] * x, (5, 8)),
        "gather": lambda x, n: (
            x.gather(2, n[..., None]) + x.gather(1, n[..., None].expand(-1, -1, 8))
        ),
        "take_along_dim": lambda x, n: x.take_along_dim(n[:, None, :], 2),
        "index_select": lambda x: x.index_select(2, torch.tensor([1, 1, 5])),
        "one_hot": lambda x, n: F.one_hot(n, 8) * x,
        "scatter": lambda x, n: (
            x.scatter(2, n[..., None], 2.0)
            + torch.zeros_like(x).scatter_(2, n[..., None], x[..., :1])
        ),
        "scatter_add": lambda x, n: x.scatter_add(1, n[..., None].expand_as(x), x.sin()),
        "scatter_reduce": lambda x, n: x.scatter_reduce(
            1, n[..., None].expand_as(x), x.sin(), "mean", include_self=False
        ),
        "own row by a range": lambda x, n: x[range(len(x)), n[:, 0]],
        "index_add": lambda x: x.index_add(1, pairs[0], x[:, pairs[1]]),
        "assign selected rows": With(on_selected_rows, nn.Linear(8, 8)),
        "assign by a mask": lambda x: assigned(x, x > 0.5, 0.0),
        "assign rows by a mask": With(lambda row, x, n: assigned(x, n == 1, row), (8,)),
        "assign by a list": lambda x: assigned(x, (slice(None), [4, 1]), x[:, :2].sin()),
        "Embedding": With(lambda f, x, n: f(n) * x, nn.Embedding(5, 8, padding_idx=1)),
        "Embedding, time first": With(
            lambda f, x, n: f(n.t()).transpose(0, 1), nn.Embedding(5, 8, sparse=True)
        ),
        "offsets": With(lambda f, x, n: f(n + torch.arange(6) * 5), nn.Embedding(30, 3)),
        "positions": With(
            lambda f, x, n: f(torch.arange(6)) + x + f(torch.tensor(3)), nn.Embedding(9, 8)
        ),
        "EmbeddingBag": With(lambda f, x, n: f(n), nn.EmbeddingBag(5, 3)),
        "EmbeddingBag, padded": With(lambda f, x, n: f(n), nn.EmbeddingBag(5, 3, padding_idx=0)),
        "EmbeddingBag, max": With(lambda f, x, n: f(n), nn.EmbeddingBag(5, 3, mode="max")),
        "EmbeddingBag, weighted": With(
            lambda f, x, n: f(n, per_sample_weights=x[..., 0]), nn.EmbeddingBag(5, 3, mode="sum")
        ),
    }


def products():
    return {
        "orthogonal and square": parametrizations.orthogonal(nn.Linear(8, 8)),
        "orthogonal": parametrizations.orthogonal(nn.Linear(8, 3)),
        "matrix_exp": lambda x: torch.matrix_exp(x[:, :3, :3]),
        "Linear": nn.Linear(8, 3),
        "LazyLinear": nn.LazyLinear(3),
        "Bilinear": With(lambda f, x, n: f(x, x[..., :3]), nn.Bilinear(8, 3, 2)),
        "weights on either side": With(
            lambda a, b, x, n: a @ x @ b + x[:, :2] @ b.T.T + x[:, :2, :3] @ b[:3].T, (2, 6), (8, 3)
        ),
        "vectors": With(
            lambda v, w, x, n: x @ v + w.mv(v) + v.dot(v) + torch.vdot(v, v), (8,), (6, 8)
        ),
        "bmm": lambda x: x.bmm(x.mT) + torch.baddbmm(x[..., :6], x, x.mT, beta=0.5, alpha=2),
        "addmm": With(lambda w, b, x, n: torch.addmm(b, x[:, 0], w) + x[:, 1].mm(w), (8, 3), (3,)),
        "einsum of examples": lambda x: torch.einsum("bid,bjd->bij", x, x.sin()),
        "einsum of a weight": With(lambda w, x, n: torch.einsum("ij,bjd->bid", w, x), (3, 6)),
        "einsum of three": With(
            lambda w, x, n: torch.einsum("bi,kij,bj->bk", x[:, 0], w, x[:, 1]), (2, 8, 8)
        ),
        "einsum by head": With(
            lambda w, x, n: torch.einsum("bhtd,hde->bthe", heads(x), w), (2, 4, 3)
        ),
        "tensordot": With(lambda w, x, n: torch.tensordot(x, w, 2), (6, 8, 2)),
        "weight_norm": parametrizations.weight_norm(nn.Linear(8, 3)),
        "weight_norm as a hook": nn.utils.weight_norm(nn.Conv1d(6, 2, 3)),
        "spectral_norm": parametrizations.spectral_norm(nn.Linear(8, 3)),
        "spectral_norm as a hook": nn.utils.spectral_norm(nn.Conv1d(6, 2, 3)),
    }


def signals():
    layers = [
        nn.Conv1d(6, 4, 3, 2, 1, groups=2),
        nn.Conv1d(6, 4, 4, padding="same", dilation=2, bias=False),
        nn.Conv1d(6, 2, 3, padding=2, padding_mode="circular"),
        nn.ConvTranspose1d(6, 2, 3, 2, 1, 1),
        nn.MaxPool1d(3, 2, ceil_mode=True),
        nn.MaxPool1d(2, 1, 1, dilation=2),
        nn.AvgPool1d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.LPPool1d(2, 2),
        nn.AdaptiveAvgPool1d(3),
        nn.AdaptiveMaxPool1d(3),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(size=11, mode="linear"),
        *(nn.ReflectionPad1d(2), nn.ReplicationPad1d(1), nn.CircularPad1d(1), nn.ZeroPad1d(1)),
        nn.ConstantPad1d(1, 2.0),
        nn.BatchNorm1d(6, momentum=0.3),
        nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
        nn.LayerNorm(8),
        nn.LayerNorm((6, 8), bias=False),
        nn.RMSNorm(8),
        nn.LocalResponseNorm(2),
    ]
    return {repr(layer): layer for layer in layers} | {
        "words as rows": With(
            lambda f, x, n: f(x.view(-1, 2, 4)).view(len(x), -1), nn.Conv1d(2, 3, 2, padding=1)
        ),
        "tokens in a batch norm": With(
            lambda f, x, n: f(x.view(-1, 8)).view_as(x), nn.BatchNorm1d(8, affine=False)
        ),
        "one batch norm twice": With(lambda f, x, n: f(x) + f(x.exp()), nn.BatchNorm1d(6)),
        "MaxUnpool1d": lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2),
    }


def images():
    layers = [
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0)),
        nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d(3, 2, 1, dilation=2),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.LPPool2d(2, 2),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.AdaptiveMaxPool2d(2),
        nn.UpsamplingNearest2d(scale_factor=2),
        nn.UpsamplingBilinear2d(size=(9, 5)),
        nn.Upsample(scale_factor=1.7, mode="bilinear"),
        nn.Upsample(size=5, mode="nearest-exact"),
        nn.Upsample(size=3, mode="area"),
        *(nn.ReflectionPad2d(2), nn.ReplicationPad2d(1), nn.CircularPad2d(1), nn.ZeroPad2d(1)),
        nn.PixelShuffle(2),
        nn.ChannelShuffle(2),
        nn.Sequential(nn.ConstantPad2d((0, 0, 1, 0), 1.0), nn.PixelUnshuffle(2)),
        nn.Sequential(
            nn.Unfold(3, padding=1, stride=2), nn.Tanh(), nn.Fold((7, 8), 3, padding=1, stride=2)
        ),
        nn.Softmax2d(),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, eps=0.1).eval(),
        nn.SyncBatchNorm(4),
        nn.InstanceNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.LocalResponseNorm(3, alpha=0.5),
    ]
    frames = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.MaxPool2d(2)
    )
    return {repr(layer): layer for layer in layers} | {
        "global mean": lambda x: x.mean((2, 3)),
        "frames as rows": With(lambda f, x, n: f(x.view(-1, 2, 7, 8)).view(len(x), -1), frames),
        "MaxUnpool2d": lambda x: nn.MaxUnpool2d(2)(*nn.MaxPool2d(2, return_indices=True)(x)),
    }


def resampling():
    def warped(x):
        grid = F.affine_grid(x[:, 0, :2, :3] / 4 + torch.eye(2, 3), x.shape, align_corners=False)
        return F.grid_sample(x, grid, align_corners=False)

    return {"bicubic": nn.Upsample(size=(9, 10), mode="bicubic"), "grid_sample": warped}


def attention():
    sdpa, layer = (
        F.scaled_dot_product_attention,
        nn.TransformerEncoderLayer(8, 2, 12, batch_first=True),
    )
    return {
        "causal": lambda x: sdpa(
            heads(x), heads(x.cos()), heads(x.sin()), is_causal=True, scale=0.3
        ),
        "masked": lambda x, n: sdpa(x, x, x, ~padding(n)[:, None]),
        "biased": With(lambda bias, x, n: sdpa(heads(x), heads(x), heads(x), bias), (2, 6, 6)),
        "grouped": lambda x: sdpa(
            heads(x)[:, :, :3], heads(x)[:, :1], heads(x)[:, 1:], enable_gqa=True
        ),
        "by hand": by_hand,
        "by hand, finite": lambda x, n: by_hand(x, n, -1e9),
        "by hand, all masked": lambda x, n: (
            (x @ x.mT).masked_fill(n[..., None] < 2, -1e9).softmax(2) @ x
        ),
        "MultiheadAttention": With(
            lambda f, x, n: f(*[x.transpose(0, 1)] * 3, key_padding_mask=padding(n))[0].transpose(
                0, 1
            ),
            nn.MultiheadAttention(8, 2, dropout=0.2),
        ),
        "its weights": With(
            lambda f, x, n: f(x, x[..., :3], x[..., :5], attn_mask=causal())[1],
            nn.MultiheadAttention(
                8, 2, kdim=3, vdim=5, batch_first=True, add_bias_kv=True, add_zero_attn=True
            ),
        ),
        "TransformerEncoder": With(
            lambda f, x, n: f(x, causal(), padding(n)), nn.TransformerEncoder(layer, 1)
        ),
    }


def recurrent():
    return {
        "LSTM": With(states, nn.LSTM(8, 3, 2, bidirectional=True, dropout=0.3)),
        "LSTM with projections": With(
            lambda f, x, n: f(x[:, :2])[0], nn.LSTM(8, 4, proj_size=2, batch_first=True)
        ),
        "GRU": With(states, nn.GRU(8, 3, bias=False, batch_first=True)),
        "GRU from a state": With(
            lambda f, x, n: f(x, x[None, :, 0, :3].contiguous())[0], nn.GRU(8, 3, batch_first=True)
        ),
        "GRU over words": With(
            lambda f, x, n: f(x.view(-1, 3, 8))[1].view(len(x), -1), nn.GRU(8, 3, batch_first=True)
        ),
        "RNN": With(lambda f, x, n: states(f, x[:, :3], n), nn.RNN(8, 3, bidirectional=True)),
        "RNN of relus": With(
            lambda f, x, n: f(x[:, :2])[0], nn.RNN(8, 3, nonlinearity="relu", batch_first=True)
        ),
        "a long RNN": With(lambda f, x, n: f(x.view(-1, 48, 1))[0], nn.RNN(1, 2, batch_first=True)),
        "a packed LSTM": With(packed, nn.LSTM(8, 3, 2, bidirectional=True, dropout=0.3)),
        "packed projections": With(packed, nn.LSTM(8, 3, proj_size=2, bidirectional=True)),
        "a packed GRU from a state": With(packed, nn.GRU(8, 3)),
        "LSTMCell": With(stepped, nn.LSTMCell(8, 3)),
        "GRUCell": With(stepped, nn.GRUCell(8, 3)),
        "RNNCell": With(stepped, nn.RNNCell(8, 3)),
    }


def noise():
    layers = [nn.Dropout(0.3), nn.Dropout(0.3, inplace=True), nn.Dropout1d(), nn.AlphaDropout(0.2)]
    layers += [
        nn.FeatureAlphaDropout(),
        nn.RReLU(),
        nn.Sequential(nn.Unflatten(2, (2, 4)), nn.Dropout2d()),
    ]
    return {repr(layer): With(lambda f, x, n: f(x * 2), layer) for layer in layers} | {
        "time first": lambda x: (
            F.dropout(x.transpose(0, 1).reshape(-1, 8)).view(6, -1, 8).transpose(0, 1)
        ),
        "of a weight": With(lambda w, x, n: x @ F.dropout(w), (8, 8)),
        "in attention": lambda x: F.scaled_dot_product_attention(
            heads(x), heads(x), heads(x), dropout_p=0.4
        ),
        "in attention by hand": lambda x, n: by_hand(x, n, p=0.3),
        "stochastic depth": lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.7).div_(0.7),
        "floored": lambda x: x * (0.7 + torch.rand(len(x), 1, 1)).floor_(),
        "like": lambda x: (
            x * torch.randn_like(x) + torch.rand_like(x) * x + torch.randn(len(x), 6, 8) * x
        ),
        "bernoulli": lambda x: x * torch.bernoulli(x.sigmoid()),
        "in place": lambda x: (
            x * torch.empty_like(x).normal_(1, 2) + x * torch.empty_like(x).uniform_(-2, 3)
        ),
        "normal": lambda x: x * torch.normal(x, 0.5) + x * torch.normal(1, 2, (len(x), 6, 8)),
        "randint": lambda x: x * torch.randint(2, 9, (len(x), 1, 1)),
        "gumbel_softmax": lambda x: F.gumbel_softmax(x, 0.5),
        "a distribution": lambda x: torch.distributions.Normal(x, x.exp()).rsample(),
        "checkpoints": lambda x: sum(
            checkpoint(F.dropout, x, use_reentrant=own) for own in (True, False)
        ),
        "never skipped": lambda x: x if torch.rand([]) < 0.0 else x * 2,
    }


def losses():
    each, weights = {"reduction": "none"}, torch.arange(1.0, 9)
    rows = {
        "cross_entropy": lambda a, b, n: F.cross_entropy(
            a, n, weights, ignore_index=2, label_smoothing=0.1, **each
        ),
        "soft labels": lambda a, b, n: F.cross_entropy(a, b.softmax(1), **each),
        "nll_loss": lambda a, b, n: F.nll_loss(a, n, weights, ignore_index=1, **each),
        "binary_cross_entropy": lambda a, b, n: F.binary_cross_entropy(
            saturated(a), b.sigmoid(), **each
        ),
        "with logits": lambda a, b, n: F.binary_cross_entropy_with_logits(
            a, b.sigmoid(), pos_weight=weights, **each
        ),
        "kl_div": lambda a, b, n: F.kl_div(a.log_softmax(1), b.softmax(1), **each),
        "margin_ranking_loss": lambda a, b, n: F.margin_ranking_loss(a, b, b.sign(), **each),
        "triplet_margin_loss": lambda a, b, n: F.triplet_margin_loss(a, b, a.flip(1), **each),
        "cosine_embedding_loss": lambda a, b, n: F.cosine_embedding_loss(
            a, b, b[:, 0].sign(), **each
        ),
        "gaussian_nll_loss": lambda a, b, n: F.gaussian_nll_loss(a, b, a.exp(), True, 0.5, **each),
        "multi_margin_loss": lambda a, b, n: F.multi_margin_loss(a, n, **each),
    }
    for name in [
        "mse",
        "l1",
        "smooth_l1",
        "huber",
        "soft_margin",
        "poisson_nll",
        "hinge_embedding",
        "multilabel_soft_margin",
    ]:
        rows[name] = lambda a, b, n, name=name: getattr(F, f"{name}_loss")(a, b.sign(), **each)
    return {name: row_losses(loss) for name, loss in rows.items()}


GROUPS = {
    **dict.fromkeys([views, pointwise, activations, reductions, indexing, products], SEQUENCE),
    **dict.fromkeys([signals, attention, recurrent, noise, losses], SEQUENCE),
    **dict.fromkeys([images, resampling], IMAGE),
}


class Rows(nn.Module):
    """Many rows as one module, since each export is slow. Each row's input has its own weight,
    whose gradient shows that row's backward pass."""

    def __init__(self, rows, shape):
        super().__init__()
        self.rows = list(rows.values())
        self.layers = nn.ModuleList(row for row in self.rows if isinstance(row, nn.Module))
        self.scales = nn.ParameterList(torch.rand(shape) + 0.5 for _ in rows)

    def parts(self, x, n):
        for row, scale in zip(self.rows, self.scales, strict=True):
            takes_numbers = (
                isinstance(row, With)
                or "n" in getattr(getattr(row, "__code__", None), "co_varnames", ())[:2]
            )
            y = row(x * scale, n) if takes_numbers else row(x * scale)
            yield y.reshape(x.size(0), -1).float()

    def forward(self, x, n):
        return torch.cat(list(self.parts(x, n)), 1)


def sample_for(shape, rows=5):
    generator = torch.Generator().manual_seed(1)
    x, n = (
        torch.randn(rows, *shape, generator=generator),
        torch.randint(5, (rows, 6), generator=generator),
    )
    return {"x": x.numpy(), "n": n.numpy()}
