"""A job that starts from a run matches classes, columns, categories and characters by name.

Each job trains at a rate too small to change anything, so it must predict what the old run did.
"""

import numpy as np
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py import JobError
from singa_py.launch.exits import STOPPED
from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run as run_job
from tests.nn.small_jobs import layer
from tests.reference import normal
from tests.use.runs import linear

ROWS = 90
OLD = {
    "size": (normal(1, ROWS) * 5 + 40).round(2),
    "town": np.array(["Lund", "Oslo", "Turku"] * 30),
    "age": (normal(2, ROWS) * 3 - 9).round(2),
    "shop_id": np.array([f"s{i % 5 + 3}" for i in range(ROWS)]),
    "tree": np.repeat(["fir", "oak", "yew"], 30),
}


def mlp(units, loss="cross_entropy"):
    layers = [layer("batch_norm", frozen=True), linear(6), layer("tanh"), linear(units)]
    return {"layers": layers, "loss": loss}


def table(path, columns):
    rows = zip(*([name, *map(str, column)] for name, column in columns.items()), strict=True)
    path.write_text("".join(",".join(row) + "\n" for row in rows))
    return str(path)


def train(out, data, model, init_from=None, **layout):
    job = {
        "data": data,
        "model": model | {"init_from": init_from and str(init_from)},
        "train": {"batch": 16, "steps": 1 if init_from else 12},
        "updater": {"type": "sgd", "lr": 1e-12 if init_from else 0.2},
    }
    return singa_py.train(job, out, threads=1, **layout)


def on_table(out, columns, model, init_from=None, target="tree", **layout):
    path = table(out.with_suffix(".csv"), columns)
    return train(out, {"train": path, "test": path, "target": target}, model, init_from, **layout)


def odds(run, data, one, other):
    """The ratio of two classes' probabilities, which no third class affects."""
    loaded = singa_py.load(run)
    chances = loaded.predict(data).probabilities
    return chances[..., loaded.classes.index(one)] / chances[..., loaded.classes.index(other)]


def changed():
    """Other rows, in other columns and spellings, with a new class, category, id and column."""
    new = {name: column[25:].astype(object) for name, column in OLD.items()}
    new["size"] = new["size"] * 3 + 100
    new["town"][new["town"] == "Oslo"], new["shop_id"][::4] = "Bern", "s1"
    new["tree"][new["tree"] == "yew"], new["age"][3] = "ash", ""
    return {
        "depth": normal(3, 65).round(2),
        "Shop_ID": new["shop_id"],
        "tree": new["tree"],
        "AGE": new["age"],
        "town": new["town"],
        "size": new["size"],
    }


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    on_table(folder := tmp_path_factory.mktemp("earlier") / "old", OLD, mlp(3))
    return folder


@pytest.mark.parametrize(
    "part", ["", "model.safetensors", "checkpoints/step-000000012.safetensors"]
)
def test_a_table_is_matched_by_name(old, tmp_path, capsys, part):
    result = on_table(tmp_path / "new", changed(), mlp(3), old / part)
    said = capsys.readouterr().out
    for words in ("fresh: ['ash']", "data: ['yew']", "'depth'", "'town=Bern'", "keep the scaling"):
        assert words in said
    rows = table(tmp_path / "rows.csv", OLD | {"depth": np.arange(ROWS)})
    ours, expected = (odds(run, rows, "oak", "fir") for run in (tmp_path / "new", old))
    np.testing.assert_allclose(ours, expected, rtol=1e-4)
    assert singa_py.load(tmp_path / "new").evaluate()["loss"] == result["test"]["loss"]


def test_a_checkpoint_of_an_unfinished_run_has_its_names(tmp_path, capfd):
    on_table(done := tmp_path / "done", OLD, mlp(3))
    stopped = RunSpec(str(done / "job.toml"), [], str(tmp_path / "stopped"), stop_at=5)
    assert run_job(stopped, None) == STOPPED
    (checkpoint,) = (tmp_path / "stopped/checkpoints").glob("step-*")
    on_table(tmp_path / "new", changed(), mlp(3), checkpoint)
    assert "fresh: ['ash']" in capfd.readouterr().out


def test_a_dedicated_server_matches_alike(old, tmp_path):
    alone = on_table(tmp_path / "a", changed(), mlp(3), old)
    assert on_table(tmp_path / "b", changed(), mlp(3), old, servers=1) == alone


def test_the_same_data_gives_the_bits_of_a_plain_file(old, tmp_path, capsys):
    (copy := tmp_path / "weights").write_bytes((old / "model.safetensors").read_bytes())
    assert on_table(tmp_path / "a", OLD, mlp(3), old) == on_table(tmp_path / "b", OLD, mlp(3), copy)
    assert capsys.readouterr().out.count("init_from") == 1  # that the plain file has no names


def test_columns_that_are_gone_and_fewer_classes(old, tmp_path):
    new = {name: OLD[name][30:] for name in ("age", "tree")}
    on_table(tmp_path / "new", new, mlp(2), old)
    ours, theirs = (load_file(run / "model.safetensors") for run in (tmp_path / "new", old))
    np.testing.assert_allclose(ours["1.weight"], theirs["1.weight"][:, [4]])
    np.testing.assert_allclose(ours["3.weight"], theirs["3.weight"][1:])


def test_a_quantity_keeps_its_scale(tmp_path):
    model, rows = mlp(1, "mse"), table(tmp_path / "rows.csv", OLD)
    on_table(tmp_path / "old", OLD, model, target="size")
    on_table(tmp_path / "new", OLD | {"size": OLD["size"] * 9}, model, tmp_path / "old", "size")
    ours, expected = (singa_py.load(tmp_path / run).predict(rows).values for run in ("new", "old"))
    np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_one_score_follows_its_class(tmp_path):
    model, rows = mlp(1, "binary_cross_entropy"), table(tmp_path / "rows.csv", OLD)
    for name, classes in {"old": ["fir", "oak"], "new": ["oak", "yew"]}.items():
        columns = OLD | {"tree": np.repeat(classes, 45)}
        on_table(tmp_path / name, columns, model, tmp_path / "old" if name == "new" else None)
    ours, expected = (
        odds(tmp_path / "new", rows, "oak", "yew"),
        odds(tmp_path / "old", rows, "oak", "fir"),
    )
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_a_run_that_shares_no_name_is_refused(tmp_path):
    model = {"layers": [linear(3)], "loss": "cross_entropy"}
    on_table(tmp_path / "old", columns := {"age": OLD["age"], "tree": OLD["tree"]}, model)
    with pytest.raises(JobError, match="gives the model nothing"):
        on_table(tmp_path / "new", columns | {"tree": OLD["town"]}, model, tmp_path / "old")


def test_a_model_in_python(tmp_path):
    (tmp_path / "m.py").write_text(
        "from singa_py import graph as g, nn\n"
        "def model(batch, scope):\n"
        "    x = scope.input('x')\n"
        "    hidden = g.tanh(x @ scope.parameter('w', [x.dim.size, 4], nn.Normal(0.3)))\n"
        "    scores = nn.Linear(3, name='out')(scope, hidden)\n"
        "    return {'loss': g.cross_entropy(scores, scope.ids('y')), 'output': scores}\n"
    )
    model, rows = {"python": f"{tmp_path}/m.py:model"}, table(tmp_path / "rows.csv", OLD)
    on_table(tmp_path / "old", OLD, model)
    new = {name: column for name, column in changed().items() if name not in ("depth", "AGE")}
    on_table(tmp_path / "new", new | {"age": OLD["age"][25:]}, model, tmp_path / "old")
    ours, expected = (odds(tmp_path / run, rows, "oak", "fir") for run in ("new", "old"))
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_characters(tmp_path, is_one_hot):
    for name, text in {"old": "the cat sat. ", "new": "That ace hat!, "}.items():
        (path := tmp_path / f"{name}.txt").write_text(text * 9)
        count = len(set(text))
        first = layer("one_hot", classes=count) if is_one_hot else layer("embedding", units=5)
        model = {"layers": [first, layer("gru", units=4), linear(count)], "loss": "cross_entropy"}
        data = {"train": str(path), "format": "text", "context": 4}
        train(tmp_path / name, data, model, tmp_path / "old" if name == "new" else None)
    (text := tmp_path / "both.txt").write_text("at a cheat")
    ours, expected = (odds(tmp_path / run, text, "c", "t") for run in ("new", "old"))
    # The last window is padded with the first character, which comes after the real ones.
    np.testing.assert_allclose(ours.ravel()[:9], expected.ravel()[:9], rtol=1e-4)


def test_sparse_features(tmp_path):
    model = {"layers": [linear(3)], "loss": "cross_entropy"}
    (old := tmp_path / "old.svm").write_text("1 1:4 3:2\n2 2:8\n3 1:1 2:3\n" * 6)
    (new := tmp_path / "new.svm").write_text("0 0:1 1:9\n+1 3:1 5:2\n2.0 2:1\n" * 6)
    train(tmp_path / "old", {"train": str(old)}, model)
    train(tmp_path / "new", {"train": str(new)}, model, tmp_path / "old")
    expected = odds(tmp_path / "old", old, "1", "2")
    np.testing.assert_allclose(odds(tmp_path / "new", old, "+1", "2.0"), expected, rtol=1e-4)


def test_arrays_keep_the_scaling(tmp_path):
    x, y = normal(4, 32, 3), np.arange(32) % 3
    train(tmp_path / "old", {"train": {"x": x, "y": y}}, mlp(3))
    train(tmp_path / "new", {"train": {"x": x * 2 + 5, "y": y}}, mlp(3), tmp_path / "old")
    ours, expected = (odds(tmp_path / run, x, 0, 1) for run in ("new", "old"))
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_pictures_keep_their_classes_and_scaling(tmp_path):
    image = pytest.importorskip("PIL.Image")
    layers = [layer("conv2d", filters=2, kernel=2), layer("flatten"), linear(3)]
    model = {"layers": layers, "loss": "cross_entropy"}
    for name, classes, light in ("old", "bcd", 40), ("new", "abc", 150):
        for number in range(9):
            (folder := tmp_path / f"{name}-pictures" / classes[number % 3]).mkdir(
                parents=True, exist_ok=True
            )
            pixels = (abs(normal(number, 3, 3, 3)) * 20 + light).astype(np.uint8)
            image.fromarray(pixels).save(folder / f"{number}.png")
        earlier = tmp_path / "old" if name == "new" else None
        train(tmp_path / name, {"train": str(folder.parent)}, model, earlier)
    pictures = tmp_path / "old-pictures"
    ours, expected = (odds(tmp_path / run, pictures, "b", "c") for run in ("new", "old"))
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_an_embedding_of_the_job_beside_x(tmp_path):
    layers = [
        layer("embedding", units=2, name="shop", inputs=["shop_id"]),
        layer("concat", inputs=["x", "shop"]),
        linear(3),
    ]
    model = {"layers": layers, "loss": "cross_entropy"}
    on_table(tmp_path / "old", OLD, model)
    new = {name.lower(): column for name, column in changed().items()}
    on_table(tmp_path / "new", new, model, tmp_path / "old")
    rows = table(tmp_path / "rows.csv", OLD | {"depth": np.arange(ROWS)})
    ours, expected = (odds(tmp_path / run, rows, "oak", "fir") for run in ("new", "old"))
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_weights_that_cannot_be_traced_get_a_remark(tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "from singa_py import graph as g, nn\n"
        "def model(batch, scope):\n"
        "    scores = nn.Linear(3, name='out')(scope, scope.input('x')[:1])\n"
        "    return g.cross_entropy(scores, scope.ids('y'))\n"
    )
    model = {"python": f"{tmp_path}/m.py:model"}
    on_table(tmp_path / "old", OLD, model)
    on_table(tmp_path / "new", changed(), model, tmp_path / "old")
    assert "its inputs differ from this data's" in capsys.readouterr().out


def test_float64_values_and_robust_scaling_are_kept(tmp_path):
    columns = OLD | {"size": OLD["size"].astype(float) + 7e9, "age": OLD["age"].astype(float) - 5e9}
    tuned = columns | {"size": columns["size"] + 30, "age": columns["age"] - 20}
    for name, own, earlier in ("old", columns, None), ("new", tuned, tmp_path / "old"):
        path = table(tmp_path / f"{name}.csv", own)
        data = {"train": path, "target": "size", "normalize": "robust", "soft_clip": 3}
        train(tmp_path / name, data, mlp(1, "mse"), earlier)
    rows = tmp_path / "old.csv"
    ours, expected = (singa_py.load(tmp_path / run).predict(rows).values for run in ("new", "old"))
    assert expected.std() > 0.1
    np.testing.assert_allclose(ours - 7e9, expected - 7e9, atol=1e-3)


def test_a_job_that_states_another_scaling_gets_remarks(old, tmp_path, capsys):
    data = {"train": table(tmp_path / "t.csv", OLD), "normalize": "none", "soft_clip": 3}
    train(tmp_path / "new", data, mlp(3), old)
    said = capsys.readouterr().out
    assert 'had data.normalize = "standard"' in said and "had no soft_clip" in said
