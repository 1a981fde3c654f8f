"""How sequences are read: lists from Python, large numbers, labels, padding and `init`."""

import tomllib
import tracemalloc

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest

import singa_py
from singa_py import JobError
from singa_py.data.files import DataFile
from singa_py.data.formats.sequences import parse, records
from tests.use.runs import command, linear, train
from tests.use.test_sequence_runs import (
    EMBEDDING,
    LABELS,
    POOL,
    POOLED,
    TAGGER,
    WORDS,
    padded,
    trained,
    written,
)

MODEL = """
def model(batch, scope):
    assert scope._call.is_static or isinstance(batch["notes"][0], list)
    x = graph.mean(nn.Embedding(4, name="words")(scope, scope.ids("x")), 0)
    scores = nn.Linear(2, name="out")(scope, x)
    return {"loss": graph.cross_entropy(scores, scope.ids("y")), "output": scores}
"""


def made(folder, columns):
    (folder / "made.py").write_text(
        "import numpy as np\nfrom singa_py import graph, nn\n"
        f"def load(root):\n    return {{'train': {columns}}}\n{MODEL}"
    )
    return {"python": f"{folder}/made.py:load", "holdout": 0.2}


@pytest.mark.parametrize("notes", [[["a"], ["b", "c"]], [[], [1, 2]], [[1], [1, 2]]])
def test_a_list_that_no_layer_reads_stays_a_list(notes, tmp_path):
    data = made(tmp_path, f"dict(x=np.eye(20), y=np.arange(20) % 2, notes={notes} * 10)")
    train(tmp_path / "run", data, {"layers": [linear(2)], "loss": "cross_entropy"}, 2)
    assert singa_py.load(tmp_path / "run")._description.columns["notes"].dtype == "list"


@pytest.mark.parametrize("x", [WORDS, [[*x, 1, 2][:3] for x in WORDS]], ids=["mixed", "equal"])
def test_a_list_is_ragged_for_any_model_that_reads_it_as_numbers(x, tmp_path):
    data = made(tmp_path, f"dict(x={x}, y=np.array({LABELS}), notes={WORDS})")
    models = [{"python": f"{tmp_path}/made.py:model", "static": each} for each in (True, False)]
    models.append({"layers": POOLED, "loss": "cross_entropy"})
    results = [train(tmp_path / str(i), data, model, 2) for i, model in enumerate(models)]
    assert results[0]["digest"] == results[1]["digest"]
    for i in range(3):
        new = {"x": [[1], [2, 3, 4, 5]], "notes": [[], []]}
        assert len(singa_py.load(tmp_path / str(i)).predict(new).values) == 2


@pytest.mark.parametrize("origin", ["integers", "fractions", "python"])
def test_large_numbers_keep_their_differences(origin, tmp_path, capfd):
    start = 1_700_000_000 + (0 if origin == "integers" else 0.25)
    x, y = ([[start + step * i for i in words] for words in WORDS] for step in (1, 2))
    data = {"train": written(tmp_path / "a.jsonl", x=x, y=y), "format": "sequences", "holdout": 0.2}
    data = made(tmp_path, {"x": x, "y": y}) if origin == "python" else data
    result = train(tmp_path / "run", data, {"layers": [linear(1)], "loss": "mse"}, 150)
    run = singa_py.load(tmp_path / "run")
    assert result["test"]["rmse"] == run.evaluate()["rmse"] < 0.5
    predicted = np.concatenate(run.predict(x).values).ravel()
    np.testing.assert_allclose(predicted, np.concatenate(y), rtol=0, atol=1)
    assert run.evaluate({"x": x, "y": y})["rmse"] < 0.5
    assert command(capfd, "export", tmp_path / "run", tmp_path / "m.onnx")[0] == 0
    inputs = {"x": np.array(x[:1], np.float64), "x_lengths": np.array([len(x[0])])}
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["values"], inputs)
    np.testing.assert_allclose(found.ravel(), y[0], rtol=0, atol=1)


def test_onnx_takes_tokens_of_one_number_as_predict_does(tmp_path, capfd):
    x = [[i / 4 for i in words] for words in WORDS]
    run, _ = trained(tmp_path, [linear(3), POOL, linear(2)], x=x, y=LABELS)
    assert command(capfd, "export", tmp_path / "run", tmp_path / "m.onnx")[0] == 0
    inputs = {"x": padded(x, 9), "x_lengths": np.array([*map(len, x)])}
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(found, run.predict(x).probabilities, atol=1e-5)
    assert "far outside" in run.predict([[1e6]]).notes[0]


def test_parquet_columns_that_python_cannot_hold_matter_only_if_named(tmp_path, capfd):
    when = pa.array([2**62] * 60, pa.timestamp("us"))
    file = written(tmp_path / "a.parquet", x=WORDS, y=LABELS, when=when)
    data, model = {"train": file, "format": "sequences"}, {"layers": POOLED}
    model["loss"] = "cross_entropy"
    train(tmp_path / "run", data, model, 1)
    assert "Left out: when." in command(capfd, "init", file, "-o", tmp_path / "job.toml")[1]
    with pytest.raises(JobError, match=r"row 1: when: .* is not numbers"):
        train(tmp_path / "other", data | {"fields": {"y": "when"}}, model, 1)


def test_a_file_is_parsed_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "_CHUNK_CELLS", 64)
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 1024)
    x = [[i, i + 1] for i in range(10_000)] + [[0.5]]
    written(path := tmp_path / "a.jsonl", x=x)
    tracemalloc.start()
    parse.parse(DataFile(path, "data"), {"x": "x"}, None, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(x)  # an array for each line would take more
    assert np.load(tmp_path / "0.values.npy").tolist() == np.concatenate(x).tolist()
    assert np.diff(np.load(tmp_path / "0.starts.npy")).tolist() == [*map(len, x)]
    written(path, x=[[1]] * 64 + [[[1, 2]]])
    with pytest.raises(JobError, match="line 65: x: its tokens have shape"):
        parse.parse(DataFile(path, "data"), {"x": "x"}, None, tmp_path)


def initialised(folder, capfd, *arguments, **fields):
    (job := folder / "job.toml").unlink(missing_ok=True)
    file = written(folder / "a.jsonl", **fields)
    status, shown, error = command(capfd, "init", file, "-o", job, *arguments)
    assert status == 0, error
    return tomllib.loads(job.read_text()), shown


def test_init_keeps_a_table_that_has_a_list_column(tmp_path, capfd):
    fields = {"age": [i % 7 / 2 for i in range(60)], "pages": WORDS, "sold": LABELS}
    job, shown = initialised(tmp_path, capfd, "--target", "sold", **fields)
    assert job["data"]["target"] == "sold" and "data.format=sequences" in shown
    for name, key in ("table", "target"), ("sequences", "fields"):
        stated = "--target", "sold", "--set", f"data.format={name}"
        job, shown = initialised(tmp_path, capfd, *stated, **fields)
        assert key in job["data"]
    assert "Left out: age." in shown


@pytest.mark.parametrize("labels", [(1, 2), (-1, 1), (1, 2, 3), (-1, 0, 1)])
def test_labels_that_do_not_count_from_0_are_classes(labels, tmp_path, capfd):
    y = [labels[i % len(labels)] for i in range(60)]
    job, _ = initialised(tmp_path, capfd, x=WORDS, y=y)
    assert job["model"]["layers"][-1]["units"] == len(labels)
    run, _ = trained(tmp_path, [EMBEDDING, POOL, linear(len(labels))], x=WORDS, y=y)
    assert run.classes == [*map(str, labels)]
    assert run.evaluate(tmp_path / "a.jsonl") == run.evaluate({"x": WORDS, "y": y})
    with pytest.raises(JobError, match=r"line 1.*training has no label '7'"):
        run.evaluate(written(tmp_path / "new.jsonl", x=[[1]], y=[7]))


def test_an_attention_mask_drops_the_padding(tmp_path, capfd):
    tags, ones = [[i % 3 for i in x] for x in WORDS], [[1] * len(x) for x in WORDS]
    columns = {"input_ids": WORDS, "labels": tags, "attention_mask": ones}
    fields = {name: padded(column, 0).tolist() for name, column in columns.items()}
    job, shown = initialised(tmp_path, capfd, **fields)
    assert job["data"]["fields"]["attention_mask"] == "attention_mask" and "dropped" in shown
    (tmp_path / "plain").mkdir()
    run, result = trained(tmp_path, TAGGER, **fields)
    assert result["digest"] == trained(tmp_path / "plain", TAGGER, x=WORDS, y=tags)[1]["digest"]
    assert len(run.predict(written(tmp_path / "new.jsonl", input_ids=[[1, 0]])).values[0]) == 2
    with pytest.raises(JobError, match="line 1: attention_mask is"):
        run.predict(written(tmp_path / "new.jsonl", input_ids=[[1, 0]], attention_mask=[[1]]))
    with pytest.raises(JobError, match="read only from files"):
        run.predict({"x": [[1, 0]], "attention_mask": [[1, 0]]})


def checked(folder, capfd, data, layers):
    (folder / "job.toml").write_text(
        f"data = {{ {data} }}\nmodel = {{ layers = [{layers}], loss = 'cross_entropy' }}\n"
        "train = { batch = 2, steps = 1 }\nupdater = { type = 'sgd' }\n"
    )
    status, shown, error = command(capfd, "check", folder / "job.toml")
    return status, shown + error


def test_a_text_model_must_not_see_its_targets(tmp_path, capfd):
    (tmp_path / "a.txt").write_text("abcd" * 20)
    data = "train = 'a.txt', format = 'text', context = 4"
    layers = "{ type = 'embedding', units = 4 }, { %s }, { type = 'linear', units = 4 }"
    status, shown = checked(
        tmp_path, capfd, data, layers % "type = 'gru', units = 2, bidirectional = true"
    )
    assert status and "layers[1].bidirectional: on text" in shown
    status, shown = checked(
        tmp_path, capfd, data, layers % "type = 'attention', heads = 1, causal = false"
    )
    assert not status and "see the next character" in shown


def test_messages_name_the_cure(tmp_path, capfd):
    written(tmp_path / "a.jsonl", x=WORDS, y=LABELS)
    last = "{ type = 'linear', units = 2 }"
    assert 'data.format = "sequences"' in checked(tmp_path, capfd, "train = 'a.jsonl'", last)[1]
    np.savez(tmp_path / "a.npz", x=np.eye(3, dtype=np.uint8), y=np.arange(3) % 2)
    data = "train = 'a.npz', normalize = 'unit', mean = [123.7, 116.3, 103.5]"
    assert "data.mean is above 1" in checked(tmp_path, capfd, data, last)[1]
    for layers, fields, message in [
        (TAGGER, {"x": [[1], [2, 3]], "y": [[0], [1, -100]]}, "ignore_index = -100"),
        (POOLED, {"x": [[1], None], "y": [0, 1]}, "line 2: x is null"),
        (POOLED, {"x": [[1], [2.5]], "y": [0, 1]}, "not 2.5. Write the ids as integers"),
    ]:
        with pytest.raises(JobError, match=message):
            trained(tmp_path, layers, **fields)
    run, _ = trained(tmp_path, [EMBEDDING | {"rows": 500}, *POOLED[1:]], x=WORDS, y=LABELS)
    with pytest.raises(JobError, match=r"row 1, token 0: .* ids 0 to 499 in x, and not 500"):
        run.predict([[400], [500]])
