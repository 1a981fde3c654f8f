"""A job as a run folder records it, and the part of that record that decides the result."""

from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from singa_py.data.files import job_path
from singa_py.job.spec.inputs import with_references
from singa_py.job.spec.schema import PATH_KEYS, SPLITS, Job, JobFile
from singa_py.job.spec.validate import child_key

# These keys say where the data is and how it is spelled. The fingerprints cover the values read.
_READING_KEYS = (
    *SPLITS,
    *("options", "format", "target", "header", "columns", "labels", "missing", "fields"),
    *("separator", "decimal", "code_page", "check_totals", "delimiters", "vocabulary"),
    *("group", "time", "weight", "sheet", "pictures", "picture_folder", "text", "quotes"),
)
# A key is part of the identity unless it is listed here. So forgetting to list a new key can
# refuse a resume, but can never mix two jobs in one run.
_WITHOUT_EFFECT = {
    *PATH_KEYS,
    *(f"data.{key}" for key in _READING_KEYS),
    "cluster",
    "legacy",  # where it makes a difference, a fingerprint shows that
    "train.epochs",  # the record always has train.steps, which wins
    "train.eval_every",
    "train.test_every",
    "train.snapshot_every",
    "train.snapshot_after",
    "train.checkpoint_every",
    "train.checkpoint_seconds",
    "train.keep_checkpoints",
    "train.keep_every",
    "train.log_every",
}


def resolved(job: Job, *, steps: int, grain: int, fingerprints: dict[str, str]) -> dict[str, Any]:
    """The job as plain TOML data with its defaults filled in. It loads from any folder."""
    table: dict[str, Any] = _plain(with_references(msgspec.to_builtins(job), job.origin.inputs))
    del table["origin"], table["cluster"]  # a run may resume on another cluster
    if job.model.loss is not None:
        table["model"]["loss"] = _plain(msgspec.to_builtins(job.model.full_loss))
    table["train"] |= {"steps": steps, "grain": grain}
    table["fingerprints"] = dict(fingerprints)
    return table


def identity(resolved: dict[str, Any]) -> dict[str, object]:
    """The values that decide the result, by dotted key. Equal identities give the same bits."""
    # Fill in defaults, because an older release stored no value for keys that were added since.
    with suppress(msgspec.ValidationError):
        resolved = _plain(msgspec.to_builtins(msgspec.convert(resolved, JobFile)))
    values = dict(leaves(resolved, without=_WITHOUT_EFFECT))
    for key in ("data.mean", "data.std"):
        if isinstance(values.get(key), str):  # a file, which a fingerprint covers
            del values[key]
    return values


def _plain(value: Any) -> Any:
    """`value` as TOML would give it back: with lists for tuples, and no None."""
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return job_path(value) if isinstance(value, str) else value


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
