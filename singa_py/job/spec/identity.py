"""A job as a run folder records it, and the part of that record that decides the result."""

from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from singa_py.job.spec.schema import SPLITS, Job, JobFile
from singa_py.job.spec.validate import child_key

# A key counts unless it is listed here, so forgetting a new one can only refuse a resume.
_WITHOUT_EFFECT = {
    "cluster",
    "train.epochs",  # train.steps wins
    "train.eval_every",
    "train.test_every",
    "train.snapshot",
    "train.snapshot_every",
    "train.snapshot_after",
    "train.checkpoint_every",
    "train.checkpoint_seconds",
    "train.keep_checkpoints",
    "train.log_every",
    # These say where values are found; the fingerprints say what they are.
    *(
        f"data.{key}"
        for key in ("root", *SPLITS, "target", "header", "decimal", "python", "options")
    ),
    *(
        f"data.{key}"
        for key in ("format", "missing", "labels", "columns", "code_page", "separator")
    ),
    *(f"data.{key}" for key in ("delimiters", "vocabulary")),
    "model.init_from",
    "model.python",
}


def resolved(job: Job, *, steps: int, grain: int, fingerprints: dict[str, str]) -> dict[str, Any]:
    """The job as plain TOML data with its defaults filled in, which loads from any folder."""
    table: dict[str, Any] = _plain(msgspec.to_builtins(job))
    del table["origin"], table["cluster"]  # the next layout may be another
    if job.model.loss is not None:
        table["model"]["loss"] = _plain(msgspec.to_builtins(job.model.full_loss))
    table["train"] |= {"steps": steps, "grain": grain}
    table["fingerprints"] = dict(fingerprints)
    return table


def identity(resolved: dict[str, Any]) -> dict[str, object]:
    """What decides the result, by dotted key. Runs with equal identities give the same bits."""
    # A key that is newer than a stored run counts as having had its default.
    with suppress(msgspec.ValidationError):
        resolved = _plain(msgspec.to_builtins(msgspec.convert(resolved, JobFile)))
    files = {f"data.{key}" for key in ("mean", "std") if _is_path(resolved.get("data"), key)}
    return dict(leaves(resolved, without=_WITHOUT_EFFECT | files))


def _is_path(table: object, key: str) -> bool:
    return isinstance(table, dict) and isinstance(table.get(key), str)


def _plain(value: Any) -> Any:
    """`value` as TOML would give it back: with lists for tuples, and no None."""
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return value


def leaves(
    value: object, key: str = "", without: Container[str] = ()
) -> Iterator[tuple[str, object]]:
    """The values within tables and lists of tables, by dotted key."""
    if key in without:
        return
    if isinstance(value, dict):
        for name, entry in value.items():
            yield from leaves(entry, child_key(key, name), without)
    elif isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        for index, entry in enumerate(value):
            yield from leaves(entry, child_key(key, index), without)
    else:
        yield key, value
