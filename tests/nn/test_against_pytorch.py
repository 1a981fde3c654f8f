"""Every layer and loss, trained beside PyTorch from the same weights on the same grains."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

import singa_py
from tests.reference import normal

torch = pytest.importorskip("torch", reason="needs the extra `peers`")
nn, F = torch.nn, torch.nn.functional
save_file = pytest.importorskip("safetensors.torch").save_file

COUNT, BATCH, GRAIN, STEPS, RATE, DECAY = 20, 11, 4, 4, 0.1, 0.05
RANDOM = np.random.default_rng(0)
VECTORS, IMAGES, SERIES = normal(1, COUNT, 7), normal(2, COUNT, 2, 6, 5), normal(3, COUNT, 5, 6)
IDS, NEXT_IDS = RANDOM.integers(0, 9, (2, COUNT, 5))
LABELS, BITS = RANDOM.integers(0, 3, COUNT), RANDOM.integers(0, 2, (COUNT, 3))


class Wired(nn.Module):
    """Named modules, and a function that joins them."""

    def __init__(self, wiring, **modules):
        super().__init__()
        self.wiring = wiring
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.wiring(self, x)


class FrozenStatistics(nn.BatchNorm1d):
    """Stays in evaluation mode, with a variance small enough for results above 6."""

    def __init__(self, channels):
        super().__init__(channels)
        self.running_mean.normal_(0, 0.1)
        self.running_var.uniform_(0.01, 0.1)

    def train(self, mode=True):
        return super().train(False)


def cross_entropy(**options):
    """Like each peer loss: a grain's summed loss, and its weight."""

    def loss(scores, labels, mask):
        scores, labels = scores.reshape(-1, scores.shape[-1]), labels.reshape(-1)
        weights = (labels != options.get("ignore_index", -100)) * mask.reshape(-1)
        if "weight" in options:
            weights = weights * options["weight"][labels.clamp(0)]
        each = F.cross_entropy(scores, labels, reduction="none", **options)
        return (each * mask.reshape(-1)).sum(), weights.sum()

    return loss


def of_each_output(function, **options):
    def loss(output, targets, mask):
        each = function(output, targets.double(), reduction="none", **options).mean(-1)
        return (each * mask).sum(), mask.sum()

    return loss


class Case(NamedTuple):
    layers: list
    peer: Callable
    x: np.ndarray = VECTORS
    y: np.ndarray = LABELS
    loss: object = "cross_entropy"
    peer_loss: Callable = cross_entropy()
    mask: np.ndarray | None = None


def layer(kind, **keys):
    return {"type": kind, **keys}


def linear(units, **keys):
    return layer("linear", units=units, **keys)


def block(**options):
    return nn.TransformerEncoderLayer(6, 2, dropout=0.0, batch_first=True, **options)


def tied():
    model = Wired(
        lambda m, x: m.out(m.rows(x).tanh()), rows=nn.Embedding(9, 6), out=nn.Linear(6, 9)
    )
    model.out.weight = model.rows.weight
    return model


def positions():
    return Wired(lambda m, x: x + m.at.weight, at=nn.Embedding(5, 6))


def masked_attention(m, x):
    memory, scores = m.memory(x), m.scores(x)
    added = scores.masked_fill(scores <= 0, -torch.inf).repeat_interleave(2, 0)
    return m.mix(x, memory, memory, attn_mask=added, need_weights=False)[0]


def initial(linear, x):
    """For each of four layers and directions."""
    return linear(x.flatten(1)).unflatten(1, (4, -1)).transpose(0, 1).contiguous()


FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)
SERIES_TO_SERIES = {
    "x": SERIES,
    "y": normal(4, COUNT, 5, 6),
    "loss": "mse",
    "peer_loss": of_each_output(F.mse_loss),
}
CASES = {
    "local_response_and_unpadded_mean": Case(
        [
            layer("conv2d", filters=19, kernel=[1, 2]),
            layer("local_response_norm", size=5, alpha=3, beta=0.6, k=0.5),
            layer("avg_pool2d", kernel=[3, 2], stride=[2, 1], padding=1, count_padding=False),
            layer("conv2d", filters=2, kernel=1),
            layer("local_response_norm", size=7, alpha=1),
            layer("flatten"),
            layer("softmax"),
            linear(3),
        ],
        lambda: nn.Sequential(
            nn.Conv2d(2, 19, (1, 2)),
            nn.LocalResponseNorm(5, 3, 0.6, 0.5),
            nn.AvgPool2d((3, 2), (2, 1), 1, count_include_pad=False),
            nn.Conv2d(19, 2, 1),
            nn.LocalResponseNorm(7, 1),
            nn.Flatten(),
            nn.Softmax(-1),
            nn.Linear(30, 3),
        ),
        x=IMAGES,
    ),
    "activations": Case(
        [
            linear(9),
            layer("gelu"),
            layer("layer_norm"),
            layer("tanh"),
            linear(5),
            layer("relu"),
            linear(3),
        ],
        lambda: nn.Sequential(
            nn.Linear(7, 9),
            nn.GELU(),
            nn.LayerNorm(9),
            nn.Tanh(),
            nn.Linear(9, 5),
            nn.ReLU(),
            nn.Linear(5, 3),
        ),
    ),
    "norms within an example": Case(
        [
            layer("conv2d", filters=6, kernel=2),
            layer("group_norm", groups=2),
            layer("silu"),
            layer("instance_norm", affine=True, eps=0.1),
            layer("leaky_relu", negative_slope=0.2),
            layer("instance_norm"),
            layer("elu", alpha=0.5),
            layer("rms_norm"),
            layer("softplus", beta=2),
            layer("flatten"),
            linear(3),
        ],
        lambda: nn.Sequential(
            nn.Conv2d(2, 6, 2),
            nn.GroupNorm(2, 6),
            nn.SiLU(),
            nn.InstanceNorm2d(6, 0.1, affine=True),
            nn.LeakyReLU(0.2),
            nn.InstanceNorm2d(6),
            nn.ELU(0.5),
            nn.RMSNorm(4, torch.finfo(torch.float32).eps),
            nn.Softplus(2),
            nn.Flatten(),
            nn.Linear(120, 3),
        ),
        IMAGES,
    ),
    "waves, running sums and a stopped gradient": Case(
        [
            linear(3, name="a"),
            layer("sin"),
            layer("cumsum"),
            layer("erf", name="b"),
            layer("cos", inputs=["a"]),
            layer("stop_gradient", name="c"),
            layer("add", inputs=["b", "c"]),
        ],
        lambda: Wired(
            lambda m, x: m.a(x).sin().cumsum(-1).erf() + m.a(x).cos().detach(), a=nn.Linear(7, 3)
        ),
    ),
    "batch_norm of vectors": Case(
        [linear(5), layer("batch_norm", momentum=0.3), layer("sigmoid"), linear(3)],
        lambda: nn.Sequential(
            nn.Linear(7, 5), nn.BatchNorm1d(5, momentum=0.3), nn.Sigmoid(), nn.Linear(5, 3)
        ),
    ),
    "frozen statistics": Case(
        [linear(5), layer("batch_norm", frozen_statistics=True), layer("relu6"), linear(3)],
        lambda: nn.Sequential(nn.Linear(7, 5), FrozenStatistics(5), nn.ReLU6(), nn.Linear(5, 3)),
    ),
    "residual": Case(
        [
            layer("conv2d", filters=2, kernel=3, padding=1, name="conv"),
            layer("batch_norm", name="norm"),
            layer("add", inputs=["x", "norm"], name="sum"),
            layer("concat", inputs=["sum", "conv"]),
            layer("avg_pool2d", kernel=3, stride=2, padding=1),
            layer("max_pool2d", kernel=2),
            layer("flatten"),
            linear(3, name="out"),
        ],
        lambda: Wired(
            lambda m, x: m.out(
                F.max_pool2d(
                    F.avg_pool2d(torch.cat([x + m.norm(c := m.conv(x)), c], 1), 3, 2, 1), 2
                ).flatten(1)
            ),
            conv=nn.Conv2d(2, 2, 3, padding=1),
            norm=nn.BatchNorm2d(2),
            out=nn.Linear(4, 3),
        ),
        IMAGES,
    ),
    "lstm": Case(
        [layer("lstm", units=3, last=True, name="rnn")],
        lambda: Wired(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(6, 3, batch_first=True)),
        SERIES,
    ),
    "stacked lstm in both directions, from a state": Case(
        [
            layer("flatten", name="flat"),
            linear(12, name="state"),
            linear(12, name="cell", inputs=["flat"]),
            layer(
                "lstm",
                units=3,
                layers=2,
                bidirectional=True,
                name="rnn",
                inputs=["x", "state", "cell"],
            ),
        ],
        lambda: Wired(
            lambda m, x: m.rnn(x, (initial(m.state, x), initial(m.cell, x)))[0],
            state=nn.Linear(30, 12),
            cell=nn.Linear(30, 12),
            rnn=nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True),
        ),
        **SERIES_TO_SERIES,
    ),
    "final states of a stacked gru in both directions": Case(
        [layer("gru", units=4, layers=3, bidirectional=True, last=True, name="rnn")],
        lambda: Wired(
            lambda m, x: torch.cat(m.rnn(x)[1][-2:].unbind(), 1),
            rnn=nn.GRU(6, 4, 3, batch_first=True, bidirectional=True),
        ),
        SERIES,
    ),
    "gru with a mask": Case(
        [layer("gru", units=6, bias=False, name="rnn")],
        lambda: Wired(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(6, 6, bias=False, batch_first=True)),
        **SERIES_TO_SERIES,
        mask=IDS > 2,
    ),
    "positions": Case([layer("positions", name="at")], positions, **SERIES_TO_SERIES),
    "attention": Case(
        [layer("attention", heads=3, name="mix")],
        lambda: Wired(
            lambda m, x: m.mix(x, x, x, attn_mask=FUTURE)[0],
            mix=nn.MultiheadAttention(6, 3, batch_first=True),
        ),
        **SERIES_TO_SERIES,
    ),
    "transformer": Case(
        [layer("transformer", heads=2, name="b")],
        lambda: Wired(
            lambda m, x: m.b(x, FUTURE),
            b=block(dim_feedforward=24, activation="gelu", norm_first=True),
        ),
        **SERIES_TO_SERIES,
    ),
    "attention to a narrower memory, with a mask and a bias": Case(
        [
            linear(4, name="memory"),
            linear(5, name="scores", inputs=["x"]),
            layer("relu", name="open"),
            layer(
                "attention",
                heads=2,
                causal=False,
                name="mix",
                inputs=["x", "open", "memory", "scores"],
                takes=["mask", "memory", "bias"],
            ),
        ],
        lambda: Wired(
            masked_attention,
            memory=nn.Linear(6, 4),
            scores=nn.Linear(6, 5),
            mix=nn.MultiheadAttention(6, 2, kdim=4, vdim=4, batch_first=True),
        ),
        **SERIES_TO_SERIES,
    ),
    "PyTorch's decoder": Case(
        [
            linear(6, name="memory"),
            layer("transformer", heads=2, hidden=7, inputs=["x", "memory"], name="b"),
        ],
        lambda: Wired(
            lambda m, x: m.b(x, m.memory(x), FUTURE),
            memory=nn.Linear(6, 6),
            b=nn.TransformerDecoderLayer(6, 2, 7, 0.0, "gelu", batch_first=True, norm_first=True),
        ),
        **SERIES_TO_SERIES,
    ),
    "PyTorch's encoder": Case(
        [
            layer(
                "transformer", heads=2, hidden=7, causal=False, activation="relu", norm_first=False
            )
        ],
        lambda: nn.Sequential(block(dim_feedforward=7)),
        **SERIES_TO_SERIES,
    ),
    "tied embedding, ignored labels": Case(
        [
            layer("embedding", units=6, name="rows"),
            layer("tanh"),
            linear(9, name="out", tie="rows"),
        ],
        tied,
        IDS,
        NEXT_IDS - (NEXT_IDS == 0),
        {"type": "cross_entropy", "ignore_index": -1},
        cross_entropy(ignore_index=-1),
    ),
    "sparse embedding, masked labels": Case(
        [layer("embedding", rows=40, units=9, sparse=True, decay_scale=0)],
        lambda: nn.Sequential(nn.Embedding(40, 9)),
        IDS * 4,
        NEXT_IDS,
        mask=IDS > 2,
    ),
    "class weights, smoothing, scales": Case(
        [linear(4, lr_scale=3, decay_scale=0.5), linear(4, frozen=True), linear(3)],
        lambda: nn.Sequential(
            nn.Linear(7, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)
        ),
        loss={"type": "cross_entropy", "class_weights": [0.5, 2, 1], "label_smoothing": 0.2},
        peer_loss=cross_entropy(weight=torch.tensor([0.5, 2, 1]).double(), label_smoothing=0.2),
    ),
    "soft labels": Case(
        [linear(3)],
        lambda: nn.Sequential(nn.Linear(7, 3)),
        y=RANDOM.dirichlet([1, 1, 1], COUNT),
        loss={
            "type": "cross_entropy",
            "soft_labels": True,
            "class_weights": [0.5, 2, 1],
            "label_smoothing": 0.2,
        },
        peer_loss=lambda scores, labels, mask: (
            F.cross_entropy(scores, labels, torch.tensor([0.5, 2, 1]), label_smoothing=0.2)
            * len(labels),
            len(labels),
        ),
    ),
    "l1": Case(
        [linear(6)],
        lambda: nn.Sequential(nn.Linear(7, 6)),
        y=normal(5, COUNT, 6),
        loss="l1",
        peer_loss=of_each_output(F.l1_loss),
    ),
    "huber with a mask": Case(
        [linear(2)],
        lambda: nn.Sequential(nn.Linear(7, 2)),
        y=normal(5, COUNT, 2),
        loss={"type": "huber", "delta": 0.7},
        peer_loss=of_each_output(F.huber_loss, delta=0.7),
        mask=LABELS > 0,
    ),
    "binary, of scores": Case(
        [linear(3)],
        lambda: nn.Sequential(nn.Linear(7, 3)),
        y=BITS,
        loss={"type": "binary_cross_entropy", "pos_weight": 2.5},
        peer_loss=of_each_output(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor(2.5)),
    ),
    "binary, after a sigmoid": Case(
        [linear(3), layer("sigmoid")],
        lambda: nn.Sequential(nn.Linear(7, 3), nn.Sigmoid()),
        y=BITS,
        loss="binary_cross_entropy",
        peer_loss=of_each_output(F.binary_cross_entropy),
    ),
}


def grain_loss(case, model, rows):
    x = torch.tensor(case.x[rows])
    output = model(x.double() if x.is_floating_point() else x)
    mask = torch.ones(output.shape[:-1]) if case.mask is None else torch.tensor(case.mask[rows])
    return case.peer_loss(output, torch.tensor(case.y[rows]), mask.double())


def train_peer(case, model):
    """The meaning of a step, written out: each grain alone, and one move of running statistics."""
    scales = {keys.get("name", str(i)): keys for i, keys in enumerate(case.layers)}
    groups = [
        {
            "params": [p],
            "lr": RATE * keys.get("lr_scale", 1),
            "weight_decay": DECAY * keys.get("decay_scale", 1),
        }
        for name, p in model.named_parameters()
        if (keys := scales[name.partition(".")[0]])
    ]
    optimizer = torch.optim.SGD(groups)
    for step in range(STEPS):
        batch = range(COUNT)[step % 2 * BATCH :][:BATCH]
        before = {name: x.clone() for name, x in model.named_buffers() if "running" in name}
        results, moved = [], []
        for rows in (list(batch[i : i + GRAIN]) for i in range(0, len(batch), GRAIN)):
            has_statistics = len(rows) > 1 or case.x.ndim > 2
            for name, x in before.items():
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, x.clone())
            results.append(grain_loss(case, model.train(has_statistics), rows))
            moved += (
                [{name: model.get_buffer(name) for name in before}] * len(rows) * has_statistics
            )
        losses, weights = zip(*results, strict=True)
        optimizer.zero_grad()
        (sum(losses) / sum(weights)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        for name in before:
            model.get_buffer(name).copy_(sum(each[name] for each in moved) / len(moved))


@pytest.mark.parametrize("name", CASES)
def test_training_ends_at_pytorchs_weights(name, tmp_path):
    torch.manual_seed(0)
    case = CASES[name]
    model = case.peer()
    save_file({key: x.clone() for key, x in model.state_dict().items()}, tmp_path / "start")
    split = {"x": case.x, "y": case.y, "mask": case.mask}
    job = {
        "data": {"train": split, "test": split, "normalize": "none"},
        "model": {"layers": case.layers, "loss": case.loss, "init_from": tmp_path / "start"},
        "train": {"batch": BATCH, "grain": GRAIN, "steps": STEPS, "shuffle": False},
        "updater": {"type": "sgd", "lr": RATE, "weight_decay": DECAY, "clip_norm": 0.3},
    }
    result = singa_py.train(job, tmp_path / "run")
    train_peer(case, model.double())
    ours = load_file(tmp_path / "run/model.safetensors")
    for key, expected in model.state_dict().items():
        if "num_batches_tracked" not in key:
            np.testing.assert_allclose(ours[key], expected, atol=3e-6, err_msg=key)
    loss, weight = grain_loss(case, model.eval(), list(range(COUNT)))
    assert result["test"]["loss"] == pytest.approx((loss / weight).item(), rel=1e-5)
    case.peer().load_state_dict({key: torch.tensor(x) for key, x in ours.items()}, strict=True)
