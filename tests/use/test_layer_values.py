"""`predict --layer`, against PyTorch's forward hooks."""

import csv
import functools
import json

import numpy as np
import pytest

import singa_py
from singa_py.errors import JobError
from tests.pretrained import tiny
from tests.use.runs import command, linear, saved, train

torch = pytest.importorskip("torch")
nn = torch.nn
CHANCE = np.random.default_rng(0)
IMAGES, LABELS = CHANCE.normal(size=(21, 2, 6, 6)).astype(np.float32), np.arange(21) % 3
SEQUENCES = [CHANCE.integers(0, 9, n) for n in CHANCE.integers(1, 7, 21)]
PYTHON_MODEL = """
from singa_py import graph, nn

def model(batch, scope):
    x, same = graph.reshape(scope.input("x"), (72,)), nn.Linear(name="same", units=72)
    hidden = scope.child("body").record("hidden", graph.tanh(same(scope, same(scope, x))))
    return graph.cross_entropy(hidden, scope.ids("y"))
"""


def hooked(module, *inputs):
    """What each submodule returns, by the names that a run gives."""
    calls, hooks = {}, []
    for name, part in module.eval().named_modules():

        def note(_, __, output, name=name):
            first = output if isinstance(output, torch.Tensor) else output[0]
            calls.setdefault(name, []).append(first.detach().clone().numpy())

        hooks.append(part.register_forward_hook(note))
    module(*inputs)
    for hook in hooks:
        hook.remove()
    return {
        f"{name}#{number}" if len(own) > 1 else name: x
        for name, own in calls.items()
        for number, x in enumerate(own, 1)
    }


def assert_close(ours, theirs, name=""):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4, err_msg=name, strict=True)


def trained(folder, model, x=IMAGES, y=LABELS):
    data = {"train": {"x": x, "y": y}, "normalize": "none"}
    train(folder / "run", data, {"loss": "cross_entropy"} | model, steps=2)
    return singa_py.load(folder / "run")


def test_a_list_of_layers_by_name_and_position(tmp_path, capfd):
    convolution = {"type": "conv2d", "filters": 3, "kernel": 3}
    middle = [{"type": "relu", "name": "active"}, {"type": "max_pool2d", "kernel": 2}]
    run = trained(tmp_path, {"layers": [convolution, *middle, {"type": "flatten"}, linear(3)]})
    parts = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3)
    (module := nn.Sequential(*parts)).load_state_dict(run.state_dict())
    theirs = hooked(module, torch.tensor(IMAGES))
    assert run.layers() == ["0", "active", "2", "3", "4"]
    for layer, name in [(0, "0"), ("active", "1"), (1, "1"), ("2", "2"), (-2, "3"), ("-1", "4")]:
        assert_close(run.predict(IMAGES, layer=layer), theirs[name])
    for wrong in ("activ", 5, -6, ""):
        with pytest.raises(JobError, match="Its layers are 0, active, 2, 3, 4"):
            run.predict(IMAGES, layer=wrong)
    asked = "predict", tmp_path / "run", saved(tmp_path, x=IMAGES)["x"], "--layer", "active", "-o"
    assert command(capfd, *asked, tmp_path / "out.npy")[0] == 0
    assert command(capfd, *asked, tmp_path / "out.csv")[0] == 0
    assert_close(values := np.load(tmp_path / "out.npy"), theirs["1"])
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[:2] == ["value_0_0_0", "value_0_0_1"]
    assert (np.array(rows, np.float32) == values.reshape(21, -1)).all()


def test_an_ensemble_gives_each_member(tmp_path):
    layers = [{"type": "flatten"}, linear(4) | {"name": "hidden"}, linear(3)]
    run = trained(tmp_path, {"layers": layers, "members": 2})
    state, both = run.state_dict(), run.predict(IMAGES, layer="hidden")
    for member in range(2):
        tensors = (state[f"members.{member}.hidden.{name}"] for name in ("weight", "bias"))
        theirs = nn.functional.linear(torch.tensor(IMAGES).flatten(1), *tensors).numpy()
        assert_close(both[:, member], theirs)
        assert_close(run.predict(IMAGES, layer=f"members.{member}.1"), theirs)


def test_sequences_and_nested_layers(tmp_path, capfd):
    block, embedding = (
        {"type": "transformer", "heads": 2, "causal": False},
        {"type": "embedding", "units": 4},
    )
    layers = [embedding, block, {"type": "time_pool"}, linear(3)]
    rows = [{"x": ids.tolist(), "y": int(y)} for ids, y in zip(SEQUENCES, LABELS, strict=True)]
    (file := tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"train": str(file), "format": "sequences"}
    train(tmp_path / "run", data, {"layers": layers, "loss": "cross_entropy"}, steps=2)
    run = singa_py.load(tmp_path / "run")
    inner = nn.TransformerEncoderLayer(4, 2, 16, 0, "gelu", batch_first=True, norm_first=True)
    module = nn.Sequential(nn.Embedding(9, 4), inner)
    module.load_state_dict(run.state_dict(), strict=False)
    theirs = [hooked(module, torch.tensor(ids)[None]) for ids in SEQUENCES]
    for name in ("0", "1.norm1", "1.linear1", "1"):
        for ours, expected in zip(run.predict(SEQUENCES, layer=name), theirs, strict=True):
            assert_close(ours, expected[name][0], name)
    asked = "predict", tmp_path / "run", file, "--layer", "1", "-o"
    assert command(capfd, *asked, tmp_path / "out.npy")[0] == 2
    assert command(capfd, *asked, tmp_path / "out.csv")[0] == 0
    written = np.loadtxt(tmp_path / "out.csv", np.float32, delimiter=",", skiprows=1)
    assert written[:, 1].tolist() == [place for ids in SEQUENCES for place in range(len(ids))]
    assert_close(written[:, 2:], np.concatenate([expected["1"][0] for expected in theirs]))


@pytest.mark.parametrize("static", [True, False])
def test_a_python_model_without_an_output(static, tmp_path):
    (tmp_path / "looked_at.py").write_text(PYTHON_MODEL)
    model = {"python": f"{tmp_path}/looked_at.py:model", "static": static, "loss": None}
    run, module = trained(tmp_path, model), nn.ModuleDict({"same": nn.Linear(72, 72)})
    module.load_state_dict(run.state_dict())
    theirs = module.same(module.same(torch.tensor(IMAGES).flatten(1))).detach().numpy()
    assert run.layers(IMAGES) == ["same#1", "same#2", "body.hidden"]
    assert_close(run.predict(IMAGES, layer="same#2"), theirs)
    assert_close(run.predict(IMAGES, layer="body.hidden"), np.tanh(theirs))
    with pytest.raises(JobError, match="Name one of same#1, same#2"):
        run.predict(IMAGES, layer="same")


class Mixed(nn.Module):
    """Has in-place ops, a submodule that is called twice, and tokens that nothing reads."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        tokens, _ = self.lstm(self.relu(self.stem(x)).flatten(2).mT)
        return self.head(self.relu(self.block(tokens)[:, 0]))


@pytest.mark.slow
def test_a_pytorch_module_by_its_submodules(tmp_path):
    run = trained(tmp_path, {"torch": (module := Mixed())})
    module.load_state_dict(run.state_dict())
    theirs = hooked(module, torch.tensor(IMAGES))
    assert set(run.layers()) == set(theirs) - {""}
    for name in run.layers():
        assert_close(run.predict(IMAGES, layer=name), theirs[name], name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task"),
    [
        *((family, "classify") for family in ("bert", "gpt2", "resnet", "vit")),
        ("distilbert", "embed"),
        ("llama", "generate"),
    ],
)
def test_a_pretrained_model_by_the_names_of_transformers(family, task, tmp_path):
    settings = (
        {"id2label": dict(enumerate("012")), "pad_token_id": 39} if task == "classify" else {}
    )
    base = tiny.save_model(tmp_path / "base", family, task, **settings)
    columns = tiny.columns_for(family, task)
    job = tiny.job_for(tmp_path, columns, base, task)
    tiny.train(
        job | {"train": {"batch": 2, "steps": 1}, "updater": {"type": "sgd", "lr": 1e-30}},
        tmp_path / "run",
    )
    run, module = (
        singa_py.load(tmp_path / "run"),
        tiny.auto_class(family, task).from_pretrained(base),
    )
    moved = {name: x for name, x in run.state_dict().items() if "running" in name}
    module.load_state_dict(moved, strict=False)
    is_text = family not in tiny.PICTURE_FAMILIES
    x = [np.array(row, None if is_text else np.float32) for row in columns["x"][:2]]
    theirs = [hooked(module, torch.tensor(row)[None]) for row in x]
    # ViT's modules have other names than its files have, and the embedder lacks the prefix.
    renamed = {"vit.encoder.layer": "vit.layers", "distilbert.": ""}
    names = {
        x: functools.reduce(lambda y, pair: y.replace(*pair), renamed.items(), x)
        for x in run.layers()
    }
    names = {x: own for x, own in names.items() if family != "vit" or own in theirs[0]}
    assert len(names) > 8
    for name in list(names)[::-3]:
        values = run.predict({"x": x if is_text else np.stack(x)}, layer=name)
        for ours, expected in zip(values, theirs, strict=True):
            expected = expected[names[name]][0]
            # transformers scores every token, and then picks the last.
            assert_close(ours, expected[-1] if name == "score" else expected, name)
