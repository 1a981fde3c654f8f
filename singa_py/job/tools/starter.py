"""`singa-py init`: a first job for some data.

The data is read as training will read it, so its errors are reported before a job is written.
"""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.columns import printable
from singa_py.data.encoding import Classes, Targets
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile, expand
from singa_py.data.formats.registry import FORMATS, format_of
from singa_py.data.formats.sequences.guess import guess_fields
from singa_py.data.formats.sequences.load import SequenceEncoding, numeric_labels
from singa_py.data.formats.sequences.records import field_names
from singa_py.data.formats.tables.fields import FEWEST_IN_CLASS, ROLES, SPELLING_KEYS
from singa_py.data.formats.tables.load import (
    TableEncoding,
    first_look,
    guess_classes,
    suggest_rules,
)
from singa_py.data.formats.text import TextEncoding
from singa_py.data.loading import Source
from singa_py.data.outliers import suspects
from singa_py.data.sample import sampled
from singa_py.data.sparse import SparseRows
from singa_py.errors import JobError
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.job.building.leaks import leaks
from singa_py.job.sources.sources import files_of, load_source, request_of
from singa_py.job.spec.load import job_from_dict
from singa_py.job.spec.overrides import apply_override
from singa_py.job.spec.schema import Job
from singa_py.job.tools import job_text, recipes
from singa_py.job.tools.recipes import Outputs

Task = Literal["classification", "regression", "text"]

_MOST_GUESSED_CLASSES = 100
_MOST_GUESSED_IDS = 1 << 24  # larger whole numbers are likelier to be quantities, such as times
_ROWS_FOR_A_TENTH = 500
_PICTURE_KEYS = ("format", "pictures", "picture_folder", "resize")
_SPLIT_KEYS = ("test", "validation", "holdout", "validation_share", "stratify", *ROLES)


def write_job(
    data: str,
    target: str | Sequence[str] | None,
    task: Task | None,
    out: Path,
    overrides: list[str],
    holds_out: bool = True,
) -> str:
    """Write the job, and return what to tell the user. It has a test set if it `holds_out`."""
    files, stated = expand([data], Path(), "init"), job_text.stated_keys(overrides, out)
    targets = [target] if isinstance(target, str) else list(target or ())
    target = targets[0] if targets else None
    kind = "text" if task == "text" else format_of(files[0])
    if kind == "table" and target is None and files[0].ending in (".txt", ".md"):
        kind = "text"
    fields, hints = _sequence_fields(files[0], target, overrides) if kind == "table" else ({}, [])
    if fields and targets[1:]:
        raise files[0].error("this reads as sequences, which have one target. Name one.")
    if fields:
        kind, target = "sequences", None
    row = FORMATS[kind]
    if ("target" in row.keys) != (target is not None):
        cure = "Leave --target out"
        if target is None:
            cure = "Name the column to predict with --target"
        raise files[0].error(f"this reads as {kind} data. {cure}.")
    if task == "regression" and row.always_classes:
        raise files[0].error(f"{kind} data has classes. Leave --task out.")

    table: dict[str, Any] = {
        "seed": job_text.SEED,
        "data": job_text.data_keys(data, files, kind, target, out),
    }
    if targets[1:]:
        table["data"]["target"] = targets
    if not holds_out or "test" in stated:
        table["data"].pop("holdout", None)
    if fields:
        table["data"]["fields"] = fields
    for override in overrides:
        apply_override(table, override, str(out))
    has_shares = table["data"].keys() & {"holdout", "validation_share"}
    if has_shares and kind != "text" and "time" not in stated:
        table["data"].setdefault("stratify", True)
    is_guessed = task is None and not row.always_classes
    try:
        if kind == "table":
            add_table_keys(table, stated, out)
            _add_column_keys(table, stated, out)
        if is_guessed and kind == "table":
            task = _evident_task(_draft(table, out, None))
        source, doubts = _read_or_mend(table, out, task, kind)
        classes = _classes(source, task)
        if is_guessed and task is None:
            # Read again with the guessed task, so that the target is read as in training.
            source = load_source(_draft(table, out, _task_of(classes)))
    except JobError as error:
        raise JobError(
            f"{str(error).removeprefix(f'{out}: ')} No job was written; init takes keys as in "
            """--set data.header=true or --set 'data.columns."my column"=category'."""
        ) from None
    if isinstance(source.encoding, TableEncoding) and table["data"]["target"] == target:
        is_position = re.fullmatch("-?[0-9]+", target or "")
        if is_position and source.encoding.target_field.name != target:
            table["data"]["target"] = int(is_position[0])
    hints += _pretrained_route(data, table["data"].get("target"), source, overrides)
    found = [*doubts, *source.encoding.describe(), *_left_out(files[0], source), *hints]
    if _task_of(classes) == "regression":
        table["data"].pop("stratify", None)
    if _task_of(classes) == "classification" and "clip_targets" not in stated:
        table["data"].pop("clip_targets", None)
    is_quantity = _task_of(classes) != "classification" and kind != "text"
    notes, has_outlying_inputs = suspects(source.splits, source.encoding, is_quantity)
    notes += leaks(source.splits["train"], source.encoding)
    has_numbers = isinstance(source.encoding, TableEncoding) and any(source.encoding.is_measured)
    if (has_outlying_inputs or has_numbers) and "normalize" not in table["data"]:
        table["data"] |= {"normalize": "robust", "soft_clip": table["data"].get("soft_clip", 3)}
    job_text.save(out, found, table["data"], _recipe(source, classes))
    if is_guessed:
        tasks = _task_of(classes)
        guess = tasks if isinstance(tasks, str) else "classification and regression"
        found.append(f"Task: {guess}. Use --task to choose another.")
    return "\n".join(
        [*found, *source.splits["train"].notes, *notes, f"wrote {out}. Next: singa-py train {out}"]
    )


def add_table_keys(table: dict[str, Any], stated: dict[str, Any], out: Path) -> None:
    from singa_py.job.tools.table_starter import table_keys  # Arrow is slow to import

    # Until the format is known, the keys for pictures would be refused.
    others = {key: value for key, value in table["data"].items() if key not in _PICTURE_KEYS}
    job = _draft(table | {"data": others}, out, None)
    found = table_keys(job, files_of(job, "train")[0], stated)
    table["data"] |= {key: value for key, value in found.items() if key not in stated}


def _add_column_keys(table: dict[str, Any], stated: dict[str, Any], out: Path) -> None:
    """The keys for a table whose columns are themselves the inputs."""
    if table["data"].get("format", "table") != "table":
        return
    table["data"].setdefault("clip_targets", True)
    job = _draft(table, out, None)
    rows, texts = first_look(request_of(job), **_table_keys(job))
    for name in texts:
        table["data"].setdefault("columns", {})[name] = "text"
    # The folds score every training row too, so a small test set will do, and leaves more to learn.
    if "holdout" in table["data"] and "holdout" not in stated and rows >= _ROWS_FOR_A_TENTH:
        table["data"]["holdout"] = 0.1


def _pretrained_route(data: str, target: object, source: Source, overrides: list[str]) -> list[str]:
    """Where texts are all there is, a pretrained model is likely to do much better."""
    inputs = source.encoding.inputs if isinstance(source.encoding, TableEncoding) else []
    if not 0 < len(inputs) <= 2 or isinstance(target, list):
        return []
    if any(field.kind != "text" for field in inputs):
        return []
    texts = [word for field in inputs for word in ("--text", field.name)]
    words = ["singa-py", "init", data, *texts, "--target", str(target)]
    for override in overrides:  # without them, it would read or split the rows in another way
        if override.partition("=")[0].strip().removeprefix("data.") in (
            *_SPLIT_KEYS,
            *SPELLING_KEYS,
        ):
            words += ["--set", override]
    command = shlex.join(words)
    return [f"Text is all there is, so a pretrained model may do much better: {printable(command)}"]


def _task_of(classes: Outputs) -> Task | list[Task]:
    """One for each target, if those of several differ."""
    if not isinstance(classes, tuple):
        return "classification" if classes else "regression"
    tasks: list[Task] = ["classification" if count else "regression" for count in classes]
    return tasks if len(set(tasks)) > 1 else tasks[0]


def _sequence_fields(
    file: DataFile, target: str | None, overrides: list[str]
) -> tuple[dict[str, str], list[str]]:
    """The job's data.fields if the file is to be read as sequences, and remarks."""
    stated: dict[str, Any] = {"data": {}}
    for override in overrides:
        if override.strip().startswith(("data.format", "data.fields")):
            apply_override(stated, override, "init")
    wanted = stated["data"].get("format", "sequences" if stated["data"] else None)
    if wanted not in (None, "sequences") or (guess := guess_fields(file, target)) is None:
        return {}, []
    if wanted or not guess.is_table:
        return guess.fields, []
    return {}, [
        f"The column {guess.fields[INPUT]!r} holds lists. To learn from them as sequences, and "
        "not from the other columns, use --set data.format=sequences."
    ]


def _left_out(file: DataFile, source: Source) -> list[str]:
    """A table's encoding says this itself."""
    if not isinstance(encoding := source.encoding, SequenceEncoding):
        return []
    read = {*encoding.fields.values(), encoding.attention_mask}
    names = ", ".join(name for name in field_names(file) if name not in read)
    cure = "To use a field, name it in data.fields and in a layer's inputs."
    return [f"Left out: {names}. {cure}"] if names else []


def _table_keys(job: Job) -> dict[str, Any]:
    return {key: getattr(job.data, key) for key in FORMATS["table"].keys}


def _evident_task(job: Job) -> Task | None:
    """The task, if a table's first rows show it. That saves preparing the table twice."""
    if job.data.format not in (None, "table", "picture_table"):
        return None
    if (has_classes := guess_classes(request_of(job), **_table_keys(job))) is None:
        return None
    return "classification" if has_classes else "regression"


def _read_or_mend(
    table: dict[str, Any], out: Path, task: Task | None, kind: str
) -> tuple[Source, list[str]]:
    """If a table is refused, add rules for its doubtful columns to the job, with remarks."""
    if kind == "libsvm" and task is None:
        # The labels are classes until the task is guessed, and a holdout would have new ones.
        whole = {k: v for k, v in table["data"].items() if k not in ("holdout", "stratify")}
        whole = {k: v for k, v in whole.items() if k not in ("validation", "test")}
        table = table | {"data": whole}
    job = _draft(table, out, task)
    try:
        return load_source(job), []
    except JobError:
        if kind != "table" or not (rules := suggest_rules(request_of(job), **_table_keys(job))):
            raise
    table["data"].setdefault("columns", {}).update({name: rule for name, rule, _ in rules})
    remarks = [f"The column {name!r} {remark} (see data.columns)." for name, _, remark in rules]
    try:
        return load_source(_draft(table, out, task)), remarks
    except JobError as error:  # it may come of the rules, which the user has not seen
        raise JobError(" ".join([str(error), *remarks])) from None


def _draft(table: dict[str, Any], out: Path, task: Task | list[Task] | None) -> Job:
    """Loaders take the task from the loss. With binary_cross_entropy, they guess it."""
    losses = {None: "binary_cross_entropy", "regression": "mse"}
    each = [
        losses.get(own, "cross_entropy") for own in (task if isinstance(task, list) else [task])
    ]
    loss = {"type": "per_target", "losses": each} if each[1:] else each[0]
    model = {"layers": [{"type": "linear", "units": 1}], "loss": loss}
    draft = table | {"model": model, "train": {"batch": 1, "steps": 1}, "updater": {"type": "sgd"}}
    return job_from_dict(draft, out)


def _classes(source: Source, task: Task | None) -> Outputs:
    """The number of classes, or None if the target is a quantity or text."""
    target, train = source.encoding.target, source.splits["train"]
    if isinstance(target, Targets):
        meanings = [each.meaning for each in target.each]
        return tuple(len(own.labels) if isinstance(own, Classes) else None for own in meanings)
    if task == "regression" or isinstance(source.encoding, TextEncoding):
        return None
    if isinstance(target, Classes):
        return len(target.labels) if task or _look_like_classes(target.labels, train) else None
    if train.values(TARGET)[0].size > 1:
        raise train.files[TARGET].error(
            "init takes one target per example. Write this job by hand."
        )
    labels = np.concatenate(
        [examples.values(TARGET).ravel() for examples in source.splits.values()]
    )
    named: list[str] = []
    if isinstance(source.encoding, SequenceEncoding):
        named = numeric_labels([labels], TARGET in source.encoding.ragged)
        labels = labels[labels != IGNORED]
    are_class_numbers = bool(named) or (labels.min() == 0 and not (labels % 1).any())
    if are_class_numbers:  # a count also starts at 0, but has rare values
        rows = np.unique(labels, return_counts=True)[1]
        are_class_numbers = len(rows) <= 2 or rows.min() >= FEWEST_IN_CLASS
    if task or (target is None and are_class_numbers and labels.max() < _MOST_GUESSED_CLASSES):
        return len(named) or int(labels.max()) + 1
    return None


def _look_like_classes(labels: list[str], train: Examples) -> bool:
    """A LIBSVM file's labels are all numbers, whether they name classes or measure something."""
    if not isinstance(train.columns.get(INPUT), SparseRows):
        return True
    return len(labels) <= _MOST_GUESSED_CLASSES and all(float(label) % 1 == 0 for label in labels)


def _recipe(source: Source, classes: Outputs) -> str:
    train = source.splits["train"]
    if isinstance(source.encoding, TextEncoding):
        return recipes.for_text(len(train), len(source.encoding.vocabulary))
    if isinstance(source.encoding, SequenceEncoding):
        items, y = train.values(INPUT), train.values(TARGET)
        is_per_token = TARGET in source.encoding.ragged
        has_ids = items.dtype.kind == "i" and items.ndim == 1
        has_ids = has_ids and bool(items.min() >= 0 and items.max() < _MOST_GUESSED_IDS)
        has_gaps = bool((y == IGNORED).any())
        return recipes.for_sequences(len(train), classes, has_ids, is_per_token, has_gaps)
    if isinstance(source.encoding, TableEncoding):
        return recipes.for_table(_table_facts(source.encoding, source, classes))
    x = train.columns.get(INPUT)
    if isinstance(x, np.ndarray) and x.ndim > 2:
        return recipes.for_images(len(train), classes, min(x.shape[-2:]))
    return recipes.for_rows(len(train), classes, is_sparse=isinstance(x, SparseRows))


def _table_facts(table: TableEncoding, source: Source, classes: Outputs) -> recipes.TableFacts:
    train = source.splits["train"]
    texts = [field.key for field in table.inputs if field.kind == "text"]
    together = train.groups if train.groups is not None else train.times
    return recipes.TableFacts(
        rows=len(train),
        separable=len(train) if together is None else len(np.unique(sampled(together))),
        width=table.width,
        numbers=sum(table.is_measured),
        embedded=sum((len(field.id_names) + 1) * (field.units or 0) for field in table.embedded),
        outputs=classes,
        has_validation="validation" in source.splits,
        texts=texts,
        is_only_text=len(texts) == len(table.inputs),
    )
