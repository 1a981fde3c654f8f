"""`singa-py export`, with ONNX Runtime as the judge."""

import csv
import json
import re
import sys
import tomllib
import typing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import singa_py
from singa_py.launch.cli.commands import _commands
from singa_py.nn.layer_list import AnyLayer

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "configs"
ROWS = 16
random = np.random.default_rng(0)


def layer(kind, **keys):
    return {"type": kind, **keys}


def train(folder, data, model):
    """A few large steps, which move every tensor well away from where it starts."""
    job = {
        "data": data,
        "model": model,
        "train": {"batch": 8, "grain": 4, "steps": 3},
        "updater": {"type": "adam", "lr": 0.01},
    }
    singa_py.train(job, folder / "run", threads=1)
    return folder / "run"


def export(run, out):
    return _commands(["export", str(run), str(out)], standalone_mode=False)


def check(run, inputs, data=None):
    """Compares ONNX Runtime on `inputs` with `predict` on the same examples; gives the model."""
    out = run.parent / "model.onnx"
    assert export(run, out) == 0
    onnx.checker.check_model(out, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(out, options)
    found = singa_py.load(run).predict(inputs if data is None else data)
    name = "values" if found.probabilities is None else "probabilities"
    expected = getattr(found, name)
    assert np.ptp(expected[:7], axis=0).max() > 1e-3, "the examples must matter"
    assert [output.name for output in session.get_outputs()] == [name, "scores"]
    assert {given.name for given in session.get_inputs()} == set(inputs)
    for rows in (1, 7):
        first, _ = session.run(None, {name: x[:rows] for name, x in inputs.items()})
        np.testing.assert_allclose(first, expected[:rows], rtol=0, atol=1e-4, strict=True)
    return onnx.load(out)


def metadata(model):
    return {entry.key: json.loads(entry.value) for entry in model.metadata_props}


def numbers(*shape):
    """With a shift and a scale of their own along every axis."""
    x = random.normal(size=(ROWS, *shape)) * random.uniform(1, 9, shape)
    return (x + random.uniform(-20, 20, shape)).astype(np.float32)


# The inputs, and layers that a flatten and a linear layer follow.
STACKS = {
    "vectors": (
        numbers(5),
        [
            layer("linear", units=6, name="a"),
            layer("batch_norm", momentum=0.5),
            layer("gelu", name="b"),
            layer("linear", units=6, bias=False),
            layer("gelu", approximate="tanh"),
            layer("dropout"),
            layer("layer_norm", eps=0.1),
            layer("tanh", name="c", scale=1.7, slope=0.6),
            layer("sigmoid", inputs=["a"], name="d"),
            layer("add", inputs=["b", "c", "d"], name="e"),
            layer("rbm", units=6, phase="evaluation"),
            layer("linear", units=6, transpose=True, tensors={"weight": {"name": "3.weight"}}),
            layer("softmax", name="f"),
            layer("concat", inputs=["e", "f", "x"]),
        ],
    ),
    "images": (
        numbers(3, 9, 8),
        [
            layer("conv2d", filters=4, kernel=[3, 2], stride=[1, 2], padding=[2, 1]),
            layer("batch_norm", eps=0.1),
            layer("max_pool2d", kernel=[3, 2], stride=[2, 1], padding=[1, 0], name="a"),
            layer("relu", name="b"),
            layer("concat", inputs=["a", "b"]),
            layer("tanh", scale=9),
            layer("relu6"),
            layer("avg_pool2d", kernel=[2, 3], padding=1),
            layer("local_response_norm", size=3, alpha=0.5, beta=0.6, k=2),
            layer("avg_pool2d", kernel=2, padding=1, count_padding=False),
        ],
    ),
    "resized images": (
        numbers(4, 5, 4),
        [
            layer("conv2d", filters=8, kernel=[2, 3], groups=4, dilation=[1, 2], padding="same"),
            layer("conv2d", filters=4, kernel=3, padding=1, padding_mode="reflect"),
            layer("conv_transpose2d", filters=6, kernel=3, stride=2, groups=2, padding=[1, 0]),
            layer("upsample", scale_factor=[1.3, 2]),
            layer("pad", padding=[2, -1, 0, 1], value=0.5),
            layer("upsample", size=[9, 20], mode="bilinear"),
            layer("pad", padding=[2, 1], mode="circular"),
            layer("adaptive_max_pool2d", size=[4, 5]),
            layer("pad", padding=1, mode="replicate"),
            layer("adaptive_avg_pool2d", size=[4, 3]),
        ],
    ),
    "signals": (
        numbers(9, 3),
        [
            layer("transpose"),
            layer("conv1d", filters=4, kernel=3, stride=2, padding=2, dilation=2),
            layer("conv_transpose1d", filters=4, kernel=2, stride=3, dilation=2, output_padding=2),
            layer("max_pool1d", kernel=3, stride=1, padding=1),
            layer("avg_pool1d", kernel=2, padding=1, count_padding=False),
            layer("upsample", scale_factor=2, mode="linear", align_corners=True),
            layer("adaptive_max_pool1d", size=6),
            layer("adaptive_avg_pool1d", size=4),
        ],
    ),
    "sequences": (
        numbers(5, 3),
        [
            layer("lstm", units=4),
            layer("positions"),
            layer("attention", heads=2, causal=False),
            layer("transformer", heads=2, activation="relu", norm_first=False, dropout=0.1),
            layer("batch_norm"),
        ],
    ),
    "recurrent layers": (
        np.random.default_rng(2).normal(size=(ROWS, 5, 4)).astype(np.float32),
        [
            layer("gru", units=4, layers=2, bidirectional=True, dropout=0.2),
            layer("lstm", units=3, bias=False),
            layer("gru", units=8, last=True, bias=False),
        ],
    ),
    "activations and norms": (
        numbers(4, 3, 5),
        [
            layer("group_norm", groups=2, eps=0.1),
            layer("silu"),
            layer("cumsum", axis=1),
            layer("sin"),
            layer("instance_norm", affine=True),
            layer("leaky_relu", negative_slope=0.3),
            layer("elu", alpha=1.7),
            layer("rms_norm"),
            layer("stop_gradient"),
            layer("gaussian_noise", std=1),
            layer("erf"),
            layer("softplus", beta=3),
            layer("cos"),
        ],
    ),
    "ids": (random.integers(0, 9, (ROWS, 2)), [layer("embedding", units=3, sparse=True)]),
    "time_pool": (
        random.integers(0, 9, (ROWS, 4)),
        [layer("embedding", units=3), layer("positions", rows=6), layer("time_pool")],
    ),
    "embedding_bag": (
        random.integers(0, 9, (ROWS, 4)),
        [layer("embedding_bag", units=3, mode="sqrt")],
    ),
    "numbers": (
        np.random.default_rng(1).normal(size=(ROWS, 3)).astype(np.float32),
        [layer("piecewise_linear", bins=5, units=2, std=1), layer("scale", initial=2)],
    ),
    "one_hot": (
        random.integers(0, 9, (ROWS, 2)),
        [layer("one_hot", classes=11), layer("gru", units=4, separate_gates=True)],
    ),
}
ENDING = [layer("flatten"), layer("linear", units=3)]
TARGETS = np.random.default_rng(0).normal(size=(ROWS, 3)).astype(np.float32)


def test_every_type_of_layer_is_tried():
    tried = {x["type"] for _, layers in STACKS.values() for x in layers + ENDING}
    assert tried == {kind.__struct_config__.tag for kind in typing.get_args(AnyLayer)}


@pytest.mark.parametrize("name", STACKS)
def test_layers(name, tmp_path):
    x, layers = STACKS[name]
    data = {"train": {"x": x, "y": TARGETS}}
    check(train(tmp_path, data, {"layers": layers + ENDING, "loss": "mse"}), {"x": x})


def model_of(job):
    return tomllib.loads(job.read_text())["model"]


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet"])
def test_fashion_jobs(name, tmp_path, request):
    folder = CONFIGS if name == "resnet" else request.getfixturevalue("shared") / "jobs"
    brightness = np.linspace(40, 256, ROWS).astype(int)[:, None, None]
    x = random.integers(0, brightness, (ROWS, 28, 28)).astype(np.uint8)
    data = {"train": {"x": x, "y": np.arange(ROWS) % 10}}
    run = train(tmp_path, data, model_of(folder / f"fashion-{name}.toml"))
    model = check(run, {"x": x[:, None].astype(np.float32)}, x)
    assert metadata(model)["classes"] == list(range(10))


@pytest.mark.parametrize("name", ["lstm", "transformer"])
def test_text_jobs(name, tmp_path):
    vocabulary = "".join(map(chr, range(48, 48 + 65)))
    (tmp_path / "text.txt").write_text(vocabulary * 3)
    data = {"train": tmp_path / "text.txt", "format": "text", "context": 64}
    run = train(tmp_path, data, model_of(CONFIGS / f"shakespeare-{name}.toml"))
    model = check(run, {"x": random.integers(0, 65, (7, 64))})
    assert metadata(model)["classes"] == list(vocabulary)
    if name == "transformer":
        assert [list(tensor.dims) for tensor in model.graph.initializer].count([65, 128]) == 1


@pytest.mark.parametrize("units", [1, 3])
def test_yes_or_no(units, tmp_path):
    x, layers = numbers(4), [layer("linear", units=units), layer("sigmoid")]
    data = {"train": {"x": x, "y": numbers(units) > 0}, "normalize": "unit"}
    check(train(tmp_path, data, {"layers": layers, "loss": "binary_cross_entropy"}), {"x": x})


def test_sparse_inputs_are_dense_and_quantities_have_their_units(tmp_path):
    x = numbers(6) * (np.arange(ROWS * 6).reshape(ROWS, 6) % 5 < 2)
    rows = [" ".join(f"{j + 1}:{value}" for j, value in enumerate(row) if value) for row in x]
    file = tmp_path / "rows.libsvm"
    file.write_text("".join(f"{1e6 + i} {row}\n" for i, row in enumerate(rows)))
    run = train(tmp_path, {"train": file}, {"layers": [layer("linear", units=1)], "loss": "mse"})
    assert metadata(check(run, {"x": x}, file))["encoding"]["first_index"] == 1


def test_a_table_encoded_as_the_manual_says(tmp_path):
    rows = [
        {
            "age": None if i % 5 == 0 else 20 + 3 * i,
            "colour": ["red", "blue", None][i % 3],
            "user name": f"u{i % 6}",
            "y": f"v{i % 4}",
            "day": datetime(2020, 1 + i % 12, 1 + i, i, 30, tzinfo=UTC),
            "label": "ab"[i % 2],
        }
        for i in range(ROWS)
    ]

    def saved(name):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        return tmp_path / name

    data = {"train": saved("train.csv"), "columns": {"user name": "id", "y": "id"}}
    run = train(tmp_path, data, {"layers": [layer("linear", units=2)], "loss": "cross_entropy"})
    rows[1] |= {"colour": "unseen", "user name": "unseen"}
    export(run, tmp_path / "first.onnx")
    facts, manual = metadata(onnx.load(tmp_path / "first.onnx")), {}
    page = (ROOT / "docs/guides/export.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], manual)
    inputs = manual["encode"](facts["encoding"], rows)
    assert set(inputs) == {"x", "user name", "y_ids"} and facts["classes"] == ["a", "b"]
    check(run, inputs, saved("new.csv"))


CODE = """
import numpy as np
from singa_py import graph as g, nn
from singa_py.tensor import SelectTensor

def load(root):
    rows = np.arange(16)
    return {"train": {"size": rows / 9, "kind": rows % 3, "y": rows / 16}}

def model(batch, scope, selects=False):
    kinds = g.embedding(scope.table("kinds", [3, 2], nn.Normal(1)), scope.ids("kind"))
    size = scope.input(SelectTensor("size") if selects else "size")
    gains = g.exp(scope.parameter("gains", [2], nn.Normal(1)))
    output = g.sum(kinds * gains) * size + scope.input("kind")
    return {"loss": g.square(output - scope.input("y")), "output": output}
"""


def train_python(folder, **keys):
    (folder / "code.py").write_text(CODE)
    data, model = f"{folder}/code.py:load", f"{folder}/code.py:model"
    return train(folder, {"python": data}, {"python": model, **keys})


def test_a_static_model_in_python(tmp_path):
    inputs = {"size": numbers(), "kind": np.arange(ROWS) % 3}
    check(train_python(tmp_path, static=True), inputs)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "set model.static = true"),
        ({"static": True, "options": {"selects": True}}, "SelectTensor has no ONNX form"),
    ],
)
def test_other_models_in_python_are_refused(keys, message, tmp_path, capfd):
    status = export(train_python(tmp_path, **keys), tmp_path / "model.onnx")
    assert status == 2 and message in capfd.readouterr().err
    assert not list(tmp_path.glob("model.onnx*"))


def test_what_it_writes_and_will_not_overwrite(tmp_path, capfd):
    run, out = train_python(tmp_path, static=True), tmp_path / "model.onnx"
    out.write_text("an older export")
    status = export(run, out)
    assert status == 0 and "input  kind: int64 (batch)\n" in capfd.readouterr().out
    assert onnx.load(out).graph.node
    before = (run / "model.safetensors").read_bytes()
    for wrong, message in [
        (run / "model.safetensors", "is not a .onnx file"),
        (tmp_path, "is not a .onnx file"),
        (tmp_path / "absent" / "model.onnx", "Cannot write"),
    ]:
        status = export(run, wrong)
        assert status == 2 and message in capfd.readouterr().err
    assert (run / "model.safetensors").read_bytes() == before


def test_without_the_extra(tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "singa_py.export.builder", raising=False)
    status = export(tmp_path, tmp_path / "model.onnx")
    assert status == 1 and "pip install 'singa-py[onnx]'" in capfd.readouterr().err
