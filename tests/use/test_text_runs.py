"""Runs of pretrained models on tables of text: predictions, scores and answers."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest

import singa_py
from singa_py.errors import JobError
from singa_py.use import decoding
from singa_py.use.output import write_predictions
from tests.pretrained import tiny_text
from tests.pretrained.tiny_text import job_for, write_table
from tests.use.runs import command

pytest.importorskip("tokenizers")
ROWS = [
    ("good film", "a film", "yes", 30),
    ("bad film", "na", "no", 10),
    ("good", "007", "yes", 31),
]
ROWS += [("a bad, bad film", "bad", "no", 9)]
ANSWERS = {"a": "é€", "b": "no"}


def trained(folder, model, task, rows, name="a.csv", **keys):
    path = write_table(folder / name, *rows)
    singa_py.train(job_for(model, task, path, test=str(path), **keys), folder / "run", threads=1)
    result = json.loads((folder / "run" / "result.json").read_text())
    run = singa_py.load(folder / "run")
    for scores in run.evaluate(), run.evaluate(path):
        assert {key: scores[key] for key in result["test"]} == result["test"]
    return run, path


def encoder_run(folder, task, **keys):
    model = tiny_text.save_encoder(folder / "model")
    return trained(folder, model, task, [("t", "u", "y", "n"), *ROWS], steps=60, **keys)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return encoder_run(tmp_path_factory.mktemp("run"), "classify", text="t", target="y")


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    model = tiny_text.save_decoder((folder := tmp_path_factory.mktemp("run")) / "model")
    rows = ["qa", *ANSWERS.items()]
    return trained(folder, model, "generate", rows, steps=150, lr=0.02, text="q", target="a")


def test_texts_come_from_files_lists_or_columns(classifier):
    (run, path), texts = classifier, [row[0] for row in ROWS]
    expected = run.predict(path)
    assert expected.values.tolist() == ["yes", "no", "yes", "no"]
    for data in str(path), texts, np.array(texts), {"t": texts}, [{"t": x} for x in texts]:
        np.testing.assert_array_equal(run.predict(data).probabilities, expected.probabilities)
    assert run.predict("good film").values.tolist() == ["yes"]
    assert run.evaluate([("good", "no"), ("good film", "yes")])["accuracy"] == 0.5
    with pytest.raises(JobError, match="no such file"):
        run.predict("misspelt.csv")
    with pytest.raises(JobError, match="Use predict"):
        run.sample("good")


def test_every_row_gets_a_prediction(classifier, tmp_path):
    path = write_table(tmp_path / "new.csv", ("id", "t"), (7, ""), (8, "bad film " * 150))
    said = write_predictions(classifier[0], [str(path)], out := tmp_path / "out.csv", ["id"])
    assert "1 of 2 row(s) have an empty text," in said and "are cut to 200 tokens" in said
    assert [row[0] for row in csv.reader(out.read_text().splitlines())] == ["id", "7", "8"]


def test_pairs_predict_a_quantity_in_its_units(tmp_path):
    run, _ = encoder_run(tmp_path, "regress", text=["t", "u"], target="n")
    np.testing.assert_allclose(run.predict([x[:2] for x in ROWS]).values, [30, 10, 31, 9], atol=5)
    with pytest.raises(JobError, match="a tuple of t, u"):
        run.predict(["good"])


def test_either_column_of_a_pair_has_vectors(tmp_path):
    run, path = encoder_run(tmp_path, "embed", text=["t", "u"])
    queries, matches = run.predict(path).values, run.predict({"u": [x[1] for x in ROWS]}).values
    np.testing.assert_array_equal(run.predict(["good"]).values[0], queries[2])
    cosines = queries @ (matches / np.linalg.norm(matches, axis=1, keepdims=True)).T
    assert cosines.argmax(1).tolist() == [0, 1, 2, 3]


def test_an_answer_streams_whole_characters_and_stops_at_its_end(answerer):
    run, path = answerer
    assert list(run.stream("a", temperature=0)) == ["é", "€"]
    assert run.sample([{"role": "user", "content": "b"}], temperature=0) == "no"
    assert run.sample("a", temperature=0, length=3) == "é\ufffd"
    assert run.predict(path).values.tolist() == list(ANSWERS.values())


def test_sample_takes_the_new_place_of_an_adapters_model(tmp_path, capfd):
    job = job_for(
        tiny_text.save_decoder(tmp_path / "model"),
        "generate",
        write_table(tmp_path / "a.csv", "qa", *[*ANSWERS.items()] * 2),
        {"lora": {"rank": 2}},
        text="q",
        target="a",
    )
    singa_py.train(job, run := tmp_path / "run", threads=1)
    capfd.readouterr()
    line = "sample", run, "--prompt", "a", "--length", "5"
    before, moved = command(capfd, *line), (tmp_path / "model").rename(tmp_path / "moved")
    assert not before[0] and command(capfd, *line)[0] == 2
    assert command(capfd, *line, "--set", f"model.pretrained={moved}")[:2] == before[:2]


def test_a_seed_decides_the_draws_and_streams_do_not_disturb_each_other(answerer):
    def stream(seed):
        return answerer[0].stream("c" * seed, temperature=9, length=20, seed=seed)

    alone, first, second = ["".join(stream(seed)) for seed in (1, 2)], stream(1), stream(2)
    starts = next(first), next(second)
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == alone
    assert alone[0] != alone[1]


def test_tokens_need_no_new_plan_and_end_with_the_positions(answerer, monkeypatch):
    run, captured, capture = singa_py.load(answerer[1].with_name("run")), [], decoding.capture
    monkeypatch.setattr(decoding, "capture", lambda *x: captured.append(1) or capture(*x))
    assert 0 < len(run.sample("c" * 170, temperature=99)) <= 11
    assert len(captured) == 4  # two plans, each with a dry run


@pytest.mark.parametrize(
    ("prompt", "message"), [("", "answers a prompt"), ("c" * 200, "no room"), ([{}], "a role")]
)
def test_bad_prompts_are_refused(answerer, prompt, message):
    with pytest.raises(JobError, match=message):
        answerer[0].stream(prompt)


def test_predict_names_a_prompt_with_no_room(answerer):
    with pytest.raises(JobError, match=r"row 2: .* no room for its answer in 200 tokens"):
        answerer[0].predict(["a", "c" * 200])


@pytest.mark.slow
def test_the_commands_need_no_pytorch_and_workers_give_the_same_bits(tmp_path):
    """The workers are forked after `init` has used the tokenizer in the same process."""
    tiny_text.save_decoder(tmp_path / "model")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "é"}]
    write_table(tmp_path / "chats.jsonl", ["messages"], *[[chat * n] for n in (1, 2, 3)] * 4)
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "from singa_py.launch.cli.commands import _commands\n"
        "for line in sys.argv[1:]: assert not _commands(line.split(), standalone_mode=False)"
    )
    commands = [
        "init chats.jsonl --pretrained model",
        "train job.toml --set train.steps=3 --workers 2 --out two",
        "train job.toml --set train.steps=3 --threads 1 --out one",
        "diff one two",
        "eval one",
        "sample one --prompt a --length 5",
        "predict one chats.jsonl -o out.csv",
        "report one",
    ]
    command = [sys.executable, "-c", program, *commands]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "fork" not in done.stderr and "wrote 12 row(s)" in done.stdout
