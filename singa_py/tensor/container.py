"""A tensor that owns its memory and keeps it across changes of shape."""

import math
from typing import BinaryIO

import numpy as np

from singa_py.kernels.runtime.program import aligned, ceil_div
from singa_py.tensor.arrays import Sizes, as_shape
from singa_py.tensor.strided import Tensor

_PADDED_TO = 4  # floats
_LARGEST_READ = 1 << 24


class TensorContainer(Tensor):
    """A resizable float32 tensor of fixed rank. Without `init` its contents are unspecified.

    With no shape it is empty, and `rank` or else the first `resize` fixes its rank. With `pad`,
    rows start 16 bytes apart or a multiple of that, so the tensor may not be contiguous.
    """

    def __init__(
        self,
        shape: Sizes | None = None,
        init: float | None = None,
        *,
        pad: bool = True,
        rank: int | None = None,
    ) -> None:
        super().__init__()
        self._rank, self._pad = rank, pad
        self._allocated, self._pitch = aligned((0, 0)), 0
        if shape is not None:
            self.resize(shape, init)
        elif rank is not None:
            self.resize((0,) * rank)

    @property
    def pitch(self) -> int:
        """The distance between rows, in elements."""
        return self._pitch

    def set_pad(self, flag: bool) -> None:
        """Pad rows, or stop padding them, from the next `resize` on."""
        self._pad = flag

    def resize(self, shape: Sizes, init: float | None = None) -> None:
        """Take a new shape. The memory is reused if it has enough rows, and they are long enough.

        Otherwise new memory is allocated, and earlier views keep the old memory.
        """
        shape = as_shape(shape)
        if not shape or self._rank not in (None, len(shape)):
            raise ValueError(f"a container of rank {self._rank or '1 or more'} cannot be {shape}")
        rows, columns, allocated = math.prod(shape[:-1]), shape[-1], self._allocated
        if rows > allocated.shape[0] or columns > allocated.shape[1]:
            unit = _PADDED_TO if self._pad else 1
            allocated = aligned((rows, ceil_div(columns, unit) * unit))
            allocated.fill(0)  # so that reading too early at least gives the same bits each time
        pitch, storage = allocated.shape[1] if self._pad else columns, allocated.reshape(-1)
        self._array = storage[: rows * pitch].reshape(*shape[:-1], pitch)[..., :columns]
        self._allocated, self._storage, self._pitch = allocated, storage, pitch
        self._rank, self._is_empty = len(shape), False
        if init is not None:
            self[...] = init

    def save_binary(self, stream: BinaryIO) -> None:
        """Write a uint32 for each axis, innermost first, then the values; all little-endian."""
        self._known_rank()
        if max(self.shape) >= 2**32:
            raise ValueError(f"the sizes {self.shape} do not fit 32 bits")
        stream.write(np.array(self.shape[::-1], "<u4").tobytes())
        stream.write(np.asarray(self._array, "<f4").tobytes())

    def load_binary(self, stream: BinaryIO) -> None:
        """Read what a container of this rank saved. On an error, this one is left as it was."""
        shape = np.frombuffer(_read(stream, 4 * self._known_rank()), "<u4")[::-1].tolist()
        values = np.frombuffer(_read(stream, 4 * math.prod(shape)), "<f4").reshape(shape)
        self.resize(shape)
        self._array[...] = values

    def _known_rank(self) -> int:
        if self._rank is None:
            raise ValueError("the binary format needs a rank: use TensorContainer(rank=...)")
        return self._rank


def _read(stream: BinaryIO, count: int) -> bytearray:
    # In pieces, so that a damaged header cannot claim more memory than the stream has bytes.
    data = bytearray()
    while len(data) < count:
        piece = stream.read(min(count - len(data), _LARGEST_READ))
        if not piece:
            raise ValueError(f"the stream is truncated: {len(data)} of {count} bytes were left")
        data += piece
    return data
