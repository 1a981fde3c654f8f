"""The examples that a job's [data] table names, from files of any format or from Python code."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from singa_py.column_names import DICT_JOB_PREFIX, INPUT, STANDARD_COLUMNS
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples, float64_in
from singa_py.data.files import DataFile, expand
from singa_py.data.formats.arrays import ArrayEncoding, read_arrays
from singa_py.data.formats.columns import PythonEncoding, from_columns
from singa_py.data.formats.registry import FORMATS, format_of
from singa_py.data.formats.sequences.guess import guess_fields
from singa_py.data.formats.singa.stores import KvFileEncoding, StoreEncoding, TextFileEncoding
from singa_py.data.formats.tables.fields import ROLES
from singa_py.data.loading import (
    Absent,
    PretrainedInputs,
    Request,
    Source,
    TargetUse,
    source_of_arrays,
)
from singa_py.data.normalize import Scaling
from singa_py.data.ragged import RaggedRows
from singa_py.data.sparse import SparseRows
from singa_py.errors import JobError
from singa_py.job.sources.code import load_code
from singa_py.job.spec.schema import SPLITS, ArrayFiles, Job, Model
from singa_py.nn.layers import IdReader
from singa_py.nn.losses import CrossEntropy, Loss, PerTarget, Regression
from singa_py.run import digest


def load_source(job: Job, absent: Absent | None = None, earlier: Encoding | None = None) -> Source:
    """Where `absent` allows it and the job states enough, blanks stand in for absent files."""
    earlier = None if "by_position" in job.legacy else earlier
    data, request = job.data, dataclasses.replace(request_of(job, absent), earlier=earlier)
    if data.python:
        source = _call_python(job, request)
    elif isinstance(data.train, ArrayFiles):
        source = _read_arrays(job, request)
    else:
        source = _read_files(job, request)
    if request.pretrained:
        source = source._replace(repository=request.pretrained.repository)
        if data.normalize != "standard":
            source = source._replace(scaling=None)  # the job's choice wins over the model's own
    if not data.states_scaling:
        return source
    scaling = _fixed_scaling(job, request, source)
    if isinstance(data.mean, str) or isinstance(data.std, str):
        source.fingerprints["scaling"] = digest({"shift": scaling.shift, "scale": scaling.scale})
    return source._replace(scaling=scaling)


def _read_files(job: Job, request: Request) -> Source:
    first = request.files["train"][0]
    name = job.data.format or format_of(first)
    if (model := request.pretrained) and model.reads_text and (model.texts or name == "table"):
        name = "tokenized"
    if job.model.torch and not job.data.format and name == "npz":
        name = "named_arrays"
    row = FORMATS[name]
    # Other keys of tables say how a file is spelled, but to ignore these would change the result.
    for key in ("target", *ROLES) if job.data.target_count > 1 else ROLES:
        if getattr(job.data, key) and key not in row.keys:
            problem = f"names a table's column, but {first.path} reads as {name} data. Remove it."
            raise job.origin.error(f"data.{key}", problem)
    try:
        return row.load(request, **{key: getattr(job.data, key) for key in row.keys})
    except JobError as error:
        if job.data.format or name != "table" or not _has_lists(first):
            raise
        cure = 'If the lists in it are sequences, set data.format = "sequences".'
        raise JobError(f"{error} {cure}") from None


def _has_lists(file: DataFile) -> bool:
    with contextlib.suppress(JobError):
        return guess_fields(file, None) is not None
    return False


def request_of(job: Job, absent: Absent | None = None) -> Request:
    layers, loss = job.model.layers or (), job.model.loss
    embedded = [x for layer in layers if isinstance(layer, IdReader) for x in layer.inputs or ()]
    layer_names = {layer.name for layer in layers}
    losses = loss.each if isinstance(loss, PerTarget) else ()
    return Request(
        files={split: files_of(job, split) for split in job.data.splits()},
        shares=job.data.shares,
        fold=job.data.fold,
        stratify=bool(job.data.stratify) and _target_use(job.model) != "quantity",
        seed=job.seed,
        batch=job.train.batch,
        target_use=_unscaled(job, _target_use(job.model)),
        loss_reads_y=job.model.known_loss is not None and job.model.reads_y,
        has_soft_labels=job.model.has_soft_labels,
        may_read_ids=job.model.may_read_ids,
        id_columns=[name for name in embedded if name not in layer_names],
        absent=absent or Absent(),
        path=job.data.path,
        where=job.origin.where,
        legacy=job.legacy,
        pretrained=_pretrained_inputs(job),
        target_uses=tuple(_unscaled(job, _use_by(each)) for each in losses),
    )


def _pretrained_inputs(job: Job) -> PretrainedInputs | None:
    if job.model.pretrained is None:
        return None
    from singa_py.job.sources.pretrained import inputs_of  # other jobs need no family's code

    return inputs_of(job)


def _target_use(model: Model) -> TargetUse:
    if model.known_loss is None:
        return "unknown"
    return _use_by(model.full_loss)


def _unscaled(job: Job, use: TargetUse) -> TargetUse:
    """A module's output is in the target's own units, unless the job asks for scaling."""
    keeps_units = job.model.torch and job.data.normalize == "none"
    return "unknown" if keeps_units and use == "quantity" else use


def _use_by(loss: Loss) -> TargetUse:
    if not loss.reads_y:
        return "unused"
    if isinstance(loss, CrossEntropy):
        return "classes" if loss.ignore_index is None else "class numbers"
    return "quantity" if isinstance(loss, Regression) else "binary"


def files_of(job: Job, split: str) -> list[DataFile]:
    """A split's files in order. For arrays these are those of x, y and the mask that it has."""
    data, named = job.data, job.data.splits()[split]
    if isinstance(named, ArrayFiles):
        return [
            DataFile(data.path(name), job.origin.where(f"data.{split}.{key}"))
            for key in STANDARD_COLUMNS
            if (name := getattr(named, key))
        ]
    patterns = [named] if isinstance(named, str) else named
    files = expand(patterns, Path(data.root), job.origin.where(f"data.{split}"))
    sheets: dict[Any, str | int] = data.sheet if isinstance(data.sheet, dict) else {}
    return [dataclasses.replace(file, sheet=sheets.get(split)) for file in files]


def _read_arrays(job: Job, request: Request) -> Source:
    splits: dict[str, Examples] = {}
    for split, files in request.files.items():
        for file in files:
            if file.path.parent.name.startswith(DICT_JOB_PREFIX) and not file.path.exists():
                problem = "this was an array in memory, which a run does not keep."
                raise JobError(f"{file.named_by}: {problem}")
        named, unread = job.data.splits()[split], iter(files)
        x, y, mask = (next(unread) if getattr(named, key) else None for key in STANDARD_COLUMNS)
        assert x is not None
        float64 = float64_in(splits.get("train"))
        splits[split] = read_arrays(x, y, mask, request.may_read_ids, float64)
    return source_of_arrays(request, splits, ArrayEncoding(keep_integers=request.may_read_ids))


def made_by_python(job: Job) -> tuple[Path, Mapping[str, Any]]:
    """The file of `data.python`, and the splits and facts that its function returns."""
    assert job.data.python is not None
    code = load_code(job, "data.python", job.data.python, job.data.options)
    try:
        made = code.function(Path(job.data.root))
    except Exception as error:
        raise job.origin.error("data.python", code.describe(error)) from error
    allowed = {*SPLITS, "facts"} - job.data.shares.keys()
    if not isinstance(made, Mapping) or "train" not in made or not made.keys() <= allowed:
        found = (
            f"the keys {list(made)}" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        )
        raise job.origin.error(
            "data.python",
            f"the function returned {found}. Return a dict with 'train' and, if you like, "
            "'validation', 'facts', and 'test' unless data.holdout makes it. Likewise, "
            "data.validation_share makes 'validation'.",
        )
    return code.path, made


def _call_python(job: Job, request: Request) -> Source:
    path, made = made_by_python(job)
    if not isinstance(facts := made.get("facts", {}), dict):
        raise job.origin.error("data.python", "'facts' must be a dict.")
    where = job.origin.where("data.python")
    splits: dict[str, Examples] = {}
    for split in filter(made.__contains__, SPLITS):
        file = DataFile(path, f"{where}, split {split!r}")
        splits[split] = from_columns(made[split], file, float64_in(splits.get("train")))
    return source_of_arrays(request, splits, PythonEncoding(), facts)


def _fixed_scaling(job: Job, request: Request, source: Source) -> Scaling:
    """The scaling that the job states. `data.scale`, or the 255 of "unit", is folded into it."""
    data, x = job.data, source.splits["train"].columns.get(INPUT)
    if x is None or isinstance(x, list) or (isinstance(x, SparseRows) and data.mean):
        problem = "a stated scaling needs x to be an array, or sparse rows with no mean. Change it."
        raise job.origin.error("data.normalize", problem)
    # A file of means or deviations is a KVFile, unless the data is a text store.
    store: StoreEncoding = KvFileEncoding(shape=x.shape[1:], labelled=False)
    if isinstance(source.encoding, TextFileEncoding):
        store = replace(source.encoding, header=None)
    if len({len(given) for given in (data.mean, data.std) if isinstance(given, tuple)}) > 1:
        problem = "has another length than data.mean. Give both one value for each channel."
        raise job.origin.error("data.std", problem)
    unit = 255 if data.normalize == "unit" else 1
    mean, std = np.broadcast_arrays(
        _stated(request, "data.mean", data.mean, 0, store),
        _stated(request, "data.std", data.std, 1, store),
    )
    is_fractions = isinstance(data.mean, tuple) and 0 < max(data.mean) < 1
    if is_fractions and unit == 1 and x.dtype == np.uint8:
        source.splits["train"].notes.append(
            "x holds bytes, up to 255, but data.mean is below 1. If it is meant for x / 255, as "
            'ImageNet\'s is, set data.normalize = "unit".'
        )
    if unit == 255 and not isinstance(data.mean, str) and mean.max() > 1:
        source.splits["train"].notes.append(
            'data.normalize = "unit" divides x by 255 first, but data.mean is above 1. If it is '
            "meant for values up to 255, remove data.normalize."
        )
    with np.errstate(all="ignore"):
        # Whether sequences need float64 is decided later, when the model is built.
        dtype = np.float64 if x.dtype == np.float64 or isinstance(x, RaggedRows) else np.float32
        shift = (mean * unit).astype(dtype)
        divisor = (std * unit / (1 if data.scale is None else data.scale)).astype(dtype)
    if not np.isfinite(shift).all():
        raise job.origin.error("data.mean", "is too large for a float32. Correct it.")
    if (wrong := (divisor == 0) | ~np.isfinite(divisor)).any():
        at = int(wrong.argmax())
        place = f"at value {at}, " if len(std) > 1 else ""
        raise job.origin.error(
            "data.scale" if std[at] and data.scale is not None else "data.std",
            f"{place}the inputs would be divided by {divisor[at]}. "
            "Give 1 to leave them as they are.",
        )
    return Scaling(shift, divisor)


def _stated(
    request: Request,
    key: str,
    stated: float | tuple[float, ...] | str | None,
    default: int,
    store: StoreEncoding,
) -> np.ndarray:
    """One float64 for all values, one for each channel, or from a store one for each value."""
    if not isinstance(stated, str):
        return np.array(default if stated is None else stated, np.float64, ndmin=1)
    file = request.file(key, stated)
    if request.absent.lacks(file.path):
        return np.array([default], np.float64)
    records = list(itertools.islice(store.records(file, labelled=False), 2))
    if len(records) != 1:
        raise file.error(
            f"holds {'several records' if records else 'no record'}. Name a file of one record, "
            "such as `singa-py convert` writes with --mean."
        )
    return records[0].values.astype(np.float64)
