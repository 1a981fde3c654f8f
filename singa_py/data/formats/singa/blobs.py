"""Apache SINGA's checkpoints: one message with lists of names and of arrays."""

import math

import numpy as np
from google.protobuf.message import DecodeError

from singa_py.data.files import DataFile
from singa_py.data.formats.singa.protos import message
from singa_py.machine import granted_memory

_MOST_BYTES = 2**31 - 1  # of any protobuf message
_COPIES = 3  # the file, the message and the arrays
_MOST_AXES = 32
_CURE = "Copy it again, or name another file."


def read_blobs(file: DataFile) -> dict[str, np.ndarray]:
    """Float32 arrays in their stored shapes, by names without the "0#" that unrolling adds."""
    with file.open() as stream:
        size, most = file.path.stat().st_size, min(_MOST_BYTES, granted_memory() // _COPIES)
        if size > most:
            raise file.error(
                f"takes {size:,} bytes, and a SINGA checkpoint of at most {most:,} can be read "
                "here. Name another file."
            )
        content = stream.read(size)
        if stream.read(1):
            raise file.error("a SINGA checkpoint is not read through gzip. Unzip it.")
    try:
        stored = message("BlobProtos").FromString(content)
    except DecodeError:
        raise file.error(f"this is cut off, or is not a SINGA checkpoint. {_CURE}") from None
    if not 0 < len(stored.name) == len(stored.blob):
        raise file.error(
            f"holds {len(stored.name):,} name(s) and {len(stored.blob):,} array(s), so it is cut "
            f"off, or is not a SINGA checkpoint. {_CURE}"
        )
    arrays = {}
    for written, blob in zip(stored.name, stored.blob, strict=True):
        name = written.decode(errors="replace").removeprefix("0#")
        shape, data = tuple(blob.shape[: _MOST_AXES + 1]), b"".join(blob.data)
        is_shape = 0 < len(shape) <= _MOST_AXES and min(shape) > 0
        if not is_shape or 4 * math.prod(shape) != len(data):
            raise file.error(
                f"{name!r} has the shape {shape}, but {len(data):,} bytes of floats. {_CURE}"
            )
        arrays[name] = np.frombuffer(data, "<f4").reshape(shape)
    return arrays
