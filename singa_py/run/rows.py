"""The rows of sparse tables in checkpoints: a chain of deltas, in which later deltas win.

A delta holds the rows that changed in one save, or is a merge of several deltas. It is cut into
small files named by their hashes, so a checkpoint never reads a file of another attempt by mistake.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy

from singa_py.mapped import release
from singa_py.run import durable, tensors
from singa_py.run.files import Malformed

Chunk = dict[str, tuple[np.ndarray, np.ndarray]]
"""Ascending row ids and their rows, by stored name, such as "model/table"."""

FOLDER = "rows"
FILE_BYTES = 8 << 20
# A delta is merged with all later ones when they are this many times its size. The factor for the
# first delta bounds the wasted space, and the factor for the others bounds the chain's length.
_OUTGROWS_FIRST, _OUTGROWS_OTHER = 2, 8


class RowRange(NamedTuple):
    """Rows of one tensor, with ascending ids. A stream of ranges is sorted by key, then by id."""

    key: str
    ids: np.ndarray
    values: np.ndarray

    def part(self, start: int, stop: int | None = None) -> "RowRange":
        return RowRange(self.key, self.ids[start:stop], self.values[start:stop])


def align(streams: Sequence[Iterator[RowRange]]) -> Iterator[list[RowRange]]:
    """Walk sorted streams together: for each range of ids, yield every stream's rows, if any."""

    def following(stream: Iterator[RowRange]) -> RowRange | None:
        return next((rows for rows in stream if len(rows.ids)), None)

    heads = [following(stream) for stream in streams]
    while any(heads):
        first = min(filter(None, heads), key=lambda head: (head.key, head.ids[-1]))
        parts = [first.part(0, 0)] * len(heads)
        for i, head in enumerate(heads):
            if head and head.key == first.key:
                cut = int(np.searchsorted(head.ids, first.ids[-1], "right"))
                parts[i] = head.part(0, cut)
                heads[i] = head.part(cut) if cut < len(head.ids) else following(streams[i])
        yield parts


class RowFile(msgspec.Struct, frozen=True):
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    size: int

    @property
    def name(self) -> str:
        return f"{FOLDER}/{self.sha256}.safetensors"


Delta = tuple[RowFile, ...]


class Chain(NamedTuple):
    directory: Path = Path()
    deltas: tuple[Delta, ...] = ()

    @property
    def files(self) -> list[RowFile]:
        return [file for delta in self.deltas for file in delta]

    def verify(self) -> None:
        for file in self.files:
            _content(self.directory, file)

    def chunks(self) -> Iterator[Chunk]:
        return (_read(self.directory, file) for file in self.files)

    def merged(self) -> Iterator[RowRange]:
        """Each row once, with its latest value."""
        streams = [in_order(Chain(self.directory, (delta,)).chunks()) for delta in self.deltas]
        for parts in align(streams):
            ids = np.sort(np.concatenate([part.ids for part in parts]), kind="stable")
            ids = ids[np.diff(ids, prepend=-1) != 0]
            values = np.empty_like(parts[0].values, shape=(len(ids), *parts[0].values.shape[1:]))
            for part in parts:
                values[np.searchsorted(ids, part.ids)] = part.values
            yield RowRange(parts[0].key, ids, values)


def in_order(chunks: Iterable[Chunk]) -> Iterator[RowRange]:
    return (RowRange(key, *chunk[key]) for chunk in chunks for key in sorted(chunk))


def first_to_merge(deltas: Sequence[Delta]) -> int | None:
    """The index of the first delta to merge with all later ones, or None if no merge is due."""
    sizes = [sum(file.size for file in delta) for delta in deltas]
    for i, size in enumerate(sizes):
        if sum(sizes[i + 1 :]) >= size * (_OUTGROWS_OTHER if i else _OUTGROWS_FIRST):
            return i
    return None


def write_delta(
    directory: Path, stream: Iterable[RowRange], check: durable.Check
) -> Iterator[RowFile]:
    """Write the rows lazily: each step of the iterator makes one more file durable."""
    pending: dict[str, list[RowRange]] = {}
    room = FILE_BYTES
    for rest in stream:
        while len(rest.ids):
            row_bytes = rest.ids.itemsize + rest.values[0].nbytes
            count = min(len(rest.ids), -(-room // row_bytes))
            pending.setdefault(rest.key, []).append(rest.part(0, count))
            rest, room = rest.part(count), room - count * row_bytes
            if room <= 0:
                yield _write(directory, pending, check)
                pending, room = {}, FILE_BYTES
    if pending:
        yield _write(directory, pending, check)


def remove_all_but(directory: Path, needed: Iterable[RowFile], check: durable.Check) -> None:
    hashes = {file.sha256 for file in needed}
    for path in directory.glob(f"{FOLDER}/*.safetensors"):
        if path.stem not in hashes:
            check()
            path.unlink()


def _write(directory: Path, pending: dict[str, list[RowRange]], check: durable.Check) -> RowFile:
    arrays = {}
    for key, parts in pending.items():
        arrays[f"ids/{key}"] = np.concatenate([part.ids for part in parts], dtype=np.int64)
        arrays[f"values/{key}"] = np.concatenate([part.values for part in parts])
        release(parts[0].values)  # a large save's rows are mapped from a spool
    pieces, hasher = list(tensors.encode(arrays)), hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    file = RowFile(hasher.hexdigest(), sum(map(len, pieces)))
    check()
    durable.make_directory(directory / FOLDER)
    durable.replace(directory / file.name, pieces, check=check)
    return file


def _content(directory: Path, file: RowFile) -> bytes:
    path = directory / file.name
    try:
        content = path.read_bytes() if path.stat().st_size == file.size else b""
    except FileNotFoundError:
        raise Malformed(f"its row file {file.name} is missing") from None
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise Malformed(f"its row file {file.name} does not match its checksum")
    return content


def _read(directory: Path, file: RowFile) -> Chunk:
    arrays = safetensors.numpy.load(_content(directory, file))
    keys = sorted(name.removeprefix("ids/") for name in arrays if name.startswith("ids/"))
    return {key: (arrays[f"ids/{key}"], arrays[f"values/{key}"]) for key in keys}
