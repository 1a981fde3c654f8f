"""From a table's cells to ids, with tokenizers that are small enough to read."""

import json
import sys

import pytest

from singa_py.data.formats.tokenized.tasks import TextTask
from singa_py.errors import JobError
from tests.pretrained import tiny_text
from tests.pretrained.tiny_text import WORDS, ids_in, source_for, write_table

tokenizers = pytest.importorskip("tokenizers")
ROWS = [("good film", "yes"), ("NA", "no"), ("007", "yes"), ("a bad,\nbad film", "no")]
ASK = {"role": "user", "content": "q"}


def said(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_text.save_encoder(tmp_path_factory.mktemp("models") / "encoder")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny_text.save_decoder(tmp_path_factory.mktemp("models") / "decoder")


def words(examples, column="x"):
    return [" ".join(WORDS[i] for i in row) for row in ids_in(examples, column)]


def shown(source):
    """Each example's whole text, and the part of it that counts."""
    train, backend = source.splits["train"], source.encoding.tokenizer.backend
    pairs = [([*x, y[-1]], y) for x, y in zip(ids_in(train), ids_in(train, "y"), strict=True)]
    assert all(label in (-100, x[at]) for x, y in pairs for at, label in enumerate(y, 1))
    return [tuple(backend.decode([i for i in z if i >= 0], False) for z in pair) for pair in pairs]


def test_texts_stay_as_written_in_any_kind_of_table(tmp_path, encoder):
    import pyarrow.json
    import pyarrow.parquet

    paths = [write_table(tmp_path / name, ("Text", "y"), *ROWS) for name in ("a.csv", "a.jsonl")]
    pyarrow.parquet.write_table(pyarrow.json.read_json(paths[1]), tmp_path / "a.parquet")
    export = "Export\r\n\r\nid;y;Text\r\n" + "".join(f'9;{y};"{x}"\r\n' for x, y in ROWS)
    (tmp_path / "b.csv").write_bytes(export.encode("utf-16"))
    sources = [
        source_for(encoder, "classify", path, text="text", target="y")
        for path in [*paths, tmp_path / "a.parquet", tmp_path / "b.csv"]
    ]
    train = sources[0].splits["train"]
    expected = ["good film", "na", "007", "a bad , bad film"]
    assert words(train) == [f"[CLS] {text} [SEP]" for text in expected]
    assert (train.y.tolist(), sources[0].encoding.target.labels) == ([1, 0, 1, 0], ["no", "yes"])
    assert all(source.fingerprints == sources[0].fingerprints for source in sources)


def test_held_out_texts_keep_their_labels_across_files_and_gaps(tmp_path, encoder):
    for part in range(2):
        rows = [("good " * n, f"c{n % 2}") for n in range(1 + 10 * part, 11 + 10 * part)]
        write_table(tmp_path / f"{part}.csv", ("t", "y"), ("bad", ""), *rows, (" ", "c0"))
    keys = {"text": "t", "holdout": 0.3, "stratify": True, "labels": {"c1": "odd"}}
    source = source_for(encoder, "classify", tmp_path / "*.csv", **keys)
    assert source.encoding.target.labels == ["c0", "odd"]
    lengths = []
    for examples in source.splits.values():
        lengths += (own := examples.ragged("x").counts - 2).tolist()
        assert (own % 2 == examples.y).all()
    assert sorted(lengths) == list(range(1, 21))
    assert "have an empty text and are left out" in str([x.notes for x in source.splits.values()])


def test_a_pair_has_types_and_loses_its_longer_text_first(tmp_path, encoder):
    path = write_table(tmp_path / "a.csv", "abc", ("good " * 9, "bad", 1), ("a", "film", 2.5))
    source = source_for(encoder, "regress", path, {"max_tokens": 7}, text=["a", "b"])
    train = source.splits["train"]
    assert words(train) == ["[CLS] good good good [SEP] bad [SEP]", "[CLS] a [SEP] film [SEP]"]
    assert ids_in(train, "types") == [[0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1]]
    assert train.y.tolist() == [[-1], [1]]
    assert train.notes == ["1 of 2 row(s) are cut to 7 tokens, the first on line 2."]


@pytest.mark.parametrize(("task", "limit"), [("classify", 20), ("embed", 10)])
def test_the_limit_is_the_one_that_the_tasks_library_uses(tmp_path, task, limit):
    files = {"tokenizer_config.json": {"model_max_length": 20}}
    files["sentence_bert_config.json"] = {"max_seq_length": 10}
    model = tiny_text.save_encoder(tmp_path / "model", **files)
    path = write_table(tmp_path / "a.csv", "abc", ("good " * 30, "bad", "y"), ("na", "film", "n"))
    train = source_for(model, task, path, text=["a", "b"]).splits["train"]
    assert train.ragged("x").counts[0] == limit


def test_an_older_checkpoint_has_only_a_vocabulary(tmp_path):
    model = tiny_text.save_encoder(tmp_path / "model", **{"vocab.txt": "\n".join(WORDS) + "\n"})
    (model / "tokenizer.json").unlink()
    path = write_table(tmp_path / "a.csv", "ty", ("Good", "y"), ("bad", "n"))
    assert (
        words(source_for(model, "classify", path, text="t").splits["train"])[0]
        == "[CLS] good [SEP]"
    )
    (model / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert "[UNK]" in words(source_for(model, "classify", path, text="t").splits["train"])[0]


def test_texts_are_tokenised_once(tmp_path, encoder, monkeypatch):
    path = write_table(tmp_path / "a.csv", "ty", *ROWS)
    first = source_for(encoder, "classify", path, text="t")
    monkeypatch.setattr(TextTask, "row", None)
    assert source_for(encoder, "classify", path, text="t").fingerprints == first.fingerprints


def test_a_table_of_prompts_is_opened_only_once_for_each_choice(tmp_path, decoder, monkeypatch):
    path = write_table(tmp_path / "a.csv", "qa", ("x y", "z"))
    choices = {"text": "q", "target": "a"}, {"text": "a", "target": "q"}, {"text": "q"}
    first = [source_for(decoder, "generate", path, **keys).encoding for keys in choices]
    assert [x.task.answer for x in first] == ["a", "q", None]
    monkeypatch.delattr("singa_py.data.formats.tokenized.cells.open_texts")
    assert [source_for(decoder, "generate", path, **keys).encoding for keys in choices] == first


@pytest.mark.parametrize(
    ("template", "keys", "whole", "counted"),
    [
        (
            tiny_text.TEMPLATE,
            {"target": "a"},
            "<|start|>user\n q,é<|end|>\n<|start|>assistant\nNA<|end|>",
            "NA<|end|>",
        ),
        (None, {"target": "a"}, "<|start|> q,é\nNA<|end|>", "NA<|end|>"),
        (tiny_text.TEMPLATE, {}, "<|start|> q,é<|end|>", " q,é<|end|>"),
    ],
)
def test_only_the_answer_counts(tmp_path, template, keys, whole, counted):
    model = tiny_text.save_decoder(tmp_path / "model", template)
    path = write_table(tmp_path / "a.csv", "qa", (" q,é", "NA"))
    assert shown(source_for(model, "generate", path, text="q", **keys)) == [(whole, counted)]


def test_quotes_may_be_only_text(tmp_path, decoder):
    texts = [
        '"Open, never closed',
        *["plain"] * 300,
        '"Great" film, ""really""',
        '"whole"',
        '"Open',
    ]
    (path := tmp_path / "a.tsv").write_text("t\tu\n" + "".join(f"{text}\tc\n" for text in texts))
    with pytest.raises(JobError, match="quotes = false"):
        source_for(decoder, "generate", path, text="t")
    counted = [x for _, x in shown(source_for(decoder, "generate", path, text="t", quotes=False))]
    assert counted == [f"{text}<|end|>" for text in texts]


def test_a_table_may_have_one_column(tmp_path, decoder):
    (path := tmp_path / "a.csv").write_text("line\none, two\nthree; four\n")
    counted = [x for _, x in shown(source_for(decoder, "generate", path, text="line"))]
    assert counted == ["one, two<|end|>", "three; four<|end|>"]


@pytest.mark.parametrize(
    ("template", "counted"),
    [
        (tiny_text.TEMPLATE, " é\n<|end|>q<|end|>"),
        (
            "{% for m in messages %}[{{ m.content | trim }} {{ eos_token }}{% endfor %}",
            "é <|end|>q <|end|>",
        ),
        (
            "{% for m in messages %}:{% generation %}{{ m.content }}{% endgeneration %};"
            "{% endfor %}",
            " é\nq",
        ),
    ],
)
def test_the_assistants_turns_count(tmp_path, template, counted):
    model = tiny_text.save_decoder(tmp_path / "model", template)
    chat = [{"role": "system", "content": "s"}, ASK, said(" é\n"), ASK, said("q"), ASK]
    path = write_table(tmp_path / "a.jsonl", ["messages"], [chat], [[ASK]])
    source = source_for(model, "generate", path)
    assert [own for _, own in shown(source)] == [counted]
    assert "1 of 2 row(s) have no answer and are left out" in source.splits["train"].notes[0]


def test_a_long_prompt_is_left_out_and_a_long_answer_is_cut(tmp_path):
    model = tiny_text.save_decoder(tmp_path / "model", None)
    path = write_table(tmp_path / "a.csv", "qa", ("12345678", "a"), ("1234567", "abc"), ("1", ""))
    source = source_for(model, "generate", path, {"max_tokens": 10}, text="q", target="a")
    assert shown(source) == [("<|start|>1234567\na", "a")]
    assert [note.removeprefix("1 of 3 row(s) ") for note in source.splits["train"].notes] == [
        "have no answer and are left out, the first on line 4.",
        "have a prompt that leaves no room for its answer in 10 tokens and are left out, the "
        "first on line 2.",
        "are cut to 10 tokens, the first on line 3.",
    ]


@pytest.mark.parametrize(
    ("task", "model", "keys", "message"),
    [
        ("classify", {}, {}, "data.text: missing"),
        ("classify", {}, {"text": "txt"}, "the nearest is 'text'"),
        ("classify", {}, {"text": "y"}, "both an input and data.target"),
        ("classify", {}, {"text": "empty"}, "line 2: it has an empty text, and no other row"),
        ("classify", {"max_tokens": 201}, {"text": "text"}, "from 6 to 200 tokens"),
        ("embed", {}, {"text": "text"}, "a query and its match"),
        ("embed", {}, {"text": ["text", "y"], "target": "y"}, "data.target: is not for the task"),
        ("generate", {}, {}, "no chats in a column 'messages'"),
        ("generate", {}, {"text": "text", "group": "y", "holdout": 0.5}, "data.group: is not for"),
        ("generate", {"max_tokens": 9}, {"text": "text", "target": "y"}, "leaves no room"),
    ],
)
def test_bad_keys_are_refused(tmp_path, encoder, decoder, task, model, keys, message):
    path = write_table(tmp_path / "a.csv", ("text", "empty", "y"), *((x, "", y) for x, y in ROWS))
    with pytest.raises(JobError, match=message):
        source_for(decoder if task == "generate" else encoder, task, path, model, **keys)


@pytest.mark.parametrize(
    ("template", "turn", "message"),
    [
        (tiny_text.TEMPLATE, {"from": "gpt", "value": "a"}, "line 1: .* needs a role and a text"),
        (tiny_text.TEMPLATE, said("a") | {"tool_calls": []}, "has 'tool_calls'"),
        (None, said("a"), "no chat template"),
        ("{{ raise_exception('No system') }}", said("a"), "line 1: .* refuses it: 'No system'"),
        ("{{ messages[1].content | upper }}", said("a"), "rewrites an assistant's turn"),
        ("{{ ''.__class__.__mro__ }}", said("a"), "template that fails: SecurityError"),
        ("{% if %}", said("a"), "template that fails"),
    ],
)
def test_bad_chats_and_templates_are_refused(tmp_path, template, turn, message):
    model = tiny_text.save_decoder(tmp_path / "model", template)
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": [ASK, turn]}))
    with pytest.raises(JobError, match=message):
        source_for(model, "generate", path)


def test_the_missing_extra_is_named(tmp_path, encoder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(JobError, match=r"pip install 'singa-py\[pretrained\]'"):
        source_for(encoder, "classify", write_table(tmp_path / "a.csv", "ty", *ROWS), text="t")
