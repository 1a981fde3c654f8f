"""Named tensors: their digest, and their safetensors files."""

import hashlib
import json
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from singa_py.errors import JobError
from singa_py.run import durable
from singa_py.run.files import FORMAT, Malformed, refuse_newer_format

# Not plain "format", which other libraries read as the name of a framework.
FORMAT_KEY = "singa_py_format"
DTYPES = {"F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "BOOL"}
_CHUNK_SIZE = 1 << 22


class _Mapping(mmap.mmap):
    """A read-only mapping, whose pages can be dropped from memory at any time."""


def digest(tensors: Mapping[str, np.ndarray]) -> str:
    """SHA-256 of the names, dtypes, shapes and values, whatever their order or memory layout."""
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        tensor = _as_stored(tensors[name])
        hasher.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        for part in chunks(tensor):
            hasher.update(part.data)
    return hasher.hexdigest()


def chunks(tensor: np.ndarray) -> Iterator[np.ndarray]:
    """The values in flat chunks. A mapped tensor's pages are dropped after each chunk."""
    flat = tensor.reshape(-1)
    mapping = getattr(flat.base, "base", None)  # a view's base is the first array of its chain
    for start in range(0, len(flat), _CHUNK_SIZE):
        yield flat[start : start + _CHUNK_SIZE]
        if isinstance(mapping, _Mapping):
            mapping.madvise(mmap.MADV_DONTNEED)


def encode(tensors: Mapping[str, np.ndarray], **metadata: str) -> list[bytes | memoryview]:
    """A safetensors file in pieces, which are views of the tensors.

    The library's writer would copy the tensors, and hold the GIL while it did.
    """
    header: dict[str, object] = {"__metadata__": {FORMAT_KEY: str(FORMAT), **metadata}}
    pieces: list[bytes | memoryview] = []
    end = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):  # for alignment
        tensor = _as_stored(tensors[name])
        kind, bits = tensor.dtype.kind.upper(), 8 * tensor.itemsize
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": "BOOL" if kind == "B" else f"{kind}{bits}",
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
        pieces.append(tensor.reshape(-1).view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *pieces]


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the metadata of a file."""
    with _open(path) as file:
        names = file.keys()
        for name in names:
            _dtype(name, file.get_slice(name).get_dtype())
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def read_metadata(path: Path) -> dict[str, str]:
    """A file's metadata, or {} if it is missing or broken. Raises for a newer format."""
    with suppress(FileNotFoundError, Malformed), _open(path) as file:
        return file.metadata() or {}
    return {}


def read_tensors(path: str | Path) -> dict[str, np.ndarray]:
    """The tensors of the file that `model.init_from` names, mapped and read-only."""
    try:
        return _map(Path(path))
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


def write_snapshot(
    path: Path, tensors: Mapping[str, np.ndarray], check: durable.Check = durable.unchecked
) -> str:
    """Write a copy of the model for other jobs to start from, and return a line for the user.

    If another program wrote a file at `path`, that file is renamed and kept.
    """
    message = f"wrote {path}"
    with durable.failure_stops_run("write", path):
        check()
        durable.make_directory(path.parent)
        if path.exists() and FORMAT_KEY not in read_metadata(path):
            message += (
                f", and kept the file that was there as {durable.set_aside(path, 'old').name}"
            )
        durable.replace(path, *encode(tensors), check=check)
    return message


def _map(path: Path) -> dict[str, np.ndarray]:
    # The library checks the header against the file, but gives only copies of the tensors.
    with _open(path), path.open("rb") as file:
        mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(mapping[:8], "little")
    tensors = {}
    for name, entry in json.loads(mapping[8:start]).items():
        if name != "__metadata__":
            dtype, offset = _dtype(name, entry["dtype"]), start + entry["data_offsets"][0]
            tensors[name] = np.ndarray(entry["shape"], dtype, mapping, offset)
    return tensors


def _dtype(name: str, stored: str) -> np.dtype[Any]:
    if stored not in DTYPES:
        raise Malformed(f"tensor {name!r} has the unsupported dtype {stored}")
    return np.dtype("?" if stored == "BOOL" else f"<{stored[0].lower()}{int(stored[1:]) // 8}")


def _as_stored(tensor: np.ndarray) -> np.ndarray:
    return np.asarray(tensor, dtype=tensor.dtype.newbyteorder("<"), order="C")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    path.open("rb").close()  # safetensors loses the reason why a file does not open
    try:
        with safe_open(path, framework="np") as file:
            refuse_newer_format(path, (file.metadata() or {}).get(FORMAT_KEY))
            yield file
    except SafetensorError as error:
        raise Malformed(f"it is not a whole safetensors file ({error})") from error
