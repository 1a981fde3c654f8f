"""Loading a job's tables through the cache, and reading new files for a trained model."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from singa_py.column_names import INPUT, STANDARD_COLUMNS, TARGET
from singa_py.data import cache
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.fingerprints import fingerprint
from singa_py.data.formats.tables.earlier import with_fit_of
from singa_py.data.formats.tables.fields import (
    ROLES,
    ColumnRule,
    Kind,
    Markers,
    Settings,
    Spelling,
    StoredSplit,
    TableSchema,
    TargetKind,
)
from singa_py.data.loading import NARROWED, Request, Source, TargetUse, in_order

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
    key = (settings, request.fold, counts, request.earlier, [file.partition for file in files])
    with cache.prepared(files, key, build) as folder:
        manifest = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Manifest)
        splits = _open(manifest.splits, folder, request.files)
    return Source(splits, {}, manifest.fingerprints, manifest.encoding, remarks=manifest.remarks)


def suggest_rules(request: Request, **keys: Any) -> list[tuple[str, Any, str]]:
    """For each column that mixes numbers and text: its name, a rule that reads it, and a remark."""
    from singa_py.data.formats.tables.doubtful import survey

    return survey(request.files["train"], _settings(request, **keys))


def first_look(request: Request, **keys: Any) -> tuple[int, list[str]]:
    """How many rows were sampled, and the columns without a rule that look like free text."""
    from singa_py.data.formats.tables.kinds import rows_and_texts

    return rows_and_texts(request.files["train"], _settings(request, **keys))


def guess_classes(request: Request, **keys: Any) -> bool | None:
    """Whether the target is classes, if the first rows show it."""
    from singa_py.data.formats.tables.kinds import has_classes

    return has_classes(request.files["train"], _settings(request, **keys))


def spelling_of(request: Request, missing: Markers, **others: Any) -> Spelling:
    return Spelling(missing=tuple(map(str, missing)), legacy=request.legacy, **others)


def _settings(
    request: Request,
    target: str | int | tuple[str | int, ...],
    columns: dict[str, Kind | ColumnRule],
    texts: tuple[str, ...] = (),
    clip_targets: bool | None = None,
    **others: Any,
) -> Settings:
    roles = {role: name for role in ROLES if (name := others.pop(role, None)) is not None}
    spelling = spelling_of(request, **others)
    shares = (request.shares, request.seed, request.stratify) if request.shares else None
    targets = target if isinstance(target, tuple) else (target,)
    uses = request.target_uses or (request.target_use,) * len(targets)
    kinds = tuple(_TARGET_KINDS[use] for use in uses)
    clips = bool(clip_targets) and "quantity" in kinds  # or classes would be prepared twice
    return Settings(spelling, targets, _rules(request, columns), kinds, shares, roles, texts, clips)


def _rules(request: Request, columns: dict[str, Kind | ColumnRule]) -> dict[str, ColumnRule]:
    rules = {n: ColumnRule(r) if isinstance(r, str) else r for n, r in columns.items()}
    for name, rule in rules.items():
        if (rule.units and rule.type not in ("category", "id", "text")) or (
            rule.order and rule.type != "date"
        ):
            problem = (
                f"{name!r}: `units` is for a category, an id or a text, and `order` for a date."
            )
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
    return in_order({x.split: x.open(folder, files.get(x.split, files["train"])) for x in splits})


def _build(request: Request, settings: Settings, folder: Path) -> None:
    # Importing Arrow takes time and memory, and a table that is in the cache does not need it.
    from singa_py.data.formats.tables.fit import fit, float64_columns
    from singa_py.data.formats.tables.kinds import infer_kinds
    from singa_py.data.formats.tables.parse import parse
    from singa_py.data.formats.tables.splits import chosen_rows
    from singa_py.data.formats.tables.store import store
    from singa_py.data.formats.tables.wild_targets import with_bounds

    files = request.files
    draft = infer_kinds(files["train"], settings)
    with cache.scratch() as scratch:
        parsed = parse(draft, files["train"], scratch / "train", True, is_training=True)
        held = chosen_rows(request, draft, parsed, scratch) if request.shares else {}
        chosen = held.pop("train", None)
        wide, narrows = float64_columns(draft, parsed), "float32" in request.legacy
        draft = msgspec.structs.replace(draft, float64=() if narrows else wide)
        if settings.clips_targets:
            draft = with_bounds(draft, settings.target_kinds, parsed, chosen)
        fitted = fit(draft, parsed, chosen, settings.target_kinds)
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
        splits += [store(table, parsed, folder, split, rows) for split, rows in held.items()]
    fingerprints = {
        split: fingerprint(each) for split, each in _open(splits, folder, files).items()
    }
    # Equal arrays can stand for different labels, units or categories, so hash those too.
    meanings = [
        table.target,
        [(f.categories, f.units) for f in table.inputs],
        fingerprints["train"],
        *(field.features for field in table.inputs if field.features),
    ]
    fingerprints["train"] = hashlib.sha256(msgspec.json.encode(meanings)).hexdigest()
    manifest = _Manifest(table, splits, fingerprints, (NARROWED,) if narrows and wide else ())
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
