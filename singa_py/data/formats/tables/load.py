"""Loading a job's tables through the cache, and reading new files for a trained model."""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from singa_py.column_names import INPUT, STANDARD_COLUMNS, TARGET
from singa_py.data import cache
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.fingerprints import fingerprint
from singa_py.data.formats.tables.earlier import with_fit_of
from singa_py.data.formats.tables.fields import (
    ColumnRule,
    Kind,
    Markers,
    Settings,
    Spelling,
    StoredSplit,
    TableSchema,
    TargetKind,
)
from singa_py.data.loading import NARROWED, Request, Source, TargetUse, class_numbers

if TYPE_CHECKING:
    from singa_py.data.formats.tables.parse import ParsedTable

_Files = dict[str, list[DataFile]]
_MANIFEST = "manifest.json"
_TARGET_KINDS: dict[TargetUse, TargetKind] = {
    "classes": "classes",
    "quantity": "quantity",
    "binary": "as it looks",
    "unused": "as it looks",
    "class numbers": "as stored",
    "unknown": "as stored",
}


class TableEncoding(TableSchema, tag="table", frozen=True):
    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        """A quantity is returned standardised. Targets are not parsed unless they are needed."""
        from singa_py.data.formats.tables.parse import parse
        from singa_py.data.formats.tables.store import store

        with cache.scratch() as folder:
            parsed = parse(self, files, folder / "parsed", need_targets)
            return store(self, parsed, folder, "new", None).open(folder, files)


class _Manifest(msgspec.Struct):
    encoding: TableEncoding
    splits: list[StoredSplit]
    fingerprints: dict[str, str]
    remarks: tuple[str, ...]


def load(request: Request, **keys: Any) -> Source:
    settings = _settings(request, **keys)
    files = [file for own in request.files.values() for file in own]
    counts = {split: len(own) for split, own in request.files.items()}
    build = functools.partial(_build, request, settings)
    key = (settings, counts, request.earlier, [file.partition for file in files])
    with cache.prepared(files, key, build) as folder:
        manifest = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Manifest)
        splits = _open(manifest.splits, folder, request.files)
    return Source(splits, {}, manifest.fingerprints, manifest.encoding, remarks=manifest.remarks)


def suggest_rules(request: Request, **keys: Any) -> list[tuple[str, Any, str]]:
    """For each column that mixes numbers and text: its name, a rule that reads it, and a remark."""
    from singa_py.data.formats.tables.doubtful import survey

    return survey(request.files["train"], _settings(request, **keys))


def guess_classes(request: Request, **keys: Any) -> bool | None:
    """Whether the target is classes, if the first rows show it."""
    from singa_py.data.formats.tables.fit import has_classes

    return has_classes(request.files["train"], _settings(request, **keys))


def _settings(
    request: Request,
    target: str | int,
    columns: dict[str, Kind | ColumnRule],
    missing: Markers,
    **others: Any,
) -> Settings:
    spelling = Spelling(missing=tuple(map(str, missing)), legacy=request.legacy, **others)
    holdout = (request.holdout, request.seed, request.stratify) if request.holdout else None
    rules, target_kind = _rules(request, columns), _TARGET_KINDS[request.target_use]
    return Settings(spelling, target, rules, target_kind, holdout)


def _rules(request: Request, columns: dict[str, Kind | ColumnRule]) -> dict[str, ColumnRule]:
    rules = {n: ColumnRule(r) if isinstance(r, str) else r for n, r in columns.items()}
    for name, rule in rules.items():
        if (rule.units and rule.type not in ("category", "id")) or (
            rule.order and rule.type != "date"
        ):
            problem = f"{name!r}: `units` is for a category or an id, and `order` for a date."
            raise request.error("data.columns", f"{problem} Remove it, or change the type.")
    # A column that an embedding reads by name holds ids, whatever it looks like.
    renamed = {f"{name}_ids": name for name in STANDARD_COLUMNS}
    for key in request.id_columns:
        if key not in (INPUT, TARGET) and not key.removesuffix("_ids").isdigit():
            name = renamed.get(key, key)
            if name not in rules or rules[name].type == "category":
                rules[name] = ColumnRule("id")
    return rules


def _open(splits: list[StoredSplit], folder: Path, files: _Files) -> dict[str, Examples]:
    return {each.split: each.open(folder, files.get(each.split, files["train"])) for each in splits}


def _build(request: Request, settings: Settings, folder: Path) -> None:
    # Importing Arrow takes time and memory, and a table that is in the cache does not need it.
    from singa_py.data.formats.tables.fit import fit, float64_columns, infer_kinds
    from singa_py.data.formats.tables.parse import parse
    from singa_py.data.formats.tables.store import store

    files = request.files
    draft = infer_kinds(files["train"], settings)
    with cache.scratch() as scratch:
        parsed = parse(draft, files["train"], scratch / "train", has_targets=True)
        chosen = _training_rows(request, draft, parsed, scratch) if settings.holdout else None
        wide, narrows = float64_columns(draft, parsed), "float32" in request.legacy
        draft = msgspec.structs.replace(draft, float64=() if narrows else wide)
        fitted = fit(draft, parsed, chosen, settings.target_kind)
        if isinstance(request.earlier, TableEncoding):
            earlier = (
                msgspec.structs.replace(request.earlier, float64=()) if narrows else request.earlier
            )
            fitted = with_fit_of(earlier, fitted)
        table = TableEncoding(**msgspec.structs.asdict(fitted))
        splits = [store(table, parsed, folder, "train", chosen)]
        for split in list(files)[1:]:
            other = parse(table, files[split], scratch / split, has_targets=True)
            splits.append(store(table, other, folder, split, None))
        if chosen is not None:
            splits.append(store(table, parsed, folder, "test", np.invert(chosen, out=chosen)))
    fingerprints = {
        split: fingerprint(each) for split, each in _open(splits, folder, files).items()
    }
    # Equal arrays can stand for different labels, units or categories, so hash those too.
    meanings = [
        table.target,
        [(f.categories, f.units) for f in table.inputs],
        fingerprints["train"],
    ]
    fingerprints["train"] = hashlib.sha256(msgspec.json.encode(meanings)).hexdigest()
    manifest = _Manifest(table, splits, fingerprints, (NARROWED,) if narrows and wide else ())
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(manifest))


def _training_rows(
    request: Request, table: TableSchema, parsed: "ParsedTable", scratch: Path
) -> np.ndarray:
    """True for the rows that the holdout leaves, with no array of all the rows in memory."""
    classes = None
    if request.stratify and not table.target_field.is_numeric:
        seen: dict[Hashable, int] = {}
        with (scratch / "classes").open("wb") as file:
            for rows in parsed.chunks(None):
                labels = rows.columns[table.target_field.name].dictionary_encode()
                numbers = class_numbers(labels.dictionary.to_pylist(), seen)
                file.write(numbers[np.asarray(labels.indices)].data)
        classes = np.asarray(np.memmap(scratch / "classes", np.int64, "r"))
    is_held = np.asarray(np.memmap(scratch / "held", np.bool_, "w+", shape=parsed.count))
    request.mark_holdout(is_held, classes)
    return np.asarray(np.invert(is_held, out=is_held))
