"""Jobs on sequences of mixed lengths, from their files to their predictions and ONNX models."""

import csv
import json
import tomllib

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py import JobError
from singa_py.step.planned_passes import TracedPass
from tests.use.runs import command, linear, train

random = np.random.default_rng(0)
WORDS = [random.integers(0, 30, count).tolist() for count in random.integers(1, 12, 60)]
WORDS[0] = list(range(18, 30))
VECTORS = [(random.standard_normal((len(x), 3)) * 5 + 2).round(3).tolist() for x in WORDS]
TAGS = [[("B", "I", "O")[i % 3] for i in x] for x in WORDS]
LABELS = [x[0] % 2 for x in WORDS]
EMBEDDING, POOL = {"type": "embedding", "units": 8}, {"type": "time_pool"}
BLOCK = {"type": "transformer", "heads": 2, "causal": False}


def written(path, **fields):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.table(fields), path)
    else:
        rows = (dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True))
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def trained(folder, layers, loss="cross_entropy", data=None, steps=4, **fields):
    files = {"train": written(folder / "train.jsonl", **fields), "format": "sequences"}
    result = train(folder / "run", files | (data or {}), {"layers": layers, "loss": loss}, steps)
    return singa_py.load(folder / "run"), result


def padded(sequences, spare):
    """With a value after each sequence that must have no effect."""
    first = np.asarray(sequences[0])
    shape = len(sequences), max(map(len, sequences)) + 2, *first.shape[1:]
    out = np.full(shape, spare, np.float32 if first.dtype.kind == "f" else np.int64)
    for row, sequence in zip(out, sequences, strict=True):
        row[: len(sequence)] = sequence
    return out


JOBS = {
    "a tag for each token": (
        [EMBEDDING, {"type": "positions", "rows": 20}, BLOCK | {"dropout": 0.1}, linear(3)],
        "cross_entropy",
        {"x": WORDS, "y": TAGS},
    ),
    "causal, with rotary positions": (
        [EMBEDDING, BLOCK | {"causal": True, "rotary": 100}, POOL | {"mode": "last"}, linear(2)],
        "cross_entropy",
        {"x": WORDS, "y": LABELS},
    ),
    "an lstm in both directions": (
        [EMBEDDING, {"type": "lstm", "units": 5, "bidirectional": True, "last": True}, linear(1)],
        "binary_cross_entropy",
        {"x": WORDS, "y": LABELS},
    ),
    "a number for each vector": (
        [{"type": "gru", "units": 5, "bidirectional": True}, linear(1)],
        "mse",
        {"x": VECTORS, "y": [[token[0] for token in x] for x in VECTORS]},
    ),
    **{
        f"pooled by {mode}": (
            [linear(6), {"type": "tanh"}, POOL | {"mode": mode}, linear(2)],
            "mse",
            {"x": VECTORS, "y": [x[0][:2] for x in VECTORS]},
        )
        for mode in ("mean", "max", "first")
    },
}


@pytest.mark.parametrize("name", JOBS)
def test_a_run_evaluates_predicts_and_exports_at_any_length(name, tmp_path, capfd):
    layers, loss, fields = JOBS[name]
    run, result = trained(tmp_path, layers, loss, {"holdout": 0.2}, **fields)
    assert run.evaluate().items() >= result["test"].items()
    from_file = run.evaluate(tmp_path / "train.jsonl")
    assert run.evaluate(fields)["loss"] == pytest.approx(from_file["loss"], rel=1e-5)
    x = [*fields["x"][:5], fields["x"][0] + fields["x"][0][:5]]  # longer than any in training
    together, alone = run.predict(x), [run.predict([sequence]) for sequence in x]
    kind = "values" if together.probabilities is None else "probabilities"
    for ours, single in zip(getattr(together, kind), alone, strict=True):
        assert ours.tobytes() == getattr(single, kind)[0].tobytes()
    assert command(capfd, "export", tmp_path / "run", tmp_path / "m.onnx")[0] == 0
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    inputs = {"x": padded(x, 999), "x_lengths": np.array([*map(len, x)])}
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run([kind], inputs)
    expected = getattr(together, kind)
    expected = padded(expected, 0) if expected.dtype == object else expected
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_kept_plan_serves_later_examples_that_fit_it(tmp_path, monkeypatch):
    layers, loss, fields = JOBS["a tag for each token"]
    run, _ = trained(tmp_path, layers, loss, **fields)
    expected, plan, made = run.predict(WORDS).probabilities, TracedPass.plan, []
    monkeypatch.setattr(TracedPass, "plan", lambda *given: made.append(1) or plan(*given))
    triples = [run.predict(WORDS[at : at + 3]).probabilities for at in range(0, 60, 3)]
    assert len(made) == 1
    assert [x.tobytes() for x in np.concatenate(triples)] == [x.tobytes() for x in expected]
    for wrong, words in ([30], "and not 30"), ([-1], "and not -1"), ([1] * 21, "has 21 tokens"):
        with pytest.raises(JobError, match=words):
            run.predict([*WORDS[:2], wrong])
    for x in [[1]] * 20, [WORDS[0]] * 20:  # the second needs more room
        assert (run.predict(x).probabilities[-1] == run.predict(x * 2).probabilities[-1]).all()


def test_training_follows_pytorch_on_padded_and_packed_batches(tmp_path):
    torch = pytest.importorskip("torch")
    lstm = {"type": "lstm", "units": 4, "bidirectional": True}
    tags = [[-100 if i % 7 == 0 else i % 3 for i in x] for x in WORDS]
    file = written(tmp_path / "train.parquet", input_ids=WORDS, labels=tags)

    def weights(name, lr):
        job = {
            "data": {"train": file, "format": "sequences"},
            "model": {"layers": [EMBEDDING, BLOCK, lstm, linear(3)], "loss": "cross_entropy"},
            "train": {"batch": 20, "steps": 3, "shuffle": False},
            "updater": {"type": "sgd", "lr": lr},
        }
        job["model"]["loss"] = {"type": "cross_entropy", "ignore_index": -100}
        singa_py.train(job, tmp_path / name, threads=1)
        return load_file(tmp_path / name / "model.safetensors")

    nn, rnn = torch.nn, torch.nn.utils.rnn
    block = nn.TransformerEncoderLayer(8, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
    theirs = nn.ModuleList(
        [nn.Embedding(30, 8), block, nn.LSTM(8, 4, bidirectional=True), nn.Linear(8, 3)]
    )
    theirs.load_state_dict({k: torch.tensor(x) for k, x in weights("start", 1e-30).items()})
    updater = torch.optim.SGD(theirs.parameters(), 0.5)
    for start in range(0, 60, 20):
        x, y = (torch.tensor(padded(own[start : start + 20], -100)) for own in (WORDS, tags))
        states = theirs[1](theirs[0](x.clamp(0)), src_key_padding_mask=x < 0)
        states = rnn.pack_padded_sequence(states, (x >= 0).sum(1), True, enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(theirs[2](states)[0], True, total_length=x.shape[1])
        updater.zero_grad()
        nn.functional.cross_entropy(theirs[3](states).mT, y).backward()
        updater.step()
    for name, ours in weights("run", 0.5).items():
        np.testing.assert_allclose(ours, theirs.state_dict()[name], atol=2e-5, err_msg=name)


def test_lines_parquet_several_files_and_python_lists_train_the_same_model(tmp_path):
    (tmp_path / "made.py").write_text(
        "import numpy as np\ndef load(root):\n"
        f"    return {{'train': {{'x': [*map(np.array, {WORDS})], 'y': np.array({LABELS})}}}}\n"
    )
    parts = [
        written(tmp_path / f"{start}.jsonl", ids=WORDS[start:stop], kind=LABELS[start:stop])
        for start, stop in [(0, 7), (7, 60)]
    ]
    sources = [
        {"train": parts, "format": "sequences", "fields": {"x": "ids", "y": "kind"}},
        {"train": written(tmp_path / "all.parquet", x=WORDS, y=LABELS), "format": "sequences"},
        {"python": f"{tmp_path}/made.py:load"},
    ]
    model, results = {"layers": [EMBEDDING, POOL, linear(2)], "loss": "cross_entropy"}, []
    for number, data in enumerate(sources):
        results.append(train(tmp_path / f"{number}", data | {"holdout": 0.2}, model))
        assert (
            singa_py.load(tmp_path / f"{number}").evaluate().items() >= results[0]["test"].items()
        )
    assert len({result["digest"] for result in results}) == 1


def test_a_mask_leaves_tokens_out_as_an_ignored_label_does(tmp_path):
    tags, mask = [[i % 3 for i in x] for x in WORDS], [[i % 2 for i in x] for x in WORDS]
    ignored = [[i % 3 if i % 2 else -100 for i in x] for x in WORDS]
    layers, loss = [EMBEDDING, linear(3)], {"type": "cross_entropy", "ignore_index": -100}
    (tmp_path / "other").mkdir()
    run, _ = trained(tmp_path, layers, data={"fields": {"mask": "m"}}, x=WORDS, y=tags, m=mask)
    other, _ = trained(tmp_path / "other", layers, loss, x=WORDS, y=ignored)
    assert run.evaluate(tmp_path / "train.jsonl") == other.evaluate({"x": WORDS, "y": ignored})


def test_init_check_train_and_predict_from_the_command_line(tmp_path, capfd):
    file = written(tmp_path / "tags.jsonl", id=[*range(60)], tokens=WORDS, tags=TAGS)
    job, run, out = tmp_path / "job.toml", tmp_path / "run", tmp_path / "out.csv"
    assert command(capfd, "init", file, "--target", "tags", "-o", job)[0] == 0
    assert tomllib.loads(job.read_text())["data"]["fields"] == {"x": "tokens", "y": "tags"}
    status, shown, _ = command(capfd, "check", job)
    assert status == 0 and "(len(x), 256)" in shown
    assert singa_py.train(job, run, threads=1)["test"]["accuracy"] > 0.9
    unlabelled = written(tmp_path / "new.jsonl", tokens=[[3, 4], [5]])
    assert command(capfd, "predict", run, unlabelled, "-o", out)[0] == 0
    rows = [row[:3] for row in csv.reader(out.open())]
    assert rows == [["example", "position", "prediction"], *map(list, ["00B", "01I", "10O"])]


POOLED, TAGGER = [EMBEDDING, POOL, linear(2)], [EMBEDDING, linear(3)]
REFUSED = [
    (POOLED, {"x": [[1], [], [2]], "y": [0, 1, 0]}, "line 2: x: it is empty"),
    (POOLED, {"x": [[1], ["a", "b"]], "y": [0, 1]}, r"line 2: x: \['a', 'b'\] is not numbers"),
    (POOLED, {"x": [[1], [2, None]], "y": [0, 1]}, "line 2: x: .* is not numbers"),
    (POOLED, {"x": [[1], 2], "y": [0, 1]}, "line 2: x is 2, which is another kind"),
    (POOLED, {"x": [1, 2], "y": [0, 1]}, "x is not a list"),
    (POOLED, {"ids": [[1], [2]], "y": [0, 1]}, "line 1 has no 'x'.* data.fields"),
    (POOLED, {"x": [[1], [2, -3]], "y": [0, 1]}, "line 2, token 1: the id -3 is negative"),
    (POOLED, {"x": [[1], [2, 3]], "y": [[0], [1, 1]]}, "a target for each token, but"),
    (POOLED, {"x": [[1], [2, 3], [4]], "y": ["a", "b", "c"]}, "have 3 class"),
    (POOLED[1:], {"x": [[[1.0]], [[1.0, 2.0]]], "y": [0, 1]}, "line 2: x: its tokens have shape"),
    (POOLED[1:], {"x": [[1.0], [2.0, 1e99]], "y": [0, 1]}, "line 2, token 1: x is not a finite"),
    (TAGGER, {"x": [[1], [2, 3]], "y": [0, 1]}, "has one target, but .*time_pool"),
    (TAGGER, {"x": [[1], [2, 3]], "y": [[0], [1, 1, 1]]}, "line 2: y has 3 value.*x has 2 token"),
    (TAGGER, {"x": [[1], [2, 3]], "y": [[0], [1, 7]]}, "line 2, token 1: the label 7 is out"),
    *(
        ([EMBEDDING, layer, linear(2)], {"x": WORDS, "y": LABELS}, rf"layers\[1\]: .*{message}")
        for layer, message in [
            ({"type": "flatten"}, r"len\(x\) differs from example to example"),
            ({"type": "batch_norm"}, r"len\(x\) differs from example to example"),
            ({"type": "max_pool1d", "kernel": 2}, "Pool over time first"),
            ({"type": "conv1d", "filters": 2, "kernel": 2}, "Pool over time first"),
            ({"type": "positions", "rows": 5}, "5 rows, but an example has 12"),
        ]
    ),
]


@pytest.mark.parametrize(("layers", "fields", "message"), REFUSED)
def test_a_bad_job_is_refused_with_the_place(layers, fields, message, tmp_path):
    with pytest.raises(JobError, match=message):
        trained(tmp_path, layers, **fields)


def test_bad_new_data_is_refused_with_the_place(tmp_path):
    run, _ = trained(tmp_path, [EMBEDDING, {"type": "positions"}, linear(3)], x=WORDS, y=TAGS)
    for x, message in [
        ([[1], [2, 30]], "row 1, token 1: the model knows the ids 0 to 29"),
        ([[1], [2] * 13], "row 1: x has 13 tokens, which is more than the model has positions"),
        ([[1], []], "row 1: x: it is empty"),
        ([1, 2], "row 0: x: it is one number, not a sequence"),
        ([[[1, 2]]], r"each token of x has shape \(2,\)"),
    ]:
        with pytest.raises(JobError, match=message):
            run.predict(x)
    with pytest.raises(JobError, match="row 1: training never saw the label 'X'"):
        run.evaluate({"x": [[1], [2, 3]], "y": [["B"], ["B", "X"]]})
    with pytest.raises(JobError, match="line 2, token 1: training has no label 'X'"):
        run.evaluate(written(tmp_path / "new.jsonl", x=[[1], [2, 3]], y=[["B"], ["B", "X"]]))


def test_quantities_are_learned_scaled_and_predicted_in_their_units(tmp_path):
    y = [[9000.0 + 100 * token[0] for token in x] for x in VECTORS]
    run, result = trained(tmp_path, [linear(1)], "mse", {"holdout": 0.2}, 150, x=VECTORS, y=y)
    assert result["test"]["rmse"] < 5
    np.testing.assert_allclose(run.predict(VECTORS[:1]).values[0], y[0], atol=20)


def test_a_job_starts_from_a_run_with_other_tags(tmp_path):
    trained(tmp_path, TAGGER, x=WORDS, y=TAGS)
    renamed = [[tag.replace("B", "Z") for tag in tags] for tags in TAGS]
    data = {"train": written(tmp_path / "z.jsonl", x=WORDS, y=renamed), "format": "sequences"}
    layers = [EMBEDDING, linear(3) | {"frozen": True}]
    model = {"layers": layers, "loss": "cross_entropy", "init_from": str(tmp_path / "run")}
    train(tmp_path / "tuned", data, model)
    old, new = (load_file(tmp_path / x / "model.safetensors")["1.weight"] for x in ("run", "tuned"))
    assert new[:2].tolist() == old[1:].tolist()


def test_a_gpu_is_refused_before_training(tmp_path):
    job = {
        "data": {"train": written(tmp_path / "x.jsonl", x=WORDS, y=LABELS), "format": "sequences"},
        "model": {"layers": POOLED, "loss": "cross_entropy"},
        "train": {"batch": 8, "steps": 1},
        "updater": {"type": "sgd"},
    }
    with pytest.raises(JobError, match=r"cluster\.device.*: sequences of mixed lengths"):
        singa_py.train(job, tmp_path / "run", device="gpu(0)")
    assert not (tmp_path / "run").exists()
