"""trail.bin: a small record of each step, for replays and for finding where two runs diverge.

A line of JSON names the tensors. Each record then has a "mark" for each tensor, which is a hash
of the gradient's sums of squares.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from singa_py.run import durable
from singa_py.run.files import FORMAT, Malformed, refuse_newer_format
from singa_py.run.rows import RowRange

_BUFFERED_STEPS = 512
_READ_BYTES = 1 << 20
_LONGEST_HEADING = 1 << 26
_FIELDS = [("step", "<i8"), ("batch", "<u4"), ("group", "<u2"), ("version", "<u4"), ("rate", "<f8")]
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, so every bit of a mark affects the top 32 bits


class _Heading(msgspec.Struct):
    format: int
    tensors: list[str]


class Buffer:
    """Steps that are not written yet."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._steps: list[tuple[int, int, int, int, float]] = []
        self._marks = bytearray()

    def add(
        self, step: int, batch: int, group: int, version: int, rate: float, marks: np.ndarray
    ) -> bool:
        """Returns whether it is time to flush."""
        self._steps.append((step, batch, group, version, rate))
        self._marks += marks.tobytes()
        return len(self._steps) >= _BUFFERED_STEPS

    def flush(self, path: Path) -> None:
        if not self._steps:
            return
        steps, marks = np.array(self._steps, _FIELDS), np.frombuffer(self._marks, np.uint64)
        self._steps, self._marks = [], bytearray()
        records = np.empty(len(steps), _record(self.names))
        records[[name for name, _ in _FIELDS]] = steps
        records["marks"] = (marks * _MIXER >> np.uint64(32)).reshape(records["marks"].shape)
        records["crc"] = _checksums(records)
        if not path.exists():
            durable.replace(path, _heading(self.names))
        with path.open("ab") as file:
            file.write(records.tobytes())


def read_names(path: Path) -> list[str] | None:
    """The names of a trail's tensors, or None if there is no trail."""
    try:
        with path.open("rb") as file:
            return _names(path, file)
    except FileNotFoundError:
        return None


def read(path: Path) -> Iterator[RowRange]:
    """The undamaged records, with their steps as ids. A missing trail has no records."""
    try:
        with path.open("rb") as file:
            record = _record(_names(path, file))
            while len(records := _read_records(file, record)):
                sound = records[records["crc"] == _checksums(records)]
                yield RowRange("trail", sound["step"], sound)
    except (FileNotFoundError, Malformed):
        return


def order(path: Path, after_step: int) -> Iterator[tuple[int, int, int]]:
    """The batch, group and version of each step after `after_step`, up to the first gap."""
    expected = after_step + 1
    for _, steps, records in read(path):
        later = records[steps > after_step][["step", "batch", "group", "version"]]
        for step, batch, group, version in later.tolist():
            if step != expected:
                return
            yield batch, group, version
            expected += 1


def truncate(path: Path, last_step: int, report: Callable[[str], None]) -> None:
    """Drop everything after `last_step`, because those steps will be recorded again."""
    try:
        with path.open("r+b") as file:
            file.truncate(_end_of_step(file, _record(_names(path, file)), last_step))
    except FileNotFoundError:
        pass
    except Malformed as error:
        aside = durable.set_aside(path, "damaged")
        report(f"The trail {path} is damaged: {error}. It is set aside as {aside.name}.")


def _end_of_step(file: BinaryIO, record: np.dtype, last_step: int) -> int:
    """The offset after the last good record up to `last_step`, which is near the file's end."""
    first = file.tell()
    for start in reversed(range(first, file.seek(0, os.SEEK_END), _block_bytes(record))):
        file.seek(start)
        records = _read_records(file, record)
        is_kept = (records["step"] <= last_step) & (records["crc"] == _checksums(records))
        if is_kept.any():
            return start + (int(np.flatnonzero(is_kept)[-1]) + 1) * record.itemsize
    return first


def _record(names: list[str]) -> np.dtype:
    return np.dtype([*_FIELDS, ("marks", "<u4", (len(names),)), ("crc", "<u4")])


def _block_bytes(record: np.dtype) -> int:
    return (_READ_BYTES // record.itemsize + 1) * record.itemsize


def _read_records(file: BinaryIO, record: np.dtype) -> np.ndarray:
    content = file.read(_block_bytes(record))
    return np.frombuffer(content, record, len(content) // record.itemsize)


def _checksums(records: np.ndarray) -> list[int]:
    content, size = records.tobytes(), records.itemsize
    return [zlib.crc32(content[i : i + size - 4]) for i in range(0, len(content), size)]


def _heading(names: list[str]) -> bytes:
    return msgspec.json.encode(_Heading(FORMAT, names)) + b"\n"


def _names(path: Path, file: BinaryIO) -> list[str]:
    try:
        heading = msgspec.json.decode(file.readline(_LONGEST_HEADING), type=dict)
        refuse_newer_format(path, heading.get("format"))
        return msgspec.convert(heading, _Heading).tensors
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Malformed("its first line is not a heading") from None
