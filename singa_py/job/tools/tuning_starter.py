"""`singa-py init` for a pretrained model: a first job on texts, pairs, chats or pictures."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from singa_py.data.encoding import Classes
from singa_py.data.files import DataFile, expand, job_path
from singa_py.data.formats.images.preparation import preparation_of
from singa_py.data.formats.registry import FORMATS, format_of
from singa_py.data.formats.sequences.records import field_names, has_records
from singa_py.data.formats.tables import load as tables
from singa_py.data.formats.tables.fields import SPELLING_KEYS, Spelling, find_columns
from singa_py.data.formats.tokenized.load import CHATS
from singa_py.data.loading import Source
from singa_py.data.ragged import RaggedRows
from singa_py.errors import JobError
from singa_py.hub import Repository, is_hub_name
from singa_py.job.sources.pretrained import repository_of
from singa_py.job.sources.sources import load_source, request_of
from singa_py.job.spec.load import job_from_dict
from singa_py.job.spec.schema import Job
from singa_py.job.tools import job_text
from singa_py.job.tools.starter import add_table_keys
from singa_py.job.tools.tuning_recipes import recipe_for, token_limit
from singa_py.pretrained.families import config_of, family_of
from singa_py.pretrained.families.family import Decoder

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TASKS = {"classification": "classify", "regression": "regress", "text": "generate"}
_SAMPLED_ROWS = 200
_FEWEST_FOR_SMALLER_HOLDOUT = 5_000
_SMALL_PICTURE, _ITS_SIZE = 64, 96  # a ResNet learns such pictures nearly as well, and far faster


def has_chats(data: str) -> bool:
    """Whether `data` is JSON Lines or Parquet with a column of chats."""
    with contextlib.suppress(JobError):
        file = expand([data], Path(), "init")[0]
        return has_records(file) and CHATS in field_names(file)
    return False


def write_job(
    data: str,
    texts: Sequence[str],
    targets: Sequence[str],
    pretrained: str | None,
    task: str | None,
    out: Path,
    overrides: list[str],
) -> str:
    """Write the job, and return what to tell the user."""
    stated = job_text.stated_keys(overrides, out)
    files, task = expand([data], Path(), "init"), task and _TASKS.get(task, task)
    if texts[2:] or targets[1:]:
        raise JobError("A pretrained model takes --text once or twice, and --target once.")
    kind = "table" if texts else format_of(files[0])
    keys = job_text.data_keys(data, files, kind, targets[0] if targets else None, out)
    if texts:
        keys["text"] = list(texts) if texts[1:] else texts[0]
    if "test" in stated:
        keys.pop("holdout", None)
    draft = _Draft(keys, _as_in_job(pretrained, out) if pretrained else None, out, overrides)
    try:
        repository = repository_of(draft.job(task or "classify")) if pretrained else None
        if repository and family_of(repository).reads == "pictures":
            _add_picture_keys(draft, repository, kind, stated)
        elif kind != "table":
            raise files[0].error(
                f"this reads as {kind} data. Give a table, or a model of pictures."
            )
        elif not texts and task != "generate" and not has_chats(data):
            raise files[0].error("name its column of texts with --text.")
        is_guessed, task = not task, task or _guessed_task(draft, repository, kind)
        if task == "classify" and "holdout" in keys and "time" not in stated:
            keys["stratify"] = True
        source = load_source(draft.job(task))
        model: dict[str, Any] = {"pretrained": draft.name(task), "task": task}
        if (
            "holdout" in keys
            and sum(map(len, source.splits.values())) >= _FEWEST_FOR_SMALLER_HOLDOUT
        ):
            keys["holdout"] = 0.1
        if (lengths := _lengths(source, task)) is not None and (
            limit := token_limit(lengths, task)
        ):
            model["max_tokens"] = limit
        job = draft.job(task, model)
        source, repository = load_source(job), repository_of(job)
    except JobError as error:
        raise JobError(f"{str(error).removeprefix(f'{out}: ')} No job was written.") from None

    train, target = source.splits["train"], source.encoding.target
    classes = len(target.labels) if isinstance(target, Classes) else 0
    recipe = recipe_for(family_of(repository), config_of(repository), task, len(train), classes)
    sections = {"model": model | recipe.model, "train": recipe.train, "updater": recipe.updater}
    found = source.encoding.describe()
    rest = "\n".join(job_text.section(name, own) for name, own in sections.items())
    job_text.save(out, found, draft.data(), rest)
    if is_guessed:
        found.append(f"Task: {task}. Use --task to choose another.")
    if not pretrained:
        found.append(
            f"Model: {draft.name(task)}, which is small and knows English. Use --pretrained to "
            "choose another."
        )
    return "\n".join([*found, *train.notes, f"wrote {out}. Next: singa-py train {out}"])


@dataclasses.dataclass
class _Draft:
    """The job, as far as it is known."""

    keys: dict[str, Any]
    """Those of [data] that `init` chooses. The user's overrides win."""
    pretrained: str | None
    out: Path
    overrides: list[str]

    def name(self, task: str) -> str:
        return self.pretrained or (DECODER if task == "generate" else ENCODER)

    def data(self) -> dict[str, Any]:
        return self.keys | job_text.stated_keys(self.overrides, self.out)

    def job(self, task: str, model: dict[str, Any] | None = None) -> Job:
        model = model or {"pretrained": self.name(task), "task": task}
        rest = {"train": {"batch": 1, "steps": 1}, "updater": {"type": "sgd"}}
        table = {"seed": job_text.SEED, "data": self.data(), "model": model, **rest}
        return job_from_dict(table, self.out)


def _as_in_job(name: str, out: Path) -> str:
    """A job's paths start from its own folder, and not from the working one."""
    path = os.path.expanduser(name)
    if os.path.isabs(path) or (is_hub_name(name) and not os.path.exists(path)):
        return job_path(path)
    return job_path(os.path.relpath(os.path.realpath(path), os.path.realpath(out.parent)))


def _add_picture_keys(
    draft: _Draft, repository: Repository, kind: str, stated: dict[str, Any]
) -> None:
    keys = draft.keys
    if kind == "table" and "text" not in keys:
        add_table_keys({"data": (own := draft.data())}, stated, draft.out)
        keys |= own
        if "pictures" not in keys or "target" not in keys:
            raise JobError(
                "This model reads pictures. Name a table's columns with --pictures and --target."
            )
    elif kind == "images" and "target" in keys:
        raise JobError("The names of a folder's folders are its classes. Leave --target out.")
    elif kind not in ("images", "table"):
        raise JobError(f"This is {kind} data. Give a folder of pictures, or write the job by hand.")
    # The format's own keys have shrunk any larger picture to _SMALL_PICTURE on its longer side.
    size, _ = keys.pop("resize", [_SMALL_PICTURE]), keys.pop("crop", None)
    is_resnet = config_of(repository).get("model_type") == "resnet"
    if is_resnet and max(size) < _SMALL_PICTURE < min(preparation_of(repository, None).shape):
        keys["resize"] = _ITS_SIZE


def _guessed_task(draft: _Draft, repository: Repository | None, kind: str) -> str:
    keys, can_generate = draft.data(), not repository or isinstance(family_of(repository), Decoder)
    if kind == "images":
        return "classify"
    text = keys.get("text") or keys.get("pictures") or CHATS
    if "target" not in keys:
        if isinstance(text, list):
            return "embed"
        if text == CHATS or (repository and can_generate):
            return "generate"
        raise JobError(
            "Name the column to predict with --target. Or use --task generate to learn to write "
            "such texts, or a second --text to learn which texts match."
        )
    job, texts = draft.job("classify"), tuple(text) if isinstance(text, list) else (text,)
    request = dataclasses.replace(request_of(job), target_use="binary", shares={})
    table_keys = {key: getattr(job.data, key) for key in FORMATS["table"].keys}
    spelling = tables.spelling_of(request, **{key: table_keys[key] for key in SPELLING_KEYS})
    if _is_free_text(request.files["train"][0], spelling, texts, str(keys["target"])):
        if can_generate and not texts[1:]:
            return "generate"
        raise JobError(
            f"The column {keys['target']!r} holds free text. To learn to write it, name one --text "
            "and a model that generates. To learn which texts match, name it with a second --text. "
            "If its texts are classes, use --task classify."
        )
    target = tables.load(request, texts=texts, **table_keys).encoding.target
    return "classify" if isinstance(target, Classes) else "regress"


def _is_free_text(file: DataFile, spelling: Spelling, texts: tuple[str, ...], target: str) -> bool:
    """Whether the target's first cells are mostly different, and of several words."""
    from singa_py.data.formats.tokenized import cells  # Arrow is slow to import

    with cells.open_texts(file, spelling, [*texts, target]) as sheet:
        if not cells.has_column(sheet, target):
            return False  # it is a position, or the table reader will say what is wrong
        positions = find_columns(file, cells.names_of(sheet), [target], "--target names")
        rows = itertools.islice(cells.rows_of(sheet, positions), _SAMPLED_ROWS)
        sample = [cell for _, (cell,) in rows if cell.strip()]
    words = sum(len(cell.split()) for cell in sample)
    return 2 * len(set(sample)) > len(sample) and words > 3 * len(sample)


def _lengths(source: Source, task: str) -> np.ndarray | None:
    """The tokens of each training example's longest text. None for pictures."""
    columns = source.splits["train"].columns.values()
    counts = [column.counts for column in columns if isinstance(column, RaggedRows)]
    return np.max(counts, axis=0) + (task == "generate") if counts else None
