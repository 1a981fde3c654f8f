"""Apache SINGA's KVFile: keys and values in turn, each after its length, with no header.

A value is the record of one example. The keys are ignored.
"""

import io
import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from singa_py.data.files import DataFile
from singa_py.data.formats.singa.protos import message
from singa_py.data.formats.singa.records import Record
from singa_py.errors import JobError

_LENGTH = struct.Struct("<Q")
_LONGEST_KEY = 4096
_MOST_BYTES_PER_VALUE = 5  # a record may hold both a float and a pixel
_MOST_OTHER_BYTES = 1024  # a record's shape, label and tags
_NOT_A_STORE = "Copy the file again, or make a KVFile with `singa-py convert`."


def read_records(file: DataFile, shape: tuple[int, ...]) -> Iterator[Record]:
    """Each record must have as many values as `shape`. The shape that it stores is ignored."""
    count, parse = math.prod(shape), message("RecordProto").FromString
    for row, content in enumerate(_values(file, shape)):
        try:
            record = parse(content)
        except DecodeError:
            raise file.error(f"row {row}: the record is damaged. {_NOT_A_STORE}") from None
        data = b"".join(record.data)
        if len(data) % 4:
            raise file.error(f"row {row}: the record's floats are damaged. {_NOT_A_STORE}")
        values = np.frombuffer(data, "<f4") if data else np.frombuffer(record.pixel, np.uint8)
        if len(values) != count:
            raise file.error(
                f"row {row}: the record has {len(values):,} value(s), but data.shape = "
                f"{list(shape)} takes {count:,}. Correct the shape, or name another file."
            )
        if data and not np.isfinite(values).all():
            raise file.error(f"row {row}: the record holds NaN or infinity. Correct or remove it.")
        yield Record(values, record.label, row)


def _values(file: DataFile, shape: tuple[int, ...]) -> Iterator[bytes]:
    """Each stored length is checked against the shape and the file's size before it is read."""
    longest = _MOST_BYTES_PER_VALUE * math.prod(shape) + _MOST_OTHER_BYTES
    with file.open() as stream:
        size = file.path.stat().st_size if isinstance(stream, io.BufferedReader) else math.inf

        def refuse(problem: str) -> JobError:
            return file.error(f"row {row}, at byte {start:,}: {problem}")

        def take(length: int) -> bytes:
            if length > size or len(content := stream.read(length)) < length:
                raise refuse(
                    "the file is cut off inside this record. Copy or make it again, or keep only "
                    "the bytes before this one."
                )
            return content

        start = 0
        for row in itertools.count():  # noqa: B007, as `refuse` reads it
            if not stream.peek(1):
                return
            (key,) = _LENGTH.unpack(take(_LENGTH.size))
            if key > _LONGEST_KEY:
                raise refuse(
                    f"a key of {key:,} bytes shows that this is damaged, or is not a KVFile. "
                    f"{_NOT_A_STORE}"
                )
            (length,) = _LENGTH.unpack_from(take(key + _LENGTH.size), key)
            if length > longest:
                raise refuse(
                    f"a record of {length:,} bytes is too large for data.shape = {list(shape)}. "
                    "Correct the shape, or copy the file again."
                )
            if length:
                yield take(length)
            elif stream.peek(1):  # an empty value marks the end
                raise refuse(f"the record is empty, and more follows it. {_NOT_A_STORE}")
            start += 2 * _LENGTH.size + key + length


def write_records(out: BinaryIO, examples: Iterable[tuple[np.ndarray, int | None]]) -> None:
    """Each example is its values, as bytes or else floats, and its label if it has one."""
    for row, (values, label) in enumerate(examples):
        record = message("RecordProto")(shape=values.shape, label=label)
        if values.dtype == np.uint8:
            record.pixel = values.tobytes()
        else:
            record.data.append(values.astype("<f4").tobytes())
        for content in b"%08d" % row, record.SerializeToString():
            out.write(_LENGTH.pack(len(content)) + content)
