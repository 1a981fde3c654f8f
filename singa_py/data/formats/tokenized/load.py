"""Loading a job's texts. The table reader reads their targets, and chooses the held-out rows."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from singa_py.column_names import INPUT, MATCH
from singa_py.data import cache
from singa_py.data.examples import Examples, integer_extremes
from singa_py.data.files import DataFile
from singa_py.data.formats.tables import load as tables
from singa_py.data.formats.tables.fields import ROLES, SPELLING_KEYS, Spelling, find_columns
from singa_py.data.formats.tokenized.chat import is_chat
from singa_py.data.formats.tokenized.encoding import TokenEncoding, with_targets
from singa_py.data.formats.tokenized.tasks import TextTask
from singa_py.data.formats.tokenized.tokenizer import stated_limit
from singa_py.data.loading import PretrainedInputs, Request, Source, source_of

CHATS = "messages"
"""The column that "generate" reads if the job names none."""
_NO_TARGET = -1  # the default of data.target
_TEXT_COLUMNS = {"embed": 2, "generate": 1}
_FEWEST_TOKENS = 6  # a pair has up to four special tokens


def load(request: Request, **keys: Any) -> Source:
    model = request.pretrained
    if model is None or not model.reads_text:
        raise request.error("data.format", "needs a model of text in model.pretrained. Name one.")
    if not model.texts and model.task != "generate":
        raise request.error("data.text", "missing. Name the column of texts, or two for pairs.")
    texts = model.texts or (CHATS,)
    if isinstance(keys["target"], tuple):
        if keys["target"][1:]:
            raise request.error("data.target", "a pretrained model has one target. Name one.")
        (keys["target"],) = keys["target"]
    if len(texts) != (needed := _TEXT_COLUMNS.get(model.task, len(texts))):
        columns = "two columns: a query and its match" if needed > 1 else "one column of prompts"
        raise request.error("data.text", f'"{model.task}" takes {columns}. Name them so.')
    task, labels = TextTask(model.task, texts, _limit(request, model), model.most_tokens), None
    if model.task in ("classify", "regress"):
        labels = tables.load(request, texts=texts, **keys)
        table = labels.encoding
        assert isinstance(table, tables.TableEncoding)
        task = replace(task, texts=table.texts, has_types=model.has_types and len(texts) > 1)
        encoding = TokenEncoding(
            task=task, spelling=table.spelling, names=table.names, table=table, target=table.target
        )
    else:
        encoding = _without_labels(request, task, keys)
    encoding = encoding.using(model.repository)
    splits = {split: encoding.cached(files) for split, files in request.files.items()}
    if labels:
        splits = {
            split: with_targets(splits.get(split, splits["train"]), own)
            for split, own in labels.splits.items()
        }
    else:
        splits = request.with_holdout(splits)
    splits = {split: encoding.usable(own) for split, own in splits.items()}
    for examples in splits.values():
        _check_ids(model, examples)
    source = source_of(splits, encoding)
    if labels:
        source.fingerprints["table"] = labels.fingerprints["train"]  # it covers the labels' names
    return source._replace(remarks=labels.remarks if labels else ())


def _limit(request: Request, model: PretrainedInputs) -> int:
    if model.max_tokens is None:
        return int(min(model.most_tokens, stated_limit(model.repository, model.task)))
    if not _FEWEST_TOKENS <= model.max_tokens <= model.most_tokens:
        raise request.error(
            "model.max_tokens",
            f"this model takes from {_FEWEST_TOKENS} to {model.most_tokens:,} tokens, and not "
            f"{model.max_tokens:,}. Change it, or remove it.",
        )
    return model.max_tokens


def _named(file: DataFile, names: list[str], wanted: tuple[str, ...], key: str) -> tuple[str, ...]:
    """The table's own names for columns that the job gives by name or by position."""

    def name_of(column: str) -> str:
        is_position = re.fullmatch("-?[0-9]{1,9}", column) and column not in names
        if is_position and -len(names) <= int(column) < len(names):
            return names[int(column)]
        return names[find_columns(file, names, [column], f"{key} names")[0]]

    return tuple(map(name_of, wanted))


def _without_labels(request: Request, task: TextTask, keys: dict[str, Any]) -> TokenEncoding:
    """For "embed" and "generate", whose columns are all texts."""
    unused = [key for key in (*ROLES, "labels", "columns") if keys[key]]
    if task.name == "embed" and keys["target"] != _NO_TARGET:
        unused.append("target")
    if unused:
        raise request.error(f"data.{unused[0]}", f'is not for the task "{task.name}". Remove it.')
    spelling = tables.spelling_of(request, **{key: keys[key] for key in SPELLING_KEYS})
    answers = () if keys["target"] == _NO_TARGET else (str(keys["target"]),)
    file = request.files["train"][0]

    def build(folder: Path) -> None:
        found = _with_columns(request, task, answers, spelling)
        (folder / "columns.json").write_bytes(msgspec.json.encode(found))

    # Opening a table imports Arrow, which takes longer than reading its texts from the cache.
    key = "text columns", task, answers, spelling, file.partition, file.sheet
    with cache.prepared([file], key, build) as folder:
        stored = (folder / "columns.json").read_bytes()
    task, names = msgspec.json.decode(stored, type=tuple[TextTask, list[str]])
    return TokenEncoding(task=task, spelling=spelling, names=names)


def _with_columns(
    request: Request, task: TextTask, answers: tuple[str, ...], spelling: Spelling
) -> tuple[TextTask, list[str]]:
    """The task with the table's own names for its columns, and the names of all columns."""
    from singa_py.data.formats.tokenized import cells

    file, texts = request.files["train"][0], task.texts
    with cells.open_texts(file, spelling, [*texts, *answers]) as sheet:
        names = cells.names_of(sheet)
        if texts == (CHATS,) and not cells.has_column(sheet, CHATS):
            problem = f"the table has no chats in a column {CHATS!r}. Name the column of prompts."
            raise request.error("data.text", problem)
        texts = _named(file, names, texts, "data.text")
        answer = _named(file, names, answers, "data.target")[0] if answers else None
        rows = cells.rows_of(sheet, [names.index(texts[0])])
        first = next((cell for _, (cell,) in rows if cell.strip()), "")
    has_chats = task.name == "generate" and is_chat(first)
    if answer and (has_chats or answer in texts):
        problem = "a chat holds its own answers" if has_chats else "it is the column of data.text"
        raise request.error("data.target", f"{problem}. Remove it.")
    return replace(task, texts=texts, answer=answer, is_chat=has_chats), names


def _check_ids(model: PretrainedInputs, examples: Examples) -> None:
    columns = [name for name in (INPUT, MATCH) if name in examples.columns]
    if (highest := max(integer_extremes(map(examples.values, columns)) or ())) >= model.vocab_size:
        raise model.repository.error(
            f"has a tokenizer that gives the id {highest:,}, but only {model.vocab_size:,} tokens. "
            "Put the model's own tokenizer in its place."
        )
