"""A job's tables, prepared once into the cache and mapped from there."""

import hashlib
from pathlib import Path

import msgspec
import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data import cache
from singa_py.data.examples import Examples, fingerprint
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.encoding import Stored, TableEncoding
from singa_py.data.formats.tables.fields import ColumnRule, Spelling, Wanted
from singa_py.data.loading import Source, held_out_count
from singa_py.job.spec.schema import Job
from singa_py.kernels import NUMERICS
from singa_py.nn.layers import IdReader
from singa_py.nn.losses import BinaryCrossEntropy, CrossEntropy, Mse
from singa_py.random import Stream

_Files = dict[str, list[DataFile]]
_MANIFEST = "manifest.json"
_ROWS_AT_A_TIME = 1 << 20


class _Settings(msgspec.Struct):
    """All of a job that decides what is prepared."""

    spelling: Spelling
    target: str | int
    rules: dict[str, ColumnRule]
    wanted: Wanted
    holdout: tuple[float, int] | None


class _Manifest(msgspec.Struct):
    encoding: TableEncoding
    splits: list[Stored]
    fingerprints: dict[str, str]


def load(job: Job, files: _Files) -> Source:
    settings = _settings(job)
    key, stamps = _key(settings, files), _stamps(files)

    def build(folder: Path) -> None:
        _build(job, settings, files, folder)
        for file, stamp in _stamps(files).items():
            if stamp != stamps[file]:
                raise file.error("it changed while it was being read. Run the command again.")

    with cache.entry(key, build) as folder:
        manifest = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Manifest)
        splits = _open(manifest.splits, folder, files)
    return Source(splits, {}, manifest.fingerprints, manifest.encoding)


def _stamps(files: _Files) -> dict[DataFile, int]:
    return {file: file.path.stat().st_mtime_ns for own in files.values() for file in own}


def _settings(job: Job) -> _Settings:
    data, layers = job.data, job.model.layers or ()
    rules = {n: ColumnRule(r) if isinstance(r, str) else r for n, r in data.columns.items()}
    for name, rule in rules.items():
        if (rule.units and rule.type not in ("category", "id")) or (
            rule.order and rule.type != "date"
        ):
            problem = f"{name!r}: `units` is for a category or an id, and `order` for a date."
            raise job.origin.error("data.columns", f"{problem} Remove it, or change the type.")
    # A column that an embedding reads by name holds ids, whatever it looks like.
    own = {INPUT, TARGET, *(layer.name for layer in layers)}
    for layer in layers:
        for name in layer.inputs or () if isinstance(layer, IdReader) else ():
            if name not in own and not name.removesuffix("_ids").isdigit():
                name = {"x_ids": INPUT, "y_ids": TARGET, "mask_ids": MASK}.get(name, name)
                if name not in rules or rules[name].type == "category":
                    rules[name] = ColumnRule("id")
    spelling = Spelling(
        data.header, data.decimal, data.code_page, data.missing, data.labels, data.separator
    )
    holdout = (data.holdout, job.seed) if data.holdout else None
    return _Settings(spelling, data.target, rules, _wanted(job), holdout)


def _wanted(job: Job) -> Wanted:
    if not job.model.reads_y:
        return "as it looks"
    match job.model.layers and job.model.full_loss:
        case Mse():
            return "quantity"
        case CrossEntropy(ignore_index=None):
            return "classes"
        case BinaryCrossEntropy():
            return "as it looks"
    return "as stored"


def _key(settings: _Settings, files: _Files) -> str:
    contents: dict[str, list[str]] = {}
    for split, own in files.items():
        for file in own:
            with file.open() as stream:
                content = hashlib.file_digest(stream, "sha256").hexdigest()
            contents.setdefault(split, []).append(content)
    digest = hashlib.sha256(msgspec.json.encode([NUMERICS, settings, contents]))
    for source in [Path(__file__), *sorted(Path(cache.__file__).parent.rglob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _open(splits: list[Stored], folder: Path, files: _Files) -> dict[str, Examples]:
    return {each.split: each.open(folder, files.get(each.split, files["train"])) for each in splits}


def _build(job: Job, settings: _Settings, files: _Files, folder: Path) -> None:
    # Arrow takes time and memory to import, which a process that finds the entry is spared.
    from singa_py.data.formats.tables.fit import fit
    from singa_py.data.formats.tables.kinds import infer_kinds
    from singa_py.data.formats.tables.parse import parse
    from singa_py.data.formats.tables.store import store

    draft = infer_kinds(
        files["train"], settings.spelling, settings.target, settings.rules, settings.wanted
    )
    with cache.scratch() as scratch:
        parsed = parse(draft, files["train"], scratch / "train", has_targets=True)
        chosen = _training_rows(job, parsed.count, scratch) if settings.holdout else None
        table = fit(draft, parsed, chosen, standardise=settings.wanted == "quantity")
        splits = [store(table, parsed, folder, "train", chosen)]
        for split in list(files)[1:]:
            other = parse(table, files[split], scratch / split, has_targets=True)
            splits.append(store(table, other, folder, split))
        if chosen is not None:
            splits.append(store(table, parsed, folder, "test", np.invert(chosen, out=chosen)))
    fingerprints = {
        split: fingerprint(each) for split, each in _open(splits, folder, files).items()
    }
    # Equal arrays may stand for other labels, units or categories.
    meanings = [
        table.target,
        [(f.categories, f.units) for f in table.inputs],
        fingerprints["train"],
    ]
    fingerprints["train"] = hashlib.sha256(msgspec.json.encode(meanings)).hexdigest()
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(_Manifest(table, splits, fingerprints)))


def _training_rows(job: Job, count: int, scratch: Path) -> np.ndarray:
    """True for the rows that `holdout_rows` keeps, with no array of all the rows in memory."""
    held, stream = held_out_count(job, count), Stream(job.seed).split("holdout")
    chosen = np.memmap(scratch / "chosen", np.bool_, "w+", shape=count)
    chosen[:] = True
    for start in range(0, held, _ROWS_AT_A_TIME):
        chosen[stream.permutation(count, start, min(held, start + _ROWS_AT_A_TIME))] = False
    return np.asarray(chosen)
