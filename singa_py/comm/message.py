"""A message and its wire format: a msgpack envelope, plus chunks for the larger arrays."""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

H = TypeVar("H")

# Explicitly little-endian, so that a peer of the other byte order is refused and not misread.
_DtypeCode = Literal["<f4", "<f8", "<i8", "<u2", "|u1"]
_DTYPES: dict[str, np.dtype[Any]] = {code: np.dtype(code) for code in get_args(_DtypeCode)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_Count = Annotated[int, msgspec.Meta(ge=0)]
# Arrays up to this total travel inside the envelope, which saves the transport a call for each.
_INLINE_BYTES = 2048


@dataclass(frozen=True, slots=True, eq=False)
class Message(Generic[H]):
    """A small typed header, and flat contiguous arrays: float32, float64, int64, uint16, uint8."""

    header: H
    arrays: tuple[NDArray[Any], ...] = ()


class ChunkedArray(NamedTuple):
    """An array that travels outside the envelope. `chunks` selects its chunks."""

    dtype: np.dtype[Any]
    length: int
    chunks: slice


class Envelope(NamedTuple, Generic[H]):
    route: Any
    header: H
    arrays: list[NDArray[Any] | ChunkedArray]


class Codec(Generic[H]):
    """Encodes envelopes. msgspec checks both types; the route is what the transport adds."""

    def __init__(self, header_type: Any, route_type: Any, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._decoder = msgspec.msgpack.Decoder(
            tuple[route_type, header_type, list[tuple[_DtypeCode, _Count | bytearray]]]
        )

    def encode(self, route: object, message: Message[H]) -> tuple[bytes, list[NDArray[Any]]]:
        """The envelope and the chunks. Raises ValueError for an array that cannot travel."""
        described: list[tuple[str, int | memoryview]] = []
        chunks = []
        room = _INLINE_BYTES
        for array in message.arrays:
            code = _CODES.get(array.dtype)
            if code is None or array.ndim != 1 or not array.flags.c_contiguous:
                raise ValueError(
                    "a message carries flat contiguous arrays of float32, float64, int64, uint16 or"
                    f" uint8, not {array.dtype} with shape {array.shape}, strides {array.strides}"
                )
            if array.nbytes <= room:
                room -= array.nbytes
                described.append((code, array.data))
            else:
                described.append((code, array.size))
                chunks += self.cut(array)
        return msgspec.msgpack.encode((route, message.header, described)), chunks

    def cut(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Split an array into chunks. Each chunk references `array` itself, unlike a slice."""
        most = self._chunk_bytes
        if array.nbytes <= most:
            return [array]
        whole = np.frombuffer(array.data, np.uint8)
        return [whole[start : start + most] for start in range(0, array.nbytes, most)]

    def decode(self, data: bytes | bytearray | memoryview, sizes: list[int]) -> Envelope[H] | None:
        """Decode an envelope. None if it is malformed, or does not match the chunks' byte `sizes`.

        The lengths that an envelope claims are checked before anything is allocated.
        """
        try:
            route, header, described = self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        arrays: list[NDArray[Any] | ChunkedArray] = []
        used = 0
        for code, content in described:
            dtype = _DTYPES[code]
            if isinstance(content, bytearray):
                if len(content) % dtype.itemsize:
                    return None
                arrays.append(np.frombuffer(content, dtype))
                continue
            start, left = used, content * dtype.itemsize
            while left or used == start:
                if used == len(sizes) or sizes[used] != min(left, self._chunk_bytes):
                    return None
                left -= sizes[used]
                used += 1
            arrays.append(ChunkedArray(dtype, content, slice(start, used)))
        return Envelope(route, header, arrays) if used == len(sizes) else None
