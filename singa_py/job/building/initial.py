"""The tensors that `model.init_from` gives."""

import difflib
import functools
import itertools
import os
import reprlib
import tomllib
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from singa_py.data.files import DataFile
from singa_py.data.loading import Absent
from singa_py.errors import JobError
from singa_py.halves import is_half, widened
from singa_py.job.building.description import Description
from singa_py.job.building.earlier import Match, Matching, earlier_run, has_names, last_earlier_run
from singa_py.job.building.summary import Summary
from singa_py.job.spec.schema import Job
from singa_py.mapped import chunks, release
from singa_py.nn.declarations import Declaration, Declarations
from singa_py.nn.initial import Constant, Loaded, Normal, Uniform
from singa_py.random import Stream
from singa_py.run import checkpoints, read_tensors
from singa_py.run.files import FROZEN, Malformed
from singa_py.run.frozen import read_copy
from singa_py.run.legacy import remark
from singa_py.run.tensors import FORMAT_KEY, read_metadata, require_unchanged
from singa_py.run.view import read_finished

INITIAL_VALUES = "initial_values"
"""The fingerprint of a module's own initial tensors, in a job with no `model.init_from`."""
GIVEN_VALUES = ("init_from", INITIAL_VALUES)
Tensors = dict[str, np.ndarray]
FlatValues = Callable[[int, int], np.ndarray]
"""Gives a tensor's values from one flat position to another."""


class _TensorFile(NamedTuple):
    path: Path
    tensors: Tensors
    has_our_shapes: bool
    """False for SINGA, which stores a convolution's filters as a matrix."""


def has_given_values(fingerprints: Iterable[str]) -> bool:
    """Whether a job with these fingerprints takes any initial values from files."""
    return any(key in GIVEN_VALUES or key.startswith("pretrained/") for key in fingerprints)


def drawn_rows(seed: int, name: str, tensor: Declaration, rows: range | np.ndarray) -> np.ndarray:
    """Some rows of a tensor that no file gives, without drawing the others."""
    stream = _stream(seed, name)
    if isinstance(rows, range):
        shape = (len(rows), *tensor.shape[1:])
        return tensor.initial(shape, stream, rows.start * tensor.columns)
    return tensor.initial(tensor.shape[1:], stream, rows * tensor.columns)


def drawn_values(seed: int, name: str, tensor: Declaration) -> FlatValues:
    """Those of a tensor that no file gives."""
    if type(tensor.initial) in (Uniform, Normal, Constant, Loaded):
        return lambda start, stop: tensor.initial((stop - start,), _stream(seed, name), start)
    # A class of the user's may draw by the shape, as for an orthogonal matrix.
    whole = drawn_rows(seed, name, tensor, range(tensor.shape[0]))
    flat = np.broadcast_to(whole, tensor.shape).reshape(-1)
    return lambda start, stop: flat[start:stop]


def _stream(seed: int, name: str) -> Stream:
    return Stream(seed).split("initial").split(name)


def copied_out(given: np.ndarray, places: slice | np.ndarray) -> np.ndarray:
    """A float32 copy of some rows of a tensor from `initial_tensors`."""
    require_unchanged(given)  # reading past the end of a shortened file would kill the process
    values = np.array(widened(given[places]))
    require_unchanged(given)
    release(given)
    return values


def initial_tensors(
    job: Job, summary: Summary, absent: Absent, adapted: Callable[[Tensors], Tensors] = dict
) -> tuple[Tensors, list[str]]:
    """The tensors, and lines to print about the files.

    A tensor of float32, float16 or bfloat16 stays in its file as that, unless it is rearranged.
    `adapted` turns a file's tensors into those that the model declares.
    """
    declared = summary.declarations
    paths = [*map(Path, job.model.initial_paths)]
    present = [path for path in paths if not absent.lacks(path)]
    tensors: Tensors = {}
    remarks: list[str] = []
    described = functools.cache(lambda: msgspec.convert(summary.describe(), Description))
    by_position = "by_position" in job.legacy
    for path in reversed(present):
        file, matching = _read(job, declared, path), None
        file = file._replace(tensors=adapted(file.tensors))
        if (earlier := earlier_run(path)) and not by_position:
            matching = Matching(earlier.description, described(), summary.axes)
            file = file._replace(tensors=matching.renamed(file.tensors))
        given, unknown = _fitting(job, declared, file, matching, taken=tensors)
        is_unused = len(unknown) == len(file.tensors) and _may_be_unused(job)
        if not is_unused:
            _refuse_leftovers(job, declared, file, unknown)
        offered = [name for name in file.tensors if name in declared and name not in tensors]
        if offered and not given:
            problem = "gives the model nothing, as its classes or columns are all other ones."
            raise job.origin.error("model.init_from", f"{path} {problem} Name another run.")
        for tensor in file.tensors.values():  # some have been copied out by now
            require_unchanged(tensor)
        tensors |= given
        lines = [f"{path}: {line}" for line in matching.remarks(offered)] if matching else []
        if is_unused:
            lines.append(remark("unused_init_from", f"{path} gives the model nothing"))
        elif by_position and earlier and earlier.differs_from(described()):
            effect = f"{path} had other names or scaling, and its weights are taken as they are"
            lines.append(remark("by_position", effect))
        elif not earlier and _is_ours(path) and has_names(described()):
            lines.append(
                f"{path} has no model.json, so no names or scaling. Classes, columns "
                "and characters are matched by position, which is right only for like data."
            )
        if not isinstance(job.model.init_from, str):
            skipped = f"; the model has no {reprlib.repr(unknown)}" if unknown else ""
            lines.insert(0, f"{len(given)} tensor(s) from {path}{skipped}")
        remarks[:0] = [f"init_from: {line}" for line in lines]
    if present and not by_position and (earlier := last_earlier_run(job)):
        remarks += [
            f"init_from: {line}"
            for line in earlier.scaling_remarks(job, "scaling" in summary.fingerprints)
        ]
    for name, found in declared.items():
        if isinstance(found.initial, Loaded) and name not in tensors and present == paths:
            raise job.origin.error(
                "model.init_from",
                f"no file here holds {name!r}, which must be loaded. Name one that does, or give "
                "the tensor an init that draws it.",
            )
    return tensors, remarks


def _may_be_unused(job: Job) -> bool:
    """Whether a file may give nothing, as a checkpoint of ours then does."""
    return "unused_init_from" in job.legacy and not isinstance(job.model.init_from, str)


def _is_singa_checkpoint(path: Path) -> bool:
    """A checkpoint starts with a protobuf tag, and a safetensors file with a small int64."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        head = file.read(8)
    return any(head[4:]) and head[0] in b"\x10\x18\x22"


def _is_ours(path: Path) -> bool:
    return os.path.isfile(path) and FORMAT_KEY in read_metadata(path)


def _read(job: Job, declared: Declarations, path: Path) -> _TensorFile:
    where = job.origin.where("model.init_from")
    if _is_singa_checkpoint(path):
        from singa_py.data.formats.singa.blobs import read_blobs  # protobuf is slow to import

        return _TensorFile(path, read_blobs(DataFile(path, where)), has_our_shapes=False)
    try:
        tensors = read_finished(path).tensors if os.path.isdir(path) else read_tensors(path)
    except JobError as error:
        raise JobError(f"{where}: {str(error).removeprefix('model.init_from: ')}") from error
    if _is_ours(path) and "state" in read_metadata(path) and not _may_be_unused(job):
        tensors = _model_of_checkpoint(job, declared, path)
    # PyTorch's batch norm stores a count of batches, which ours does not use.
    used = {name: x for name, x in tensors.items() if not name.endswith(".num_batches_tracked")}
    return _TensorFile(path, used, has_our_shapes=True)


def _model_of_checkpoint(job: Job, declared: Declarations, path: Path) -> Tensors:
    try:
        checkpoint, job_text = checkpoints.read(path)
    except Malformed as error:
        problem = f"{path} is damaged: {error}. Name a whole checkpoint, beside its row files."
        raise job.origin.error("model.init_from", problem) from None
    prefix, stored_job = "model/", tomllib.loads(job_text)
    tensors = {
        key.removeprefix(prefix): tensor
        for key, tensor in checkpoint.tensors.items()
        if key.startswith(prefix)
    }
    if checkpoint.frozen:
        tensors |= _frozen_of_checkpoint(job, path, checkpoint.frozen.digest)
    saved = (rows for rows in checkpoint.chain.merged() if rows.key.startswith(prefix))
    for key, ranges in itertools.groupby(saved, lambda rows: rows.key):
        name, parts = key.removeprefix(prefix), list(ranges)
        ids = np.concatenate([part.ids for part in parts])
        values = np.concatenate([part.values for part in parts])
        table = declared.get(declared.ties.get(name, name))
        if table is None or table.columns != values[0].size:
            tensors[name] = values  # refused or skipped like any tensor that does not fit
            continue
        # A checkpoint leaves out the rows that no step has touched, which have their first values.
        rows = range(max(table.shape[0], int(ids[-1]) + 1))
        if len(ids) < len(rows) and has_given_values(stored_job["fingerprints"]):
            raise job.origin.error(
                "model.init_from",
                f"{path} holds only the rows of {name!r} that its run changed, and the others came "
                "from that run's own init_from or module. Name the finished run, or a "
                "train.snapshot of it.",
            )
        tensors[name] = np.array(drawn_rows(stored_job["seed"], name, table, rows))
        tensors[name][ids] = values.reshape(-1, *table.shape[1:])
    return tensors


def _frozen_of_checkpoint(job: Job, path: Path, digest: str) -> Tensors:
    """The copy in the checkpoint's run folder, or else one that lies beside the checkpoint."""
    beside = path.with_name(FROZEN)
    kept = beside if beside.exists() else path.parent.parent / FROZEN
    try:
        copy = read_copy(kept)
        if copy.digest.digest == digest:
            return copy.tensors
        problem = f"{kept} is that of another run"
    except (Malformed, OSError) as error:
        problem = str(error)
    raise job.origin.error(
        "model.init_from",
        f"{path} leaves out its run's frozen tensors, and {problem}. "
        f"Put that run's {FROZEN} beside the checkpoint, or name the finished run.",
    )


def _float_chunks(tensor: np.ndarray) -> Iterator[np.ndarray]:
    return map(widened, chunks(tensor.reshape(-1)))


def _fitting(
    job: Job,
    declared: Declarations,
    file: _TensorFile,
    matching: Matching | None,
    taken: Container[str],
) -> tuple[Tensors, list[str]]:
    """The file's tensors that the model still needs, and the names that it does not know."""

    def refuse(problem: str) -> JobError:
        return job.origin.error("model.init_from", f"{file.path} {problem}")

    tensors: Tensors = {}
    unknown = []
    for stored, tensor in sorted(file.tensors.items()):
        name = declared.ties.get(stored, stored)
        if name in taken:
            continue
        if name not in declared:
            unknown.append(name)
            continue
        if not file.has_our_shapes and tensor.size == declared[name].size:
            tensor = tensor.reshape(declared[name].shape)
        matches = matching.matches(name, tensor.shape) if matching else []
        if any((match.places < 0).all() for match in matches):
            continue  # none of it is about this data
        shape = list(tensor.shape)
        for match in matches:
            shape[match.axis] = len(match.places)
        if tuple(shape) != declared[name].shape:
            raise refuse(
                f"holds {stored!r} with shape {tensor.shape}, but the model's has "
                f"{declared[name].shape}. Change the layer, or take the tensor out of the file."
            )
        with np.errstate(over="ignore"):
            values = tensor if is_half(tensor) else tensor.astype(np.float32, copy=False)
        if not all(np.isfinite(part).all() for part in _float_chunks(values)):
            raise refuse(f"holds NaN or infinity in {stored!r}. Name another file.")
        if matches:
            values = rearranged(widened(values), matches, job.seed, name, declared[name])
        first = tensors.setdefault(name, values)
        both = _float_chunks(first), _float_chunks(values)
        if first is not values and not all(map(np.array_equal, *both)):
            raise refuse(f"holds different values for {name!r} and a tensor tied to it. Keep one.")
    return tensors, unknown


def rearranged(
    stored: np.ndarray, matches: list[Match], seed: int, name: str, declared: Declaration
) -> np.ndarray:
    """A stored tensor in the order of the model's names. What is new gets its initial values.

    The weights of a new input start at zero instead, so that the model begins as it was.
    """
    drawn = drawn_rows(seed, name, declared, range(declared.shape[0]))
    for match in matches:
        stored = stored.take(match.places, match.axis) * np.float32(match.sign)
    for axis, places, weighs_inputs, _ in sorted(matches, key=lambda match: match.weighs_inputs):
        fresh = 0 if weighs_inputs else drawn.swapaxes(0, axis)[places < 0]
        stored.swapaxes(0, axis)[places < 0] = fresh
    return stored


def _refuse_leftovers(
    job: Job, declared: Declarations, file: _TensorFile, unknown: list[str]
) -> None:
    """A single file must hold only the model's tensors, and each file of a list at least one."""
    if not file.tensors:
        problem = "holds no tensors. Name another file."
    elif unknown and (isinstance(job.model.init_from, str) or len(unknown) == len(file.tensors)):
        nearest = difflib.get_close_matches(unknown[0], declared, n=1, cutoff=0)[0]
        problem = (
            f"holds {unknown[0]!r}, which the model lacks (the nearest is {nearest!r}). "
            "Give its layer that `name`, or take the tensor out of the file."
        )
        if len(unknown) == len(file.tensors):
            problem = f"gives the model nothing. It {problem}"
    else:
        return
    raise job.origin.error("model.init_from", f"{file.path} {problem}")
