"""Jobs on stores: reading, stated scaling, crops, orders, and the runs that come of them."""

import json

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py.data.feed import Feed
from singa_py.data.formats.singa.kvfile import write_records
from singa_py.errors import JobError
from singa_py.job.building.training import prepare
from singa_py.job.spec.identity import identity
from singa_py.job.spec.load import job_from_dict
from tests.data.formats.readers import source, table
from tests.use.runs import command

X = np.random.default_rng(0).integers(0, 256, (14, 2, 5, 4), np.uint8)
Y = np.arange(14) % 2
MEAN = X.mean(0).astype(np.float32)
STORE = {"format": "kvfile", "train": "train.bin", "shape": [2, 5, 4]}
FIXED = STORE | {"normalize": "fixed", "mean": "mean.bin", "std": 64, "scale": 0.5}
TEXT = {"format": "text", "train": "input.txt", "context": 3, "vocabulary": "vocab.txt"}
LANES = {"batch": 2, "shuffle": False, "order": "lanes"}
CSV = "1,0,2.5,-3\n0,4,5,6e1\n"


def write(path, x, y):
    with path.open("wb") as file:
        write_records(file, zip(x, y, strict=True))


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "train.bin", X, Y.tolist())
    write(tmp_path / "mean.bin", [MEAN], [None])
    (tmp_path / "input.txt").write_bytes("abcdefghijklmnoé".encode())
    (tmp_path / "vocab.txt").write_bytes(b"\xc3\xa9\nonmlkjihgfedcba\n")
    return tmp_path


def stated(root, data, **train):
    text = {"layers": [{"type": "embedding", "units": 4}], "units": 20}
    job = table(root, data, **(text if data["format"] == "text" else {}))
    job["train"] |= train
    return job


def prepared(root, data, may_lack_files=False, **train):
    job = job_from_dict(stated(root, data, **train), root / "job.toml")
    return prepare(job, may_lack_files=may_lack_files)


def text_store(root, content, **data):
    (root / "a.csv").write_bytes(content)
    return source(root, format="textfile", train="a.csv", shape=[3], **data).splits["train"]


SPELLINGS = {
    "plain": CSV.encode(),
    "bom-crlf": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CSV.replace("\n", "\r").encode(),
    "utf-16": CSV.encode("utf-16"),
    "blank-lines": b"\n" + CSV.replace("\n", ",\n ,,,\n\n").encode(),
    "header": b"label,a,b,c\n" + CSV.strip().encode(),
    "spaces": CSV.replace(",", " ;\t").encode(),
    "columns": CSV.replace(",", "   ").encode(),
    "mixed": b"label a b c\n1, 0, 2.5, -3\n;;;\n0;4;5;60\n",
    "quotes": b'"1.0","0","2.5","-3"\n"0","4","5","60"\n',
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_text_stores_as_people_save_them(tmp_path, name):
    examples = text_store(tmp_path, SPELLINGS[name])
    assert examples.x.tolist() == [[0, 2.5, -3], [4, 5, 60]] and examples.y.tolist() == [1, 0]


def test_text_store_options(tmp_path):
    examples = text_store(
        tmp_path, b"0|1|2\n7:8|255\n", labelled=False, delimiters="|:", header=True
    )
    assert list(examples.columns) == ["x"]
    assert examples.x.dtype == np.uint8 and examples.x.tolist() == [[7, 8, 255]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,2,,4", "has 3 cell.*a label and 3 value"),
        ("1;2,5;3;4", "cell 2, '2,5', is not"),
        ("1,2,n/a,4", "cell 3, 'n/a', is not a finite"),
        ("1,2,3,1e39", "cell 4, '1e39', is not a finite"),
        ("0.5,2,3,4", "the label 0.5 is not a whole"),
        ("1," * 9000, "is far too long"),
    ],
    ids=range(6),
)
def test_bad_lines(tmp_path, line, message):
    with pytest.raises(JobError, match=f"a.csv: line 4: {message}"):
        text_store(tmp_path, f"{CSV}\n{line}\n".encode())


def test_both_stores_give_the_same_inputs(root):
    np.savetxt(root / "a.csv", np.column_stack([Y, X.reshape(14, -1)]), "%d", ",")
    np.savetxt(root / "mean.csv", MEAN.reshape(1, -1), delimiter=",")
    as_text = FIXED | {"format": "textfile", "train": "a.csv", "mean": "mean.csv"}
    one, other = prepared(root, FIXED), prepared(root, as_text)
    assert identity(one.record) == identity(other.record)
    x = Feed(other.data["train"], np.arange(14), 2).floats("x")
    np.testing.assert_array_equal(x, (X - MEAN) / 64 * 0.5)
    write(root / "mean.bin", [MEAN + 1], [None])
    assert identity(prepared(root, FIXED).record) != identity(one.record)


def test_crops_take_every_place_in_training_and_the_corner_otherwise(root):
    data = prepared(root, STORE | {"normalize": "none", "crop_to": 3, "flip": True}).data["train"]
    np.testing.assert_array_equal(Feed(data, np.arange(14), 2).floats("x"), X[..., :3, :3])
    crops = Feed(data, np.ones(200, int), 2, np.array([0, 0])).floats("x")
    places = [X[1, :, i : i + 3, j : j + 3] for i in range(3) for j in range(2)]
    expected = {crop[..., ::way].tobytes() for crop in places for way in (1, -1)}
    assert {crop.astype(np.uint8).tobytes() for crop in crops} == expected


def test_batches_wrap_after_a_seeded_skip(root):
    skips = set()
    for seed in range(12):
        job = stated(root, STORE, shuffle=False, order="wrap", random_skip=2) | {"seed": seed}
        batches = prepare(job_from_dict(job, root / "job.toml")).batches
        ids = np.concatenate([batches.ids(step, 0, batches.size(step)) for step in range(3)])
        assert ids.tolist() == [(ids[0] + i) % 14 for i in range(36)]
        assert batches.ids(1, 2, 5).tolist() == ids[14:17].tolist()
        skips.add(ids[0])
    assert skips == {0, 1, 2}


def test_lanes_read_on_and_restart(root):
    training = prepared(root, TEXT, **LANES)
    columns, vocabulary = training.data["train"].columns, (root / "vocab.txt").read_bytes()

    def rows(name, step):
        ids = columns[name][training.batches.ids(step, 0, 2)]
        return [bytes(vocabulary[i] for i in row) for row in ids]

    assert [rows("x", t) for t in range(3)] == [[b"abc", b"ijk"], [b"def", b"lmn"], rows("x", 0)]
    assert rows("y", 1) == [b"efg", b"mno"]
    singa_py.train(stated(root, TEXT, **LANES), root / "run", threads=1)
    assert singa_py.load(root / "run").sample("aé", length=3).startswith("aé")


@pytest.mark.parametrize(
    ("data", "train", "message"),
    [
        ({"format": "kvfile", "train": "train.bin"}, {}, "data.shape: missing"),
        (STORE | {"shape": [2**40]}, {}, "data.shape: a batch takes"),
        (STORE | {"format": "cifar"}, {}, 'data.shape: needs data.format = "kvfile" or'),
        (STORE | {"mean": 1}, {}, 'data.mean: needs data.normalize = "fixed"'),
        (STORE | {"crop_to": 5}, {}, "data.crop_to: 5 is more than a side"),
        (STORE | {"shape": [40], "crop_to": 2}, {}, "data.crop_to: is for images"),
        (STORE | {"test": "gone.bin"}, {}, "gone.bin: no such file"),
        (FIXED | {"std": 0}, {}, "data.std: at value 0, the inputs would be divided by 0"),
        (FIXED | {"scale": 0}, {}, "data.scale: .*divided by inf"),
        (FIXED | {"mean": "train.bin"}, {}, "data.mean: .*several records"),
        (STORE, {"order": "wrap"}, "needs train.shuffle = false"),
        (STORE, {"random_skip": 1}, 'needs train.order = "wrap"'),
        (STORE, LANES, '"lanes" is for'),
        (TEXT, LANES | {"batch": 5}, "train.order: leaves no batch"),
        (TEXT | {"vocabulary": "train.bin"}, {}, "each byte of the text once"),
        (TEXT | {"train": "train.bin"}, {}, r"line 1: data.vocabulary lacks the byte b'\\x08'"),
    ],
    ids=range(16),
)
def test_refusals(root, data, train, message):
    with pytest.raises(JobError, match=message):
        prepared(root, data, **train)


def test_a_model_is_fitted_without_its_files(tmp_path):
    training = prepared(tmp_path, FIXED | {"test": "test.bin", "crop_to": 3}, True)
    assert training.model.declarations["1.weight"].shape == (2, 18)
    assert [path.name for path in training.absent] == ["train.bin", "test.bin", "mean.bin"]
    assert training.remarks[0] == f"Absent, and so not read: {tmp_path / 'train.bin'}"
    assert len(prepared(tmp_path, TEXT, True, **LANES).absent) == 2
    (tmp_path / "train.bin").write_bytes(b"cut")
    with pytest.raises(JobError, match="cut off"):
        prepared(tmp_path, FIXED, True)


def test_a_run_on_a_store(root, capfd):
    data = FIXED | {"validation": "train.bin", "test": "train.bin", "crop_to": 3, "flip": True}
    cadence = {"steps": 7, "first_step": 10, "eval_every": 2, "test_every": 3}
    job = stated(root, data, shuffle=False, order="wrap", snapshot=f"{root}/s{{step}}", **cadence)
    job["updater"]["schedule"] = {"type": "step", "step_size": 12, "gamma": 0.5}
    (root / "s17").write_bytes(b"another program's")
    singa_py.train(job, out := root / "run", threads=1)

    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [x["step"] for x in lines if "validation" in x] == [2, 4, 6, 7]
    assert [x["step"] for x in lines if "test" in x] == [3, 6, 7]
    assert [x["lr"] for x in lines[:2]] == pytest.approx([0.1, 0.05])
    assert (root / "s17").read_bytes() == (out / "model.safetensors").read_bytes()
    assert (root / "s17.old").read_bytes() == b"another program's"

    run, tensors = singa_py.load(out), load_file(root / "s17")
    x = ((X - MEAN) / 128)[..., :3, :3].reshape(14, -1)
    odds = np.exp(x @ tensors["1.weight"].T + tensors["1.bias"])
    chances = odds / odds.sum(1, keepdims=True)
    for given in root / "train.bin", X:
        np.testing.assert_allclose(run.predict(given).probabilities, chances, rtol=1e-5)
    assert run.evaluate()["loss"] == lines[-1]["test"]["loss"]
    assert command(capfd, "report", out, "-o", root / "report.html")[0] == 0
    assert command(capfd, "export", out, root / "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession(root / "model.onnx")
    (exported,) = session.run(["probabilities"], {"x": X.astype(np.float32)})
    np.testing.assert_allclose(exported, chances, rtol=1e-5)


def test_a_text_store_is_predicted_with_or_without_labels(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    (tmp_path / "b.csv").write_text("0,2.5,-3\n4,5,60\n")
    data = {"format": "textfile", "train": "a.csv", "shape": [3]}
    singa_py.train(stated(tmp_path, data), tmp_path / "run", threads=1)
    run = singa_py.load(tmp_path / "run")
    one, other = (run.predict(tmp_path / name).probabilities for name in ("a.csv", "b.csv"))
    np.testing.assert_array_equal(one, other)
    assert run.evaluate(tmp_path / "a.csv")["count"] == 2


def test_an_autoencoder_needs_no_labels(root):
    data = FIXED | {"shape": [40], "labelled": False, "test": "train.bin"}
    job = table(root, data, loss={"type": "mse", "target": "x"}, units=40)
    singa_py.train(job, root / "run", threads=1)
    run = singa_py.load(root / "run")
    errors = run.predict(root / "train.bin").values - ((X - MEAN) / 128).reshape(14, -1)
    assert run.evaluate()["loss"] == pytest.approx((errors**2).mean(), rel=1e-5)
