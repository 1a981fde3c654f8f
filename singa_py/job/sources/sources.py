"""The examples that a job's [data] table names: which files, in which format, by which reader."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from singa_py.column_names import INPUT, STANDARD_COLUMNS
from singa_py.data.encoding import ArrayEncoding, PythonEncoding
from singa_py.data.files import DataFile, expand
from singa_py.data.formats.columns import from_columns
from singa_py.data.formats.images.picture_files import ENDINGS
from singa_py.data.formats.tables import load as tables
from singa_py.data.loading import Source, check_shapes, source_of, with_holdout
from singa_py.job.sources import images, libsvm, npz, stores, texts
from singa_py.job.sources.absent import Absent
from singa_py.job.sources.code import load_code
from singa_py.job.spec.schema import SPLITS, STORES, ArrayFiles, Job
from singa_py.run import digest

_Files = dict[str, list[DataFile]]

_BY_SUFFIX = {".npz": "npz", ".bin": "cifar"} | dict.fromkeys(ENDINGS, "images")
_LIBSVM_LINE = re.compile(rb"^[ \t]*[-+.\w]+([ \t]+(qid|\d+):[-+.\deE]+)+[ \t]*(#.*)?\r?$")
_SNIFFED_BYTES = 1 << 16


def load_source(job: Job, absent: Absent | None = None) -> Source:
    """Where `absent` allows it and the job states enough, blanks stand in for absent files."""
    absent = absent or Absent()
    source = _read(job, absent)
    if job.data.normalize != "fixed":
        return source
    scaling = stores.fixed_scaling(job, source.splits["train"].columns.get(INPUT), absent)
    if isinstance(job.data.mean, str) or isinstance(job.data.std, str):
        source.fingerprints["scaling"] = digest({"shift": scaling.shift, "scale": scaling.scale})
    return source._replace(scaling=scaling)


def _read(job: Job, absent: Absent) -> Source:
    if job.data.python:
        return _call_python(job, job.data.python)
    files = {split: files_of(job, split) for split in job.data.splits()}
    if isinstance(job.data.train, ArrayFiles):
        return _load_arrays(job, files)
    name = job.data.format or format_of(files["train"][0])
    if name in ("text", *STORES):
        load = texts.load if name == "text" else stores.load
        return load(job, files, absent)
    readers: dict[str, Callable[[Job, _Files], Source]] = {
        "table": tables.load,
        "images": images.load,
        "cifar": images.load_cifar,
        "libsvm": libsvm.load,
        "npz": npz.load,
    }
    return readers[name](job, files)


def files_of(job: Job, split: str) -> list[DataFile]:
    """A split's files in order. For arrays these are x, y and perhaps the mask."""
    data, named = job.data, job.data.splits()[split]
    if isinstance(named, ArrayFiles):
        return [
            DataFile(data.path(name), job.origin.where(f"data.{split}.{key}"))
            for key in STANDARD_COLUMNS
            if (name := getattr(named, key))
        ]
    patterns = [named] if isinstance(named, str) else named
    return expand(patterns, Path(data.root), job.origin.where(f"data.{split}"))


def format_of(file: DataFile) -> str:
    """Text is never guessed, as any table is text too."""
    if file.path.is_dir():
        return "images"
    if known := _BY_SUFFIX.get(Path(file.path.name.lower().removesuffix(".gz")).suffix):
        return known
    with file.open() as stream:
        lines = stream.read(_SNIFFED_BYTES).removeprefix(b"\xef\xbb\xbf").splitlines()
    # The first line that is more than a comment or a lone label settles it.
    first = next((line for line in lines if len(line.partition(b"#")[0].split()) > 1), b"")
    return "libsvm" if _LIBSVM_LINE.match(first) else "table"


def _load_arrays(job: Job, files: _Files) -> Source:
    encoding = ArrayEncoding(keep_integers=job.model.may_read_ids)
    splits = {split: encoding.read(own, need_targets=True) for split, own in files.items()}
    check_shapes(splits)
    return source_of(with_holdout(job, splits), {}, encoding)


def _call_python(job: Job, reference: str) -> Source:
    code = load_code(job, "data.python", reference, job.data.options)
    try:
        made = code.function(Path(job.data.root))
    except Exception as error:
        raise job.origin.error("data.python", code.describe(error)) from error
    allowed = {*SPLITS, "facts"} - ({"test"} if job.data.holdout else set())
    if not isinstance(made, Mapping) or "train" not in made or not made.keys() <= allowed:
        found = (
            f"the keys {list(made)}" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        )
        raise job.origin.error(
            "data.python",
            f"the function returned {found}. Return a dict with 'train' and, if you like, "
            "'validation', 'facts', and 'test' unless data.holdout makes it.",
        )
    if not isinstance(facts := made.get("facts", {}), dict):
        raise job.origin.error("data.python", "'facts' must be a dict.")
    where = job.origin.where("data.python")
    splits = {
        split: from_columns(made[split], DataFile(code.path, f"{where}, split {split!r}"))
        for split in SPLITS
        if split in made
    }
    check_shapes(splits)
    return source_of(with_holdout(job, splits), facts, PythonEncoding())
