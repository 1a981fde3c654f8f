"""The tensors that `model.init_from` gives."""

import difflib
import os
import reprlib
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np

from singa_py.data.files import DataFile
from singa_py.data.loading import Absent
from singa_py.errors import JobError
from singa_py.job.spec.schema import Job
from singa_py.nn.declarations import Declarations
from singa_py.nn.initial import Loaded
from singa_py.run import read_tensors
from singa_py.run.tensors import chunks
from singa_py.run.view import read_finished

Tensors = dict[str, np.ndarray]


class _TensorFile(NamedTuple):
    path: Path
    tensors: Tensors
    has_our_shapes: bool
    """False for SINGA, which stores a convolution's filters as a matrix."""


def initial_tensors(job: Job, declared: Declarations, absent: Absent) -> tuple[Tensors, list[str]]:
    """The tensors, and, if `init_from` is a list, a line to print for each file."""
    paths = [*map(Path, job.model.initial_paths)]
    present = [path for path in paths if not absent.lacks(path)]
    tensors: Tensors = {}
    remarks: list[str] = []
    for path in reversed(present):
        given, unknown = _fitting(job, declared, _read(job, path), taken=tensors)
        tensors |= given
        if isinstance(job.model.init_from, str):
            _refuse_leftovers(job, declared, path, given, unknown)
        else:
            skipped = f"; the model has no {reprlib.repr(unknown)}" if unknown else ""
            remarks.insert(0, f"init_from: {len(given)} tensor(s) from {path}{skipped}")
    for name, found in declared.items():
        if isinstance(found.initial, Loaded) and name not in tensors and present == paths:
            raise job.origin.error(
                "model.init_from",
                f"no file here holds {name!r}, which must be loaded. Name one that does, or give "
                "the tensor an init that draws it.",
            )
    return tensors, remarks


def _is_singa_checkpoint(path: Path) -> bool:
    """A checkpoint starts with a protobuf tag, and a safetensors file with a small int64."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        head = file.read(8)
    return any(head[4:]) and head[0] in b"\x10\x18\x22"


def _read(job: Job, path: Path) -> _TensorFile:
    where = job.origin.where("model.init_from")
    if _is_singa_checkpoint(path):
        from singa_py.data.formats.singa.blobs import read_blobs  # protobuf is slow to import

        return _TensorFile(path, read_blobs(DataFile(path, where)), has_our_shapes=False)
    try:
        tensors = read_finished(path).tensors if os.path.isdir(path) else read_tensors(path)
    except JobError as error:
        raise JobError(f"{where}: {str(error).removeprefix('model.init_from: ')}") from error
    return _TensorFile(path, tensors, has_our_shapes=True)


def _fitting(
    job: Job, declared: Declarations, file: _TensorFile, taken: Container[str]
) -> tuple[Tensors, list[str]]:
    """The file's tensors that the model still needs, and the names that it does not know."""

    def refuse(problem: str) -> JobError:
        return job.origin.error("model.init_from", f"{file.path} {problem}")

    tensors: Tensors = {}
    unknown = []
    for stored, tensor in sorted(file.tensors.items()):
        name = declared.ties.get(stored, stored)
        # PyTorch's batch norm stores a count of batches, which ours does not use.
        if name in taken or name.endswith(".num_batches_tracked"):
            continue
        if name not in declared:
            unknown.append(name)
            continue
        if not file.has_our_shapes and tensor.size == declared[name].size:
            tensor = tensor.reshape(declared[name].shape)
        if tensor.shape != declared[name].shape:
            raise refuse(
                f"holds {stored!r} with shape {tensor.shape}, but the model's has "
                f"{declared[name].shape}. Change the layer, or take the tensor out of the file."
            )
        with np.errstate(over="ignore"):
            values = tensor.astype(np.float32, copy=declared[name].kind != "sparse")
        if not all(np.isfinite(part).all() for part in chunks(values)):
            raise refuse(f"holds NaN or infinity in {stored!r}. Name another file.")
        first = tensors.setdefault(name, values)
        if first is not values and not all(map(np.array_equal, *map(chunks, (first, values)))):
            raise refuse(f"holds different values for {name!r} and a tensor tied to it. Keep one.")
    return tensors, unknown


def _refuse_leftovers(
    job: Job, declared: Declarations, path: Path, given: Tensors, unknown: list[str]
) -> None:
    if unknown:
        nearest = difflib.get_close_matches(unknown[0], declared, n=1, cutoff=0)[0]
        raise job.origin.error(
            "model.init_from",
            f"{path} holds {unknown[0]!r}, which the model lacks (the nearest is {nearest!r}). "
            "Give its layer that `name`, or take the tensor out of the file.",
        )
    if not given:
        raise job.origin.error("model.init_from", f"{path} holds no tensors. Name another file.")
