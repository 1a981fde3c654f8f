"""A job's data and loss on a module, against the same steps in PyTorch."""

import copy
import json
import struct

import numpy as np
import pytest

import singa_py
from singa_py import JobError

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
RATE, BATCH = 0.1, 8


def train(out, module, split, loss=None, *, data=(), model=(), **keys):
    job = {
        "data": {"train": split, **dict(data)},
        "model": {"torch": module, "loss": loss, **dict(model)},
        "train": {"batch": BATCH, "epochs": 1, "shuffle": False, **keys},
        "updater": {"type": "sgd", "lr": RATE},
    }
    return singa_py.train(job, out, threads=1)


def assert_trains_as(run, module, loss_of, *columns):
    """`loss_of` takes the module and a batch of each column."""
    reference = copy.deepcopy(module)
    updater = torch.optim.SGD(reference.parameters(), RATE)
    for batch in zip(*(column.split(BATCH) for column in columns), strict=True):
        updater.zero_grad()
        loss_of(reference, *batch).backward()
        updater.step()
    module.load_state_dict(singa_py.load(run).state_dict(), strict=True)
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Everything(nn.Module):
    """Has each kind of entry that a state dict can have."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen, self.unused = (nn.Linear(3, 3) for _ in range(4))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm, self.temperature = nn.BatchNorm1d(3), nn.Parameter(torch.tensor(2.0))
        self.register_buffer("shift", torch.randn(3))
        self.register_buffer("is_kept", torch.tensor([True, True, False]))
        self.register_buffer("scale", torch.rand(3), persistent=False)

    def forward(self, x):
        x = self.norm(self.first((x - self.shift) * self.scale)).tanh() * self.is_kept
        return self.frozen(self.second(x)) / self.temperature


def cross_entropy(module, x, y):
    return F.cross_entropy(module(x), y)


def test_the_model_is_the_state_dict_and_init_from_takes_one(tmp_path, capfd):
    from safetensors.torch import load_file

    module, x, y = Everything(), torch.randn(24, 3), torch.arange(24) % 3
    dataset, before = torch.utils.data.TensorDataset(x, y), copy.deepcopy(module.state_dict())
    train(tmp_path / "a", module, dataset, "cross_entropy")
    assert f"train.grain is {BATCH}" in capfd.readouterr().out
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert_trains_as(tmp_path / "a", module, cross_entropy, x, y)
    stored = load_file(path := tmp_path / "a" / "model.safetensors")
    torch.testing.assert_close(stored, dict(module.state_dict()), atol=0, rtol=0)
    assert stored["norm.num_batches_tracked"] == 3
    with pytest.raises(JobError, match=r"(?s)different job.*manual_seed.*job\.toml"):
        train(tmp_path / "a", module, dataset, "cross_entropy")

    other = Everything()
    other.scale, shift = module.scale, other.shift.clone()
    train(tmp_path / "b", other, dataset, "cross_entropy", model={"init_from": path})
    assert torch.equal(other.shift, shift)
    assert_trains_as(tmp_path / "b", module, cross_entropy, x, y)


def by_token(module, x, y):
    return F.cross_entropy(module(x).transpose(1, 2), y)


@pytest.mark.parametrize(
    ("make", "x", "y", "loss", "in_pytorch"),
    [
        # Three classes on three rows: only the last layer tells the axes apart.
        (lambda: nn.Conv2d(2, 3, 1), (2, 3, 4), (3, 4), "cross_entropy", cross_entropy),
        (lambda: nn.Linear(2, 3), (3, 2), (3,), "cross_entropy", by_token),
        (
            lambda: nn.Sequential(nn.Linear(2, 1), nn.Sigmoid(), nn.Flatten(0)),
            *((2,), (), "binary_cross_entropy"),
            lambda module, x, y: F.binary_cross_entropy(module(x), (y > 0).float()),
        ),
        pytest.param(
            *(lambda: nn.Conv1d(2, 2, 1), (2, 5), (2, 5), "huber"),
            lambda module, x, y: F.huber_loss(module(x), y.float()),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["channels", "tokens", "sigmoid", "huber"],
)
def test_losses(tmp_path, make, x, y, loss, in_pytorch):
    module, x, y = make(), torch.randn(16, *x), torch.randint(3, (16, *y))
    train(tmp_path, module, (x, y > 0 if loss.startswith("binary") else y), loss)
    assert_trains_as(tmp_path, module, in_pytorch, x, y)
    if in_pytorch is cross_entropy:
        assert (singa_py.load(tmp_path).predict(x).values == module(x).argmax(1).numpy()).all()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.users, self.head = nn.Embedding(9, 4), nn.Embedding(5, 4), nn.Linear(4, 3)

    def forward(self, input_ids, user, mask, labels=None):
        words = self.words(input_ids).masked_fill(~mask[..., None], 0)
        logits = self.head(words.sum(1) + self.users(user))
        loss = None if labels is None else F.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits}


@pytest.mark.parametrize("loss", [None, "cross_entropy"])
def test_arguments_are_columns_by_name(tmp_path, capfd, loss):
    module = Tagger()
    columns = {"input_ids": torch.randint(9, (16, 3)), "user": torch.randint(5, (16,))}
    columns |= {"mask": torch.rand(16, 3) < 0.7, "label": torch.arange(16) % 3}
    np.savez(path := tmp_path / "set.npz", row=np.arange(16), **columns)
    result = train(tmp_path / "run", module, path, loss, data={"test": path})
    assert "no such argument: row." in capfd.readouterr().out
    assert_trains_as(tmp_path / "run", module, lambda net, *x: net(*x)["loss"], *columns.values())
    run, expected = singa_py.load(tmp_path / "run"), module(*columns.values())
    assert run.evaluate(columns)["loss"] == run.evaluate()["loss"] == result["test"]["loss"]
    assert result["test"]["loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    del columns["label"]
    predicted, logits = run.predict(columns), expected["logits"].detach()
    ours, theirs = (
        (predicted.probabilities, logits.softmax(1)) if loss else (predicted.values, logits)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    del columns["mask"]
    with pytest.raises(JobError, match="needs the column 'mask'"):
        run.predict(columns)


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(6, 3, sparse=True), nn.Embedding(4, 3)

    def forward(self, user, item):
        return self.users(user) * self.items(item)


def test_a_tuple_gives_the_arguments_in_order(tmp_path):
    module, split = Ratings(), tuple(torch.randint(n, (16,)) for n in (6, 4, 3))
    result = train(tmp_path, module, split, "cross_entropy", data={"test": split})
    assert_trains_as(tmp_path, module, lambda net, a, b, y: F.cross_entropy(net(a, b), y), *split)
    run = singa_py.load(tmp_path)
    assert run.evaluate(split)["loss"] == result["test"]["loss"]
    assert run.predict(split[:2]).values.tolist() == module(*split[:2]).argmax(1).tolist()


def test_idx_pictures_get_channels_and_a_scaling_is_told(tmp_path, capfd):
    x, y = torch.randint(256, (16, 3, 4), dtype=torch.uint8), torch.arange(16) % 2
    (tmp_path / "x").write_bytes(struct.pack(">4I", 0x803, *x.shape) + x.numpy().tobytes())
    module = nn.Sequential(nn.Conv2d(1, 2, (3, 4)), nn.Flatten())
    split, data = {"x": tmp_path / "x", "y": y}, {"normalize": "standard"}
    told = train(tmp_path / "run", module, split, "cross_entropy", data=data)["normalize"]
    assert f"with shift = [{told['shift'][0]:.6g}]" in capfd.readouterr().out
    scaled = (x[:, None] - told["shift"][0]) / told["scale"][0]
    assert_trains_as(tmp_path / "run", module, cross_entropy, scaled, y)


@pytest.mark.parametrize("normalize", [None, pytest.param("standard", marks=pytest.mark.slow)])
def test_the_weights_serve_a_tables_own_numbers(tmp_path, capfd, normalize):
    x, module = torch.rand(16, 2) + 1, nn.Linear(2, 1)
    table = {"a": x[:, 0].tolist(), "b": x[:, 1].tolist(), "price": (5 * x[:, 0]).tolist()}
    data = {"target": "price", "normalize": normalize}
    told = train(tmp_path, module, table, "mse", data=data)["normalize"]
    printed, run = capfd.readouterr().out, singa_py.load(tmp_path)
    target = json.loads((tmp_path / "model.json").read_text())["encoding"]["target"]
    assert (target is None) == (normalize is None) == ("multiply its output" not in printed)
    module.load_state_dict(run.state_dict())
    output = module((x - torch.tensor(told["shift"])) / torch.tensor(told["scale"])).detach()[:, 0]
    if target:
        assert f"by {target['scale']!r} and add {target['shift']!r}" in printed
        output = output * target["scale"] + target["shift"]
    np.testing.assert_allclose(run.predict(table).values, output, rtol=1e-4)


@pytest.mark.slow
def test_text(tmp_path):
    (tmp_path / "text").write_text("abc" * 40)
    module, data = nn.Embedding(3, 3), {"format": "text", "context": 4}
    train(tmp_path / "run", module, tmp_path / "text", "cross_entropy", data=data, epochs=20)
    assert singa_py.load(tmp_path / "run").sample("a", length=5, temperature=0) == "abcabc"


X, Y = np.ones((8, 3, 3), np.float32), np.zeros((8, 3), np.int64)


@pytest.mark.parametrize(
    ("module", "keys", "message"),
    [
        (3, {}, "model.torch: gives a int"),
        (lambda: 1 // 0, {}, "model.torch: ZeroDivisionError"),
        ("net.py", {}, "model.torch: must name a file"),
        (nn.PReLU(), {"model": {"options": {"a": 1}}}, "model.options: .*built already"),
        (nn.PReLU(), {"model": {"python": "a.py:f"}}, "does not go with model"),
        (nn.PReLU(), {"loss": "contrastive_divergence"}, "model.loss: .*rbm"),
        (nn.Conv1d(3, 3, 1), {"split": (X, Y[:, :2])}, "must lack just one axis"),
        (nn.Conv1d(3, 3, 1), {"split": X}, "needs targets"),
        (nn.LayerNorm(3), {}, "may lie along 2 axes"),
    ],
)
def test_refusals(tmp_path, module, keys, message):
    with pytest.raises(JobError, match=message):
        train(tmp_path / "run", module, **{"split": (X, Y), "loss": "cross_entropy"} | keys)
    assert not (tmp_path / "run").exists()
