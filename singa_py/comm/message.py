"""A message, and the envelope that describes it on the wire."""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

H = TypeVar("H")

# Little-endian by name, so that a peer of the other byte order is refused and not misread.
_DtypeCode = Literal["<f4", "<f8", "<i8", "|u1"]
_CODES = {np.dtype(code): code for code in ("<f4", "<f8", "<i8", "|u1")}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True, slots=True, eq=False)
class Message(Generic[H]):
    """A small typed header, and flat contiguous arrays of float32, float64, int64 or uint8."""

    header: H
    arrays: tuple[NDArray[Any], ...] = ()


class Envelope(NamedTuple, Generic[H]):
    """What a sender claims; a channel compares `nbytes` with what came before it allocates."""

    sender: int
    header: H
    dtypes: list[np.dtype[Any]]
    nbytes: list[int]


class Codec(Generic[H]):
    """Envelopes as msgpack. `header_type` is a tagged msgspec Struct, or a union of them."""

    def __init__(self, header_type: Any, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(
            tuple[_Count, header_type, list[tuple[_DtypeCode, _Count]]]
        )

    def encode(self, to: int, message: Message[H]) -> bytes:
        """Raises ValueError for a message that the other side would drop or never see."""
        if not 0 <= to < self._size:
            raise ValueError(f"there is no rank {to} among {self._size}")
        arrays = []
        for array in message.arrays:
            code = _CODES.get(array.dtype)
            if code is None or array.ndim != 1 or not array.flags.c_contiguous:
                raise ValueError(
                    "a message carries flat contiguous arrays of float32, float64, int64 or uint8,"
                    f" not {array.dtype} with shape {array.shape} and strides {array.strides}"
                )
            arrays.append((code, array.size))
        return self._encoder.encode((self._rank, message.header, arrays))

    def decode(self, data: bytes | bytearray) -> Envelope[H] | None:
        """None if `data` is not an envelope from a rank of this job."""
        try:
            sender, header, arrays = self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        if sender >= self._size:
            return None
        dtypes = [_DTYPES[code] for code, _ in arrays]
        nbytes = [_DTYPES[code].itemsize * count for code, count in arrays]
        return Envelope(sender, header, dtypes, nbytes)
