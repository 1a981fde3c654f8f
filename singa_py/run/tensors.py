"""Named tensors: their digest, and their safetensors files."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from singa_py.errors import JobError, RunError
from singa_py.halves import BFLOAT16, is_half, widened
from singa_py.mapped import chunks, map_file, mapping_of
from singa_py.run import durable, stored_job
from singa_py.run.files import FORMAT, Malformed, refuse_newer_format

# Not plain "format", which other libraries read as the name of a framework.
FORMAT_KEY = "singa_py_format"
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "BF16": BFLOAT16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def digest(tensors: Mapping[str, np.ndarray]) -> str:
    """SHA-256 of the names, dtypes, shapes and values, whatever their order or memory layout.

    Floats of 16 bits count as the float32 that they widen to.
    """
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        dtype = _written_dtype(tensor, keep_halves=False)
        hasher.update(json.dumps([name, dtype.name, tensor.shape]).encode())
        for piece in _written(tensor, dtype):
            hasher.update(piece)
    return hasher.hexdigest()


def encode(
    tensors: Mapping[str, np.ndarray],
    metadata: Mapping[str, str] | None = None,
    keep_halves: bool = False,
) -> Iterator[bytes | memoryview]:
    """A safetensors file in pieces. Floats of 16 bits are widened, unless they are to be kept.

    The library's writer would copy the tensors, and hold the GIL while it did.
    """
    header: dict[str, object] = {"__metadata__": {FORMAT_KEY: str(FORMAT), **(metadata or {})}}
    dtypes = {name: _written_dtype(tensor, keep_halves) for name, tensor in tensors.items()}
    names = sorted(tensors, key=lambda name: (-dtypes[name].itemsize, name))  # for alignment
    end = 0
    for name in names:
        start, end = end, end + tensors[name].size * dtypes[name].itemsize
        header[name] = {
            "dtype": _DTYPE_NAMES[dtypes[name]],
            "shape": tensors[name].shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from _written(tensors[name], dtypes[name])


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors of a file, mapped and read-only, and its metadata."""
    # The library checks the header against the file, but gives only copies of the tensors.
    with path.open("rb") as file, _open(path):
        content = map_file(file)
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise Malformed(f"tensor {name!r} has the unsupported dtype {entry['dtype']}")
        offset = start + entry["data_offsets"][0]
        tensors[name] = np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], content, offset)
    return tensors, metadata


def read_metadata(path: Path) -> dict[str, str]:
    """A file's metadata, or {} if it is missing or broken. Raises for a newer format."""
    with suppress(FileNotFoundError, Malformed), _open(path) as file:
        return file.metadata() or {}
    return {}


def read_tensors(path: str | Path) -> dict[str, np.ndarray]:
    """The tensors of the file that `model.init_from` names, mapped and read-only."""
    try:
        return load(Path(path))[0]
    except OSError as error:
        raise JobError(
            f"model.init_from: cannot read {path}: {error.strerror or error}. "
            "Name a safetensors file, such as the model.safetensors of a run, "
            "or first train the job that writes this one."
        ) from error
    except Malformed as error:
        raise JobError(
            f"model.init_from: cannot use {path}: {error}. "
            "Save the weights again as float32 in a safetensors file."
        ) from error


def require_unchanged(tensor: np.ndarray) -> None:
    """Raises RunError if the tensor is mapped from a file that has since been written in place."""
    if (mapping := mapping_of(tensor)) is not None and mapping.has_changed:
        raise RunError(mapping.watch.problem)


def write_snapshot(
    path: Path,
    tensors: Mapping[str, np.ndarray],
    check: durable.Check = durable.unchecked,
    own: Path | None = None,
) -> str:
    """Write a copy of the model for other jobs to start from, and return a line for the user.

    A file at `path` that is no snapshot is renamed and kept. `own` is the writing run's folder.
    """
    message = f"wrote {path}"
    with durable.failure_stops_run("write", path):
        check()
        if owner := stored_job.run_that_owns(path, own):  # it began after this run did
            raise RunError(
                f"{path} is now part of the run in {owner}. Resume with another train.snapshot."
            )
        durable.make_directory(path.parent)
        if path.exists() and read_metadata(path).keys() != {FORMAT_KEY}:
            message += (
                f", and kept the file that was there as {durable.set_aside(path, 'old').name}"
            )
        durable.replace(path, encode(tensors), check=check)
    return message


def _written_dtype(tensor: np.ndarray, keep_halves: bool) -> np.dtype[Any]:
    is_widened = is_half(tensor) and not keep_halves
    return np.dtype("<f4") if is_widened else tensor.dtype.newbyteorder("<")


def _written(tensor: np.ndarray, dtype: np.dtype[Any]) -> Iterator[memoryview]:
    for chunk in chunks(tensor.reshape(-1)):
        values = chunk if chunk.itemsize == dtype.itemsize else widened(chunk)
        yield np.ascontiguousarray(values, dtype).view(np.uint8).data
    require_unchanged(tensor)  # before a digest is used, or a file is given its name


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    path.open("rb").close()  # safetensors loses the reason why a file does not open
    try:
        with safe_open(path, framework="np") as file:
            refuse_newer_format(path, (file.metadata() or {}).get(FORMAT_KEY))
            yield file
    except SafetensorError as error:
        raise Malformed(f"it is not a whole safetensors file ({error})") from error
